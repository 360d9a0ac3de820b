"""Reading and writing `tensor[key]`.

By NumPy's rules: integers, slices, None and `...` become a view, which arrays and masks then index.
"""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Self

import numpy as np

from uopc.dtype import dtypes
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import dag, symbolic
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.tensor.along_axis import position_type
from uopc.tensor.arguments import broadcast, dim_of, fixed, replace_axis
from uopc.tensor.autograd.tape import mode
from uopc.tensor.interop.host import upload
from uopc.tensor.ops.base import T, TensorBase, TensorLike
from uopc.tensor.ops.data_dependent import true_coordinates
from uopc.tensor.size_proxy import unwrapped
from uopc.tensor.sizes import at_most, is_automatic, larger, same_shape, smaller, with_value


class _ArrayIndex(NamedTuple):
    """An advanced index: integers for one axis of the view, or a mask for as many as it has."""

    axis: int
    array: Any


def _is_mask(item: Any) -> bool:
    if isinstance(item, TensorBase):
        return item.dtype is dtypes.bool
    return isinstance(item, np.ndarray) and item.dtype.kind == "b"


def _normalised(item: Any) -> Any:
    if item is None or item is ... or type(item) is int or isinstance(item, slice):
        return item
    if isinstance(item := unwrapped(item), UOp):
        return dim_of("index", item)
    if isinstance(item, TensorBase):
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
    return len(item.shape) if _is_mask(item) else int(item is not None and item is not ...)


def _integer_index(index: Dim, size: Dim, axis: int, shape: Shape) -> Dim:
    position = index if at_most(0, index) else symbolic.as_dim(index + size)
    if not (at_most(0, position) and at_most(position + 1, size)):
        raise IndexError(
            f"index: {with_value(index)} is out of range for axis {axis} of {with_value(shape)}"
        )
    return dag.offset(position, symbolic.most(size) - 1) if isinstance(position, int) else position


