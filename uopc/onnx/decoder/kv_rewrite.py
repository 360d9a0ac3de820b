"""Finds where a decoder adds to its past keys and values, and makes it add in place."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from uopc.decode.kv_cache import KVCache
from uopc.errors import GraphError
from uopc.graph.check import CheckedGraph
from uopc.graph.records import Input, Node
from uopc.graph.registry import built_in, op_for
from uopc.onnx.ops.attention import append_to_past
from uopc.onnx.registry import producers_of, traced_back, type_of_op
from uopc.onnx.values import AnyValue, as_tensor
from uopc.tensor import Tensor

# The ops that append. Each maps the index of a present output to that of its past input.
_APPENDERS = {
    "Concat": {0: 0},
    "Attention": {1: 4, 2: 5},
    "GroupQueryAttention": {1: 3, 2: 4},
    "MultiHeadAttention": {1: 6, 2: 7},
}


class Declined(Exception):
    """Says which node and input keep a cache from growing in place, and why."""

    @classmethod
    def at(cls, node: Node, value: str | None, why: str) -> Declined:
        return cls(f"node {node.name!r} ({type_of_op(node.op)}), input {value!r}: {why}")


class Past(NamedTuple):
    """A graph input that is fed the previous run's output `present`."""

    input: Input
    present: str
    axis: int | None  # The one that grows with the tokens.
    node: Node | None = None  # The node that appends to the past, if there is one.
    input_index: int = 0  # Of the past, among that node's inputs.
    passthroughs: tuple[Node, ...] = ()  # Casts and the like around it, which must be no-ops.

    @property
    def mismatch(self) -> str:
        names = f"the output {self.present!r} is not the input {self.input.name!r}"
        return f"{names} with new tokens at its end"

    def shape(self, batch: int, length: int) -> tuple[int, ...]:
        sizes = [size if isinstance(size, int) else batch for size in self.input.shape or ()]
        return tuple([length if axis == self.axis else size for axis, size in enumerate(sizes)])


@built_in("onnx.Append")
def append(past: KVCache, new: AnyValue) -> Tensor:
    return append_to_past(past, as_tensor(new))


def _find_appends(graph: CheckedGraph) -> dict[tuple[str, str], Past]:
    """The pasts that some node appends to, keyed by the names of the input and the output."""
    producers, found = producers_of(node for node, _ in graph.steps), {}
    inputs: dict[str | None, Input] = {declared.name: declared for declared in graph.inputs}
    for present, output in graph.outputs.items():
        value, after = traced_back(output, producers)
        if (node := producers.get(value)) is None:
            continue
        is_concat = (kind := type_of_op(node.op)) == "Concat"
        index = _APPENDERS.get(kind, {}).get(node.outputs.index(value))
        if index is None or index >= len(node.inputs) or (is_concat and len(node.inputs) != 2):
            continue
        name, before = traced_back(node.inputs[index], producers)
        axis = node.attributes.get("axis", 1) if is_concat else 2
        if (declared := inputs.get(name)) and -(rank := len(declared.shape or ())) <= axis < rank:
            past = Past(declared, present, axis % rank, node, index, (*before, *after))
            found[declared.name, present] = past
    return found


def find_pasts(graph: CheckedGraph, pairs: Mapping[str, str] | None = None) -> dict[str, Past]:
    """`pairs` maps inputs to outputs. By default their names or an append relate them."""
    appends, inputs = _find_appends(graph), {declared.name: declared for declared in graph.inputs}
    if pairs is None:
        guesses = {name: re.sub("past(_key_values)?", "present", name, count=1) for name in inputs}
        pairs = {name: out for name, out in appends if len(inputs[name].shape or ()) > 2} | {
            name: out for name, out in guesses.items() if out != name and out in graph.outputs
        }
    if not pairs:
        raise GraphError(
            f"Decoder: none of the inputs {list(inputs)} is the past of one of the outputs "
            f"{list(graph.outputs)}: pair them with `caches`"
        )
    pasts = {}
    for name, present in pairs.items():
        if name not in inputs or present not in graph.outputs:
            raise GraphError(f"Decoder: {name!r} must be an input, and {present!r} an output")
        if not (shape := inputs[name].shape) or inputs[name].dtype is None:
            raise GraphError(f"Decoder: the input {name!r} must declare its type and its shape")
        free = [axis for axis, size in enumerate(shape) if axis and not isinstance(size, int)]
        past = appends.get((name, present), Past(inputs[name], present, max(free, default=None)))
        has_fixed_size = past.node and isinstance(shape[past.axis or 0], int)
        pasts[name] = Past(inputs[name], present, None) if has_fixed_size else past
    return pasts


def cache_name(past: str) -> str:
    return f"{past}:cache"


def rewrite_appends(graph: CheckedGraph, pasts: Mapping[str, Past]) -> CheckedGraph:
    """Makes each node that appends to a past read the `KVCache` called `cache_name(past)`.

    All other nodes still read the past's own name, as a view that ends where the write begins.
    """
    changed: dict[str, Node] = {}
    for name, past in pasts.items():
        if past.node is None:
            raise _not_appended(graph, past)
        node = changed.get(past.node.name, past.node)
        inputs = list(node.inputs)
        inputs[past.input_index] = cache_name(name)
        node = node._replace(inputs=tuple(inputs))
        if type_of_op(node.op) == "Concat":
            node = node._replace(op="onnx.Append", attributes={})
        changed[node.name] = node
    new_steps = {name: (x, op_for(x.op, x.inputs, x.attributes)) for name, x in changed.items()}
    steps = [new_steps.get(node.name, (node, op)) for node, op in graph.steps]
    presents = {past.present for past in pasts.values()}
    outputs = {name: value for name, value in graph.outputs.items() if name not in presents}
    return graph._replace(steps=steps, outputs=outputs)


def _not_appended(graph: CheckedGraph, past: Past) -> Declined:
    why = past.mismatch
    if past.axis is None:
        why = f"the input {past.input.name!r} has a fixed size, so it does not grow"
    producers = producers_of(node for node, _ in graph.steps)
    node = producers.get(traced_back(graph.outputs[past.present], producers)[0])
    return Declined(why) if node is None else Declined.at(node, next(iter(node.inputs), None), why)
