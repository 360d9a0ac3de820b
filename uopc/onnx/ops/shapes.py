"""Operators that move elements or work on shapes. Small host arrays stay on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from uopc.dtype import INDEX, dtypes
from uopc.graph.records import MAX_ELEMENTS
from uopc.ir import dag, symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, UOp, upper
from uopc.onnx import values
from uopc.onnx.registry import op
from uopc.onnx.values import AnyValue, Dims, HostDims, Ints, as_tensor, is_symbolic, sizes_array
from uopc.tensor import Tensor
from uopc.tensor.arguments import broadcast, replace_axis, shape_of
from uopc.tensor.sizes import at_most, fix_automatic, is_automatic, same_size, with_value


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def index_axis(x: Tensor, axis: int, index: Any) -> Tensor:
    return x[(slice(None),) * axis + (index,)]


def along_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Reshapes a vector so that it broadcasts along every axis but `axis`."""
    return vector.reshape(replace_axis((1,) * rank, axis, vector.shape[0]))


def _axes_in(axes: Sequence[int], rank: int) -> list[int]:
    if len(set(found := [axis_in(axis, rank) for axis in axes])) < len(axes):
        raise ValueError(f"an axis appears twice in {list(axes)}")
    return found


def _shape_of(x: AnyValue) -> Any:
    return (x if isinstance(x, np.ndarray) else as_tensor(x)).shape


def _fits_host(shape: Sequence[Any], *inputs: AnyValue) -> bool:
    are_host = all(isinstance(x, np.ndarray) for x in inputs)
    are_numbers = all(isinstance(size, int) for size in shape)
    return are_host and are_numbers and math.prod(shape) <= values.MAX_HOST_ELEMENTS


def _canonical(x: Any) -> AnyValue:
    """NumPy's result as a host array, which is of objects only if one is symbolic."""
    array = np.asarray(x)
    return sizes_array(array) if is_symbolic(array) else array


def _reshaped(x: AnyValue, shape: Sequence[Dim]) -> AnyValue:
    return (x if _fits_host(shape, x) else as_tensor(x)).reshape(shape)


def _is_one(size: Dim) -> bool:
    if isinstance(size, UOp) and size.low <= 1 <= size.high and not is_automatic(size):
        raise ValueError(f"the size {size} may or may not be 1")
    return same_size(size, 1)


@op("Constant", symbolic=True)
def constant(*, value: Any) -> AnyValue:
    return value


@op("Read", domain="uopc", symbolic=True)
def read(x: HostDims) -> AnyValue:
    """Reads a tensor on the host, for a shape or a branch. Unless it has sizes, the plan splits."""
    return x


@op("Identity", symbolic=True)
def identity(x: AnyValue = None) -> AnyValue:
    return x


@op("Shape", symbolic=True)
def shape(x: AnyValue, *, start: int = 0, end: int | None = None) -> AnyValue:
    return sizes_array(_shape_of(x)[start:end])


@op("Size", symbolic=True)
def size(x: AnyValue) -> AnyValue:
    return sizes_array([symbolic.product(_shape_of(x))], ())


@op("Reshape", symbolic=True)
def reshape(x: AnyValue, shape: Dims, *, allowzero: int = 0) -> AnyValue:
    old = _shape_of(x)
    if any(isinstance(size, UOp) and not at_most(int(not allowzero), size) for size in shape):
        raise ValueError(f"a symbolic size in {with_value(shape)} is not positive")
    if not all(at_most(-1, size) for size in shape) or (not allowzero and 0 in shape[len(old) :]):
        raise ValueError(f"cannot turn the shape {old} into {shape}")
    return _reshaped(x, [old[n] if s == 0 and not allowzero else s for n, s in enumerate(shape)])


@op("Flatten", symbolic=True)
def flatten(x: AnyValue, *, axis: int = 1) -> AnyValue:
    old = _shape_of(x)
    axis = axis if axis == len(old) else axis_in(axis, len(old))
    return _reshaped(x, [symbolic.product(old[:axis]), symbolic.product(old[axis:])])


@op("Squeeze", symbolic=True)
def squeeze(x: AnyValue, axes: Ints | None = None) -> AnyValue:
    old = _shape_of(x)
    gone = _axes_in(axes, len(old)) if axes else [n for n, s in enumerate(old) if _is_one(s)]
    if not all(same_size(old[axis], 1) for axis in gone):
        raise ValueError(f"cannot squeeze the axes {axes} of the shape {old}")
    return _reshaped(x, [size for axis, size in enumerate(old) if axis not in gone])


