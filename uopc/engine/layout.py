"""A plan before anything is scheduled or compiled: its kernels, in their order."""

from collections.abc import Sequence
from typing import NamedTuple

from uopc.engine.flatten import FlatSteps
from uopc.engine.host_calls import with_host_calls
from uopc.engine.ordering import is_host_call, order
from uopc.engine.signature import GraphSignature, Repeat, Resized
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, LoopCall, cut_into_kernels
from uopc.target import Target


class PlanLayout(NamedTuple):
    node_ids: dict[UOp, int]  # For the UOps that kernels compute, the signature's nodes.
    outputs: list[UOp]
    new_outputs: list[UOp]  # Those that overwrite no tensor.
    flat: FlatSteps
    launches: dict[int, KernelCall]  # The steps that are kernels, by their index among all steps.
    repeat: Repeat[int] | None


def lay_out(
    signature: GraphSignature, target: Target, resized: Sequence[Resized] = (), sizes: int = 0
) -> PlanLayout:
    """A pattern gives `resized`, and has that many `sizes`."""
    nodes, leaves = signature.abstract(resized)
    outputs = [nodes[signature.node_ids[output]] for output in signature.outputs]
    graph = cut_into_kernels(outputs, target, len(signature.host_calls))
    graph = with_host_calls(graph, [leaves[call.received_slot] for call in signature.host_calls])
    ordered = order(graph, signature.replaces)
    # A loop's count and strides are evaluated once for a run, so they could not follow a counter.
    is_straight = not signature.host_calls and LoopCall not in map(type, ordered.steps)
    repeat = signature.repeat if is_straight else None
    counted = None if repeat is None else Repeat(*[leaves[slot] for slot in repeat])
    flat = FlatSteps(ordered, signature.first_free_slot + sizes, counted)
    launches = {
        index: action
        for index, (action, _, _) in enumerate(flat.steps)
        if isinstance(action, KernelCall) and not is_host_call(action)
    }
    ids = {node: node_id for node_id, node in enumerate(nodes)}
    node_ids = {image: ids[node] for image, node in graph.sources.items() if node in ids}
    new = [x for x, old in zip(ordered.outputs, signature.replaces, strict=True) if old is None]
    return PlanLayout(node_ids, ordered.outputs, new, flat, launches, repeat)
