"""Host calls: steps of a plan that run a Python function, such as an all-reduce.

To the compiler, what a host call sends is an output and what it receives is an input. Only the
order of the plan's steps says that one follows from the other.
"""

from collections.abc import Mapping, Sequence

from uopc.engine.ordering import Step, copy_call
from uopc.engine.signature import HostCallSlot
from uopc.engine.storage import nbytes_of
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, KernelGraph
from uopc.runtime.devices import host_bytes
from uopc.runtime.steps import LaunchList


def with_host_calls(graph: KernelGraph, host_calls: Sequence[HostCallSlot]) -> KernelGraph:
    """Adds each host call as a dummy copy from the output that it sends to the input it fills."""
    dummies: dict[UOp, KernelCall] = {}
    previous: tuple[UOp, ...] = ()
    for sent, host_call in zip(graph.outputs, host_calls, strict=False):
        copy = copy_call(sent, host_call.received)
        # Reading what the previous one received keeps them in program order, on every rank.
        dummies[sent], previous = copy._replace(buffers=(*copy.buffers, *previous)), copy.writes
    calls = []
    for call in graph.calls:
        calls += [call, *(dummies[value] for value in call.writes if value in dummies)]
    return graph._replace(calls=calls)


def is_host_call(step: Step) -> bool:
    return isinstance(step, KernelCall) and step.writes[0].op is Ops.PARAM


class LaunchListWithHostCalls:
    """Makes the `host_calls`, given by step, and leaves the steps between them to `launches`."""

    def __init__(
        self, launches: LaunchList, device: str, host_calls: Mapping[int, HostCallSlot]
    ) -> None:
        self._launches, self._device, self._host_calls = launches, device, host_calls

    def time(self, table: Sequence[int], start: int, stop: int) -> float:
        return self._launches.time(table, start, stop)

    def run(self, table: Sequence[int], start: int = 0, stop: int | None = None) -> int:
        for step, call in self._host_calls.items():
            if start <= step and (stop is None or step < stop):
                if start < step and (failed := self._launches.run(table, start, step)) >= 0:
                    return failed
                address, nbytes = table[call.received.arg.number], nbytes_of(call.received)
                with (
                    host_bytes(self._device, table[call.sent_slot], call.sent_bytes) as sent,
                    host_bytes(self._device, address, nbytes, written=True) as received,
                ):
                    call.function(sent, received)
                start = step + 1
        return self._launches.run(table, start, stop)