@op("Unsqueeze", symbolic=True)
def unsqueeze(x: AnyValue, axes: Ints) -> AnyValue:
    sizes = list(_shape_of(x))
    for axis in sorted(_axes_in(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


@op("Transpose", symbolic=True)
def transpose(x: AnyValue, *, perm: Sequence[int] | None = None) -> AnyValue:
    order = range(len(_shape_of(x)))[::-1] if perm is None else perm
    return x.transpose(order) if isinstance(x, np.ndarray) else x.permute(list(order))


@op("Expand", symbolic=True)
def expand(x: AnyValue, shape: Dims) -> AnyValue:
    if not all(at_most(0, size) for size in shape):
        raise ValueError(f"cannot expand to the shape {shape}")
    out: Any = broadcast("Expand", _shape_of(x), shape_of("Expand", shape))
    return np.broadcast_to(x, out) if _fits_host(out, x) else as_tensor(x).expand(out)


@op("ConstantOfShape", symbolic=True)
def constant_of_shape(shape: Dims, *, value: Any = None) -> AnyValue:
    return expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@op("Concat", symbolic=True)
def concat(first: AnyValue, *others: AnyValue, axis: int = 1) -> AnyValue:
    parts = [first, *others]
    axis = axis_in(axis, len(_shape_of(first)))
    count = sum(part.size for part in parts if isinstance(part, np.ndarray))
    if _fits_host([count], *parts):
        return _canonical(np.concatenate(parts, axis))
    return Tensor.cat(*map(as_tensor, parts), dim=axis)


@op("Gather", symbolic=True)
def gather(x: AnyValue, indices: AnyValue, *, axis: int = 0) -> AnyValue:
    old, picked = _shape_of(x), _shape_of(indices)
    axis = axis_in(axis, len(old))
    out = (*old[:axis], *picked, *old[axis + 1 :])
    if not isinstance(indices, np.ndarray) or is_symbolic(indices):
        return index_axis(as_tensor(x), axis, as_tensor(indices))
    if _fits_host(out, x):
        return _canonical(np.take(x, indices, axis))
    if indices.size == 1 and isinstance(old[axis], int):  # A view.
        return index_axis(as_tensor(x), axis, indices.item()).reshape(out)
    return index_axis(as_tensor(x), axis, indices)


def _slice_of(size: Dim, start: Dim, end: Dim, step: int) -> slice:
    """Going backwards from before the first element, ONNX takes that element and Python none."""
    reach = min(upper(size) + 1, MAX_ELEMENTS)  # Beyond either end, so clamping changes nothing.
    start, end = (n if isinstance(n, UOp) else min(max(n, -reach), reach) for n in (start, end))
    if step < 0:
        start = symbolic.maximum(start, -size)
    return slice(start, end, max(min(step, reach), -reach))


@op("Slice", symbolic=True)
def slice_(
    x: AnyValue, starts: Dims, ends: Dims, axes: Ints | None = None, steps: Ints | None = None
) -> AnyValue:
    old = _shape_of(x)
    axes = _axes_in(range(len(starts)) if axes is None else axes, len(old))
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ValueError(f"cannot slice axes {axes} from {starts} to {ends} in steps of {steps}")
    key = [slice(None)] * len(old)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        key[axis] = _slice_of(old[axis], start, end, step)
    if isinstance(x, np.ndarray) and UOp not in map(type, [*starts, *ends]):
        return _canonical(x[tuple(key)])
    return as_tensor(x)[tuple(key)]


def _as_size(value: AnyValue) -> UOp | None:
    """The symbolic size of which a tensor is a cast, if there is one."""
    if not isinstance(value, Tensor):
        return None
    source, steps = dag.peel(value.uop, {Ops.CAST, Ops.RESHAPE})
    is_exact = all(step.dtype.itemsize >= 4 for step in steps)
    return source if source.dtype is INDEX and not source.shape and is_exact else None


@op("Range", 11, symbolic=True)
def range_(start: HostDims, limit: AnyValue, delta: HostDims, *, stash_type: int = 1) -> AnyValue:
    dtype, first, step = values.type_of(start), start.item(), delta.item()
    fix_automatic("it is the step of a Range", step)
    size = _as_size(limit)
    if size is not None and dtype.is_float and first % 1 == step % 1 == 0:
        return Tensor.arange(int(first), size, int(step), dtype)
    stop = values.as_host_sizes(limit).item()
    if dtype.is_int:
        are_numbers = UOp not in map(type, (first, stop, step))
        if are_numbers and abs(stop - first) < values.MAX_HOST_ELEMENTS * abs(step):
            return np.array(range(first, stop, step), dtype.name)
        return Tensor.arange(first, stop, step, dtype)
    if not step or not math.isfinite(count := (stop - first) / step):
        raise ValueError(f"cannot count from {first} to {stop} in steps of {step}")
    counts = Tensor.arange(max(math.ceil(count), 0), dtype=dtypes.float64)
    return (counts * step + first).cast(dtype)


@op("Where", 9, symbolic=True)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(x, y)
