"""Host calls: steps of a plan that Python takes, such as an all-reduce.

To the compiler, what a host call sends is an output and what it receives is an input. Only the
order of the plan's steps says that one follows from the other.

A size that depends on data is read in the same way. It goes to a scalar's slot of the table, and
then the values whose sizes it decides are allocated.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uopc.engine.ordering import Call, copy_call
from uopc.engine.signature import HostCallSlot
from uopc.engine.table import SymbolicAllocator
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, KernelGraph
from uopc.runtime.devices import host_bytes
from uopc.runtime.steps import LaunchList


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


class LaunchListWithHostCalls:
    """Makes the `host_calls`, given by step, and leaves the steps between them to `launches`."""

    def __init__(
        self, launches: LaunchList, device: str, host_calls: Mapping[int, HostCallSlot],
        allocator: SymbolicAllocator | None,
    ) -> None:  # fmt: skip
        self._launches, self._device, self._host_calls = launches, device, host_calls
        self._allocator = allocator
        self._size_steps = [step for step, call in host_calls.items() if call.function is None]

    def time(self, table: Sequence[int], start: int, stop: int) -> float:
        return self._launches.time(table, start, stop)

    def run(self, table: Sequence[int], start: int = 0, stop: int | None = None) -> int:
        device = self._device
        for step, call in self._host_calls.items():
            if start <= step and (stop is None or step < stop):
                if start < step and (failed := self._launches.run(table, start, step)) >= 0:
                    return failed
                with host_bytes(device, table[call.sent_slot], call.sent_bytes) as sent:
                    if call.function is None:
                        self._take_size(table, step, int(sent.view(np.int64)[0]))
                    else:
                        place = table[call.received_slot], call.received_bytes
                        with host_bytes(device, *place, written=True) as received:
                            call.function(sent, received)
                start = step + 1
        return self._launches.run(table, start, stop)

    def _take_size(self, table: Any, step: int, value: int) -> None:
        number = self._size_steps.index(step)
        table.after_reading_a_size(number, value)  # It raises if the plan does not fit the value.
        table[self._host_calls[step].received_slot] = value
        if self._allocator is not None:
            self._allocator.allocate(table, number + 1)
