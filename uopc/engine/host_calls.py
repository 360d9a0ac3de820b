"""Host calls: steps of a plan that Python takes, such as an all-reduce.

To the compiler, what a host call sends is an output and what it receives is an input. Only the
order of the plan's steps says that one follows from the other.

A size that depends on data is read in the same way. It goes to a scalar's slot of the table, and
then the values whose sizes it decides are allocated.
"""

from collections.abc import Sequence

from uopc.engine.ordering import Call, copy_call
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, KernelGraph


def with_host_calls(graph: KernelGraph, received: Sequence[UOp]) -> KernelGraph:
    """Adds each host call as a dummy copy from the output that it sends to the input it fills."""
    dummies: dict[UOp, KernelCall] = {}
    previous: tuple[UOp, ...] = ()
    for sent, leaf in zip(graph.outputs, received, strict=False):
        copy = copy_call(sent, leaf)
        # Reading what the previous one received keeps them in program order, on every rank.
        dummies[sent], previous = copy._replace(buffers=(*copy.buffers, *previous)), copy.writes
    calls: list[Call] = []
    for call in graph.calls:
        calls += [call, *(dummies[value] for value in call.writes if value in dummies)]
    return graph._replace(calls=calls)
