"""Accessors for ONNX's protobuf graphs and nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, TypeProto

from uopc.graph.check import topological_order
from uopc.onnx.elements import element_of
from uopc.onnx.loading import schemas
from uopc.onnx.loading.reader import read_tensor

_CONSTANT_LISTS = {"value_int": np.int64, "value_float": np.float32}


def initializers_of(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def size_of(size: Any, fallback: str) -> int | str:
    """An ONNX dimension as a Program's size. There a "*" in a name would mean multiplication."""
    if size.HasField("dim_value") and size.dim_value >= 0:
        return int(size.dim_value)
    name = str(size.dim_param).strip()
    return (fallback if name in ("", "?") or name.isdigit() else name).replace("*", "x").strip()


def declared_types(proto: GraphProto | onnx.FunctionProto) -> dict[str, TypeProto]:
    """The declared types of values, without the sizes, which exporters often get wrong."""
    infos = [*proto.value_info, *(proto.output if isinstance(proto, GraphProto) else ())]
    return {info.name: schemas.without_sizes(info.type) for info in infos}


def constant_in(node: NodeProto) -> Any:
    (attribute,) = node.attribute
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return value
    if (kind := _CONSTANT_LISTS.get(attribute.name.removesuffix("s"))) is None:
        raise ValueError(f"Constant: the attribute {attribute.name!r} is not supported")
    return onnx.numpy_helper.from_array(np.array(value, kind))


def with_arguments(node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
    """A node of a function, with references to attributes replaced by the caller's values."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    copy = NodeProto()
    copy.CopyFrom(node)
    del copy.attribute[:]
    for attribute in node.attribute:
        given = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if given is not None:
            copy.attribute.add().CopyFrom(given)
            copy.attribute[-1].name = attribute.name
    return copy


def sorted_nodes(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """The standard wants nodes sorted, but some exporters do not sort them."""

    def reads(node: NodeProto) -> list[str]:
        names = list(node.input)
        for graph in schemas.subgraphs_of(node):
            names += [info.name for info in graph.output]
            names += [name for inner in graph.node for name in reads(inner)]
        return names

    producers = {value: n for n, node in enumerate(nodes) for value in node.output if value}
    needs = {
        n: {producers[value] for value in reads(node) if producers.get(value, n) != n}
        for n, node in enumerate(nodes)
    }
    order, cycle = topological_order(needs)
    return nodes if cycle else [nodes[number] for number in order]


def attribute_value(attribute: AttributeProto, model: Path | None) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto | SparseTensorProto):
            return read_tensor(value, model)
        if isinstance(value, TypeProto):
            return element_of(value)
        if isinstance(value, list):
            return tuple(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(attribute))
