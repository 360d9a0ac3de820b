"""Operators that run other graphs. The last `captured` inputs are the outer values they read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from uopc.errors import JitError
from uopc.graph import OpContext
from uopc.onnx.elements import dtype_of
from uopc.onnx.ops.shapes import axis_in
from uopc.onnx.registry import op
from uopc.onnx.values import AnyValue, as_tensor, only_item
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit import splittable_jit
from uopc.tensor.pytree import leaves_of

_MAX_UNROLLED = 32  # Iterations. A longer loop runs eagerly, and replays a plan for its body.


class _LoopBody:
    """A loop's body. `trips` is the trip count, if that is known."""

    def __init__(self, context: OpContext, graph: str, outer: list[AnyValue], trips: int | None):
        is_short = trips is not None and trips <= _MAX_UNROLLED
        if not is_short and mode.trace is not None:
            raise JitError("a long loop is not unrolled")
        self._call: Callable[..., list[AnyValue]] = lambda own: context.call(graph, own + outer)
        self._replay = None if is_short else splittable_jit(self._call)

    def __call__(self, inputs: list[AnyValue]) -> list[AnyValue]:
        if self._replay and all(isinstance(value, Tensor | np.ndarray) for value in inputs):
            try:
                return self._replay([*map(as_tensor, inputs)])
            except JitError:
                self._replay = None
        results = self._call(inputs)
        if tensors := [leaf for leaf in leaves_of(results) if isinstance(leaf, Tensor)]:
            Tensor.realize(*tensors)
        return results


def _stacked(rows: Sequence[AnyValue], element: int, axis: int = 0) -> Tensor:
    """With no rows the other sizes are unknown, so the result has the shape (0,)."""
    if not rows:
        return Tensor.zeros(0, dtype=dtype_of(element) if element else None)
    tensors = [*map(as_tensor, rows)]
    if len(tensors) > _MAX_UNROLLED * 4:  # One kernel cannot read any number of buffers.
        halves = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        return Tensor.cat(*[_stacked(half, element, axis).realize() for half in halves], dim=axis)
    return Tensor.stack(*tensors, dim=axis)


def _split_last(values: Sequence[AnyValue], count: int) -> tuple[list[AnyValue], list[AnyValue]]:
    return list(values[: len(values) - count]), list(values[len(values) - count :])


@op("If", symbolic=True, subgraphs=["then_branch", "else_branch"])
def if_(
    context: OpContext, condition: bool, *outer: AnyValue, then_branch: str, else_branch: str,
    captured: int,
) -> tuple[AnyValue, ...]:  # fmt: skip
    return tuple(context.call(then_branch if condition else else_branch, outer))


@op("Loop", symbolic=True, subgraphs=["body"])
def loop(
    context: OpContext, *inputs: AnyValue, body: str, captured: int, output_types: Sequence[int]
) -> tuple[AnyValue, ...]:
    own, outer = _split_last(inputs, captured)
    limit, condition, *state = [*own, None, None][: max(len(own), 2)]
    trips = None if limit is None else max(int(only_item(limit)), 0)
    run, rows = _LoopBody(context, body, outer, trips), []
    keep_going = condition is None or bool(only_item(condition))
    for iteration in itertools.count() if trips is None else range(trips):
        if not keep_going:
            break
        again, *results = run([np.array(iteration, np.int64), np.array(True), *state])
        keep_going = bool(only_item(again))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    kinds = enumerate(output_types[len(state) :])
    return *state, *[_stacked([row[n] for row in rows], kind) for n, kind in kinds]


@op("Scan", 9, symbolic=True, subgraphs=["body"])
def scan(
    context: OpContext, *inputs: AnyValue, body: str, num_scan_inputs: int, captured: int,
    output_types: Sequence[int], scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (), scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[AnyValue, ...]:  # fmt: skip
    own, outer = _split_last(inputs, captured)
    if not 0 < num_scan_inputs <= len(own):
        raise ValueError(f"it cannot scan {num_scan_inputs} of its {len(own)} inputs")
    state, scanned = _split_last(own, num_scan_inputs)
    for n, x in enumerate(map(as_tensor, scanned)):
        axis = axis_in(_item_or_zero(scan_input_axes, n), x.ndim)
        x = x.permute(axis, *[other for other in range(x.ndim) if other != axis])
        scanned[n] = x.flip(0) if _item_or_zero(scan_input_directions, n) else x
    if len(lengths := set(fixed("Scan", [x.shape[0] for x in scanned]))) > 1:
        raise ValueError(f"its inputs have the different lengths {sorted(lengths)}")
    run, rows = _LoopBody(context, body, outer, trips := lengths.pop()), []
    for iteration in range(trips):
        results = run([*state, *[x[iteration] for x in scanned]])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    columns = []
    for n, kind in enumerate(output_types[len(state) :]):
        ordered = rows[::-1] if _item_or_zero(scan_output_directions, n) else rows
        axis = _item_or_zero(scan_output_axes, n)
        columns.append(_stacked([row[n] for row in ordered], kind, axis))
    return *state, *columns


@op("Scan", 8, subgraphs=["body"])
def scan_in_batches(
    context: OpContext, *inputs: AnyValue, body: str, num_scan_inputs: int, captured: int,
    output_types: Sequence[int], directions: Sequence[int] = (),
) -> tuple[AnyValue, ...]:  # fmt: skip
    (lengths, *own), outer = _split_last(inputs, captured)
    if lengths is not None:
        raise ValueError("sequence_lens is not supported")
    results = [
        scan(
            context, *item, *outer, body=body, num_scan_inputs=num_scan_inputs, captured=captured,
            output_types=output_types, scan_input_directions=directions,
        )
        for item in zip(*map(as_tensor, own), strict=True)
    ]  # fmt: skip
    return tuple([_stacked([row[n] for row in results], k) for n, k in enumerate(output_types)])


@op("SequenceMap", 17, symbolic=True, subgraphs=["body"])
def sequence_map(
    context: OpContext, *inputs: AnyValue, body: str, captured: int
) -> tuple[AnyValue, ...]:
    own, outer = _split_last(inputs, captured)
    if len(lengths := {len(value) for value in own if isinstance(value, list)}) != 1:
        raise ValueError(f"expected sequences of one length, got {sorted(lengths)}")
    rows = [
        context.call(body, [*[x[n] if isinstance(x, list) else x for x in own], *outer])
        for n in range(lengths.pop())
    ]
    return tuple([[row[n] for row in rows] for n in range(len(context.node.outputs))])


def _item_or_zero(items: Sequence[int], n: int) -> int:
    return items[n] if n < len(items) else 0
