"""Queries of ONNX's schemas: an operator's version, its output types and its function body."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from uopc.onnx.elements import element_of
from uopc.onnx.native import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    TypeProto,
    native,
)

# A later one may change what an op means.
NEWEST_OPSET: int = min(29, native.defs.schema_version_map()[""][1])


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Sequence[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


@functools.lru_cache(1024)
def schema_for(domain: str, op_type: str, opset: int) -> Any | None:
    try:
        return native.defs.get_schema(op_type, opset, domain)
    except (native.defs.SchemaError, TypeError):
        return None


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def without_sizes(kind: TypeProto) -> TypeProto:
    """A copy of the type, with its rank but no sizes."""
    loose = TypeProto()
    loose.CopyFrom(kind)
    for size in loose.tensor_type.shape.dim:  # Any other kind of type has none.
        size.Clear()
    return loose


def tensor_type(element: int, shape: Sequence[int] | None = None) -> TypeProto:
    kind = TypeProto()
    kind.tensor_type.elem_type = element
    if shape is not None:
        kind.tensor_type.shape.SetInParent()
        for size in shape:
            kind.tensor_type.shape.dim.add(dim_value=size)
    return kind


def without_shape(kind: TypeProto) -> TypeProto:
    return tensor_type(element_of(kind)) if kind.HasField("tensor_type") else kind


def output_types(
    schema: Any, node: NodeProto, types: Mapping[str, TypeProto],
    data: Mapping[str, TensorProto], opsets: Mapping[str, int],
) -> dict[str, TypeProto]:  # fmt: skip
    """The types that ONNX can infer. Raises a ValueError if the node violates its schema."""
    if not all(element_of(types.get(name)) for name in node.input if name):
        return {}
    known = {name: types.get(name, TypeProto()) for name in node.input}
    for is_loose in False, True:  # Bad shapes fail only in a run.
        given = {name: without_shape(kind) if is_loose else kind for name, kind in known.items()}
        arguments = [
            {name: message.SerializeToString() for name, message in messages.items()}
            for messages in (given, {} if is_loose else data, {})
        ]
        try:
            found = schema._infer_node_outputs(node.SerializeToString(), *arguments, dict(opsets))
            return {name: TypeProto.FromString(kind) for name, kind in found.items()}
        except native.checker.ValidationError as error:
            raise ValueError(str(error).splitlines()[0]) from None
        except (native.shape_inference.InferenceError, ValueError, RuntimeError, IndexError):
            continue
    return {}


def function_for(
    schema: Any, node: NodeProto, types: Sequence[TypeProto], opset: int
) -> FunctionProto | None:
    """ONNX's definition of the op in other ops, with the defaults of its attributes."""

    def in_force(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.function_opset_versions:
        text = schema.get_function_with_opset_version(in_force(versions))
    elif versions := schema.context_dependent_function_opset_versions:
        kinds = [kind.SerializeToString() for kind in types]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                in_force(versions), node.SerializeToString(), kinds
            )
        except (ValueError, RuntimeError, IndexError, native.shape_inference.InferenceError):
            return None
    else:
        return None
    function = FunctionProto.FromString(text)
    for name, attribute in schema.attributes.items():
        if (default := AttributeProto.FromString(attribute._default_value)).type:
            function.attribute_proto.add().CopyFrom(default)
            function.attribute_proto[-1].name = name
    return function if function.node else None
