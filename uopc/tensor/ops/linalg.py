"""Matrix factorisations and orthogonalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from uopc.dtype import dtypes
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import dag
from uopc.tensor.arguments import fixed
from uopc.tensor.autograd.multi_output import record_multi_output
from uopc.tensor.autograd.tape import recording
from uopc.tensor.mixed_precision import autocast
from uopc.tensor.ops.base import T, TensorBase
from uopc.tensor.ops.promotion import float_type


def _matrix_sizes(op: str, x: T) -> tuple[int, int]:
    if x.ndim < 2:
        raise ShapeError(f"{op}: expected a matrix or a batch of them, got the shape {x.shape}")
    rows, columns = fixed(op, x.shape[-2:])
    return rows, columns


def _identities(like: T, size: int) -> T:
    identity = like.eye(size, dtype=like.dtype, device=like.device)
    return identity.expand((*like.shape[:-2], size, size))


def _realized(x: T) -> T:
    """Computed now and off the tape, so that every Jacobi round runs the same plan."""
    return x._wrap(dag.contiguous(x.uop)).realize()


def _rotate_pairs(vectors: T, length: int) -> T:
    """One Jacobi round: makes rows i and i + n/2 orthogonal in their first `length` elements."""
    top, bottom = vectors.chunk(2, -2)
    a, b = top[..., :length], bottom[..., :length]
    inner = (a * b).sum(-1, keepdim=True)
    gap = ((b * b).sum(-1, keepdim=True) - (a * a).sum(-1, keepdim=True)) / (2 * inner)
    tangent = inner.eq(0).where(0, (1 / (gap.abs() + (1 + gap * gap).sqrt())).copysign(gap))
    cosine = (1 + tangent * tangent).rsqrt()
    top, bottom = cosine * (top - tangent * bottom), cosine * (bottom + tangent * top)
    if top.shape[-2] == 1:
        return top.cat(bottom, dim=-2)
    # Pair the rows anew, as in a round-robin tournament: the first stays, and the others rotate.
    rotated = [bottom[..., :1, :], top[..., 1:-1, :], bottom[..., 1:, :], top[..., -1:, :]]
    return top[..., :1, :].cat(*rotated, dim=-2)


def _svd_gradient(grads: Sequence[T | None], results: Sequence[T], _: T) -> list[T]:
    """For a matrix with no more columns than rows."""
    (grad_u, grad_values, grad_vt), (u, values, vt) = grads, results
    count = values.shape[-1]
    u, row, column = u[..., :count], values.unsqueeze(-2), values.unsqueeze(-1)
    on_diagonal = u.eye(count, dtype=dtypes.bool, device=u.device)
    gaps = on_diagonal.where(1, row.square() - column.square())

    def rotation(overlap: T) -> T:
        """The gradient of rotating the vectors into each other. 0 / 0, at equal values, is 0."""
        skew = overlap - overlap.transpose(-1, -2)
        return skew / (skew.eq(0) & gaps.eq(0)).where(1, gaps)

    terms = []
    if grad_values is not None:
        terms.append(u * grad_values.unsqueeze(-2))
    if grad_vt is not None:
        terms.append(u @ (column * rotation(vt @ grad_vt.transpose(-1, -2))))
    if grad_u is not None:
        if grad_u.shape != u.shape:
            message = "svd: only the singular vectors that belong to a value have a gradient"
            grad_u = grad_u[..., :count]._check(grad_u[..., count:].ne(0), message)
        overlap = u.transpose(-1, -2) @ grad_u
        terms.append(u @ (rotation(overlap) * row))
        if u.shape[-2] != count:  # The part of the gradient outside the span of U.
            terms.append((grad_u - u @ overlap) / row)
    return [sum(terms[1:], terms[0]) @ vt]


class LinalgOps(TensorBase):
    @autocast(enabled=False)
    def qr(self) -> tuple[Self, Self]:
        """A square orthogonal Q and an upper triangular R whose product is this matrix."""
        rows, columns = _matrix_sizes("qr", self)
        dtype = float_type(self.dtype)
        r = self.double()  # Householder reflections turn [A | I] into [R | Q.T].
        augmented = r.cat(_identities(r, rows), dim=-1).contiguous()
        row_index = self.arange(rows, device=self.device).unsqueeze(-1)
        for k in range(min(rows - 1, columns)):
            column = augmented[..., k : k + 1]
            pivot, below = column[..., k : k + 1, :], (row_index > k).where(column, 0)
            tail = below.square().sum(-2, keepdim=True)
            is_done = tail.eq(0)
            head = pivot + is_done.where(1, pivot.square() + tail).sqrt().copysign(pivot)
            normal = row_index.eq(k).where(head, below)
            weight = is_done.where(0, 2 / (head.square() + tail))
            change = weight * normal * (normal.transpose(-1, -2) @ augmented)
            augmented = (augmented - change).contiguous()
        q, r = augmented[..., columns:].transpose(-1, -2), augmented[..., :columns].triu()
        return q.cast(dtype).clone(), r.cast(dtype)

    @autocast(enabled=False)
    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """U, the singular values in descending order, and V transposed.

        Vectors have gradients only if they belong to a singular value, and the values are distinct.
        """
        rows, columns = _matrix_sizes("svd", self)
        if rows < columns:
            v, values, u = self.transpose(-1, -2).svd(full_matrices)
            return u.transpose(-1, -2), values, v.transpose(-1, -2)
        dtype = float_type(self.dtype)
        with recording(False):
            x = self.double()
            v = x._right_singular_vectors(rows, columns)
            # The columns of x @ V are orthogonal. QR scales them, and completes the basis.
            u, r = (x @ v.transpose(-1, -2)).qr()
            diagonal = r.diagonal(0, -2, -1)
            v = (diagonal.unsqueeze(-1) < 0).where(-v, v)
            u = u if full_matrices else u[..., :columns]
            parts = [u, diagonal.abs(), v]
        u, values, v = record_multi_output(parts, [self.double()._read()], _svd_gradient)
        return u.cast(dtype), values.cast(dtype), v.cast(dtype)

    def _right_singular_vectors(self, rows: int, columns: int) -> Self:
        """As rows, in order of their singular values, by one-sided Jacobi rotations."""
        if columns < 2:
            return _identities(self, columns)
        even_count = columns + columns % 2
        augmented = self.transpose(-1, -2).cat(_identities(self, columns), dim=-1)
        augmented = _realized(augmented.pad((0, 0, 0, even_count - columns)))
        for _ in range((even_count - 1) * (6 + columns.bit_length())):
            augmented = _realized(_rotate_pairs(augmented, rows))
        # After whole tournaments, each row is back at its original index.
        scaled, vectors = augmented[..., :columns, :rows], augmented[..., :columns, rows:]
        order = scaled.square().sum(-1).argsort(-1, descending=True)
        return vectors.gather(-2, order.unsqueeze(-1).expand(vectors.shape))

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-7) -> Self:
        """Drives the singular values towards 1, by an odd polynomial with coefficients `params`."""
        rows, columns = _matrix_sizes("newton_schulz", self)
        if not params:
            raise ArgumentError("newton_schulz: expected at least one coefficient")
        x = self.transpose(-1, -2) if rows > columns else self  # The smaller Gram matrix.
        x = x / (x.square().sum((-2, -1), keepdim=True).sqrt() + eps)
        for _ in range(steps):
            gram = x @ x.transpose(-1, -2)
            series = None
            for coefficient in reversed(params[1:]):
                term = coefficient * gram
                series = term if series is None else term + series @ gram
            x = params[0] * x if series is None else params[0] * x + series @ x
        return x.transpose(-1, -2) if rows > columns else x
