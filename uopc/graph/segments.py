"""Runs one graph under `jit`: as one plan, or as segments between the nodes that read values.

A node that needs a tensor's elements on the host makes the trace fail. The graph is then split
there: the steps before and after it are traced apart, and the node itself always runs eagerly.

Sizes that change are left to `jit`. It is given the dimensions, and the small integer arrays that
pass between segments, as `SizeArgument`s, so that these turn symbolic along with the tensors' axes.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from uopc.dtype import dtypes
from uopc.errors import DTypeError, GraphError
from uopc.graph.check import CheckedGraph
from uopc.graph.dims import sizes_array
from uopc.graph.interpreter import Interpreter, ReadsAValueError
from uopc.ir.uop import Dim
from uopc.tensor import Tensor
from uopc.tensor.jit import splittable_jit
from uopc.tensor.jit.cache_key import SizeArgument

_MAX_SIZES = 8  # In an array that may be a shape.


@dataclass
class _Sizes:
    """An array of integers as a pytree."""

    shape: tuple[int, ...]
    items: list[Any]

    @staticmethod
    def of(value: Any, wrap: Callable[[Dim], Any] = lambda size: size) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        is_small = value.dtype == np.int64 and value.size <= _MAX_SIZES
        if is_small or value.dtype.kind == "O":
            return _Sizes(value.shape, [*map(wrap, value.ravel().tolist())])
        return value

    @staticmethod
    def restored(values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: sizes_array(x.items, x.shape) if isinstance(x, _Sizes) else x
            for name, x in values.items()
        }


class _SegmentJit(splittable_jit[..., dict[str, Any]]):
    varying: Collection[str] = ()  # The dimensions that are symbolic from the first run.
    inputs: Sequence[Any] = ()  # The graph's.
    name = ""

    def _name(self) -> str:
        return self.name

    def _declared_axes(self, args: Any, kwargs: Any) -> dict[tuple[int, int], str]:
        values, decided, *_ = args
        names = {(id(size), 0): name for name, size in decided.items() if name in self.varying}
        for spec in self.inputs:
            for axis, size in enumerate(spec.shape or ()):
                if size in self.varying and spec.name in values:
                    names[id(values[spec.name]), axis] = size
        return names


class CompiledGraph:
    def __init__(self, interp: Interpreter) -> None:
        self._interp, self._graph = interp, interp.graph  # Each run brings its own dims and dtype.
        self.splits: set[int] = set()  # The steps that read values.
        self.on_trace: Any = None  # That of `jit`, while the graph runs as one plan.
        self._plans: dict[tuple[int, int], _SegmentJit] = {}
        steps, outputs = self._graph.steps, self._graph.outputs.values()
        self._end = len(steps)
        self._last_use = {name: n for n, (node, _) in enumerate(steps) for name in node.inputs}
        self._last_use |= dict.fromkeys(outputs, self._end)

    def run(
        self,
        interp: Interpreter,
        inputs: Sequence[Tensor],
        decided: list[str],
        varying: Collection[str],
    ) -> list[Any]:
        """Returns the outputs. Only the dimensions that the inputs `decided` may turn symbolic."""
        start, values = 0, self._graph.inputs_by_name(inputs)
        while True:
            stop = min((number for number in self.splits if number >= start), default=self._end)
            try:
                values = self._run_segment(range(start, stop), interp, values, decided, varying)
            except ReadsAValueError as error:
                self.splits.add(error.number)
                continue
            if stop == self._end:
                return list(values.values())
            start, values = stop + 1, interp.declared_params() | values
            interp.run_steps(values, range(stop, start))
            values = self._live_at(start, values)

    def _run_segment(
        self, steps: range, interp: Interpreter, values: dict[str, Any], decided: list[str],
        varying: Collection[str],
    ) -> dict[str, Any]:  # fmt: skip
        """Returns the values that are live after these steps, or after the last the outputs."""
        if not steps and steps.stop < self._end:
            return values
        if (plan := self._plans.get(key := (steps.start, steps.stop))) is None:
            plan = self._plans[key] = _SegmentJit(functools.partial(self._trace, steps))
            plan.name = f"graph {self._graph.name!r}" + f" from step {key[0]}" * bool(key[0])
        plan._on_trace = None if self.splits else self.on_trace
        plan.varying, plan.inputs = varying, self._graph.inputs
        given = {name: _Sizes.of(value, SizeArgument) for name, value in values.items()}
        sizes = {name: SizeArgument(interp.dims[name]) for name in decided}
        others = {name: size for name, size in interp.dims.items() if name not in sizes}
        return _Sizes.restored(plan(given, sizes, others, interp.fixed, interp.default_dtype))

    def _trace(
        self, steps: range, given: dict[str, Any], decided: Any, others: Any, fixed: Any, dtype: Any
    ) -> dict[str, Any]:
        interp = replace(self._interp, dims=others | decided, fixed=fixed, default_dtype=dtype)
        values = interp.declared_params() | _Sizes.restored(given)
        interp.run_steps(values, steps)
        if steps.stop < self._end:
            return {name: _Sizes.of(x) for name, x in self._live_at(steps.stop, values).items()}
        return outputs_of(self._graph, values)

    def _live_at(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        params = {spec.name for spec in self._graph.params}
        live = [name for name in values if self._last_use.get(name, -1) >= step]
        return {name: values[name] for name in live if name not in params}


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
