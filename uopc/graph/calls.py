"""The ops `call` and `repeat`, and what the checker and the node count need to know of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uopc.graph.dims import resolve
from uopc.graph.records import Node, Parts
from uopc.graph.registry import Op, OpContext, built_in, op_for, op_named
from uopc.ir.uop import Dim
from uopc.tensor import Tensor
from uopc.tensor.sizes import fix_automatic

_MAX_ITERATIONS = 1 << 16


def _callee_outputs(attributes: Mapping[str, Any], graphs: Mapping[str, int]) -> int | None:
    return count if (count := graphs[attributes["graph"]]) > 1 else None


@built_in("call", context=True, outputs=_callee_outputs, subgraphs=["graph"])
def _call(context: OpContext, *inputs: Tensor, graph: str) -> list[Tensor]:
    return context.call(graph, inputs)


@built_in("repeat", params=True, outputs=_callee_outputs, subgraphs=["graph"])
def _repeat(
    context: OpContext, *inputs: Tensor, n: int | str, graph: str | None = None,
    op: str | None = None, shared: bool = False, **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    """An unrolled loop. Each iteration's outputs replace the first inputs, and the rest stay."""
    fix_automatic("it counts the iterations of a repeat", count := context.size(n))
    if not isinstance(count, int) or not 0 <= count <= _MAX_ITERATIONS:
        raise ValueError(f"n must be a fixed number from 0 to {_MAX_ITERATIONS}, got {count}")
    values, carried = list(inputs), len(context.node.outputs)
    for iteration in range(count):
        inner = context if shared else context.separate(str(iteration))
        results = inner.call(graph, values) if graph else inner.apply(op or "", values, attributes)
        if not len(results) == carried <= len(values):
            raise ValueError(f"{len(results)} outputs cannot replace {carried} of its inputs")
        values[:carried] = results
    return values[:carried]


def trip_count(repeat: Node, dims: Mapping[str, Dim]) -> int:
    """1 if `dims` do not tell, or if the op itself will reject the count."""
    try:
        count = resolve(repeat.attributes["n"], dims)
    except ValueError:
        return 1
    return count if isinstance(count, int) and 0 <= count <= _MAX_ITERATIONS else 1


def makes_params(node: Node, op: Op) -> bool:
    """Whether a node has parameters, not counting those of the graphs that it calls."""
    if node.op != "repeat":
        return op.params
    return (repeated := node.attributes.get("op")) is not None and op_named(repeated).params


def check_call(node: Node, graphs: Mapping[str, Parts]) -> None:
    """The graph or op that a `call` or a `repeat` runs must take its inputs and attributes."""
    if node.op not in ("call", "repeat"):
        return
    graph, op = node.attributes.get("graph"), node.attributes.get("op")
    passed = {k: v for k, v in node.attributes.items() if k not in ("graph", "op", "n", "shared")}
    if (graph is None) == (op is None):
        raise ValueError("repeat takes either the attribute 'graph' or the attribute 'op'")
    if op is not None:
        op_for(op, node.inputs, passed)
    elif passed:
        raise ValueError(f"unknown attribute {next(iter(passed))!r}")
    elif (count := len(graphs[str(graph)].inputs)) != len(node.inputs):
        raise ValueError(f"graph {graph!r} takes {count} inputs, got {len(node.inputs)}")
    elif None in node.inputs:
        raise ValueError(f"no input of graph {graph!r} can be left out")
