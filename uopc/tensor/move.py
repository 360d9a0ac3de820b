"""Movements that give views: writing to the result writes to the tensor that it came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from uopc.dtype import DType
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import graph, symbolic
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.tensor import layout, rearrange
from uopc.tensor.activation import Activation
from uopc.tensor.arguments import (
    Axes,
    at_most,
    axes_of,
    axis_of,
    check_stretches,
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

Sizes: TypeAlias = "Dim | Sequence[Dim | None] | None"

# Up to this many pieces of a split have constant starts, whose gradients fuse.
_FEW_PIECES = 4


def start_of(start: Dim, size: Dim, whole: Dim) -> Dim:
    """A user's start of `size` elements within `whole`, so that another compiles nothing."""
    if isinstance(start, int) and isinstance(size, int) and isinstance(whole, int):
        return graph.offset(start, whole - size) if size else 0
    return start


def _missing_size(known: Sequence[Dim], shape: Shape) -> Dim:
    """The size that gives `known` as many elements as `shape`, if there is one."""
    total, divisor = list(shape), 1
    for size in known:
        if isinstance(size, int):
            divisor *= size
        elif size in total:
            total.remove(size)
    return symbolic.as_dim(symbolic.product(total) // max(divisor, 1))


def _reshaped(op: str, shape: Shape, sizes: Sequence[Any]) -> Shape:
    """`sizes` with -1 and None filled in, for the elements of `shape`."""
    asked = tuple([
        shape[axis] if size is None and axis < len(shape) else dim_of(op, size)
        for axis, size in enumerate(sizes)
    ])  # fmt: skip
    target = asked
    if -1 in asked:
        known = [size for size in asked if size != -1]
        if len(known) < len(asked) - 1 or 0 in known:
            raise ShapeError(f"{op}: cannot work out the -1 in {asked} for the shape {shape}")
        target = resized(asked, asked.index(-1), _missing_size(known, shape))
    if symbolic.product(shape_of(op, target)) != symbolic.product(shape):
        raise ShapeError(f"{op}: cannot turn {shape} into {asked}: the element counts differ")
    return target


class Move(Activation):
    __slots__ = ()

    def _as_shape(self, shape: Shape) -> Self:
        """A view if the elements are spaced so that one is possible, else a copy."""
        if (this := self._local())._view is not None:
            view = this._base_and_view()[1]
            only_ones = [n for n in shape if n != 1] == [n for n in view.shape if n != 1]
            if not only_ones and layout.strides_of(graph.reshape(view, shape)) is None:
                return self._reshape(shape)
        return self._viewed(lambda x: graph.reshape(x, shape))

    def reshape(self, shape: Sizes, *args: Dim | None) -> Self:
        """The same elements in another shape: a view where the layout allows, else a copy.

        One size may be -1, to be worked out. None keeps the size at that place.
        """
        return self._as_shape(_reshaped("reshape", self.shape, unpacked("reshape", (shape, *args))))

    def view(self, shape: Sizes | DType, *args: Dim | None) -> Self:
        """The same as `reshape`, or as `bitcast` if it is given a dtype."""
        return self.bitcast(shape) if isinstance(shape, DType) else self.reshape(shape, *args)

    def expand(self, shape: Sizes, *args: Dim | None) -> Self:
        """A view that repeats axes of size 1 and adds leading axes. -1 or None keeps a size."""
        sizes = list(unpacked("expand", (shape, *args)))
        for place in range(1, min(len(sizes), self.ndim) + 1):
            if sizes[-place] is None or sizes[-place] == -1:
                sizes[-place] = self.shape[-place]
        target = shape_of("expand", sizes)
        check_stretches("expand", self.shape, target)
        return self._viewed(lambda x: graph.expand(x, target))

    def permute(self, order: int | Sequence[int], *args: int) -> Self:
        """A view whose axes are this tensor's, in `order`."""
        asked = unpacked("permute", (order, *args))
        if len(asked) != self.ndim:
            raise ShapeError(f"permute: expected an order of all axes of {self.shape}, got {asked}")
        axes = axes_of("permute", asked, self.shape)
        return self._viewed(lambda x: graph.permute(x, axes))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        """A view with two axes swapped."""
        first, second = (axis_of("transpose", axis, self.shape) for axis in (dim0, dim1))
        order = [{first: second, second: first}.get(axis, axis) for axis in range(self.ndim)]
        return self._viewed(lambda x: graph.permute(x, order))

    @property
    def T(self) -> Self:
        """A view with the first two axes swapped, if there are two."""
        return self.transpose(int(self.ndim > 1), 0)

    def shrink(self, arg: Sequence[tuple[Dim, Dim] | None]) -> Self:
        """A view of the `(start, stop)` range of each axis. None keeps the whole axis."""
        if not one_pair_per_axis(arg, self.ndim):
            raise ShapeError(f"shrink: expected a range for each axis of {self.shape}, got {arg}")
        starts, sizes = [], []
        for bounds, whole in zip(arg, self.shape, strict=True):
            start, stop = (dim_of("shrink", end) for end in bounds or (0, whole))
            if not (at_most(0, start) and at_most(start, stop) and at_most(stop, whole)):
                raise ShapeError(f"shrink: the ranges {arg} do not always lie within {self.shape}")
            sizes.append(symbolic.as_dim(stop - start))
            starts.append(start_of(start, sizes[-1], whole))
        return self._viewed(lambda x: graph.slice_(x, starts, tuple(sizes)))

    def shrink_to(self, shape: Sizes, *args: Dim | None) -> Self:
        """A view of the first elements of each axis. None keeps the whole axis."""
        sizes = unpacked("shrink_to", (shape, *args))
        return self.shrink([None if size is None else (0, size) for size in sizes])

    @either_spelling
    def squeeze(self, dim: Axes = None) -> Self:
        """A view without the axes of size 1, or without those among `dim`."""
        axes = axes_of("squeeze", dim, self.shape)
        kept = [size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes]
        return self._as_shape(tuple(kept))

    @either_spelling
    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of size 1 at `dim`."""
        axis = axis_of("unsqueeze", dim, self.shape, extra=1)
        return self._as_shape((*self.shape[:axis], 1, *self.shape[axis:]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """A reshape that merges the axes from `start_dim` to `end_dim`, both included."""
        shape = self.shape
        first, last = (axis_of("flatten", axis, shape) for axis in (start_dim, end_dim))
        if first > last:
            raise ShapeError(f"flatten: axis {start_dim} comes after axis {end_dim} in {shape}")
        merged = symbolic.product(shape[first : last + 1])
        return self._as_shape((*shape[:first], merged, *shape[last + 1 :]))

    @either_spelling
    def unflatten(self, dim: int, sizes: Sequence[Dim]) -> Self:
        """A view in which the axis `dim` is split into `sizes`, one of which may be -1."""
        axis = self._axis("unflatten", dim)
        parts = _reshaped("unflatten", self.shape[axis : axis + 1], sizes)
        return self._as_shape(resized(self.shape, axis, *parts))

    @either_spelling
    def unfold(self, dim: int, size: int, step: int) -> Self:
        """A view of windows, `step` apart along `dim`. A new last axis has each one's `size`."""
        axis, shape = axis_of("unfold", dim, self.shape), self.shape or (1,)
        size, step = integer("unfold", "size", size), integer("unfold", "step", step)
        if step < 1 or not 0 <= size <= fixed("unfold", [shape[axis]])[0]:
            raise ShapeError(
                f"unfold: expected a size from 0 to {shape[axis]} and a positive step "
                f"on axis {dim} of {self.shape}, got size {size} and step {step}"
            )
        if not self.shape:
            return self._as_shape(shape).shrink_to(size)
        step = min(step, upper(shape[axis]) + 1)  # Any longer step gives the same one window.
        return self._viewed(lambda x: graph.window(x, axis, size, step))

    def rearrange(self, formula: str, **sizes: Dim) -> Self:
        """Splits, reorders and merges axes by an einops formula, such as "b (h w) -> h b w"."""
        split, order, merged = rearrange.plan(formula, self.shape, sizes)
        return self.reshape(split).permute(order).reshape(merged)

    @either_spelling
    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of consecutive pieces along `dim`: of the listed sizes, or each of at most one."""
        axis = self._axis("split", dim)
        (whole,) = fixed("split", [self.shape[axis]])
        if isinstance(sizes, Sequence):
            lengths = [integer("split", "a size", size) for size in sizes]
        elif (most := integer("split", "a size", sizes)) > 0:
            lengths = [min(most, whole - start) for start in range(0, max(whole, 1), most)]
        else:
            lengths = [most]
        if sum(lengths) != whole or min(lengths, default=0) < 0:
            raise ShapeError(f"split: cannot cut axis {dim} of {self.shape} into sizes {sizes}")
        pieces, start = [], 0
        for length in lengths:
            place = start if len(lengths) <= _FEW_PIECES else start_of(start, length, whole)
            pieces.append(self._part(axis, place if length else 0, length))
            start += length
        return tuple(pieces)

    def _part(self, axis: int, start: Dim, size: Dim) -> Self:
        starts, shape = resized((0,) * self.ndim, axis, start), resized(self.shape, axis, size)
        return self._viewed(lambda x: graph.slice_(x, starts, shape))

    @either_spelling
    def chunk(self, chunks: int, dim: int = 0) -> list[Self]:
        """Views of at most `chunks` pieces along `dim`, of one size but for a shorter last one."""
        (whole,) = fixed("chunk", [self.shape[self._axis("chunk", dim)]])
        if integer("chunk", "chunks", chunks) < 1:
            raise ArgumentError(f"chunk: expected at least 1 chunk, got {chunks}")
        return list(self.split(-(-whole // chunks) if whole else [0] * chunks, dim))

    def meshgrid(self, *args: Self, indexing: str = "ij") -> tuple[Self, ...]:
        """Views of these vectors, each stretched over the grid of all of them.

        With `indexing="xy"` the first two axes are swapped.
        """
        one_of("meshgrid", "indexing", indexing, "ij", "xy")
        vectors: tuple[Self, ...] = unpacked("meshgrid", (self, *args))
        if any(vector.ndim > 1 for vector in vectors):
            raise ShapeError(f"meshgrid: expected vectors, got {[x.shape for x in vectors]}")
        grid, ones = [vector.numel() for vector in vectors], (1,) * len(vectors)
        views = [x.reshape(resized(ones, i, grid[i])).expand(grid) for i, x in enumerate(vectors)]
        return tuple([view.T for view in views] if indexing == "xy" else views)

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A view whose last axis is the diagonal of `dim1` and `dim2`, `offset` above the main."""
        pair = axes_of("diagonal", (dim1, dim2), self.shape)
        others = [axis for axis in range(self.ndim) if axis not in pair]
        rows, columns = fixed("diagonal", [self.shape[axis] for axis in pair])
        row, column = max(-integer("diagonal", "offset", offset), 0), max(offset, 0)
        count = max(min(rows - row, columns - column), 0)
        batch = tuple([self.shape[axis] for axis in others])
        starts = [0] * len(batch) + [row * columns + column if count else 0]

        def move(x: UOp) -> UOp:
            flat = graph.reshape(graph.permute(x, [*others, *pair]), (*batch, rows * columns))
            return graph.slice_(flat, starts, (*batch, count), [1] * len(batch) + [columns + 1])

        return self._viewed(move)
