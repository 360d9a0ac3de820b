"""Validates a Program as far as possible without sizes, and sorts its nodes topologically."""

from __future__ import annotations

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from uopc.errors import GraphError
from uopc.graph.calls import check_call, makes_params
from uopc.graph.dims import size_factors
from uopc.graph.records import Input, Node, Param, Parts
from uopc.graph.registry import Op, op_for, output_count
from uopc.graph.serialize import to_json

MAX_CALL_DEPTH = 48
T = TypeVar("T")


class CheckedGraph(NamedTuple):
    name: str
    inputs: Sequence[Input]
    params: Sequence[Param]
    steps: Sequence[tuple[Node, Op]]  # The nodes in topological order, each with its op.
    outputs: Mapping[str, str]
    callees: Sequence[str]
    has_inner_params: bool = False  # Whether its nodes, or the graphs that they call, have any.

    def locate(self, node: Node) -> str:
        return f"graph {self.name!r}, node {node.name!r} ({node.op})"

    def inputs_by_name(self, values: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: value for spec, value in zip(self.inputs, values, strict=True)}

    def digest(self) -> str:
        """Of all but the graphs that it calls, and the code of its ops."""
        nodes = [node for node, _ in self.steps]
        parts = Parts(list(self.inputs), list(self.params), nodes, dict(self.outputs))
        return hashlib.sha256(to_json({}, {self.name: parts}).encode()).hexdigest()

    def mentions(self, dim: str) -> bool:
        """Whether a shape or an attribute names this dimension, or a user's op could ask for it."""
        shapes = [spec.shape for spec in self.inputs] + [spec.shape for spec in self.params]
        return any(_mentions(shape, dim) for shape in shapes) or any(
            _mentions(node.attributes, dim) or (op.context and not op.is_built_in)
            for node, op in self.steps
        )


def _mentions(value: Any, dim: str) -> bool:
    if isinstance(value, dict | tuple):
        items = value.values() if isinstance(value, dict) else value
        return any(_mentions(item, dim) for item in items)
    return isinstance(value, str) and dim in size_factors(value)


def check_program(graphs: Mapping[str, Parts]) -> dict[str, CheckedGraph]:
    """The checked graphs, callees before callers."""
    counts = {name: len(parts.outputs) for name, parts in graphs.items()}
    checked = {name: _check_graph(name, graphs, counts) for name in graphs}
    order, cycle = topological_order({name: graph.callees for name, graph in checked.items()})
    if cycle:
        caller = checked[cycle[0]]
        node = next(n for n, op in caller.steps if cycle[1] in callees_of(n, op))
        raise GraphError(f"{caller.locate(node)}: the graphs call each other in {_cycle(cycle)}")
    depths: dict[str, int] = {}
    for name in order:
        graph = checked[name]
        depths[name] = 1 + max((depths[callee] for callee in graph.callees), default=0)
        if depths[name] > MAX_CALL_DEPTH:
            raise GraphError(f"graph {name!r}: calls are nested more than {MAX_CALL_DEPTH} deep")
        in_callees = any(checked[g].params or checked[g].has_inner_params for g in graph.callees)
        in_nodes = any(makes_params(*step) for step in graph.steps)
        checked[name] = graph._replace(has_inner_params=in_callees or in_nodes)
    return {name: checked[name] for name in order}


def callees_of(node: Node, op: Op) -> list[str]:
    return [name for key in op.subgraphs if (name := node.attributes.get(key)) is not None]


def _check_graph(name: str, graphs: Mapping[str, Parts], counts: Mapping[str, int]) -> CheckedGraph:
    parts = graphs[name]
    graph = CheckedGraph(name, parts.inputs, parts.params, (), parts.outputs, ())
    producers = {value: node.name for node in parts.nodes for value in node.outputs}
    defined = {*producers, *(i.name for i in parts.inputs), *(p.name for p in parts.params)}
    steps: dict[str, tuple[Node, Op]] = {}
    for node in parts.nodes:
        try:
            steps[node.name] = node, (op := op_for(node.op, node.inputs, node.attributes))
            if missing := [v for v in node.inputs if v is not None and v not in defined]:
                raise ValueError(f"nothing defines its input {missing[0]!r}")
            for callee in callees_of(node, op):
                if not isinstance(callee, str) or callee not in counts:
                    raise ValueError(f"there is no graph {callee!r}")
            check_call(node, graphs)
            expected = output_count(node.op, node.attributes, counts)
            if (expected or op.outputs is None) and len(node.outputs) != (expected or 1):
                raise ValueError(f"it gives {expected or 1} outputs, not {len(node.outputs)}")
        except ValueError as error:
            raise GraphError(f"{graph.locate(node)}: {error}") from None
    for output, value in parts.outputs.items():
        if value not in defined:
            raise GraphError(f"graph {name!r}, output {output!r}: nothing defines {value!r}")
    needs = {n.name: [producers[v] for v in n.inputs if v in producers] for n in parts.nodes}
    order, cycle = topological_order(needs)
    if cycle:
        raise GraphError(f"{graph.locate(steps[cycle[0]][0])}: it is part of {_cycle(cycle)}")
    callees = dict.fromkeys(callee for step in steps.values() for callee in callees_of(*step))
    return graph._replace(steps=[steps[node] for node in order], callees=list(callees))


def _cycle(names: Sequence[str]) -> str:
    shown = [*map(repr, names[:8]), *["..."] * (len(names) > 8)]
    return f"a cycle, {' needs '.join(shown)}"


def topological_order(needs: Mapping[T, Iterable[T]]) -> tuple[list[T], list[T]]:
    """Kahn's algorithm, stable in the order of `needs`. Returns the order, and a cycle if any."""
    keys, waiting = list(needs), {key: set(needed) for key, needed in needs.items()}
    dependents: dict[T, list[int]] = defaultdict(list)
    for number, key in enumerate(keys):
        for needed in waiting[key]:
            dependents[needed].append(number)
    ready, order = [n for n, key in enumerate(keys) if not waiting[key]], []
    while ready:
        order.append(done := keys[heapq.heappop(ready)])
        for number in dependents[done]:
            waiting[keys[number]].remove(done)
            if not waiting[keys[number]]:
                heapq.heappush(ready, number)
    if len(order) == len(keys):
        return order, []
    walk: dict[T, int] = {}
    key = next(key for key in keys if waiting[key])
    while key not in walk:
        walk[key] = len(walk)
        key = next(needed for needed in needs[key] if needed in waiting[key])
    return order, [*list(walk)[walk[key] :], key]
