"""Sequences, which are lists, and optionals, which are None or what they hold."""

from __future__ import annotations

import numpy as np

from uopc.onnx.ops.shapes import axis_in
from uopc.onnx.registry import op
from uopc.onnx.values import AnyValue, Host, as_tensor
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed


def _items(sequence: AnyValue) -> list[AnyValue]:
    if not isinstance(sequence, list):
        raise TypeError("expected a sequence")
    return sequence


def _index(position: int, items: list[AnyValue], allow_end: bool = False) -> int:
    if not -len(items) <= position < len(items) + allow_end:
        raise IndexError(f"position {position} is out of range for a sequence of {len(items)}")
    return position + len(items) if position < 0 else position


@op("SequenceEmpty", 11, symbolic=True)
def sequence_empty(*, dtype: int = 1) -> AnyValue:
    return []


@op("SequenceConstruct", 11, symbolic=True)
def sequence_construct(*items: AnyValue) -> AnyValue:
    return list(items)


@op("SequenceLength", 11, symbolic=True)
def sequence_length(sequence: AnyValue) -> AnyValue:
    return np.array(len(_items(sequence)), np.int64)


@op("SequenceAt", 11, symbolic=True)
def sequence_at(sequence: AnyValue, position: int) -> AnyValue:
    return sequence[_index(position, _items(sequence))]


@op("SequenceInsert", 11, symbolic=True)
def sequence_insert(sequence: AnyValue, item: AnyValue, position: int | None = None) -> AnyValue:
    items = _items(sequence)
    index = len(items) if position is None else _index(position, items, allow_end=True)
    return [*items[:index], item, *items[index:]]


@op("SequenceErase", 11, symbolic=True)
def sequence_erase(sequence: AnyValue, position: int = -1) -> AnyValue:
    index = _index(position, _items(sequence))
    return sequence[:index] + sequence[index + 1 :]


@op("ConcatFromSequence", 11, symbolic=True)
def concat_from_sequence(sequence: AnyValue, *, axis: int, new_axis: int = 0) -> Tensor:
    if not (parts := [*map(as_tensor, _items(sequence))]):
        raise ValueError("the sequence is empty")
    return Tensor.stack(*parts, dim=axis) if new_axis else Tensor.cat(*parts, dim=axis)


@op("SplitToSequence", 11, symbolic=True)
def split_to_sequence(
    x: Tensor, split: Host | None = None, *, axis: int = 0, keepdims: int = 1
) -> AnyValue:
    axis = axis_in(axis, x.ndim)
    if split is None or not split.ndim:
        size = 1 if split is None else int(split)
        parts = x.split(size, axis) if fixed("SplitToSequence", [x.shape[axis]])[0] else ()
        return [part.squeeze(axis) if split is None and not keepdims else part for part in parts]
    return list(x.split(split.tolist(), axis))


@op("Optional", 15, symbolic=True)
def optional(value: AnyValue = None, *, type: int = 0) -> AnyValue:
    return value


@op("OptionalHasElement", 15, symbolic=True)
def optional_has_element(value: AnyValue = None) -> AnyValue:
    return np.array(value is not None)


@op("OptionalGetElement", 15, symbolic=True)
def optional_get_element(value: AnyValue = None) -> AnyValue:
    if value is None:
        raise ValueError("the optional is empty")
    return value
