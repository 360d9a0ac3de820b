"""For inference: folds constants, drops dead nodes and prepacks weights, all once at load."""

import contextlib
from collections.abc import Mapping
from typing import Any

from uopc.dtype import dtypes
from uopc.errors import GraphError
from uopc.graph import Node, Param, Program
from uopc.graph.check import CheckedGraph
from uopc.graph.interpreter import Interpreter
from uopc.graph.records import Parts
from uopc.ir.uop import upper
from uopc.onnx.loading.importer import MAIN
from uopc.onnx.ops import winograd
from uopc.onnx.ops.prepack import FROM_PANELS, panel_order, to_panels
from uopc.onnx.registry import type_of_op
from uopc.onnx.values import Host
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

_SMALL_BYTES = 1 << 22  # A larger result is folded only if it is no larger than its weights.
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


def fold_constants(program: Program, weights: dict[str, Host]) -> tuple[Program, dict[str, Tensor]]:
    """A Program that gives the same outputs, and its parameters."""
    graphs = program._checked()
    params = {key.partition("/")[2]: Tensor(data) for key, data in weights.items()}
    params |= {name: value.clone() for name, value in _folded(graphs, params).items()}
    old = program.graphs.pop(MAIN)
    nodes = _prepack(_live_nodes(graphs[MAIN], params), params)
    read = {name for node in nodes for name in node.inputs} | set(old.outputs.values())
    params = {name: tensor for name, tensor in params.items() if name in read}
    specs = [Param(n, fixed(n, x.shape), "zeros", x.dtype, frozen=True) for n, x in params.items()]
    program.graph(MAIN)._add_parts(Parts([*old.inputs.values()], specs, nodes, old.outputs))
    return program, {f"{MAIN}/{name}": tensor for name, tensor in params.items()}


def _folded(graphs: Mapping[str, CheckedGraph], params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The values that depend only on weights and are small enough to keep, as lazy tensors."""
    main, values, folded = graphs[MAIN], dict[str, Any](params), dict[str, Tensor]()
    interp = Interpreter(graphs, main, {}, {}, dtypes.float32, lambda key, _: params[key])
    sources = {name: {name} for name in params}  # The weights that each value depends on.
    for number, (node, op) in enumerate(main.steps):
        inputs = [name for name in node.inputs if name is not None]
        is_repeatable = not op.subgraphs and not type_of_op(node.op).startswith(_RANDOM)
        if not is_repeatable or not all(name in values for name in inputs):
            continue
        with contextlib.suppress(GraphError):  # The first run will report it.
            interp.run_steps(values, range(number, number + 1))
        weights = {source for name in inputs for source in sources[name]}
        limit = max(_SMALL_BYTES, sum(upper(params[source].nbytes()) for source in weights))
        results = [values.get(name) for name in node.outputs]
        sources |= dict.fromkeys(node.outputs, weights)
        if weights and all(isinstance(x, Tensor) and upper(x.nbytes()) <= limit for x in results):
            folded |= {name: values[name] for name in node.outputs}
    return folded


def _live_nodes(graph: CheckedGraph, known: Mapping[str, Tensor]) -> list[Node]:
    wanted, nodes = set[str | None](graph.outputs.values()), []
    for node, _ in reversed(graph.steps):
        if any(name in wanted and name not in known for name in node.outputs):
            nodes.append(node)
            wanted.update(node.inputs)
    return nodes[::-1]


def _prepack(nodes: list[Node], params: dict[str, Tensor]) -> list[Node]:
    """Adds to `params` each weight in its kernel's layout, and makes its nodes read that."""
    steps = []
    for node in nodes:
        first, name, *rest = [*node.inputs, None, None][: max(len(node.inputs), 2)]
        if name in params and winograd.applies_to(node, params[name]):
            if (stored := f"{name}:transformed") not in params:
                params[stored] = winograd.transform_weight(params[name]).clone()
            padding = {k: v for k, v in node.attributes.items() if k in ("pads", "auto_pad")}
            node = Node(node.name, winograd.BY_TILES, (first, stored, *rest), node.outputs, padding)
        elif name in params and (order := panel_order(node, params[name])):
            stored, viewed = f"{name}:panels{order[0]}", f"{name}:from_panels{order[0]}"
            if stored not in params:
                params[stored] = to_panels(params[name], order).clone()
                steps.append(Node(viewed, FROM_PANELS, (stored,), (viewed,), {"order": order}))
            node = node._replace(inputs=(first, viewed, *rest))
        steps.append(node)
    return steps
