"""A decoder's layers as a list of nodes, and its text and JSON formats."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from uopc.errors import GraphError
from uopc.llm import wiring
from uopc.llm.config import ALIASES, OPTIONAL, REQUIRED, ModelConfig, as_int
from uopc.llm.wiring import BACKWARD, Edge, IRNode, Port
from uopc.util.json_files import read_json, write_document

_VERSION = 1
_PORT = re.compile(r"L(\d{1,9}):N(\d{1,9})(?::(\d{1,9}))?", re.ASCII)
_HEADER = ("layers", "hidden_size", "intermediate_size", "heads", "kv_heads", "vocab", "ctx", "eps")
# Each node's op, then its inputs: the layer's input, [node] or [node, output].
_IN = None
_LLAMA_LAYER: Sequence[tuple[Any, ...]] = (
    ("RMSNORM", _IN), ("LINEAR_QKV", [0]), ("ATTENTION", [1]), ("ADD", _IN, [2]),
    ("RMSNORM", [3]), ("LINEAR", [4]), ("SPLIT", [5]), ("SWIGLU", [6, 0], [6, 1]),
    ("LINEAR", [7]), ("ADD", [3], [8]),
)  # fmt: skip
_GPT2_LAYER: Sequence[tuple[Any, ...]] = (
    ("LAYERNORM", _IN), ("LINEAR_QKV", [0]), ("ATTENTION", [1]), ("ADD", _IN, [2]),
    ("LAYERNORM", [3]), ("LINEAR", [4]), ("GELU", [5]), ("LINEAR", [6]), ("ADD", [3], [7]),
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class DecoderIR:
    """The layers that run between a checkpoint's embedding and its final norm.

    `unstated` names the fields of `config` that a file left out, which the checkpoint supplies.
    """

    config: ModelConfig
    nodes: Sequence[IRNode]
    unstated: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        nodes = tuple(node for layer in wiring.by_layer(self.nodes) for node in layer)
        object.__setattr__(self, "nodes", nodes)
        wiring.check(nodes, self.config.num_layers)

    @staticmethod
    def from_config(config: ModelConfig) -> DecoderIR:
        """GPT-2's layers for that family, and Llama's for any other."""
        layout = _GPT2_LAYER if config.model_type == "gpt2" else _LLAMA_LAYER
        nodes = [
            IRNode(layer, number, op, tuple(source and Port(layer, *source) for source in sources))
            for layer in range(config.num_layers)
            for number, (op, *sources) in enumerate(layout)
        ]
        return DecoderIR(config, nodes)

    @property
    def is_backward(self) -> bool:
        """Whether its nodes compute gradients."""
        return self.nodes[0].is_backward

    def backward(self) -> DecoderIR:
        """The nodes in reverse, each reading the gradients of its forward node's outputs."""
        if self.is_backward:
            raise GraphError("backward: this IR is a backward one already")
        return DecoderIR(self.config, wiring.backward_nodes(self.nodes), self.unstated)

    def forward(self) -> DecoderIR:
        """The IR that a backward one differentiates. A forward IR returns itself."""
        if not self.is_backward:
            return self
        return DecoderIR(self.config, wiring.forward_nodes(self.nodes), self.unstated)

    def __repr__(self) -> str:
        return f"<DecoderIR of {len(self.nodes)} nodes>"

    def __str__(self) -> str:
        values = [repr(getattr(self.config, name)).removesuffix(".0") for name in ALIASES]
        lines = [" ".join(map("{}={}".format, (*_HEADER, "rope_theta"), values))]
        sole = {node.outputs[0] for node in self.nodes if len(node.outputs) == 1}
        for node in self.nodes:
            inputs = [_edge_text(e).removesuffix(":0" if e in sole else "") for e in node.inputs]
            outputs = ",".join(map(str, node.outputs))
            lines.append(f"{node.label} outputs=[{outputs}] inputs=[{','.join(inputs)}]")
        return "\n".join(lines)

    def to_json(self) -> str:
        """The JSON that `save` writes, with one node on each line."""
        head: dict[str, Any] = {"version": _VERSION}
        head["config"] = {name: getattr(self.config, name) for name in ALIASES}
        if self.unstated:
            head["unstated"] = sorted(self.unstated)
        members = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        nodes = ",\n".join(f"    {json.dumps(_node_to_json(node))}" for node in self.nodes)
        return f'{{\n{members}  "nodes": [\n{nodes}\n  ]\n}}\n'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, which replaces any old file only once it is complete."""
        write_document(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> DecoderIR:
        """Reads what `save` or another tool wrote."""
        return from_document(read_json(path), path)


def _edge_text(edge: Edge) -> str:
    return "IN" if edge is None else str(edge)


def _default_of(op: str, count: int) -> tuple[int, ...]:
    """The `of` that a file may leave out, for a backward node with `count` inputs."""
    if (outputs := wiring.forward_arity(op).outputs) == 1:
        return (0,) * count
    return tuple(range(count)) if count == outputs else ()


def _node_to_json(node: IRNode) -> dict[str, Any]:
    entry: dict[str, Any] = {"layer": node.layer, "node": node.node, "op": node.op}
    entry |= {"outputs": [*map(str, node.outputs)], "inputs": [*map(_edge_text, node.inputs)]}
    if node.is_backward:
        entry["forward"] = [*map(_edge_text, node.forward)]
        if node.of != _default_of(node.op, len(node.inputs)):
            entry["of"] = node.of
    return entry


def from_document(document: Any, path: str | os.PathLike[str]) -> DecoderIR:
    try:
        return _parse(document)
    except ValueError as error:
        raise GraphError(f"cannot read {path}: {error}") from None


def _parse(document: Any) -> DecoderIR:
    if not isinstance(document, dict) or not isinstance(given := document.get("config"), dict):
        raise ValueError('expected an object with "config" and "nodes"')
    if (version := document.get("version", _VERSION)) != _VERSION:
        raise ValueError(f"it has version {version!r}, and this uopc reads {_VERSION}")
    if missing := [name for name in REQUIRED if given.get(name) is None]:
        raise ValueError(f"its config has no {missing[0]}")
    required = {name: given[name] for name in REQUIRED}
    required["num_key_value_heads"] = given["num_attention_heads"]
    stated = {name: given[name] for name in OPTIONAL if given.get(name) is not None}
    config, blank = ModelConfig(**required | stated), ModelConfig(**required)
    listed = _list(document, "unstated", "the file", [])
    unedited = {name for name in stated if name in listed and stated[name] == getattr(blank, name)}
    unstated = frozenset(name for name in OPTIONAL if name not in stated or name in unedited)
    entries = _list(document, "nodes", "the file")
    nodes = [_node_from_json(entry, number) for number, entry in enumerate(entries)]
    if all(node.is_backward for node in nodes):
        if _has_forward_edges(nodes):
            copies = [node._replace(forward=node.inputs) for node in nodes]
            return DecoderIR(config, wiring.forward_nodes(copies), unstated).backward()
        if not any(node.forward for node in nodes):
            nodes = _with_forward_edges(nodes)
    return DecoderIR(config, nodes, unstated)


def _list(entry: Mapping[str, Any], key: str, where: str, default: Any = None) -> list[Any]:
    if not isinstance(found := entry.get(key, default), list):
        raise ValueError(f'{where} needs a list "{key}"')
    return found


def _edges(words: Sequence[Any], where: str) -> tuple[Edge, ...]:
    edges: list[Edge] = []
    for word in words:
        if not (match := _PORT.fullmatch(str(word))) and word != "IN":
            raise ValueError(f'{where}: {word!r} is neither "IN" nor a reference like "L0:N1:0"')
        edges.append(Port(*map(int, match.groups("0"))) if match else None)
    return tuple(edges)


def _node_from_json(entry: Any, number: int) -> IRNode:
    if not isinstance(entry, dict) or not isinstance(op := entry.get("op"), str):
        raise ValueError(f'entry {number} of "nodes" is not an object with an "op"')
    layer, index = (as_int(f"{k} of entry {number}", entry.get(k), 0) for k in ("layer", "node"))
    wiring.check_op(node := IRNode(layer, index, op, ()))
    where = node.label
    node = node._replace(inputs=_edges(_list(entry, "inputs", where), where))
    outputs = _edges(_list(entry, "outputs", where, []), where)
    forward_outputs = node._replace(op=op.removesuffix(BACKWARD)).outputs
    if outputs not in ((), node.outputs, forward_outputs):
        raise ValueError(f"{where}: its outputs must be {', '.join(map(str, node.outputs))}")
    if not node.is_backward:
        return node
    of = _list(entry, "of", where, [*_default_of(op, len(node.inputs))])
    forward = _edges(_list(entry, "forward", where, []), where)
    return node._replace(forward=forward, of=tuple(as_int(f'{where}: "of"', n, 0) for n in of))


def _has_forward_edges(nodes: Sequence[IRNode]) -> bool:
    """Whether backward nodes still have their forward inputs, which mostly point down the list."""
    indices = {(node.layer, node.node): index for index, node in enumerate(nodes)}
    offsets = [
        indices[edge.layer, edge.node] - index
        for index, node in enumerate(nodes)
        for edge in node.inputs
        if edge is not None and (edge.layer, edge.node) in indices
    ]
    if not offsets:
        return not any(node.forward for node in nodes)
    return sum(offset > 0 for offset in offsets) > sum(offset < 0 for offset in offsets)


def _with_forward_edges(nodes: Sequence[IRNode]) -> list[IRNode]:
    """Recovers a missing "forward" from the backward edges: each is a forward edge, reversed."""
    readers = {
        edge: Port(node.layer, node.node, output)
        for node in nodes
        for edge, output in zip(node.inputs, node.of, strict=False)
    }
    return [node._replace(forward=tuple(map(readers.get, node.outputs))) for node in nodes]
