"""Registers each version of an ONNX operator as an op of Programs, such as "onnx.Softmax-13".

The annotation of each input says how the value is converted before the call. `Tensor` widens fp16
and bf16 to float32. `Ints`, `int` and the like read it on the host, which may split the plan.
"""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from uopc.graph.records import Node
from uopc.graph.registry import Function, OpContext, built_in
from uopc.onnx import values
from uopc.onnx.shape_fold import fold_on_host
from uopc.onnx.values import AnyValue
from uopc.tensor.mixed_precision import autocast
from uopc.tensor.sizes import fix_automatic

Refusal = Callable[[Mapping[str, Any]], str | None]  # Why a node's attributes are not supported.

_MAY_PASS_THROUGH = ("Cast", "Identity", "Slice", "ToHalf")
_HOST_READERS: dict[str, Callable[[AnyValue], Any]] = {
    "Host": values.as_numbers,
    "HostDims": values.as_host_sizes,
    "Ints": values.as_ints,
    "Dims": values.as_dims,
    "int": lambda value: int(values.only_item(value)),
    "float": lambda value: float(values.only_item(value)),
    "bool": lambda value: bool(values.only_item(value)),
}
_READERS: dict[str, Callable[[AnyValue], Any]] = {
    "Tensor": lambda value: values.as_tensor(value)._widened(),
    "Unwidened": values.as_tensor,
    "AnyValue": lambda value: value,
    **_HOST_READERS,
}


class Operator(NamedTuple):
    name: str  # The op's name in a Program.
    since: int  # The first opset that it serves.
    inputs: Sequence[inspect.Parameter]
    attributes: frozenset[str]
    refuses: Refusal | None
    typed_like: Sequence[int | None]

    def annotation(self, position: int) -> str:
        """The annotation of the input at this position. The last parameter may be variadic."""
        parameter = self.inputs[min(position, len(self.inputs) - 1)]
        return str(parameter.annotation).removesuffix(" | None")

    def reads_on_host(self, position: int) -> bool:
        return self.annotation(position) in _HOST_READERS


OPERATORS: dict[tuple[str, str], list[Operator]] = defaultdict(list)  # By domain and type.
OPERATORS_BY_NAME: dict[str, Operator] = {}


def operator_for(domain: str, op_type: str, opset: int) -> Operator | None:
    """The latest version that is not later than `opset`."""
    earlier = [known for known in OPERATORS.get((domain, op_type), ()) if known.since <= opset]
    return max(earlier, key=lambda known: known.since, default=None)


def type_of_op(name: str) -> str:
    """ONNX's name for the op of a node in an imported Program."""
    return name.rpartition(".")[2].partition("-")[0]


def producers_of(nodes: Iterable[Node]) -> dict[str | None, Node]:
    return {value: node for node in nodes for value in node.outputs}


def traced_back(
    value: str | None, producers: Mapping[str | None, Node]
) -> tuple[str | None, list[Node]]:
    """Walks back through nodes that may be no-ops. Returns the value reached, and those nodes."""
    passed = []
    while (node := producers.get(value)) is not None and len(node.outputs) == 1:
        kind = type_of_op(node.op)
        if kind not in _MAY_PASS_THROUGH and (kind, len(node.inputs)) != ("Concat", 1):
            break
        passed.append(node)
        value = node.inputs[0]
    return value, passed


def unless_among(**choices: Collection[Any]) -> Refusal:
    """Each attribute, or each item if it is a list, must be among its choices."""

    def refuses(attributes: Mapping[str, Any]) -> str | None:
        for name, allowed in choices.items():
            given = attributes.get(name, ())
            for value in given if isinstance(given, tuple) else [given]:
                if value not in allowed:
                    return f"{name} is {value!r}, not one of {', '.join(map(repr, allowed))}"
        return None

    return refuses


def op(
    op_type: str, since: int = 1, *, domain: str = "", symbolic: bool = False,
    refuses: Refusal | None = None, forwards_to: Sequence[Callable[..., Any]] = (),
    subgraphs: Sequence[str] = (), typed_like: Sequence[int | None] = (0,),
) -> Callable[[Function], Function]:  # fmt: skip
    """Registers a function as an operator, from opset `since` until its next version.

    Its positional parameters are the inputs, after an `OpContext` if it wants one, and its
    keyword-only ones the attributes. Those of the functions in `forwards_to` are attributes too,
    which it takes as `**`. The importer also supplies `opset`, `input_types`, `output_types` and
    `output_count`, if it names them. Where ONNX has no schema, `typed_like` gives for each output
    the position of an input of the same type, or None for float32. Its last entry serves the rest.
    """

    def declare(function: Function) -> Function:
        listed = list(inspect.signature(function).parameters.values())
        wants_context = bool(listed) and listed[0].annotation == "OpContext"
        listed = listed[wants_context:]
        inputs = [p for p in listed if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        further = [p for f in forwards_to for p in inspect.signature(f).parameters.values()]
        attributes = {p.name: p for p in further + listed if p.kind is p.KEYWORD_ONLY}
        name = f"{domain or 'onnx'}.{op_type}-{since}"
        operator = Operator(name, since, inputs, frozenset(attributes), refuses, typed_like)
        readers = [_READERS[operator.annotation(position)] for position in range(len(inputs))]
        defaults = [None if p.default is p.empty else p.default for p in inputs]

        def convert(position: int, value: AnyValue) -> Any:
            position = min(position, len(inputs) - 1)
            return defaults[position] if value is None else readers[position](value)

        @functools.wraps(function)
        def run(context: OpContext, *given: AnyValue, **named: Any) -> list[AnyValue]:
            if not domain and (result := fold_on_host(op_type, given, named)) is not None:
                return [result]
            taken = [convert(position, value) for position, value in enumerate(given)]
            if not symbolic and (sizes := values.symbolic_sizes(taken)):
                fix_automatic(f"{op_type} takes only fixed sizes", *sizes)
                raise ValueError("a size is symbolic, and the op takes only numbers")
            with autocast(enabled=False):  # A model states its own types.
                result = function(*[context] * wants_context, *taken, **named)
            results = result[: len(context.node.outputs)] if type(result) is tuple else [result]
            return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

        first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_ONLY)
        run.__signature__ = inspect.Signature([first, *inputs, *attributes.values()])  # type: ignore[attr-defined]
        built_in(name, outputs=lambda *_: None, context=True, subgraphs=subgraphs)(run)
        OPERATORS[domain, op_type].append(operator)
        OPERATORS_BY_NAME[name] = operator
        return function

    return declare


def family(members: Mapping[str, Any], **options: Any) -> Callable[[Function], Function]:
    """Registers a function as `op(key, symbolic=True)` for each key, with the value bound first."""

    def declare(function: Function) -> Function:
        for op_type, member in members.items():
            op(op_type, symbolic=True, **options)(MethodType(function, member))
        return function

    return declare