def _slice_range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The start, the count and the step."""
    if item.start is None and item.stop is None and item.step is None:
        return 0, size, 1
    if item.step is not None and operator.index(item.step) == 0:
        raise ArgumentError("index: the step of a slice cannot be 0")
    if not isinstance(size, int) or any(type(unwrapped(n)) is UOp for n in (item.start, item.stop)):
        return _symbolic_slice_range(item, size)
    if not (indices := range(size)[item]):
        return 0, 0, 1
    step = indices.step if len(indices) > 1 else 1
    span = abs(indices[-1] - indices[0])
    lowest = dag.offset(min(indices[0], indices[-1]), size - 1 - span)
    return lowest if step > 0 else lowest + span, len(indices), step


def _symbolic_slice_range(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    step = 1 if item.step is None else operator.index(item.step)
    first, last = (0, size) if step > 0 else (-1, size - 1)  # As far as each end can go.

    def bound(end: Any, default: Dim) -> Dim:
        if end is None:
            return symbolic.as_dim(default)
        position = dim_of("index", end)
        position = position if at_most(0, position) else position + size
        return larger(smaller(position, last), first)

    if step > 0:
        start, stop = bound(item.start, first), bound(item.stop, last)
    else:
        start, stop = bound(item.start, last), bound(item.stop, first)
    span = stop - start if step > 0 else start - stop
    count = symbolic.as_uop(symbolic.as_dim((span + abs(step) - 1) // abs(step)))
    most = upper(size) if count.high > upper(size) and not is_automatic(count) else count
    return start, symbolic.maximum(symbolic.minimum(count, most), 0), step


def _parse_key(key: Any, shape: Shape) -> tuple[Callable[[UOp], UOp], list[_ArrayIndex]]:
    """The movement that gives the view, and the advanced indices into that view."""
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if len(ellipses) > 1:
        raise IndexError("index: expected at most one ellipsis")
    if (taken := sum(map(_axes_taken, items))) > len(shape):
        raise IndexError(f"index: {taken} indices are too many for the shape {shape}")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - taken)
    slices: list[tuple[Dim, Dim, int]] = []
    viewed: list[Dim] = []
    arrays = []
    for item in items:
        axis = len(slices)
        if item is None:
            viewed.append(1)
        elif isinstance(item, slice):
            start, count, step = _slice_range(item, shape[axis])
            slices.append((start, count, step))
            viewed.append(count)
        elif isinstance(item, int | UOp):
            slices.append((_integer_index(item, shape[axis], axis, shape), 1, 1))
        else:
            sizes = shape[axis : axis + _axes_taken(item)]
            if _is_mask(item) and not same_shape(item.shape, sizes):
                raise IndexError(
                    f"index: a mask of shape {item.shape} does not match {shape} from axis {axis}"
                )
            arrays.append(_ArrayIndex(len(viewed), item))
            slices += [(0, size, 1) for size in sizes]
            viewed += sizes or (1,)  # A 0-d mask indexes a new axis.
    starts, counts, steps = zip(*slices, strict=True) if slices else ((), (), ())
    return lambda x: dag.reshape(dag.slice_(x, starts, counts, steps), tuple(viewed)), arrays


def _is_one_number(value: TensorLike) -> bool:
    return not isinstance(value, list | tuple) and all(n == 1 for n in getattr(value, "shape", ()))


class _Gather(NamedTuple, Generic[T]):
    """Advanced indices, as one gather from a view whose indexed axes are merged."""

    order: list[int]  # The permutation that brings the indexed axes together.
    merged: T  # The view, permuted and merged.
    axis: int
    indices: T  # For `_gather` or `_scatter` on that axis.
    shape: Shape  # Of the result.


class IndexingOps(TensorBase):
    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, None and `...` give a view. Arrays of integers or bools give a copy."""
        move, arrays = _parse_key(key, self.shape)
        if not arrays:
            return self._viewed(move)
        gather = self._moved(move)._as_gather(arrays)
        return gather.merged._gather(gather.indices, gather.axis)._reshape(gather.shape)

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        """Writes `value`, broadcast and cast. Where an index repeats, the last write stays."""
        move, arrays = _parse_key(key, self.shape)
        view = self._viewed(move)
        if arrays:
            view._write(view._with_written(arrays, value))
        elif not view._is_same_view(value):
            view._write(view._value_to_write("setitem", value, view.shape))

    def _is_same_view(self, other: TensorLike) -> bool:
        """True for the assignment that ends `x[i] += y`, which has nothing left to do."""
        if not isinstance(other, TensorBase) or other._storage is not self._storage:
            return False
        if mode.recording and (other._detached or other._parent is not self._parent):
            return False  # The elements are the same, but their tape may not be.
        return other._base_and_view()[1] is self._base_and_view()[1]

    def _with_written(self, arrays: list[_ArrayIndex], value: TensorLike) -> Self:
        """A copy with `value` at the advanced indices `arrays`."""
        axis, mask = arrays[0]
        if len(arrays) == 1 and _is_mask(mask) and _is_one_number(value):
            # This is a `where`, so the mask need not be computed now to count its elements.
            flags = self._as_tensor("setitem", mask)._to(self.device)
            flags = flags._reshape(flags.shape + (1,) * (self.ndim - axis - flags.ndim))
            return flags.where(self._value_to_write("setitem", value, ()), self)
        order, merged, axis, indices, shape = self._as_gather(arrays)
        values = self._value_to_write("setitem", value, shape)._reshape(indices.shape)
        permuted = merged._scatter(values, indices, axis)._reshape([self.shape[i] for i in order])
        return permuted._permute(dag.inverse_order(order))

    def _as_gather(self, arrays: list[_ArrayIndex]) -> _Gather[Self]:
        by_axis: dict[int, Any] = {}
        for axis, array in arrays:
            if _is_mask(array) and isinstance(array, TensorBase) and mode.trace is not None:
                by_axis.update(enumerate(true_coordinates(array), axis))
            elif _is_mask(array):
                by_axis.update(enumerate(np.atleast_1d(np.asarray(array)).nonzero(), axis))
            else:
                by_axis[axis] = array
        try:
            together = broadcast("index", *[array.shape for array in by_axis.values()])
        except ShapeError as error:
            raise IndexError(str(error)) from None
        axes = list(by_axis)
        sizes = [self.shape[axis] for axis in axes]
        merged_size, count = symbolic.product(sizes), symbolic.product(together)
        flat = None
        for size, array in zip(sizes, by_axis.values(), strict=True):
            indices = self._checked_indices(array, size)._cast(position_type(merged_size))
            flat = indices if flat is None else flat * flat._size(size) + indices
        assert flat is not None
        # The new axes replace the indexed ones if those are neighbours, and otherwise come first.
        # A 0-d index, like an integer, does not affect that.
        others = [axis for axis in range(self.ndim) if axis not in by_axis]
        gaps = {bisect.bisect(others, axis) for axis in axes if by_axis[axis].shape}
        at = gaps.pop() if len(gaps) == 1 else 0
        order, kept = others[:at] + axes + others[at:], [self.shape[axis] for axis in others]
        merged = self._permute(order)._reshape([*kept[:at], merged_size, *kept[at:]])
        index = merged._across(at, flat._reshape([count]))
        return _Gather(order, merged, at, index, replace_axis(merged.shape, at, *together))

    def _checked_indices(self, array: Any, size: Dim) -> Self:
        """Indices from 0 to `size - 1`. An array is checked now, a tensor when it is computed."""
        if isinstance(array, TensorBase):
            return self._as_tensor("index", array)._to(self.device)._checked_index("index", size)
        if array.size and (isinstance(size, int) or is_automatic(size)):
            for index in int(array.max()), int(array.min()):
                if not at_most(max(index + 1, -index), size):
                    length = with_value(size)
                    raise IndexError(f"index: {index} is out of range for an axis of size {length}")
        if not isinstance(size, int):
            return self._as_tensor("index", array.astype(np.int64))._checked_index("index", size)
        indices = array.astype(np.int64) % max(size, 1)
        return self._wrap(upload(indices, self.device, position_type(size)), owns_buffer=True)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a 0-d tensor has no length")
        return fixed("len", self.shape[:1])[0]

    def __iter__(self) -> Iterator[Self]:
        if not self.shape:
            raise TypeError("iter: cannot iterate over a 0-d tensor")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: TensorLike) -> bool:
        return bool(self.eq(value).any().item())
