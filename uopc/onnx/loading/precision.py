"""The rewrites that decide a model's accuracy, and above all where an fp16 or bf16 one rounds.

Ops widen their 16-bit inputs and give float32 (`registry.py`), so a value of a 16-bit type in the
model may be a tensor of either width. Weights and inputs keep their width, also through ops that
only move elements. The importer rounds each graph's outputs. The passes here do the rest,
as onnxruntime's CPU provider does.
"""

from collections.abc import Mapping

from uopc.graph import Graph, Node, Program
from uopc.onnx.elements import FP16_OR_BF16
from uopc.onnx.native import TensorProto
from uopc.onnx.ops.casts import CAST, TO_HALF
from uopc.onnx.registry import OPERATORS_BY_NAME, producers_of, traced_back, type_of_op

_LOG_SUM_EXP = ("onnx.Log-1", "onnx.ReduceSum-1", "onnx.Exp-1")


def fuse_log_sum_exp(graph: Graph) -> None:
    """Replaces Log(ReduceSum(Exp(x))), which overflows and loses small terms, by ReduceLogSumExp.

    The ReduceSum and the Exp stay, in case other nodes read them.
    """
    producers = producers_of(graph.nodes.values())
    for log in list(graph.nodes.values()):
        reduce = producers.get(log.inputs[0] or "") if log.inputs else None
        exp = producers.get(reduce.inputs[0] or "") if reduce and reduce.inputs else None
        if reduce and exp and (log.op, reduce.op, exp.op) == _LOG_SUM_EXP:
            inputs = exp.inputs[0], *reduce.inputs[1:]
            fused = Node(log.name, "onnx.ReduceLogSumExp-1", inputs, log.outputs, reduce.attributes)
            graph.nodes[log.name] = fused


def skip_casts_before_arithmetic(program: Program, elements: Mapping[str, int]) -> None:
    """An op that would widen the result of a cast to 16 bits gets the unrounded value.

    Exporters put such a cast after each part that they keep in float32. A cast of constants still
    rounds, since it makes a weight smaller. `elements` has the type of each value.
    """
    constants: set[str | None] = {None}
    for graph in program.graphs.values():  # A graph comes before its subgraphs.
        constants.update(graph.params)
        sources: dict[str | None, str | None] = {}
        for node in list(graph.nodes.values()):
            annotation = OPERATORS_BY_NAME[node.op].annotation
            inputs = [
                _convert(graph, CAST, sources[name], TensorProto.FLOAT)
                if name in sources and annotation(position) == "Tensor"
                else name
                for position, name in enumerate(node.inputs)
            ]
            graph.nodes[node.name] = node._replace(inputs=tuple(inputs))
            if constants.issuperset(node.inputs):
                constants.update(node.outputs)
            elif type_of_op(node.op) in ("Cast", "CastLike") and _is_16_bit(node, elements):
                sources[node.outputs[0]] = node.inputs[0]


def round_appended_tokens(graph: Graph, elements: Mapping[str, int]) -> None:
    """Rounds the new tokens in each Concat that extends an input to give an output.

    Such an input is a KV cache. It is then copied in 16 bits, and attention reads the same
    numbers as when a `Decoder` appends in place.
    """
    producers = producers_of(graph.nodes.values())
    for output in graph.outputs.values():
        node = producers.get(traced_back(output, producers)[0])
        if node and type_of_op(node.op) == "Concat" and _is_16_bit(node, elements):
            past, *new = node.inputs
            if traced_back(past, producers)[0] in graph.inputs:
                rounded = [_convert(graph, TO_HALF, x, elements[node.outputs[0]]) for x in new]
                graph.nodes[node.name] = node._replace(inputs=(past, *rounded))


def _is_16_bit(node: Node, elements: Mapping[str, int]) -> bool:
    return elements.get(node.outputs[0]) in FP16_OR_BF16


def _convert(graph: Graph, op: str, value: str | None, to: int) -> str:
    """Adds a conversion node unless it is there already, and returns the name of its result."""
    if (name := f"{value}:{type_of_op(op)}{to}") not in graph.nodes:
        graph._add(op, [value], name, [name], {"to": to})
    return name
