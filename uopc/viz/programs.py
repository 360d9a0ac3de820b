"""Draws the graphs of a Program."""

import graphlib

from uopc.graph.program import Graph, Program, attribute_texts, node_text, type_text
from uopc.viz.dag import Box, dag_svg
from uopc.viz.markup import Html, counted, drawing, folded, heading, join, note, scrolling, tag

_MOST_NODES = 1000


def program_html(program: Program) -> Html:
    dims = [f"{name}={size}" for name, size in program.dims.items()]
    graphs = [
        folded(f"{name}: {counted(len(graph.nodes), 'node')}", _drawn(graph), shown=not index)
        for index, (name, graph) in enumerate(program.graphs.items())
    ]
    return drawing(heading("Program", counted(len(graphs), "graph"), *dims), *graphs)


def graph_html(graph: Graph) -> Html:
    return drawing(heading(graph.name, counted(len(graph.nodes), "node")), _drawn(graph))


def _drawn(graph: Graph) -> Html:
    """It may be unfinished or wrong, so nothing about it is taken for granted."""
    nodes = list(graph.nodes.values())[:_MOST_NODES]
    is_whole = len(nodes) == len(graph.nodes)
    reads = [(value, ("node", node.name)) for node in nodes for value in node.inputs if value]
    outputs = graph.outputs if is_whole else {}
    reads += [(value, ("output", name)) for name, value in outputs.items()]
    makers = {value: ("node", node.name) for node in nodes for value in node.outputs}
    boxes: dict[tuple[str, str], Box] = {}  # By "value", "node" or "output", and name.
    for name, declared in graph.inputs.items():
        boxes["value", name] = Box(name, (type_text(declared),), kind="input")
    needed = {value for value, _ in reads}
    for name, param in graph.params.items():
        if is_whole or name in needed:
            about = type_text(param) + " frozen" * param.frozen
            boxes["value", name] = Box(name, (about,), f"{name}\n{about}\n{param.init}", "param")
    for node in nodes:
        title = " ".join([node.op, *attribute_texts(node)])
        boxes["node", node.name] = Box(title, (node.name,), node_text(node))
    for name in outputs:
        boxes["output", name] = Box(name, ("output",), kind="output")
    edges = [(makers.get(value, ("value", value)), reader) for value, reader in reads]
    remark = "not defined" if is_whole else ""
    for (kind, name), _ in edges:
        boxes.setdefault((kind, name), Box(name, (remark,), kind="reduce"))
    try:
        svg = scrolling(dag_svg(boxes, edges, graph.name))
    except graphlib.CycleError:
        return join([note("It has a cycle."), tag("pre", graph)])
    return join([svg, None if is_whole else note(f"Only the first {_MOST_NODES:,} are drawn.")])
