"""Movements that give copies: padding, joining, repeating and the like."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from uopc.dtype import Number, convert
from uopc.errors import ArgumentError, DTypeError, ShapeError
from uopc.ir import graph, symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.tensor.arguments import (
    Axes,
    at_most,
    axes_of,
    axis_of,
    dim_of,
    either_spelling,
    fixed,
    integer,
    one_of,
    one_pair_per_axis,
    resized,
    shape_of,
    unpacked,
)
from uopc.tensor.cast import common_type
from uopc.tensor.move import Move, Sizes, start_of
from uopc.tensor.primitives import position_type, positions

Padding = Sequence[int] | Sequence[tuple[int, int] | None]


def _pairs(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """`(before, after)` for each axis."""
    items: list[Any] = list(padding) if isinstance(padding, Iterable) else [padding]
    if not any(item is None or isinstance(item, Sequence) for item in items):
        if len(items) % 2 or len(items) > 2 * rank:
            raise ShapeError(f"pad: expected up to {rank} pairs of amounts, got {padding}")
        pairs = list(zip(items[::2], items[1::2], strict=True))
        items = [None] * (rank - len(pairs)) + pairs[::-1]
    if not one_pair_per_axis(items, rank):
        raise ShapeError(f"pad: expected a pair or None for each of {rank} axes, got {padding}")
    return [
        (integer("pad", "an amount", before), integer("pad", "an amount", after))
        for before, after in (item or (0, 0) for item in items)
    ]


def _source_of(place: UOp, size: int, mode: str) -> UOp:
    """The element that fills `place`, which may lie off an axis of `size`."""
    if mode == "replicate":
        return place.alu(Ops.MAX, 0).alu(Ops.MIN, size - 1)
    if mode == "reflect":
        return size - 1 - (size - 1 - place.alu(Ops.ABS)).alu(Ops.ABS)
    return (place < 0).where(place + size, (place < size).where(place, place - size))


class Arrange(Move):
    __slots__ = ()

    @either_spelling
    def flip(self, axis: int | Sequence[int], *args: int) -> Self:
        """A copy with the given axes reversed."""
        return self._flip(axes_of("flip", unpacked("flip", (axis, *args)), self.shape))

    def pad(self, padding: Padding, mode: str = "constant", value: Number = 0.0) -> Self:
        """A copy with more elements at the ends of its axes. A negative amount crops.

        `padding` is `(before, after)` or None for each axis, or flat and from the last axis:
        `(left, right, top, bottom, ...)`. `mode` is "constant", which fills with `value`,
        "reflect", "replicate" or "circular".
        """
        one_of("pad", "mode", mode, "constant", "reflect", "replicate", "circular")
        pairs, x = _pairs(padding, self.ndim), self
        for axis, (before, after) in enumerate(pairs):
            if before == after == 0 or (mode == "constant" and min(before, after) >= 0):
                continue
            (size,) = fixed("pad", [self.shape[axis]])
            kept = size + min(before, 0) + min(after, 0)
            if (kept if mode in ("constant", "circular") else size + before + after) < 0:
                raise ShapeError(f"pad: {padding} crops more than there is of {self.shape}")
            if kept < size and mode in ("constant", "circular"):
                x = x._narrow(axis, max(-before, 0) if kept else 0, kept)
                before, after = pairs[axis] = max(before, 0), max(after, 0)
            if mode != "constant":
                x = x._extended(axis, before, after, mode)
        if mode != "constant":
            return x._copy()
        shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
        return x._surrounded([before for before, _ in pairs], shape_of("pad", shape), value)

    def _surrounded(self, before: Sequence[int], shape: Shape, value: Number) -> Self:
        """At the offsets `before` within `shape`, in a type that holds `value` too."""
        x, number = self, self._operand("pad", value)
        if not isinstance(number, int | float):
            raise DTypeError(f"pad: the value must be a number, got {type(value).__name__}")
        is_exact = x.dtype.is_float or (abs(number) < 2**64 and convert(number, x.dtype) == number)
        x = x if is_exact else x._cast(common_type([x, number]))
        fill = graph.scalar(number, x.dtype)
        pairs = zip(x.shape, shape, strict=True)
        if not any(UOp in (type(old), type(new)) for old, new in pairs if old != new):
            return x._pad(before, shape, fill)
        inside = graph.slice_(graph.hole(shape, x.dtype), before, x.shape)
        return x._wrap(graph.expand(fill, shape))._update(x, inside)

    def _extended(self, axis: int, before: int, after: int, mode: str) -> Self:
        size = upper(self.shape[axis])
        most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after) if size else 0)
        if max(before, after) > most:
            raise ShapeError(
                f"pad: {mode} can add at most {most} to each end of axis {axis} of {self.shape}, "
                f"got {before} and {after}"
            )
        count = size + before + after
        place = graph.iota(count).cast(position_type(2 * max(size, count))) - before
        return self._take(self._wrap(_source_of(place, size, mode)), axis)

    def _across(self, axis: int, index: Self) -> Self:
        """The vector `index` laid along `axis`, and stretched over this tensor's other axes."""
        (count,) = index.shape
        along = index._reshape(resized((1,) * self.ndim, axis, count))
        return along._expand(resized(self.shape, axis, count))

    def _take(self, index: Self, axis: int) -> Self:
        return self._gather(self._across(axis, index), axis)

    def pad_to(self, shape: Sizes, *args: Dim | None, value: Number = 0) -> Self:
        """A copy filled up to `shape` with `value` at the end of each axis. None keeps a size."""
        sizes = unpacked("pad_to", (shape, *args))
        pairs = zip(sizes, self.shape, strict=False)
        target = shape_of("pad_to", [old if new is None else new for new, old in pairs])
        if len(sizes) != self.ndim or not all(map(at_most, self.shape, target)):
            raise ShapeError(f"pad_to: the shape {self.shape} does not fit in {sizes}")
        return self._surrounded([0] * self.ndim, target, value)

    @either_spelling
    def roll(self, shifts: int | Sequence[int], dims: Axes = None) -> Self:
        """A copy shifted along `dims`, or as if flat. What leaves one end enters at the other."""
        if dims is None:
            return self._reshape([self.numel()]).roll(shifts, 0)._reshape(self.shape)
        amounts, axes = unpacked("roll", [shifts]), unpacked("roll", [dims])
        if len(amounts) != len(axes):
            raise ShapeError(f"roll: expected one shift per axis, got {shifts} for {dims}")
        x = self._copy()
        for amount, dim in zip(amounts, axes, strict=True):
            axis = self._axis("roll", dim)
            (size,) = fixed("roll", [self.shape[axis]])
            start = -integer("roll", "a shift", amount) % max(size, 1)
            twice = x.repeat(resized((1,) * self.ndim, axis, 2))
            x = twice._narrow(axis, graph.offset(start, size), size)
        return x

    def repeat(self, repeats: Sizes, *args: Dim) -> Self:
        """A copy tiled `repeats` times along each axis. Further counts add leading axes."""
        counts = shape_of("repeat", (repeats, *args))
        if len(counts) < self.ndim:
            raise ShapeError(
                f"repeat: expected a count for each axis of {self.shape}, got {counts}"
            )
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape, strict=True))
        spaced = self._reshape([n for _, size in pairs for n in (1, size)])
        tiles = spaced._expand(shape_of("repeat", [n for pair in pairs for n in pair]))
        return tiles._reshape([symbolic.product(pair) for pair in pairs])

    @either_spelling
    def repeat_interleave(self, repeats: int | Self, dim: int | None = None) -> Self:
        """A copy with each element along `dim`, or of the flat tensor, repeated in its place.

        `repeats` may be a tensor with a count for each, which is then computed at once.
        """
        x = self._reshape([self.numel()]) if dim is None else self
        axis = x._axis("repeat_interleave", dim or 0)
        size = x.shape[axis]
        if isinstance(repeats, Arrange):
            if not repeats.dtype.is_int:
                raise DTypeError(f"repeat_interleave: counts must be integers, got {repeats.dtype}")
            if repeats.shape not in ((), (1,), (size,)) or (counts := repeats.numpy()).min(
                initial=0
            ):
                raise ShapeError(f"repeat_interleave: expected 1 or {size} counts, none negative")
            places = np.arange(fixed("repeat_interleave", [size])[0]).repeat(counts.astype(int))
            return x._take(x._tensor("repeat_interleave", places), axis)
        if (count := integer("repeat_interleave", "repeats", repeats)) < 0:
            raise ArgumentError(f"repeat_interleave: repeats cannot be negative, got {count}")
        copies = shape_of("repeat_interleave", resized(x.shape, axis, size, count))
        spread = x._reshape(resized(x.shape, axis, size, 1))._expand(copies)
        return spread._reshape(resized(x.shape, axis, symbolic.product([size, count])))

    @staticmethod
    def _joined(op: str, arguments: Sequence[Any]) -> list[Any]:
        """The tensors of `f(a, b)` or `f([a, b])`, in their common type."""
        if not (tensors := unpacked(op, arguments)):
            raise ArgumentError(f"{op}: expected at least one tensor")
        for tensor in tensors:
            if not isinstance(tensor, Arrange):
                raise DTypeError(f"{op}: expected tensors, got {type(tensor).__name__}")
        dtype = common_type(tensors)
        return [tensor._cast(dtype) for tensor in tensors]

    @either_spelling
    def cat(self, *args: Self, dim: int = 0) -> Self:
        """These tensors joined along their axis `dim`. `Tensor.cat([a, b])` works too."""
        parts: list[Self] = Arrange._joined("cat", (self, *args))
        if not parts[0].shape:
            raise ShapeError("cat: 0-d tensors have no axis to join along: use stack")
        axis, shapes = parts[0]._axis("cat", dim), [part.shape for part in parts]
        if len({(len(shape), resized(shape, axis)) for shape in shapes}) > 1:
            raise ShapeError(f"cat: the shapes {shapes} may differ only on axis {dim}")
        sizes = [shape[axis] for shape in shapes]
        *offsets, whole = map(symbolic.as_dim, itertools.accumulate(sizes, initial=0))
        starts = [start_of(at, size, whole) for at, size in zip(offsets, sizes, strict=True)]

        def build(*values: UOp) -> UOp:
            result = graph.empty(resized(shapes[0], axis, whole), values[0].dtype)
            hole = graph.hole(result.shape, result.dtype)
            for start, value in zip(starts, values, strict=True):
                if value.shape[axis] != 0:
                    corner = resized((0,) * len(value.shape), axis, start)
                    result = graph.update(result, value, graph.slice_(hole, corner, value.shape))
            return result

        def rule(grad: Self, _: Self, *inputs: Self) -> list[Self | None]:
            return [
                None if x._node is None else grad._narrow(axis, start, x.shape[axis])
                for start, x in zip(starts, inputs, strict=True)
            ]

        return parts[0]._apply(build, rule, *parts[1:])

    @either_spelling
    def stack(self, *args: Self, dim: int = 0) -> Self:
        """These tensors, of one shape, along a new axis `dim`. `Tensor.stack([a, b])` works too."""
        parts: list[Self] = Arrange._joined("stack", (self, *args))
        shape = parts[0].shape
        if any(part.shape != shape for part in parts):
            raise ShapeError(f"stack: expected equal shapes, got {[part.shape for part in parts]}")
        axis = axis_of("stack", dim, shape, extra=1)
        first, *rest = (part._reshape((*shape[:axis], 1, *shape[axis:])) for part in parts)
        return first.cat(*rest, dim=axis)

    def diag(self) -> Self:
        """The square matrix with this vector on its diagonal, or a copy of a matrix's diagonal."""
        if self.ndim == 2:
            return self.diagonal()._copy()
        if self.ndim != 1:
            raise ShapeError(f"diag: expected a vector or a matrix, got the shape {self.shape}")
        square = self.shape * 2
        on_diagonal = self._wrap(positions(square, 0).eq(positions(square, 1)))
        return on_diagonal.where(self, self._const(0))

    def _triangle(self, op: str, diagonal: Dim, is_upper: bool) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"{op}: expected at least 2 axes, got the shape {self.shape}")
        matrix, edge = self.shape[-2:], dim_of(op, diagonal)
        if isinstance(edge, int) and abs(edge) > 1:
            rows, columns = map(upper, matrix)
            edge = graph.offset(min(max(edge, -rows), columns) + rows, rows + columns) - rows
        above = positions(matrix, 1) - positions(matrix, 0)
        return self._wrap(above >= edge if is_upper else above <= edge).where(self, self._const(0))

    def triu(self, diagonal: Dim = 0) -> Self:
        """A copy with zeros below the given diagonal of the last two axes."""
        return self._triangle("triu", diagonal, is_upper=True)

    def tril(self, diagonal: Dim = 0) -> Self:
        """A copy with zeros above the given diagonal of the last two axes."""
        return self._triangle("tril", diagonal, is_upper=False)
