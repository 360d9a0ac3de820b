"""Runs one graph under `jit`: as one plan, or as segments between the nodes that read values.

A node that reads a tensor's elements makes the trace fail. The graph is then split there: the
steps before and after it are traced apart, and the node itself runs eagerly on every run.

A graph in one segment may run with symbolic sizes, so that one plan serves a bucket of them
(`buckets.py`). Inputs are padded to the bucket's bounds, and outputs are cropped again. If an op
rejects a bound, bisection finds the greatest that it accepts, and the run is tried again.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from uopc import settings
from uopc.dtype import dtypes
from uopc.engine.counters import GlobalCounters
from uopc.errors import DTypeError, GraphError
from uopc.graph.buckets import BucketPolicy, Symbols
from uopc.graph.check import CheckedGraph
from uopc.graph.dims import resolve
from uopc.graph.interpreter import Interpreter, ReadsAValueError
from uopc.graph.shape_inference import infer_shapes
from uopc.ir.symbolic import evaluate, variable
from uopc.ir.uop import Shape, UOp, capacity
from uopc.tensor import Tensor
from uopc.tensor.jit import unguarded_jit
from uopc.tensor.pad_to_bound import with_equal_shape
from uopc.tensor.pytree import map_leaves


class CompiledGraph:
    def __init__(self, interp: Interpreter) -> None:
        self._interp, self._graph = interp, interp.graph  # Each run brings its own dims and dtype.
        self._buckets = BucketPolicy()
        self._splits: set[int] = set()  # The steps that read values.
        self._ones_checked: set[tuple[Any, ...]] = set()
        self._plans: dict[tuple[int, int], Callable[..., dict[str, Any]]] = {}
        steps, outputs = self._graph.steps, self._graph.outputs.values()
        self._end = len(steps)
        self._last_use = {name: n for n, (node, _) in enumerate(steps) for name in node.inputs}
        self._last_use |= dict.fromkeys(outputs, self._end)

    def run(self, interp: Interpreter, inputs: Sequence[Tensor], decided: list[str]) -> list[Any]:
        """Returns the outputs. Only the dimensions that the inputs `decided` may turn symbolic."""
        sizes = {name: size for name in decided if isinstance(size := interp.dims[name], int)}
        is_plain = not self._splits and all(isinstance(value, Tensor) for value in inputs)
        if sizes and is_plain and len(sizes) == len(decided):
            capacity_for = functools.partial(_capacity_for, interp, inputs)
            while symbols := self._buckets.symbols_for(sizes, capacity_for):
                # An op may reject a size of 1, as batch statistics do, which a symbol would hide.
                ones = [name for name, size in sizes.items() if size == 1]
                if ones and (key := (settings.current().training, *ones)) not in self._ones_checked:
                    infer_shapes(interp, inputs)
                    self._ones_checked.add(key)
                work, bound = GlobalCounters.global_ops, interp.with_dims(symbols)
                try:
                    padded = self._graph.inputs_by_name(_padded(bound, inputs))
                    results = self._run_segment(range(self._end), bound, padded)
                    outputs: list[Any] = map_leaves(_cropped, list(results.values()))
                except (GraphError, ReadsAValueError):
                    infer_shapes(interp, inputs)  # Raises if the actual sizes are wrong too.
                    self._buckets.limit(*_limit_for(interp, inputs, symbols))
                    continue
                self._buckets.note_run(sizes, GlobalCounters.global_ops - work)
                return outputs
        return self._run_segments(interp, inputs)

    def _run_segments(self, interp: Interpreter, inputs: Sequence[Tensor]) -> list[Tensor]:
        start, values = 0, self._graph.inputs_by_name(inputs)
        while True:
            stop = min((number for number in self._splits if number >= start), default=self._end)
            try:
                values = self._run_segment(range(start, stop), interp, values)
            except ReadsAValueError as error:
                self._splits.add(error.number)
                continue
            if stop == self._end:
                return list(values.values())
            start, values = stop + 1, interp.declared_params() | values
            interp.run_steps(values, range(stop, start))
            values = self._live_at(start, values)

    def _run_segment(
        self, steps: range, interp: Interpreter, values: dict[str, Any]
    ) -> dict[str, Any]:
        """Returns the values that are live after these steps, or after the last the outputs."""
        if not steps and steps.stop < self._end:
            return values
        if (key := (steps.start, steps.stop)) not in self._plans:
            self._plans[key] = unguarded_jit(functools.partial(self._trace, steps))
        return self._plans[key](values, interp.dims, interp.fixed, interp.default_dtype)

    def _trace(
        self, steps: range, given: dict[str, Any], dims: Any, fixed: Any, default_dtype: Any
    ) -> dict[str, Any]:
        interp = replace(self._interp, dims=dims, fixed=fixed, default_dtype=default_dtype)
        values = interp.declared_params() | given
        interp.run_steps(values, steps)
        if steps.stop < self._end:
            return self._live_at(steps.stop, values)
        return outputs_of(self._graph, values)

    def _live_at(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        params = {spec.name for spec in self._graph.params}
        live = [name for name in values if self._last_use.get(name, -1) >= step]
        return {name: values[name] for name in live if name not in params}


def _input_shapes(interp: Interpreter, inputs: Sequence[Tensor]) -> list[Shape]:
    """The shapes of the inputs, with each named size as `interp` has it."""
    shapes = []
    for spec, tensor in zip(interp.graph.inputs, inputs, strict=True):
        sizes = zip(spec.shape or tensor.shape, tensor.shape, strict=True)
        shape = [resolve(s, interp.dims) if isinstance(s, str) else n for s, n in sizes]
        shapes.append(tuple(shape))
    return shapes


def _padded(interp: Interpreter, inputs: Sequence[Tensor]) -> list[Tensor]:
    return list(map(with_equal_shape, inputs, _input_shapes(interp, inputs)))


def _cropped(x: Tensor | None) -> Tensor | None:
    return None if x is None else with_equal_shape(x, tuple(map(evaluate, x.shape)))


def _capacity_for(interp: Interpreter, inputs: Sequence[Tensor], symbols: Symbols) -> int:
    """The number of elements in the largest symbolic value, with every size at its bound."""
    interp = interp.with_dims(symbols)
    shapes = _input_shapes(interp, inputs)
    empties = [Tensor.empty(s, dtype=x.dtype) for s, x in zip(shapes, inputs, strict=True)]
    with contextlib.suppress(GraphError):  # The run itself will handle it.
        infer_shapes(replace(interp, on_shape=shapes.append), empties)
    return max(capacity(s) * any(isinstance(size, UOp) for size in s) for s in shapes)


def _limit_for(interp: Interpreter, inputs: Sequence[Tensor], symbols: Symbols) -> tuple[str, int]:
    """A dimension whose bound the graph rejects, and the greatest that it accepts, or 0.

    For example, a length that slices a table of positions may be at most the table's length.
    """

    def fails(name: str, bound: int) -> bool:
        trial = interp.with_dims({name: variable(name, 1, bound).bind(evaluate(symbols[name]))})
        try:
            infer_shapes(trial, _padded(trial, inputs))
        except GraphError:
            return True
        return False

    for name, symbol in symbols.items():
        if fails(name, symbol.high):
            bounds = range(max(evaluate(symbol), 2), symbol.high)
            if not bounds or fails(name, bounds[0]):
                return name, 0
            count = bisect.bisect(bounds, False, 1, key=functools.partial(fails, name))
            return name, bounds[count - 1]
    return next(iter(symbols)), 0


def outputs_of(graph: CheckedGraph, values: dict[str, Any]) -> dict[str, Tensor]:
    outputs = {}
    for name, value in graph.outputs.items():
        try:
            outputs[name] = own_tensor(values[value])
        except DTypeError as error:
            raise GraphError(f"graph {graph.name!r}, output {name!r}: {error}") from None
    return outputs


def own_tensor(value: Any) -> Any:
    """A result as tensors for the caller, which alias no parameter and no input."""
    if value is None or isinstance(value, list):
        return value and [*map(own_tensor, value)]
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":  # Some sizes are symbolic.
        sizes = [Tensor(size, dtype=dtypes.int64) for size in value.flat]
        return Tensor.stack(*sizes).reshape(value.shape)
    return value.clone() if isinstance(value, Tensor) else Tensor(value)
