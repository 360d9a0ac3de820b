"""The ops that nodes can name. Each is a Python function of tensors."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from uopc.dtype import DType, DTypeLike, is_whole
from uopc.errors import GraphError
from uopc.graph.records import Node, checked_name
from uopc.tensor import Tensor
from uopc.util.warn import suggestion

Function = TypeVar("Function", bound=Callable[..., Any])
# A node's number of outputs, from its attributes and each graph's. None is one value, not a tuple.
Outputs: TypeAlias = Callable[[Mapping[str, Any], Mapping[str, int]], int | None]

_ATTRIBUTE_TYPES: dict[str, Callable[[Any], bool]] = {
    "bool": lambda value: isinstance(value, bool),
    "int": is_whole,
    "float": lambda value: is_whole(value) or isinstance(value, float),
    "str": lambda value: isinstance(value, str),
    "None": lambda value: value is None,
    "Sequence[int]": lambda value: isinstance(value, tuple) and all(map(is_whole, value)),
}


class OpContext(Protocol):
    """The first argument of an op that is registered with `context=True`."""

    @property
    def node(self) -> Node:
        """The node that is being run."""

    @property
    def default_dtype(self) -> DType:
        """The RuntimeConfig's default float type."""

    def size(self, size: int | str) -> Any:
        """The value of a size that may name dimensions. It is symbolic if a dimension is."""

    def param(
        self, name: str, shape: Sequence[Any], init: str = "xavier_uniform",
        dtype: DTypeLike | None = None, frozen: bool = False,
    ) -> Tensor:  # fmt: skip
        """A parameter of this node, with the key `graph/node.name`."""

    def call(self, graph: str, inputs: Sequence[Any]) -> list[Any]:
        """Runs another graph, and returns its outputs."""

    def apply(self, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        """Runs another op, and returns its outputs."""

    def separate(self, label: str) -> OpContext:
        """A context whose `param`, `call` and `apply` have parameters of their own."""


class Op(NamedTuple):
    """A function, its signature, and from `outputs` on the arguments of `register_op`."""

    function: Callable[..., Any]
    min_inputs: int
    max_inputs: float
    attributes: Mapping[str, inspect.Parameter]
    takes_any_attribute: bool
    outputs: int | Outputs | None
    context: bool
    params: bool
    subgraphs: Sequence[str]
    symbolic: bool

    @property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith("uopc.")


_ops: dict[str, Op] = {}


def register_op(
    name: str, *, outputs: int | Outputs | None = None, context: bool = False,
    params: bool = False, subgraphs: Sequence[str] = (), symbolic: bool = False,
) -> Callable[[Function], Function]:  # fmt: skip
    """A decorator that makes a function an op.

    Its positional parameters are the inputs, and its keyword-only ones the attributes. With
    `outputs`, a number or a function of the attributes and of each graph's number of outputs, it
    returns several tensors. With `context` it gets an `OpContext` first. Set `params` if it makes
    parameters, and list in `subgraphs` the attributes that name graphs. Set `symbolic` if it is
    correct for symbolic sizes, which equal no number; otherwise each size gets a plan of its own.
    """
    checked_name(name, "register_op")

    def register(function: Function) -> Function:
        if name in _ops and _ops[name].is_built_in:
            raise GraphError(f"register_op: {name!r} is built in")
        listed = list(inspect.signature(function).parameters.values())[context or params :]
        inputs = [p for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        least = sum(p.default is p.empty for p in inputs)
        most = math.inf if any(p.kind is p.VAR_POSITIONAL for p in listed) else len(inputs)
        attributes = {p.name: p for p in listed if p.kind is p.KEYWORD_ONLY}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in listed)
        options = outputs, context or params, params, tuple(subgraphs), symbolic
        _ops[name] = Op(function, least, most, attributes, takes_any, *options)
        return function

    return register


built_in = functools.partial(register_op, symbolic=True)


def output_count(name: str, attributes: Mapping[str, Any], graphs: Mapping[str, int]) -> int | None:
    """A node's number of outputs. None for one plain value, or if its attributes are invalid."""
    outputs = _ops[name].outputs if name in _ops else None
    if outputs is None or isinstance(outputs, int):
        return outputs
    try:
        return outputs(attributes, graphs)
    except (KeyError, TypeError):
        return None


def op_named(name: str) -> Op:
    if (op := _ops.get(name)) is None:
        raise ValueError(f"unknown op {name!r}{suggestion(name, _ops)}")
    return op


def op_for(name: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Op:
    """Looks up an op, and raises a ValueError unless it takes these inputs and attributes."""
    op = op_named(name)
    least, most = op.min_inputs, op.max_inputs
    if not least <= len(inputs) <= most:
        upto = "" if most == least else " or more" if most == math.inf else f" to {most}"
        raise ValueError(f"{name} takes {least}{upto} inputs, got {len(inputs)}")
    if any(value is None for value in inputs[:least]):
        raise ValueError(f"the first {least} inputs of {name} cannot be left out")
    for key, value in attributes.items():
        if key not in op.attributes and not op.takes_any_attribute:
            known = ", ".join(op.attributes) or "none"
            raise ValueError(f"unknown attribute {key!r}: {name} takes {known}")
        if key in op.attributes and not _has_type(value, wanted := op.attributes[key].annotation):
            raise ValueError(f"the attribute {key!r} must be {_type_name(wanted)}, got {value!r}")
    for key, parameter in op.attributes.items():
        if parameter.default is parameter.empty and key not in attributes:
            raise ValueError(f"{name} needs the attribute {key!r}")
    return op


def _type_name(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def _has_type(value: Any, annotation: Any) -> bool:
    """An annotation that is not in `_ATTRIBUTE_TYPES` admits any value."""
    tests = [_ATTRIBUTE_TYPES.get(part) for part in _type_name(annotation).split(" | ")]
    return any(test is None or test(value) for test in tests)
