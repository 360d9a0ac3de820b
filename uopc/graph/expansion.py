"""Limits the number of nodes that the calls and repeats of one run expand to.

Calls are inlined and repeats unrolled, so a file of a few lines can ask for more nodes than any
machine could build: 30 graphs that each call the next twice make 2^30. The count visits each graph
once, before anything is built. Trip counts that depend on a callee's inputs are added when reached.
"""

import functools
from collections.abc import Iterable, Mapping

from uopc.errors import GraphError
from uopc.graph.calls import trip_count
from uopc.graph.check import CheckedGraph, callees_of
from uopc.graph.dims import names_in
from uopc.graph.records import Node
from uopc.graph.registry import Op
from uopc.ir.uop import Dim

# A node takes about 70 microseconds and 1 KiB to build, so this many take 20 minutes and 16 GiB.
MAX_NODES = 1 << 24


class Expansion:
    """The node count of one run. A callee's inputs can rebind any of `dims` but the `fixed`."""

    def __init__(
        self, graphs: Mapping[str, CheckedGraph], dims: Mapping[str, Dim], fixed: Mapping[str, Dim]
    ) -> None:
        self._graphs, self._dims, self._fixed = graphs, dims, fixed
        self._graph_sizes: dict[str, int] = {}
        self._nodes = 0

    def count(self, graph: CheckedGraph, steps: Iterable[tuple[Node, Op]]) -> None:
        """Starts the count with what these nodes of the outermost graph expand to."""
        self._nodes = 0
        for node, op in steps:
            self._nodes += self._expanded(node, op)
            _check_limit(self._nodes, graph, node)

    def enter(
        self, graph: CheckedGraph, node: Node, op: Op, dims: Mapping[str, Dim], outer: int
    ) -> int:
        """Adds the uncounted iterations of a node about to run, and returns its trip count, or 1.

        Each of the `outer` iterations of the enclosing repeats is assumed to add as many.
        """
        if node.op != "repeat":
            return 1
        trips = trip_count(node, dims)
        more = trips * (1 + self._body_size(node, op)) - self._expanded(node, op)
        self._nodes += more
        _check_limit(max(self._nodes, more * outer), graph, node)
        return trips

    @functools.cached_property
    def _constant_dims(self) -> dict[str, Dim]:
        """The dimensions that no callee rebinds, and so have one value in every graph."""
        called = {callee for graph in self._graphs.values() for callee in graph.callees}
        shapes = [spec.shape for name in called for spec in self._graphs[name].inputs]
        rebound = {name for shape in shapes for name in names_in(shape)} - self._fixed.keys()
        return {name: size for name, size in self._dims.items() if name not in rebound}

    def _expanded(self, node: Node, op: Op) -> int:
        body = self._body_size(node, op)
        return trip_count(node, self._constant_dims) * (1 + body) if node.op == "repeat" else body

    def _body_size(self, node: Node, op: Op) -> int:
        """An op with several graphs, such as ONNX's If, is taken to run the largest once."""
        return max(map(self._graph_size, callees_of(node, op)), default=0)

    def _graph_size(self, name: str) -> int:
        if name not in self._graph_sizes:
            steps = self._graphs[name].steps
            self._graph_sizes[name] = sum(1 + self._expanded(*step) for step in steps)
        return self._graph_sizes[name]


def check_expansion(graphs: Mapping[str, CheckedGraph], defaults: Mapping[str, Dim]) -> None:
    """Counts a run of each graph, using only the dimensions that no input could decide."""
    decided = {name for g in graphs.values() for i in g.inputs for name in names_in(i.shape)}
    dims = {name: size for name, size in defaults.items() if name not in decided}
    expansion = Expansion(graphs, dims, {})
    for graph in graphs.values():
        expansion.count(graph, graph.steps)


def _check_limit(count: int, graph: CheckedGraph, node: Node) -> None:
    if count > MAX_NODES:
        why = f"too many nodes: at least {count:,}, and the limit is {MAX_NODES:,}"
        raise GraphError(f"{graph.locate(node)}: calls and repeats expand the program to {why}")
