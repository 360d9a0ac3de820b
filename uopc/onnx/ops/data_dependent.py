"""Operators whose result's shape depends on data. The last two choose their indices on the host."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from uopc.onnx.ops.shapes import axis_in, index_axis
from uopc.onnx.registry import op, unless_among
from uopc.onnx.values import MAX_HOST_ELEMENTS, AnyValue, Host, as_numbers, as_tensor, is_traced
from uopc.tensor import Tensor


def _as_index(array: Host) -> AnyValue:
    array = np.ascontiguousarray(array, np.int64)
    return array if array.size <= MAX_HOST_ELEMENTS else as_tensor(array)


def _take(x: Tensor, axis: int | None, indices: Host | Tensor) -> Tensor:
    """As `numpy.take`: with no axis, it indexes the flattened tensor."""
    if axis is None:
        return x.reshape(x.numel())[indices]
    return index_axis(x, axis_in(axis, x.ndim), indices)


@op("NonZero", symbolic=True)
def non_zero(x: AnyValue) -> AnyValue:
    return x.nonzero().T.long() if is_traced(x) else _as_index(np.argwhere(as_numbers(x) != 0).T)


@op("Compress", symbolic=True)
def compress(x: Tensor, condition: AnyValue, *, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ValueError(f"expected a vector of conditions, got the shape {condition.shape}")
    if is_traced(condition):
        return _take(x, axis, condition.nonzero()[:, 0])
    return _take(x, axis, np.flatnonzero(as_numbers(condition)))


@op("Unique", refuses=unless_among(sorted=(0, 1)))
def unique(x: AnyValue, *, axis: int | None = None, sorted: int = 1) -> tuple[AnyValue, ...]:
    data = as_numbers(x)
    data = data if data.dtype.kind in "biuf" else data.astype(np.float32)
    along = None if axis is None else axis_in(axis, data.ndim)
    _, firsts, inverse, counts = np.unique(data, True, True, True, along)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    tables = firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    return _take(as_tensor(x), axis, firsts[order]), *map(_as_index, tables)


def _survivors(low: Host, high: Host, order: Host, most: int, threshold: float) -> Iterator[int]:
    """The boxes in `order` that no earlier survivor overlaps by more than `threshold`."""
    areas = (high - low).prod(1)
    while order.size and most > 0:
        best, order, most = order[0], order[1:], most - 1
        yield int(best)
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = sides.clip(0).prod(1)
        with np.errstate(all="ignore"):
            order = order[~(shared / (areas[best] + areas[order] - shared) > threshold)]


@op("NonMaxSuppression", refuses=unless_among(center_point_box=(0, 1)))
def non_max_suppression(
    boxes: Host, scores: Host, most: int = 0, iou_threshold: float = 0.0,
    score_threshold: float | None = None, *, center_point_box: int = 0,
) -> AnyValue:  # fmt: skip
    if scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"expected an iou_threshold from 0 to 1, got {iou_threshold}")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high, rows = np.minimum(first, second), np.maximum(first, second), []
    for batch, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[batch, label], kind="stable")
        if score_threshold is not None:
            order = order[scores[batch, label, order] > score_threshold]
        kept = _survivors(low[batch], high[batch], order, most, iou_threshold)
        rows += [(batch, label, box) for box in kept]
    return _as_index(np.reshape(rows, (-1, 3)))
