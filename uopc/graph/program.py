"""A Program: named graphs, which hold only data."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uopc.dtype import DTypeLike, is_whole
from uopc.errors import GraphError
from uopc.graph import records, registry, serialize
from uopc.graph.check import CheckedGraph, check_program
from uopc.graph.expansion import check_expansion
from uopc.graph.parameters import INITS
from uopc.graph.records import Input, Node, Param, Parts, Size, checked_dims, checked_name
from uopc.util.json_files import read_document, write_document

_MAX_OUTPUTS = 1 << 16


class Value(str):
    """The name of a value, which remembers its graph. A plain string serves as well."""

    graph: Graph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class Graph:
    """Made by `Program.graph`. `inputs`, `params`, `nodes` and `outputs` are there to be read."""

    def __init__(self, program: Program, name: str) -> None:
        self.name, self._program = name, program
        self.inputs: dict[str, Input] = {}
        self.params: dict[str, Param] = {}
        self.nodes: dict[str, Node] = {}
        self.outputs: dict[str, str] = {}  # From an output's name to its value's.
        self._values: set[str] = set()
        self._unnamed: Counter[str] = Counter()

    def input(
        self, name: str, shape: Sequence[Size] | None, dtype: DTypeLike | None = None
    ) -> Value:
        """Declares an input. A size in its shape may be the name of a dimension."""
        where = f"graph {self.name!r}, input {name!r}"
        sizes = None if shape is None else records.checked_shape(shape, where, allow_none=True)
        spec = Input(checked_name(name, where), sizes, records.checked_dtype(dtype, where))
        (value,) = self._define([name], where)
        self.inputs[spec.name] = spec
        return value

    def param(
        self, name: str, shape: Sequence[Size], init: str = "xavier_uniform",
        dtype: DTypeLike | None = None, frozen: bool = False, scale: float = 1.0,
    ) -> Value:  # fmt: skip
        """Declares a parameter, whose key is `graph/name`."""
        where = f"graph {self.name!r}, parameter {name!r}"
        if not isinstance(init, str) or init not in INITS:
            raise GraphError(f"{where}: unknown init {init!r}: expected one of {', '.join(INITS)}")
        if not isinstance(frozen, bool) or not (is_whole(scale) or isinstance(scale, float)):
            raise GraphError(f"{where}: frozen must be a bool and scale a number")
        if not math.isfinite(scale):
            raise GraphError(f"{where}: the scale is {scale}")
        sizes = records.checked_shape(shape, where, allow_none=False)
        kind = records.checked_dtype(dtype, where)
        spec = Param(checked_name(name, where), sizes, init, kind, frozen, float(scale))
        (value,) = self._define([name], where)
        self.params[spec.name] = spec
        return value

    def op(
        self, op: str, /, *inputs: str | None, name: str | None = None,
        outputs: int | Sequence[str] | None = None, **attributes: Any,
    ) -> Any:  # fmt: skip
        """Adds a node, and gives its value, or a tuple of them if the op can have several.

        An input may name a value that is defined later. Several values are named `name:0`,
        `name:1` and so on, unless `outputs` lists their names. It may also give their number.
        """
        return self._add(op, inputs, name, outputs, attributes)

    def _add(
        self, op: str, inputs: Sequence[str | None], name: str | None,
        outputs: int | Sequence[str] | None, attributes: Mapping[str, Any],
    ) -> Any:  # fmt: skip
        op = checked_name(op, f"graph {self.name!r}, the op of a node")
        name = self._fresh_name(op) if name is None else name
        where = f"graph {self.name!r}, node {name!r} ({op})"
        if checked_name(name, where) in self.nodes:
            raise GraphError(f"{where}: there is a node of that name already")
        sources = tuple([None if x is None else self._name_of(x, where) for x in inputs])
        held = {}
        for key, value in attributes.items():
            value = value.name if isinstance(value, Graph) else value
            held[key] = records.checked_attribute(value, f"{where}: its attribute {key!r}")
        if outputs is None:
            counts = {graph.name: len(graph.outputs) for graph in self._program.graphs.values()}
            outputs = registry.output_count(op, held, counts)
        if outputs is None:
            names = [name]
        elif isinstance(outputs, list | tuple):
            names = list(outputs)
        elif isinstance(outputs, int) and 0 < outputs <= _MAX_OUTPUTS:
            names = [f"{name}:{number}" for number in range(outputs)]
        else:
            raise GraphError(f"{where}: it cannot have {outputs!r} outputs")
        values = self._define(names, where)
        self.nodes[str(name)] = Node(str(name), op, sources, tuple(map(str, names)), held)
        return values[0] if outputs is None else values

    def output(self, name: str, value: str) -> None:
        """Declares an output. Results list them in this order."""
        where = f"graph {self.name!r}, output {name!r}"
        if checked_name(name, where) in self.outputs:
            raise GraphError(f"{where}: there is an output of that name already")
        self.outputs[str(name)] = self._name_of(value, where)

    def _parts(self) -> Parts:
        inputs, params = [*self.inputs.values()], [*self.params.values()]
        return Parts(inputs, params, [*self.nodes.values()], dict(self.outputs))

    def _add_parts(self, parts: Parts) -> None:
        for declared in parts.inputs:
            self.input(*declared)
        for param in parts.params:
            self.param(*param)
        for node in parts.nodes:
            self._add(node.op, node.inputs, node.name, node.outputs, node.attributes)
        for output in parts.outputs.items():
            self.output(*output)

    def _fresh_name(self, op: str) -> str:
        while True:
            self._unnamed[op] += 1
            name = f"{op}_{self._unnamed[op]}"
            if name not in self.nodes and name not in self._values:
                return name

    def _define(self, names: Sequence[str], where: str) -> tuple[Value, ...]:
        values = tuple([Value(checked_name(name, where)) for name in names])
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if taken := repeated or [name for name in names if name in self._values]:
            raise GraphError(f"{where}: the value {taken[0]!r} is defined twice")
        self._values.update(map(str, names))
        for value in values:
            value.graph = self
        return values

    def _name_of(self, value: object, where: str) -> str:
        if not isinstance(value, str):
            hint = "pick one of the parts" if isinstance(value, tuple) else "use the op 'constant'"
            raise GraphError(f"{where}: expected a value, got a {type(value).__name__}: {hint}")
        if isinstance(value, Value) and value.graph is not None and value.graph is not self:
            raise GraphError(f"{where}: {str(value)!r} belongs to the graph {value.graph.name!r}")
        return str(value)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        lines = [f"input {i.name}: {type_text(i)}" for i in self.inputs.values()]
        for param in self.params.values():
            scale = f" * {param.scale:g}" * (param.scale != 1)
            frozen = ", frozen" * param.frozen
            lines.append(f"param {param.name}: {type_text(param)} = {param.init}{scale}{frozen}")
        lines += map(node_text, self.nodes.values())
        lines += [f"output {name} = {value}" for name, value in self.outputs.items()]
        return "\n  ".join([f"graph {self.name}:", *lines])


def type_text(spec: Input | Param) -> str:
    sizes = ["..."] if spec.shape is None else ["?" if s is None else s for s in spec.shape]
    return f"{spec.dtype.name if spec.dtype else ''}[{', '.join(map(str, sizes))}]"


def node_text(node: Node) -> str:
    parts = [value or "_" for value in node.inputs] + attribute_texts(node)
    return f"{', '.join(node.outputs)} = {node.op}({', '.join(parts)})"


def attribute_texts(node: Node) -> list[str]:
    return [f"{key}={_short_repr(value)}" for key, value in node.attributes.items()]


def _short_repr(value: Any) -> str:
    if isinstance(value, np.ndarray):
        # An array without elements can still have any number of empty rows.
        is_short = math.prod(size or 1 for size in value.shape) <= 8
        return repr(value.tolist()) if is_short else f"{value.dtype}{list(value.shape)}"
    return repr(value)


class Program:
    """Named graphs, and default sizes for the dimensions that they name."""

    def __init__(self, dims: Mapping[str, int] | None = None) -> None:
        self.dims = checked_dims({} if dims is None else dims, "Program")
        self.graphs: dict[str, Graph] = {}

    def graph(self, name: str) -> Graph:
        """The graph of that name. It is made if there is none."""
        if "/" in checked_name(name, "Program.graph"):
            raise GraphError(f"graph {name!r}: a graph's name cannot contain '/', as keys do")
        return self.graphs.get(name) or self.graphs.setdefault(name, Graph(self, name))

    def check(self) -> None:
        """Raises a GraphError for the first error that can be found without the inputs' sizes."""
        check_expansion(self._checked(), checked_dims(self.dims, "Program"))

    def _checked(self) -> dict[str, CheckedGraph]:
        return check_program(self._parts())

    def _parts(self) -> dict[str, Parts]:
        return {name: graph._parts() for name, graph in self.graphs.items()}

    def _json(self) -> str:
        return serialize.to_json(self.dims, self._parts())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, which replaces any old file only once it is complete."""
        write_document(path, self._json(), serialize.MAX_BYTES)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Program:
        """Reads what `save` wrote. Its ops need to be registered only when it runs."""
        try:
            document = read_document(path, serialize.FORMAT, serialize.VERSION, serialize.MAX_BYTES)
        except ValueError as error:
            raise GraphError(str(error)) from None
        try:
            return Program._from_document(document)
        except GraphError as error:
            raise GraphError(f"cannot read {path}: {error}") from None

    @staticmethod
    def _from_document(document: dict[str, Any]) -> Program:
        dims, graphs = serialize.parse(document)
        program = Program(dims)
        for name, parts in graphs.items():
            program.graph(name)._add_parts(parts)
        return program

    def __eq__(self, other: object) -> bool:
        return self._json() == other._json() if isinstance(other, Program) else NotImplemented

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<Program of {', '.join(map(repr, self.graphs)) or 'no graphs'}>"

    def __str__(self) -> str:
        dims = ", ".join(f"{name}={size}" for name, size in self.dims.items())
        return "\n\n".join([f"dims {dims}"] * bool(dims) + [*map(str, self.graphs.values())])
