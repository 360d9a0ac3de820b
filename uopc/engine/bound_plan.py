"""A jitted function's traced graph, planned once and then run on any buffers of the same shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uopc.engine.lazy import plan_for
from uopc.engine.signature import GraphSignature, HostCall, Repeat, bits_of, check_error
from uopc.engine.storage import memory_of, nbytes_of, size_in_bytes
from uopc.engine.table import Table
from uopc.ir.uop import UOp
from uopc.runtime.devices import MEMORY, AnyMemory, copy_to, on


class BoundPlan:
    """Computes `results` into new memory, and each value of `writes` over its key, a tracer.

    A tracer is a BUFFER without memory. The graph's other BUFFERs are constants. The plan runs on
    `device`, and then copies each result whose entry in `result_devices` is another one.
    `bound`, `repeat` and `may_share` are those of `GraphSignature` and `plan_for`.
    """

    def __init__(
        self, results: Sequence[UOp], result_devices: Sequence[str], writes: Mapping[UOp, UOp],
        device: str, host_calls: Sequence[HostCall], bound: Mapping[UOp, UOp], may_share: bool,
        repeat: Repeat[UOp] | None = None,
    ) -> None:  # fmt: skip
        fresh = [*(call.sent for call in host_calls), *results]
        overwritten = [*[None] * len(fresh), *writes]
        outputs = [*fresh, *writes.values()]
        signature = GraphSignature(outputs, overwritten, None, host_calls, bound, repeat)
        self._signature, self._plan = signature, plan_for(signature, device, may_share)
        self._buffers, self._scalars = signature.buffers, signature.scalars
        self.alignment, self._allocate = self._plan.alignment, MEMORY[device]
        self._first_result_slot = signature.first_output_slot + len(host_calls)
        self._result_bytes = [
            n if isinstance(n, int) else None for n in map(size_in_bytes, results)
        ]
        self._sizes_read = {call.received for call in host_calls if call.function is None}
        self._result_copies = [(n, to) for n, to in enumerate(result_devices) if to != device]
        self._constants = [node for node in self._buffers if node.arg.memory is not None]
        self._own_memory = {  # A version never changes, so one copy of a constant serves every run.
            node: on(device, node.arg.memory)
            for node in self._constants
            if node.arg.memory.device != device
        }
        # Every run uses the same memory for what its host calls send and receive.
        self._sent = [self._allocate(nbytes_of(call.sent)) for call in host_calls]
        self._sent_addresses = [memory.address for memory in self._sent]
        for call in host_calls:
            if call.function is not None:
                self._own_memory[call.received] = self._allocate(nbytes_of(call.received))
        self._layout_nodes = [*self._buffers, *writes]
        self._layout_indices: dict[UOp, list[int]] = {}
        for index, node in enumerate(self._layout_nodes):
            self._layout_indices.setdefault(node, []).append(index)
        self.used = set(self._layout_nodes)

    def _address_of_constant(self, node: UOp) -> int:
        return (self._own_memory.get(node) or memory_of(node)).address

    def layout(self, addresses: Mapping[UOp, int], earlier: Sequence[int] = ()) -> list[int]:
        """The addresses of the plan's inputs, and then those of its writes.

        `addresses` has every `used` tracer, or only those that may differ from an `earlier` layout.
        """
        if not (layout := list(earlier)):
            return [addresses.get(n) or self._address_of_constant(n) for n in self._layout_nodes]
        for node in self._constants:  # A version may move.
            layout[self._layout_indices[node][0]] = self._address_of_constant(node)
        for node, address in addresses.items():
            for index in self._layout_indices[node]:
                layout[index] = address
        return layout

    def run(
        self, layout: list[int], bound: Mapping[UOp, UOp],
        after_reading_a_size: Callable[[int, int], None] | None = None,
    ) -> list[AnyMemory]:  # fmt: skip
        """Takes a `layout`, and each unbound Variable's bound form. Returns the results' memory."""
        table = Table(layout[: len(self._buffers)])
        results: list[Any] = []
        for node in self._scalars:
            table.append(0 if node in self._sizes_read else bits_of(bound.get(node, node)))
        table += self._sent_addresses
        for nbytes in self._result_bytes:  # The plan allocates those of symbolic sizes.
            results.append(memory := None if nbytes is None else self._allocate(nbytes))
            table.append(0 if memory is None else memory.address)
        table += layout[len(self._buffers) :]
        if after_reading_a_size is not None:
            table.after_reading_a_size = after_reading_a_size
        if (failed := self._plan.start(table, self._signature, whole=True)) is not None:
            raise check_error(failed)
        if table.allocated:
            slots = enumerate(results, self._first_result_slot)
            results = [memory or table.allocated[slot] for slot, memory in slots]
        for number, device in self._result_copies:
            results[number] = copy_to(device, results[number])
        return results
