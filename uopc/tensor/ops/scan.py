"""Scans: running sums, products and extrema along one axis."""

from __future__ import annotations

import functools
from typing import Self

import numpy as np

from uopc.dtype import Number
from uopc.ir import dag, symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.tensor.along_axis import narrow, positions
from uopc.tensor.arguments import axis_of, either_spelling, replace_axis
from uopc.tensor.mixed_precision import in_float32
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.promotion import float_type, sum_type
from uopc.tensor.sizes import bits_to_count

_CHUNK = 8  # Iterations of a recurrence to unroll. Each level of chunks costs a kernel or two.


def _linear_recurrence(terms: UOp, factors: UOp, axis: int, most: int = 0) -> UOp:
    """`y[i] = terms[i] + factors[i] * y[i - 1]`, from `y[0] = terms[0]`, in linear work.

    The iterations of a chunk compose into a single one of the same form. So the values at the ends
    of the chunks are a shorter recurrence, and each chunk starts from the end of the one before.
    `most` is a bound on the length, which decides the depth of that recursion.
    """
    shape, size = terms.shape, terms.shape[axis]
    if (most := most or (size if isinstance(size, int) else 1 << bits_to_count(size))) <= 1:
        return terms
    width = min(most, _CHUNK)
    count, most = symbolic.ceildiv(size, width), -(-most // width)
    padded = replace_axis(shape, axis, symbolic.as_dim(count * width))
    chunks = replace_axis(shape, axis, count, width)
    origin = [0] * len(shape)
    # An infinity in the first factor, which nothing precedes, must not spread as NaN.
    factors = (positions(shape, axis) < 1).where(0, factors)
    terms, factors = (dag.pad(dag.contiguous(x), origin, padded) for x in (terms, factors))
    terms, factors = dag.reshape(terms, chunks), dag.reshape(factors, chunks)
    unrolled = [[narrow(x, axis + 1, i, 1) for x in (terms, factors)] for i in range(width)]
    carried = terms.const_like(0)
    if most > 1:
        end, gain = unrolled[0]
        for term, factor in unrolled[1:]:
            end, gain = term + factor * end, factor * gain
        ends = dag.contiguous(_linear_recurrence(end, gain, axis, most))
        carried = dag.expand(dag.pad(ends, _one_step(ends, axis), ends.shape), chunks)
    index = positions(chunks, axis + 1)
    for i, (term, factor) in enumerate(unrolled):
        advanced = dag.expand(term, chunks) + dag.expand(factor, chunks) * carried
        carried = (index < i).where(carried, advanced)
    return narrow(dag.reshape(dag.contiguous(carried), padded), axis, 0, size)


def _one_step(x: UOp | TensorBase, axis: int) -> list[int]:
    """The offsets of a pad that shifts `x` along `axis`."""
    return [int(other == axis) for other in range(len(x.shape))]


class ScanOps(TensorBase):
    @either_spelling
    @in_float32
    def cumsum(self, axis: int = 0) -> Self:
        """The running sums. Narrow integers get 32 bits, or 64 if need be."""
        terms = (self.shape or (1,))[axis_of("cumsum", axis, self.shape)]
        wide = self._cast(sum_type(self.dtype, terms))
        return wide._along_axis("cumsum", axis, lambda x, along: x._scan(Ops.ADD, along))

    @either_spelling
    @in_float32
    def cumprod(self, axis: int) -> Self:
        """The running products."""
        return self._along_axis("cumprod", axis, lambda x, along: x._scan(Ops.MUL, along))

    def _running(self, name: str, op: Ops, axis: int) -> tuple[Self, Self]:
        values = self._along_axis(name, axis, lambda x, i: x._scan(op, i))
        return values, self._along_axis(name, axis, lambda x, i: x._latest_match(x._scan(op, i), i))

    @either_spelling
    def cummax(self, axis: int = 0) -> tuple[Self, Self]:
        """The running maxima, and the latest index at which each occurs."""
        return self._running("cummax", Ops.MAX, axis)

    @either_spelling
    def cummin(self, axis: int = 0) -> tuple[Self, Self]:
        """The running minima, and the latest index at which each occurs."""
        return self._running("cummin", Ops.MIN, axis)

    @either_spelling
    @in_float32
    def logcumsumexp(self, axis: int = 0) -> Self:
        """`log(cumsum(exp(self)))`, without overflow or underflow."""

        def running(x: Self, along: int) -> Self:
            # Each partial sum is kept relative to the largest term in it.
            limit = float(np.finfo(x.dtype.name).max)
            peak = x._frozen()._scan(Ops.MAX, along)._alu(Ops.MAX, -limit)._alu(Ops.MIN, limit)
            decay = (peak._shifted(along, -limit) - peak).exp()
            return (x - peak).exp()._recur(decay, along).log() + peak

        result = self._to_float()._along_axis("logcumsumexp", axis, running)
        return result._cast(float_type(self.dtype))

    def _shifted(self, axis: int, fill: Number) -> Self:
        """Each element moved one index up along `axis`, with `fill` at index 0."""
        earlier = self._narrow(axis, 0, symbolic.maximum(self.shape[axis] - 1, 0))
        return earlier._pad(_one_step(self, axis), self.shape, fill)

    def _latest_match(self, running: Self, axis: int) -> Self:
        """The index that each element of a `running` maximum or minimum came from."""
        index = self._positions(axis)
        return self._matches(running)._alu(Ops.WHERE, index, index._const(0))._scan(Ops.MAX, axis)

    def _recur(self, factors: Self, axis: int) -> Self:
        """`y[i] = self[i] + factors[i] * y[i - 1]`."""

        def rule(grad: Self, out: Self, _: Self, factor: Self) -> list[Self]:
            by_term = grad._recur_backwards(factor, axis)
            return [by_term, by_term._alu(Ops.MUL, out._shifted(axis, 0))]

        return self._apply(functools.partial(_linear_recurrence, axis=axis), rule, factors)

    def _recur_backwards(self, factors: Self, axis: int) -> Self:
        """The transpose of `_recur`: `y[i] = self[i] + factors[i + 1] * y[i + 1]`."""
        later = factors._flip([axis])._shifted(axis, 0)
        return self._flip([axis])._recur(later, axis)._flip([axis])
