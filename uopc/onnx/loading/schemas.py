"""Queries of ONNX's schemas: an operator's version, its output types and its function body."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, defs, helper

from uopc.onnx.elements import element_of

NEWEST_OPSET = min(29, defs.onnx_opset_version())  # A later one may change what an op means.


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


@functools.lru_cache(1024)
def schema_for(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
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


def tensor_type(element: int) -> TypeProto:
    return helper.make_tensor_type_proto(element, None)


def without_shape(kind: TypeProto) -> TypeProto:
    return tensor_type(element_of(kind)) if kind.HasField("tensor_type") else kind


def output_types(
    schema: defs.OpSchema, node: NodeProto, types: Mapping[str, TypeProto],
    data: Mapping[str, TensorProto], opsets: Mapping[str, int],
) -> dict[str, TypeProto]:  # fmt: skip
    """The types that ONNX can infer. Raises a ValueError if the node violates its schema."""
    if not all(element_of(types.get(name)) for name in node.input if name):
        return {}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    known = {name: types.get(name, TypeProto()) for name in node.input}
    loose = {name: without_shape(kind) for name, kind in known.items()}
    for given, values in (known, dict(data)), (loose, {}):  # Bad shapes fail only in a run.
        try:
            return onnx.shape_inference.infer_node_outputs(schema, node, given, values, {}, imports)
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error).splitlines()[0]) from None
        except (onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError):
            continue
    return {}


def function_for(
    schema: defs.OpSchema, node: NodeProto, types: Sequence[TypeProto], opset: int
) -> FunctionProto | None:
    """ONNX's definition of the op in other ops, with the defaults of its attributes."""

    def in_force(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(in_force(versions))  # type: ignore[attr-defined]
    elif versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        kinds = [kind.SerializeToString() for kind in types]
        try:
            text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                in_force(versions), node.SerializeToString(), kinds
            )
        except (ValueError, RuntimeError, IndexError, onnx.shape_inference.InferenceError):
            return None
    else:
        return None
    function = FunctionProto.FromString(text)
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.add().CopyFrom(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function if function.node else None
