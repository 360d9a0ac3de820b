"""Where the elements of a view lie in its base."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from uopc.ir.graph import view_steps
from uopc.ir.ops import Ops
from uopc.ir.symbolic import evaluate
from uopc.ir.uop import Shape, UOp, upper

# Remembered, so that a long chain of views takes linear time to make.
_strides: WeakKeyDictionary[UOp, list[int] | None] = WeakKeyDictionary()


def row_major(shape: Shape) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * upper(shape[axis])
    return strides


def strides_of(view: UOp) -> list[int] | None:
    """The strides of a view in elements, or None if a reshape in it would have to copy."""
    steps = []
    while view.op is not Ops.HOLE and view not in _strides:
        steps.append(view)
        view = view.src[0]
    strides = row_major(view.shape) if view.op is Ops.HOLE else _strides[view]
    for step in reversed(steps):
        strides = _strides[step] = None if strides is None else _after(step, strides)
    return strides


def _after(step: UOp, strides: list[int]) -> list[int] | None:
    before = step.src[0].shape
    if step.op is Ops.PERMUTE:
        return [strides[axis] for axis in step.arg.order]
    if step.op is Ops.EXPAND:
        return [s * (old == new) for s, old, new in zip(strides, before, step.shape, strict=True)]
    if step.op is Ops.SLICE:
        return [stride * by for stride, by in zip(strides, step.arg.steps, strict=True)]
    if step.op is Ops.WINDOW:
        axis, by, dilation = step.arg
        return [*strides[:axis], strides[axis] * by, *strides[axis + 1 :], strides[axis] * dilation]
    return _reshaped(before, strides, step.shape) if step.op is Ops.RESHAPE else None


def _reshaped(before: Shape, strides: list[int], after: Shape) -> list[int] | None:
    if 0 in before:
        return row_major(after)
    runs: list[tuple[int, int]] = []  # The size and stride of each evenly spaced stretch.
    for size, stride in zip(map(upper, before), strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    result, left, stride = [], 1, 1
    for size in map(upper, reversed(after)):
        if left == 1 and runs:
            left, stride = runs.pop()
        if left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return result[::-1]


def is_dense(view: UOp) -> bool:
    """Whether the view is one unbroken stretch of its base, in order."""
    strides = strides_of(view)
    return strides is not None and all(
        size == 1 or stride == dense
        for size, stride, dense in zip(view.shape, strides, row_major(view.shape), strict=True)
    )


def offset_of(view: UOp) -> int:
    """The place of the first element of a view that has strides."""
    offset = 0
    for step in view_steps(view):
        if step.op is Ops.SLICE:
            strides = strides_of(step.src[0]) or []
            starts = map(evaluate, step.src[1:])
            offset += sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return offset


def overlaps(view: UOp) -> bool:
    """Whether two elements of the view may be one element of its base."""
    for step in view_steps(view):
        if step.op is Ops.EXPAND:
            return True
        if step.op is Ops.WINDOW and step.shape[step.arg.axis] != 1:
            reach = (upper(step.shape[-1]) - 1) * step.arg.dilation
            if reach >= step.arg.step:
                return True
    return False
