"""The importer's symbol table: from the names in an ONNX graph to the values of a Program."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from uopc.graph import Graph, Program
from uopc.onnx.elements import element_of, is_supported, name_of
from uopc.onnx.loading.reader import ModelFile, read_tensor
from uopc.onnx.loading.schemas import domain_of, tensor_type
from uopc.onnx.native import AttributeProto, SparseTensorProto, TensorProto, TypeProto
from uopc.onnx.values import MAX_HOST_ELEMENTS, Host, type_of

_CONSTANT, _READ = "onnx.Constant-1", "uopc.Read-1"


@dataclass(eq=False)
class Binding:
    """What is known of an ONNX value at load."""

    name: str  # Unique in the whole Program.
    type: TypeProto = field(default_factory=TypeProto)
    graph: Graph | None = None  # Where it is defined. A constant is nowhere until it is read.
    data: Host | None = None  # If it is a constant.
    is_weight: bool = False
    is_static: bool = False  # It depends only on constants and shapes.
    is_invalid: bool = False  # Its error is reported already, so its readers report none.


class ImportState:
    """What all scopes of one model share. Unless `trainable`, the weights are frozen."""

    def __init__(self, model: ModelFile, trainable: bool, main: str) -> None:
        self.model, self.trainable, self.program = model, trainable, Program()
        self.main = self.program.graph(main)
        functions = model.proto.functions
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in functions}
        self.weights: dict[str, Host] = {}
        self.elements: dict[str, int] = {}  # The model's element type of each value, or 0.
        self.errors: dict[str, list[str]] = defaultdict(list)  # Each message, and where it arose.
        self.value_names, self.node_names = Counter[str](), Counter[str]()
        self.added_once: dict[tuple[str, str], str] = {}
        self.node_count = 0

    def fresh(self, name: str) -> str:
        return _unique(self.value_names, name or "unused")


@dataclass(frozen=True)
class GraphScope:
    """The names that are visible in one graph, or in one inlined call of a function."""

    state: ImportState
    graph: Graph  # To which its nodes are added.
    opsets: Mapping[str, int]
    declared: Mapping[str, TypeProto]
    values: ChainMap[str, Binding | None] = field(default_factory=ChainMap)
    captured: dict[Binding, None] = field(default_factory=dict)  # Read from the enclosing graphs.
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)  # The function's.
    prefix: str = ""
    depth: int = 0

    def report(self, message: str, where: str) -> None:
        self.state.errors[message].append(where)

    def define(self, name: str, kind: TypeProto, where: str | None) -> Binding:
        """Binds a new value. With no `where` to report errors at, it is invalid already."""
        unique = self.state.fresh(self.prefix + name)
        value = Binding(unique, kind, self.graph, is_invalid=not where)
        if (element := element_of(kind)) and not is_supported(element) and where:
            self.report(f"the element type {name_of(element)} is not supported", where)
            value.is_invalid = True
        if name and name in self.values.maps[0] and where:
            self.report("a value is defined twice", f"{name!r} by {where}")
        self.values[name], self.state.elements[unique] = value, element
        return value

    def define_constant(
        self,
        name: str,
        tensor: TensorProto | SparseTensorProto,
        where: str,
        raw_data: memoryview | None = None,
    ) -> Binding:
        element = (tensor if isinstance(tensor, TensorProto) else tensor.values).data_type
        value = self.define(name, tensor_type(element, tensor.dims), where)
        try:
            value.graph, value.data = None, read_tensor(tensor, self.state.model, raw_data)
        except ValueError as error:
            if not value.is_invalid:
                self.report(str(error), where)
            value.is_invalid = True
        return value

    def find(self, name: str, where: str) -> Binding | None:
        if name not in self.values:
            self.report("a value is not defined before its use", f"{name!r} of {where}")
            self.values[name] = Binding(name or "?", is_invalid=True)
        return self.values[name]

    def read(self, value: Binding, on_host: bool = False) -> str:
        """Makes a value available in this graph, and returns its name there.

        A constant becomes a node if it is small or read on the host, and otherwise a parameter.
        """
        state, main = self.state, self.state.main
        if (data := value.data) is not None:
            learns = state.trainable and value.is_weight and data.ndim > 0
            learns = learns and type_of(data).is_float
            if on_host or (data.size <= MAX_HOST_ELEMENTS and not learns):
                return self.add_once(f"{value.name}:constant", _CONSTANT, [], value=data)
            if value.graph is None:
                main.param(value.name, data.shape, "zeros", type_of(data), not learns)
                state.weights[f"{main.name}/{value.name}"], value.graph = data, main
        if value.graph is not self.graph:
            self.captured[value] = None
        if on_host and not value.is_static:  # The plan splits at the Read, and not at each reader.
            return self.add_once(f"{value.name}:read", _READ, [value.name])
        return value.name

    def add_node(
        self, name: str, op: str, inputs: Sequence[str | None], outputs: list[str], attributes: Any
    ) -> None:
        self.graph._add(op, inputs, _unique(self.state.node_names, name), outputs, attributes)

    def add_once(self, name: str, op: str, inputs: list[str], **attributes: Any) -> str:
        """Adds a node unless this graph has it already, and returns the name of its one result."""
        if (key := (self.graph.name, name)) not in (added := self.state.added_once):
            added[key] = self.state.fresh(name)
            self.add_node(name, op, inputs, [added[key]], attributes)
        return added[key]


def _unique(taken: Counter[str], name: str) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else _unique(taken, f"{name}#{taken[name]}")
