"""Quantises weights to int8 or int4. Matmuls and lookups dequantise them in their own kernel."""

from typing import TypeAlias

from uopc.dtype import dtypes
from uopc.llm import int4
from uopc.tensor import Tensor

# A matrix of (outputs, inputs). The number of its tensors tells which form it has:
# 1. The matrix itself, in the checkpoint's dtype.
# 2. int8: codes of that shape, and a float32 scale for each output.
# 3. Symmetric int4, which only stored Programs and weights have.
# 4. An `Int4`.
Weight: TypeAlias = tuple[Tensor, ...]

KINDS = ("int8", "int4", "w8a8")


def quantize(matrix: Tensor, kind: str, importance: Tensor | None = None) -> Weight:
    """`matrix` is (outputs, inputs). int4 spends its precision on inputs of more `importance`."""
    if kind not in KINDS:
        raise ValueError(f"quantize: expected one of {', '.join(KINDS)}, got {kind!r}")
    return int4.fit(matrix.detach(), importance) if kind == "int4" else _to_int8(matrix.detach())


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row."""
    scales = (x.float().abs().max(-1) / 127).contiguous()
    codes = (x.float() / scales.eq(0).where(1, scales).unsqueeze(-1)).round()
    return codes.clip(-128, 127).cast(dtypes.int8), scales


def _from_symmetric_int4(words: Tensor, scales: Tensor, width: Tensor) -> Tensor:
    """Each nibble moves to the top of an int32, where the low one is a fraction of the high one."""
    codes = words.int() << Tensor.arange(24, 32, 4)[:, None]
    return (codes.float() * scales.float()).flatten(-3)[..., : width.shape[1]]


def project(
    x: Tensor, weight: Weight, rounds_inputs: bool = False, decodes: bool = False
) -> Tensor:
    """Multiplies (..., inputs) by the weight's transpose, in the dtype of `x`.

    With `rounds_inputs`, each row of `x` is quantised too, if the weight is int8. `decodes` is
    that of `int4.project`.
    """
    if len(weight) == 4:
        return int4.project(x, int4.Int4(*weight), decodes)
    if len(weight) == 3:
        return x @ _from_symmetric_int4(*weight).cast(x.dtype).T
    matrix, *scales = weight
    if scales and rounds_inputs and not x.requires_grad:  # Rounding would stop the gradient.
        codes, units = _to_int8(x)
        y = codes.matmul(matrix.T, dtype=dtypes.int32).float() * units.unsqueeze(-1)
        return (y * scales[0]).cast(x.dtype)
    y = x @ matrix.cast(x.dtype).T
    return y * scales[0].cast(x.dtype) if scales else y


def rows(weight: Weight, ids: Tensor) -> Tensor:
    """An embedding lookup, in float32. A table is never in int4."""
    picked, *row_scales = (part[ids] for part in weight)
    return picked.float() * row_scales[0].unsqueeze(-1) if row_scales else picked.float()
