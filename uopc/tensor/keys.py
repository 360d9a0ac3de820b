"""Reads the key of `tensor[key]` as a view, and the arrays that then pick from that view."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from uopc.dtype import dtypes
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import graph, symbolic
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.tensor.arguments import at_most, dim_of, lower
from uopc.tensor.core import Core


class Pick(NamedTuple):
    """An array or tensor: integers for one axis of the view, or bools for as many as it has."""

    axis: int
    array: Any


class Key(NamedTuple):
    starts: list[Dim]
    sizes: Shape
    steps: list[int]
    shape: Shape  # Of the view: without the axes that integers fix, and with the new ones.
    picks: list[Pick]

    def move(self, x: UOp) -> UOp:
        return graph.reshape(graph.slice_(x, self.starts, self.sizes, self.steps), self.shape)


def is_mask(item: Any) -> bool:
    if isinstance(item, Core):
        return item.dtype is dtypes.bool
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _normalised(item: Any) -> Any:
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if isinstance(item, UOp):
        return dim_of("index", item)
    if isinstance(item, Core):
        if not item.dtype.is_float:
            return item
    elif isinstance(item, bool | np.bool_ | list | tuple | range | np.ndarray):
        array = np.asarray(item)
        if array.dtype.kind in "biu":
            return array
        if array.size == 0:
            return array.astype(np.int64)
    elif hasattr(item, "__index__"):
        return operator.index(item)
    raise IndexError(
        "index: expected integers, slices, None, an ellipsis, or arrays of integers or bools, "
        f"got {getattr(item, 'dtype', type(item).__name__)}"
    )


def _axes_taken(item: Any) -> int:
    return len(item.shape) if is_mask(item) else int(item is not None and item is not ...)


def _position(index: Dim, size: Dim, axis: int, shape: Shape) -> Dim:
    place = symbolic.as_dim(index + size) if upper(index) < 0 else index
    if lower(place) < 0 or not at_most(place + 1, size):
        verb = "is" if isinstance(index, int) and isinstance(size, int) else "may be"
        raise IndexError(f"index: {index} {verb} out of range for axis {axis} of {shape}")
    return graph.offset(place, upper(size) - 1) if isinstance(place, int) else place


def _range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, the count and the step."""
    if item.start is None and item.stop is None and item.step is None:
        return 0, size, 1
    if not isinstance(size, int) or any(isinstance(end, UOp) for end in (item.start, item.stop)):
        return _symbolic_range(item, size)
    if item.step is not None and operator.index(item.step) == 0:
        raise ArgumentError("index: the step of a slice cannot be 0")
    if not (places := range(size)[item]):
        return 0, 0, 1
    step = places.step if len(places) > 1 else 1
    span = abs(places[-1] - places[0])
    lowest = graph.offset(min(places[0], places[-1]), size - 1 - span)
    return lowest if step > 0 else lowest + span, len(places), step


def _symbolic_range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    def bound(end: Any, default: Dim) -> Dim:
        place = default if end is None else dim_of("index", end)
        if lower(place) < 0 <= upper(place):
            raise ShapeError(f"index: the bound {place} of a slice may be negative or not")
        place = place + size if upper(place) < 0 else place
        return symbolic.as_dim(symbolic.clamp(symbolic.as_uop(symbolic.as_dim(place)), 0, size))

    if (step := 1 if item.step is None else operator.index(item.step)) < 1:
        raise ShapeError(f"index: a slice that depends on a Variable cannot have the step {step}")
    start, stop = bound(item.start, 0), bound(item.stop, size)
    count = symbolic.floordiv(symbolic.add(symbolic.sub(stop, start), step - 1), step)
    return start, symbolic.as_dim(symbolic.clamp(count, 0, upper(size))), step


def parse(key: Any, shape: Shape) -> Key:
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("index: expected at most one ellipsis")
    if (taken := sum(map(_axes_taken, items))) > len(shape):
        raise IndexError(f"index: {taken} indices are too many for the shape {shape}")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - taken)
    ranges: list[tuple[Dim, Dim, int]] = []
    viewed: list[Dim] = []
    picks = []
    for item in items:
        axis = len(ranges)
        if item is None:
            viewed.append(1)
        elif isinstance(item, slice):
            ranges.append(_range(item, shape[axis]))
            viewed.append(ranges[-1][1])
        elif isinstance(item, int | UOp):
            ranges.append((_position(item, shape[axis], axis, shape), 1, 1))
        else:
            sizes = shape[axis : axis + _axes_taken(item)]
            if is_mask(item) and item.shape != sizes:
                raise IndexError(
                    f"index: a mask of shape {item.shape} does not match {shape} from axis {axis}"
                )
            picks.append(Pick(len(viewed), item))
            ranges += [(0, size, 1) for size in sizes]
            viewed += sizes or (1,)  # A 0-d mask picks from a new axis.
    starts, counts, steps = [r[0] for r in ranges], [r[1] for r in ranges], [r[2] for r in ranges]
    return Key(starts, tuple(counts), steps, tuple(viewed), picks)
