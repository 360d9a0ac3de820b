"""Scans: running sums, products and extrema along one axis."""

from __future__ import annotations

import functools
from typing import Self

import numpy as np

from uopc.dtype import Number
from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, upper
from uopc.tensor.along_axis import narrow, positions
from uopc.tensor.arguments import axis_of, either_spelling, replace_axis
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.promotion import float_type, sum_type

_CHUNK = 8  # Iterations of a recurrence to unroll. Each level of chunks costs a kernel or two.


def _linear_recurrence(terms: UOp, factors: UOp, axis: int) -> UOp:
    """`y[i] = terms[i] + factors[i] * y[i - 1]`, from `y[0] = terms[0]`, in linear work.

    The iterations of a chunk compose into a single one of the same form. So the values at the ends
    of the chunks are a shorter recurrence, and each chunk starts from the end of the one before.
    """
    shape, size = terms.shape, upper(terms.shape[axis])
    if not isinstance(shape[axis], int):  # Pad to the bound: that changes no earlier element.
        longest = dag.expand(terms.const_like(0), replace_axis(shape, axis, size))
        used = dag.slice_(dag.hole(longest.shape, terms.dtype), [0] * len(shape), shape)
        terms, factors = (dag.update(longest, x, used) for x in (terms, factors))
        return dag.apply_view(used, _linear_recurrence(terms, factors, axis))
    if size <= 1:
        return terms
    width = min(size, _CHUNK)
    count = -(-size // width)
    padded = replace_axis(shape, axis, count * width)
    chunks = replace_axis(shape, axis, count, width)
    origin = [0] * len(shape)
    # An infinity in the first factor, which nothing precedes, must not spread as NaN.
    factors = _prepend_zero(narrow(factors, axis, 1, size - 1), axis)
    terms, factors = (dag.pad(dag.contiguous(x), origin, padded) for x in (terms, factors))
    terms, factors = dag.reshape(terms, chunks), dag.reshape(factors, chunks)
    unrolled = [[narrow(x, axis + 1, i, 1) for x in (terms, factors)] for i in range(width)]
    carried = terms.const_like(0)
    if count > 1:
        end, gain = unrolled[0]
        for term, factor in unrolled[1:]:
            end, gain = term + factor * end, factor * gain
        ends = dag.contiguous(_linear_recurrence(end, gain, axis))
        carried = dag.expand(_prepend_zero(narrow(ends, axis, 0, count - 1), axis), chunks)
    index = positions(chunks, axis + 1)
    for i, (term, factor) in enumerate(unrolled):
        advanced = dag.expand(term, chunks) + dag.expand(factor, chunks) * carried
        carried = (index < i).where(carried, advanced)
    return narrow(dag.reshape(dag.contiguous(carried), padded), axis, 0, size)


def _prepend_zero(x: UOp, axis: int) -> UOp:
    before = [int(other == axis) for other in range(len(x.shape))]
    return dag.pad(x, before, replace_axis(x.shape, axis, upper(x.shape[axis]) + 1))


class ScanOps(TensorBase):
    @either_spelling
    def cumsum(self, axis: int = 0) -> Self:
        """The running sums. Narrow integers get 32 bits, or 64 if need be."""
        terms = (self.shape or (1,))[axis_of("cumsum", axis, self.shape)]
        wide = self._cast(sum_type(self.dtype, terms))
        return wide._along_axis("cumsum", axis, lambda x, along: x._scan(Ops.ADD, along))

    @either_spelling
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
        shape = self.shape
        if not isinstance(size := shape[axis], int):  # A pad needs a fixed size.
            earlier = self._positions(axis)._alu(Ops.SUB, 1)
            is_first = earlier._alu(Ops.CMPLT, 0)
            moved = self._gather(earlier._alu(Ops.MAX, 0), axis)
            return is_first._alu(Ops.WHERE, self._const(fill), moved)
        if size <= 1:
            return self._filled(fill)
        before = [int(other == axis) for other in range(len(shape))]
        return self._narrow(axis, 0, size - 1)._pad(before, shape, fill)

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
