"""The nodes and edges of a DecoderIR: validation, and conversion to and from backward nodes."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from uopc.errors import GraphError

BACKWARD = "_BWD"


class Arity(NamedTuple):
    inputs: int
    outputs: int


_UNARY = ("RMSNORM", "LAYERNORM", "LINEAR_QKV", "ATTENTION", "LINEAR", "GELU")
OPS = dict.fromkeys(_UNARY, Arity(1, 1))
OPS |= {"ADD": Arity(2, 1), "SWIGLU": Arity(2, 1), "SPLIT": Arity(1, 2)}


def forward_arity(op: str) -> Arity:
    return OPS[op.removesuffix(BACKWARD)]


class Port(NamedTuple):
    """One output of one node."""

    layer: int
    node: int
    output: int = 0

    def __str__(self) -> str:
        return f"L{self.layer}:N{self.node}:{self.output}"


Edge: TypeAlias = Port | None  # None is "IN", what comes into the layer.


class IRNode(NamedTuple):
    """One op in a layer. Only backward nodes use `forward` and `of`.

    `forward` is the forward node's inputs, and output i is the gradient of `forward[i]`. Input i
    is a gradient of the forward node's output `of[i]`. Gradients of the same output add up.
    """

    layer: int
    node: int
    op: str
    inputs: tuple[Edge, ...]
    forward: tuple[Edge, ...] = ()
    of: tuple[int, ...] = ()

    @property
    def is_backward(self) -> bool:
        return self.op.endswith(BACKWARD)

    @property
    def outputs(self) -> tuple[Port, ...]:
        arity = forward_arity(self.op)
        count = arity.inputs if self.is_backward else arity.outputs
        return tuple(Port(self.layer, self.node, output) for output in range(count))

    @property
    def label(self) -> str:
        return f"L{self.layer} N{self.node} {self.op}"


def by_layer(nodes: Iterable[IRNode]) -> list[list[IRNode]]:
    """Layers run in the order in which they first appear."""
    layers = defaultdict(list)
    for node in nodes:
        layers[node.layer].append(node)
    return list(layers.values())


def check_op(node: IRNode) -> None:
    if node.op.removesuffix(BACKWARD) not in OPS:
        hint = "".join(f": is it {op}?" for op in difflib.get_close_matches(node.op, OPS, 1))
        raise GraphError(f"L{node.layer} N{node.node}: unknown op {node.op!r}{hint}")


def check(nodes: Sequence[IRNode], num_layers: int) -> None:
    """`nodes` are in the order in which they run."""
    if not nodes:
        raise GraphError("there are no nodes")
    for node in nodes:
        check_op(node)
    everything = {port for node in nodes for port in node.outputs}
    earlier: set[Port] = set()
    for node in nodes:
        takes, gives = forward_arity(node.op)
        if node.is_backward != nodes[0].is_backward:
            raise GraphError(f"{node.label}: forward and backward ops cannot be mixed")
        if not 0 <= node.layer < num_layers:
            raise GraphError(f"{node.label}: num_layers is {num_layers}")
        if node.outputs[0] in earlier:
            raise GraphError(f"{node.label}: two nodes have this id")
        for edge in node.inputs:
            if edge is not None and edge not in earlier:
                why = "comes too late" if edge in everything else "is dangling: no node gives it"
                raise GraphError(f"{node.label}: its input {edge} {why}")
        if not node.is_backward and len(node.inputs) != takes:
            raise GraphError(f"{node.label}: it takes {takes} inputs, got {len(node.inputs)}")
        if node.is_backward and (len(node.of) != len(node.inputs) or {*node.of} - {*range(gives)}):
            raise GraphError(f'{node.label}: "of" must name a forward output for each input')
        earlier.update(node.outputs)
    if nodes[0].is_backward:
        check(forward_nodes(nodes), num_layers)
    for layer in by_layer(nodes):
        if not layer[-1].is_backward and len(layer[-1].outputs) != 1:
            raise GraphError(f"{layer[-1].label}: a layer's last node must have one output")


def forward_nodes(backward: Sequence[IRNode]) -> list[IRNode]:
    return [IRNode(n.layer, n.node, n.op.removesuffix(BACKWARD), n.forward) for n in backward[::-1]]


def backward_nodes(forward: Sequence[IRNode]) -> list[IRNode]:
    gradients: dict[Edge, list[Edge]] = defaultdict(list)
    nodes = []
    for layer in by_layer(forward)[::-1]:
        gradients[layer[-1].outputs[0]].insert(0, None)
        for node in layer[::-1]:
            inputs = tuple(edge for port in node.outputs for edge in gradients[port])
            of = tuple(port.output for port in node.outputs for _ in gradients[port])
            nodes.append(IRNode(node.layer, node.node, node.op + BACKWARD, inputs, node.inputs, of))
            for source, gradient in zip(node.inputs, nodes[-1].outputs, strict=True):
                gradients[source].append(gradient)
    return nodes
