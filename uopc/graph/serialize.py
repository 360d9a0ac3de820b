"""Programs as JSON. Whatever is ordered is in a list, so the order of keys does not matter."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from uopc.dtype import storage_type, to_dtype
from uopc.errors import GraphError
from uopc.graph.records import MAX_NESTING, Input, Node, Param, Parts
from uopc.util.json_files import MALFORMED

FORMAT, VERSION = "uopc program", 1
MAX_BYTES = 1 << 30
_REQUIRED = object()
# The schema of each kind of JSON object: the type and the default of each key.
_Fields = dict[str, tuple[Any, Any]]
_NAME, _DTYPE = (str, _REQUIRED), (str | None, None)
_PROGRAM: _Fields = {
    "format": _NAME, "version": (int, _REQUIRED), "dims": (dict, {}), "graphs": (list, _REQUIRED),
}  # fmt: skip
_GRAPH: _Fields = {
    "name": _NAME, "inputs": (list, []), "params": (list, []), "nodes": (list, []),
    "outputs": (list, []),
}  # fmt: skip
_INPUT: _Fields = {"name": _NAME, "shape": (list | None, _REQUIRED), "dtype": _DTYPE}
_PARAM: _Fields = {
    "name": _NAME, "shape": (list, _REQUIRED), "init": _NAME, "dtype": _DTYPE,
    "frozen": (bool, False), "scale": (int | float, 1.0),
}  # fmt: skip
_NODE: _Fields = {
    "name": _NAME, "op": _NAME, "inputs": (list, []), "outputs": (list | None, None),
    "attributes": (dict, {}),
}  # fmt: skip
_OUTPUT: _Fields = {"name": _NAME, "value": _NAME}


def to_json(dims: Mapping[str, int], graphs: Mapping[str, Parts]) -> str:
    """One line for each input, parameter, node and output, so that changes diff well."""

    def section(name: str, rows: list[dict[str, Any]], fields: _Fields) -> str:
        defaults = {key: default for key, (_, default) in fields.items()}
        given = [{k: v for k, v in row.items() if v != defaults[k]} for row in rows]
        return f'   "{name}": [' + ",".join(f"\n    {json.dumps(row)}" for row in given) + "]"

    def graph(name: str, parts: Parts) -> str:
        outputs = [{"name": output, "value": value} for output, value in parts.outputs.items()]
        sections = [
            section("inputs", [_typed_row(spec) for spec in parts.inputs], _INPUT),
            section("params", [_typed_row(spec) for spec in parts.params], _PARAM),
            section("nodes", [_node_row(node) for node in parts.nodes], _NODE),
            section("outputs", outputs, _OUTPUT),
        ]
        return ",\n".join([f'\n  {{"name": {json.dumps(name)}', *sections]) + "}"

    head = json.dumps({"format": FORMAT, "version": VERSION, "dims": dict(sorted(dims.items()))})
    return f'{head[:-1]},\n "graphs": [{",".join(graph(*item) for item in graphs.items())}]}}\n'


def _typed_row(spec: Input | Param) -> dict[str, Any]:
    return spec._asdict() | {"dtype": spec.dtype and spec.dtype.name}


def _node_row(node: Node) -> dict[str, Any]:
    return node._asdict() | {
        "inputs": list(node.inputs),
        "outputs": None if node.outputs == (node.name,) else node.outputs,
        "attributes": {key: _encoded(node.attributes[key]) for key in sorted(node.attributes)},
    }


def _encoded(value: Any) -> Any:
    """Non-finite floats, arrays and dicts become tagged objects."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, np.ndarray):
        data = base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()
        return {"array": value.dtype.name, "shape": value.shape, "base64": data}
    if isinstance(value, dict):
        return {"map": {key: _encoded(value[key]) for key in sorted(value)}}
    return [_encoded(item) for item in value] if isinstance(value, tuple) else value


def _decoded(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    if isinstance(value, list):
        return [_decoded(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"float"}:
        return float(value["float"])
    if value.keys() == {"map"}:
        return {key: _decoded(item, depth + 1) for key, item in value["map"].items()}
    if value.keys() != {"array", "shape", "base64"}:
        raise ValueError(f"expected a float, a map or an array, got the keys {list(value)}")
    dtype = storage_type(to_dtype(str(value["array"])))
    if dtype.name != value["array"] or min(value["shape"], default=0) < 0:
        raise ValueError(f"there is no array of {value['array']!r} and shape {value['shape']}")
    data = base64.b64decode(value["base64"], validate=True)
    return np.frombuffer(data, dtype.newbyteorder("<")).reshape(value["shape"])


def parse(document: dict[str, Any]) -> tuple[dict[str, int], dict[str, Parts]]:
    """The dimensions and the graphs. Only the JSON's structure is checked: Graph does the rest."""
    _, _, dims, listed = _fields(document, _PROGRAM, "the top level")
    graphs: dict[str, Parts] = {}
    for number, graph in enumerate(listed):
        name, *sections = _fields(graph, _GRAPH, f"graphs[{number}]")
        if name in graphs:
            raise GraphError(f"graphs[{number}]: there are two graphs named {name!r}")
        graphs[name] = _parts(f"graph {name!r}", *sections)
    return dims, graphs


def _parts(where: str, inputs: Any, params: Any, nodes: Any, outputs: Any) -> Parts:
    def each(rows: list[Any], fields: _Fields, section: str) -> list[list[Any]]:
        return [_fields(row, fields, f"{where}, {section}[{n}]") for n, row in enumerate(rows)]

    declared = [Input(*row) for row in each(inputs, _INPUT, "inputs")]
    parts = Parts(declared, [Param(*row) for row in each(params, _PARAM, "params")], [], {})
    for name, op, sources, made, attributes in each(nodes, _NODE, "nodes"):
        decoded = {}
        for key, value in attributes.items():
            try:
                decoded[key] = _decoded(value)
            except MALFORMED as error:
                raise GraphError(f"{where}, node {name!r}, attribute {key!r}: {error}") from None
        parts.nodes.append(Node(name, op, sources, (name,) if made is None else made, decoded))
    for name, value in each(outputs, _OUTPUT, "outputs"):
        if name in parts.outputs:
            raise GraphError(f"{where}: there are two outputs named {name!r}")
        parts.outputs[name] = value
    return parts


def _fields(row: Any, fields: _Fields, where: str) -> list[Any]:
    if not isinstance(row, dict):
        raise GraphError(f"{where}: expected an object, got {type(row).__name__}")
    if unknown := sorted(row.keys() - fields.keys()):
        raise GraphError(f"{where}: unknown key {unknown[0]!r}: expected {', '.join(fields)}")
    values = [row.get(key, default) for key, (_, default) in fields.items()]
    for (key, (kind, _)), value in zip(fields.items(), values, strict=True):
        if value is _REQUIRED:
            raise GraphError(f"{where}: the key {key!r} is missing")
        if not isinstance(value, kind):
            raise GraphError(f"{where}: {key!r} cannot be of the type {type(value).__name__}")
    return values
