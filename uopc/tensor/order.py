"""Scans and sorting, along one axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from uopc.dtype import dtypes, integer_type
from uopc.errors import ShapeError
from uopc.ir import graph
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, upper
from uopc.tensor.arguments import axis_of, either_spelling, fixed, integer
from uopc.tensor.cast import float_type
from uopc.tensor.primitives import position_type, positions
from uopc.tensor.reduce import Reduce, sum_type

_FUSED_STAGES = 2  # Each one more halves the passes over memory but doubles the loads.


def _sort_key(x: UOp) -> UOp:
    """Signed integers in the order of `x`, with the zeros equal and NaN last."""
    signed = integer_type(max(x.dtype.itemsize, 4))
    if x.dtype.is_float:
        bits = x.cast(dtypes.float32 if x.dtype.itemsize == 2 else x.dtype).bitcast(signed)
        return x.ne(x).where(signed.max, (bits < 0).where(-(bits & signed.max), bits))
    return x.cast(signed) ^ signed.min if x.dtype.max > signed.max else x.cast(signed)


def _partner_masks(size: int) -> Iterator[int]:
    """The stages of a bitonic network: each pairs place i with place `i ^ mask`.

    In this form the smaller always goes first, so a missing partner needs no padding.
    """
    for level in range(max(size - 1, 0).bit_length()):
        yield (2 << level) - 1
        yield from (1 << lower for lower in reversed(range(level)))


def _sorting_order(x: UOp, axis: int, size: int, descending: bool) -> UOp:
    """The places of the elements in sorted order. Ties go by place, so it is stable."""
    key = ~_sort_key(x) if descending else _sort_key(x)
    place = positions(x.shape, axis).cast(position_type(size))
    fields = [key, place]
    if key.dtype is place.dtype is dtypes.int32:  # One word to move and to compare.
        fields = [key.cast(dtypes.int64) << 32 | place.cast(dtypes.int64)]
    for mask in _partner_masks(size):
        partner = place ^ graph.scalar(mask, place.dtype)
        fields = [graph.contiguous(field) for field in fields]
        theirs = [graph.gather(field, partner, axis) for field in fields]
        is_less = fields[-1] < theirs[-1]
        if len(fields) > 1:
            is_less = fields[0].eq(theirs[0]).where(is_less, fields[0] < theirs[0])
        swap = (partner < size) & is_less.eq(partner < place)
        fields = [swap.where(new, old) for new, old in zip(theirs, fields, strict=True)]
    return fields[-1].cast(place.dtype)


def _sorted_values(x: UOp, axis: int, descending: bool) -> UOp:
    """A network of its own: without the places, it moves half as much and needs no selection."""
    size, signed = upper(x.shape[axis]), integer_type(max(x.dtype.itemsize, 4))
    wide = dtypes.float32 if x.dtype.itemsize == 2 else x.dtype
    flip = (signed.min if x.dtype.max > signed.max else 0) ^ -descending

    def mirrored(bits: UOp) -> UOp:
        return (bits < 0).where(bits ^ signed.max, bits)

    if x.dtype.is_float:
        key = x.ne(x).where(signed.max, mirrored(x.cast(wide).bitcast(signed))) ^ -descending
    else:
        key = x.cast(signed) ^ flip
    along = tuple([size if other == axis else 1 for other in range(len(x.shape))])
    place = positions(along, axis).cast(position_type(size))
    for stage, mask in enumerate(_partner_masks(size)):
        # The first stage goes alone: it also brings the sorted axis outermost.
        key = key if stage and (stage - 1) % _FUSED_STAGES else graph.contiguous(key)
        partner = place ^ graph.scalar(mask, place.dtype)
        partner = (partner < size).where(partner, place)
        theirs = graph.gather(key, graph.expand(partner, x.shape), axis)
        is_second = graph.expand(partner < place, x.shape)
        key = is_second.where(key.alu(Ops.MAX, theirs), key.alu(Ops.MIN, theirs))
    if x.dtype.is_float:
        return mirrored(key ^ -descending).bitcast(wide).cast(x.dtype)
    return (key ^ flip).cast(x.dtype)


class Order(Reduce):
    __slots__ = ()

    def _along(self, op: str, axis: int, function: Callable[[Self, int], Self]) -> Self:
        """`function(self, axis)`, for which a 0-d tensor is a vector of one element."""
        axis = axis_of(op, axis, self.shape)
        return function(self, axis) if self.shape else function(self._reshape([1]), 0)._reshape(())

    @either_spelling
    def cumsum(self, axis: int = 0) -> Self:
        """The running sums. Bools and narrow integers give 32-bit integers."""
        wide = self._cast(sum_type(self.dtype))
        return wide._along("cumsum", axis, lambda x, along: x._scan(Ops.ADD, along))

    @either_spelling
    def cumprod(self, axis: int) -> Self:
        """The running products."""
        return self._along("cumprod", axis, lambda x, along: x._scan(Ops.MUL, along))

    def _running(self, name: str, op: Ops, axis: int) -> tuple[Self, Self]:
        return (
            self._along(name, axis, lambda x, along: x._scan(op, along)),
            self._along(name, axis, lambda x, along: x._latest_match(x._scan(op, along), along)),
        )

    @either_spelling
    def cummax(self, axis: int = 0) -> tuple[Self, Self]:
        """The running maxima, and the latest place at which each occurs."""
        return self._running("cummax", Ops.MAX, axis)

    @either_spelling
    def cummin(self, axis: int = 0) -> tuple[Self, Self]:
        """The running minima, and the latest place at which each occurs."""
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

        return self._floated()._along("logcumsumexp", axis, running)._cast(float_type(self.dtype))

    def _order(self, op: str, dim: int, descending: bool) -> Self:
        def order(x: Self, axis: int) -> Self:
            (size,) = fixed(op, [x.shape[axis]])
            return x._apply(lambda value: _sorting_order(value, axis, size, descending), None)

        return self._along(op, dim, order)

    @either_spelling
    def argsort(self, dim: int = -1, descending: bool = False) -> Self:
        """The places of the values in sorted order. It is stable, and NaN is the largest."""
        return self._order("argsort", dim, descending)

    @either_spelling
    def sort(self, dim: int = -1, descending: bool = False) -> tuple[Self, Self]:
        """The sorted values and their old places. It is stable, and NaN is the largest."""
        order = self._order("sort", dim, descending)
        if not self.shape:
            return self._copy(), order
        axis = dim % self.ndim

        def rule(grad: Self, _: Self, x: Self, order: Self) -> list[Self | None]:
            zeros = grad._wrap(graph.expand(grad.uop.const_like(0), x.shape))
            return [zeros._scatter(grad, order, axis), None]

        return self._apply(lambda x, _: _sorted_values(x, axis, descending), rule, order), order

    @either_spelling
    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Self, Self]:
        """The `k` largest or smallest values and their places, always in sorted order."""
        axis, k = axis_of("topk", dim, self.shape), integer("topk", "k", k)
        (size,) = fixed("topk", [(self.shape or (1,))[axis]])
        if not 0 <= k <= size:
            raise ShapeError(f"topk: expected k from 0 to {size} for {self.shape}, got {k}")
        if not self.shape:
            return self.sort()
        order = self._order("topk", axis, largest)._narrow(axis, 0, k)
        return self._gather(order, axis), order
