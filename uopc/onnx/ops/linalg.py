"""Matmuls and determinants."""

from __future__ import annotations

from uopc.onnx.registry import op
from uopc.onnx.values import require_rank
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed


@op("MatMul", symbolic=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@op("Gemm", symbolic=True)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0, broadcast: int = 0,
) -> Tensor:  # fmt: skip
    def scaled(x: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return x
        if x.dtype.is_float:
            return x * factor
        return x * int(factor) if factor.is_integer() else x.double() * factor

    require_rank(b, 2, 2)
    y = (a.transpose(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = scaled(y, alpha)
    if c is not None and beta:
        y = y + scaled(c, beta).expand(y.shape)
    return y.cast(a.dtype)


@op("Einsum", symbolic=True)
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, first, *others).cast(first.dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting."""
    require_rank(x, 2)
    size, columns = fixed("Det", x.shape[-2:])
    if size != columns:
        raise ValueError(f"expected square matrices, got the shape {x.shape}")
    rest, det = x, Tensor.ones(*x.shape[:-2], 1, 1, dtype=x.dtype)
    rows, columns_at = rest._positions(x.ndim - 2), rest._positions(x.ndim - 1)
    for k in range(size):
        # Every iteration has the same shapes, and so the same kernels.
        at = Tensor(k).expand(*x.shape[:-2], 1, 1)
        column = rest._gather(at.expand(*x.shape[:-1], 1), x.ndim - 1)
        best = (rows[..., :1] >= at).where(column.abs(), -1).argmax(-2, True)
        order = (rows == at).where(best, (rows == best).where(at, rows))
        column = column._gather(order[..., :1], x.ndim - 2)
        rest = rest._gather(order, x.ndim - 2)
        row = rest._gather(at.expand(*x.shape[:-2], 1, size), x.ndim - 2)
        pivot = row._gather(at, x.ndim - 1)
        det = (det * (best == at).where(pivot, -pivot)).contiguous()
        reduced = rest - column / (pivot == 0).where(1, pivot) * row
        rest = (rows.minimum(columns_at) > at).where(reduced, 0).contiguous()
    return det.reshape(x.shape[:-2]).cast(x.dtype)
