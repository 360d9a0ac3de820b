"""Calls a graph's ops in order, to build lazy tensors. Nothing runs unless an op reads one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from uopc.dtype import DType, DTypeLike, standard_defaults, to_dtype
from uopc.errors import GraphError, JitError
from uopc.graph.check import CheckedGraph
from uopc.graph.dims import bind, resolve
from uopc.graph.expansion import Expansion
from uopc.graph.inputs import require_dtype
from uopc.graph.parameters import INITS
from uopc.graph.records import Node, Param, require_no_overflow
from uopc.graph.registry import Op, op_for
from uopc.ir.uop import Dim, Origin, UOp
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import mode
from uopc.tensor.sizes import fix_automatic, is_automatic

_USER_ERRORS = (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError)


class ReadsAValueError(JitError):
    """The graph's step `number` reads a tensor's elements, and so cannot be traced."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


@dataclass(frozen=True)
class Interpreter:
    """The environment of one run of one graph. A call makes a copy for its callee."""

    graphs: Mapping[str, CheckedGraph]
    graph: CheckedGraph
    dims: Mapping[str, Dim]
    fixed: Mapping[str, Dim]  # The dimensions from the RuntimeConfig, which no callee rebinds.
    default_dtype: DType
    find_param: Callable[[str, Param], Tensor]  # From its key and its spec, fully resolved.
    scope: str = ""  # The key prefix of the innermost call that has parameters of its own.
    prefix: str = ""  # The key prefix of this graph's parameters, if it is not "graph/".
    expansion: Expansion | None = None  # Shared with the callees.
    outer_trips: int = 1  # The product of the trip counts of the enclosing repeats.

    def with_dims(self, dims: Mapping[str, Dim]) -> Interpreter:
        return replace(self, dims={**self.dims, **dims})

    def key_of(self, name: str) -> str:
        return f"{self.prefix or self.graph.name + '/'}{name}"

    def param(self, key: str, spec: Param) -> Tensor:
        shape = tuple([resolve(size, self.dims) for size in spec.shape])
        fix_automatic(f"it is a size of the parameter {key!r}", *shape)
        if not all(isinstance(size, int) for size in shape):
            raise ValueError(f"the size of the parameter {key!r} cannot vary, as {shape} does")
        require_no_overflow(shape, f"parameter {key!r}")
        dtype = spec.dtype or self.default_dtype
        return self.find_param(key, spec._replace(shape=shape, dtype=dtype))  # type: ignore[arg-type]

    def declared_params(self) -> dict[str, Any]:
        values = {}
        for spec in self.graph.params:
            try:
                values[spec.name] = self.param(self.key_of(spec.name), spec)
            except ValueError as error:
                where = f"graph {self.graph.name!r}, parameter {spec.name!r}"
                raise GraphError(f"{where}: {error}") from None
        return values

    def run(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Runs the whole graph, and returns every value by its name."""
        values = self.declared_params() | self.graph.inputs_by_name(inputs)
        self.run_steps(values, range(len(self.graph.steps)))
        return values

    def run_steps(self, values: dict[str, Any], numbers: range) -> None:
        """Runs these steps of the graph, and adds their results to `values`."""
        if self.expansion is None:
            expansion = Expansion(self.graphs, self.dims, self.fixed)
            expansion.count(self.graph, self.graph.steps[numbers.start : numbers.stop])
            with standard_defaults():  # A Program means the same under any `default_float`.
                replace(self, expansion=expansion).run_steps(values, numbers)
            return
        outer = mode.origin
        try:
            for number in numbers:
                node, op = self.graph.steps[number]
                mode.origin = Origin(f"{self.graph.name}/{node.name}")
                inputs = [None if name is None else values[name] for name in node.inputs]
                trips = self.expansion.enter(self.graph, node, op, self.dims, self.outer_trips)
                inner = self if trips == 1 else replace(self, outer_trips=self.outer_trips * trips)
                context = _NodeContext(inner, node, f"{node.name}.")
                try:
                    results = context.run(op, inputs, node.attributes)
                    if len(results) != (count := len(node.outputs)):
                        raise ValueError(f"it gives {len(results)} outputs, not {count}")
                except JitError as error:
                    raise ReadsAValueError(f"{self.graph.locate(node)}: {error}", number) from None
                except _USER_ERRORS as error:
                    raise GraphError(f"{self.graph.locate(node)}: {error}") from error
                except Exception as error:
                    error.add_note(f"in {self.graph.locate(node)}")
                    raise
                values.update(zip(node.outputs, results, strict=True))
        finally:
            mode.origin = outer


@dataclass(frozen=True)
class _NodeContext:
    """Implements `OpContext` for one node."""

    interp: Interpreter
    node: Node
    label: str  # The prefix of the names of the node's parameters.
    is_separate: bool = False

    @property
    def default_dtype(self) -> DType:
        return self.interp.default_dtype

    def size(self, size: int | str) -> Any:
        return resolve(size, self.interp.dims)

    def param(
        self, name: str, shape: Sequence[Any], init: str = "xavier_uniform",
        dtype: DTypeLike | None = None, frozen: bool = False,
    ) -> Tensor:  # fmt: skip
        if init not in INITS:
            raise ValueError(f"unknown init {init!r}: expected one of {', '.join(INITS)}")
        spec = Param(name, tuple(shape), init, None if dtype is None else to_dtype(dtype), frozen)
        return self.interp.param(self.interp.key_of(self.label + name), spec)

    def separate(self, label: str) -> _NodeContext:
        return replace(self, label=f"{self.label}{label}.", is_separate=True)

    def call(self, graph: str, inputs: Sequence[Any]) -> list[Any]:
        interp = self.interp
        if graph not in interp.graph.callees:
            raise ValueError(f"{graph!r} is not a graph that an attribute in `subgraphs` names")
        callee = interp.graphs[graph]
        if len(inputs) != (count := len(callee.inputs)):
            raise ValueError(f"graph {graph!r} takes {count} inputs, got {len(inputs)}")
        shapes = [getattr(value, "shape", None) for value in inputs]
        dims, _ = bind(graph, callee.inputs, shapes, interp.fixed, interp.dims)
        for spec, value in zip(callee.inputs, inputs, strict=True):
            if spec.dtype is not None and isinstance(value, Tensor):
                require_dtype(graph, spec, value.dtype, interp.default_dtype)
        scope = interp.key_of(self.label) if self.is_separate else interp.scope
        prefix = scope if self.is_separate else scope and f"{scope}{graph}/"
        values = replace(interp, graph=callee, dims=dims, scope=scope, prefix=prefix).run(inputs)
        return [values[name] for name in callee.outputs.values()]

    def apply(self, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        return self.run(op_for(op, inputs, attributes), inputs, attributes)

    def run(self, op: Op, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        if not op.symbolic:
            sizes = [size for x in inputs if isinstance(x, Tensor) for size in x.shape]
            sizes += self.interp.dims.values() if op.context else ()
            if any(isinstance(size, UOp) for size in sizes):
                fix_automatic(f"the op {self.node.op} is not registered as symbolic", *sizes)
                raise ValueError("a size is symbolic, and the op is not registered as symbolic")
        result = op.function(*[self] * op.context, *inputs, **attributes)
        results = list(result) if isinstance(result, list | tuple) else [result]
        for value in results:
            if isinstance(value, Tensor) and not is_automatic(*value.shape):
                require_no_overflow(value.shape, "its result")
        return results
