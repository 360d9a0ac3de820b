"""Which element of its source a movement reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir import symbolic as sym
from uopc.ir.dag import pad_offsets
from uopc.ir.ops import Ops
from uopc.ir.uop import Shape, UOp


class Point(NamedTuple):
    """An element of an array. Where `gate` is false it may lie outside, and is not needed."""

    at: tuple[UOp, ...]  # An index for each axis.
    gate: UOp = sym.TRUE

    @property
    def ranges(self) -> frozenset[UOp]:
        return self.gate.ranges.union(*[part.counters for part in self.at])

    def with_axes(self, axes: Sequence[int], indices: Sequence[UOp]) -> Point:
        changed = dict(zip(axes, indices, strict=True))
        return Point(tuple([changed.get(a, index) for a, index in enumerate(self.at)]), self.gate)


SCALAR = Point(())


def source_point(move: UOp, point: Point) -> tuple[Point, UOp]:
    """The point of the source, and the condition under which the result comes from it."""
    index, inside = list(point.at), sym.TRUE
    before = move.source.shape
    if move.op is Ops.RESHAPE:
        index = _reshape(index, move.shape, before)
    elif move.op is Ops.PERMUTE:
        index = [index[move.arg.order.index(axis)] for axis in range(len(index))]
    elif move.op is Ops.EXPAND:
        index = [sym.ZERO if size == 1 else i for i, size in zip(index, before, strict=True)]
        return _without_unrelated_conditions(Point(tuple(index), point.gate)), inside
    elif move.op is Ops.SLICE:
        starts = zip(move.src[1:], index, move.arg.steps, strict=True)
        index = [sym.add(sym.as_dim(start), sym.mul(i, step)) for start, i, step in starts]
    elif move.op is Ops.PAD:
        for axis, shift in enumerate(pad_offsets(move)):
            if shift != 0 or before[axis] != move.shape[axis]:
                index[axis] = sym.sub(index[axis], shift)
                inside = sym.conjoin(inside, *_within(index[axis], before[axis]))
    elif move.op is Ops.WINDOW:
        axis, step, dilation = move.arg
        index[axis] = sym.weighted_sum([(index[axis], step), (index.pop(), dilation)])
    else:  # UNWINDOW.
        axis, step, dilation = move.arg
        start = sym.sub(index[axis], sym.mul(index[-1], dilation))
        index[axis] = sym.floordiv(start, step)
        is_on_a_step = sym.equal(sym.mod(start, step), 0)
        inside = sym.conjoin(is_on_a_step, *_within(index[axis], before[axis]))
    return Point(tuple(index), sym.conjoin(point.gate, inside)), inside


def _within(index: UOp, size: int | UOp) -> tuple[UOp, UOp]:
    return sym.less(-1, index), sym.less(index, size)


def _without_unrelated_conditions(point: Point) -> Point:
    """After a broadcast, a gate on loops that no index reads would only prevent hoisting."""
    if point.gate is sym.TRUE:
        return point
    read = Point(point.at).ranges
    kept = [c for c in sym.conjuncts(point.gate) if not c.ranges or not read.isdisjoint(c.ranges)]
    return Point(point.at, sym.conjoin(*kept))


def _reshape(index: Sequence[UOp], shape: Shape, source: Shape) -> list[UOp]:
    """Flattens and unflattens the smallest groups of axes that it can, to avoid divisions."""
    result = [sym.ZERO] * len(source)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    source_axes = [axis for axis, size in enumerate(source) if size != 1]
    while axes and source_axes:
        prefixes = {
            sym.product(shape[a] for a in axes[:count]): count for count in range(len(axes), 0, -1)
        }
        count, source_count = len(axes), len(source_axes)
        for tried in range(1, source_count):
            if found := prefixes.get(sym.product(source[a] for a in source_axes[:tried])):
                count, source_count = found, tried
                break
        flat = index[axes[0]]
        for axis in axes[1:count]:
            flat = sym.add(sym.mul(flat, shape[axis]), index[axis])
        for axis in reversed(source_axes[1:source_count]):
            result[axis], flat = sym.mod(flat, source[axis]), sym.floordiv(flat, source[axis])
        result[source_axes[0]] = flat
        axes, source_axes = axes[count:], source_axes[source_count:]
    return result
