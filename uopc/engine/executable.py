"""A `PlanSpec` with its kernels loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uopc.engine.backend import backend_for
from uopc.engine.code_cache import LoadedKernel
from uopc.engine.counters import GlobalCounters
from uopc.engine.plan_spec import HostStep, Launch, PlanSpec, Step
from uopc.engine.table import HostFunction, Table
from uopc.runtime.devices import MEMORY, host_bytes
from uopc.runtime.formulas import evaluator
from uopc.runtime.steps import Argument, StopIfSet
from uopc.target import Target


class Executable:
    """It never changes, so any number of threads may run it, each with a table of its own."""

    def __init__(
        self, spec: PlanSpec, kernels: Sequence[LoadedKernel], target: Target,
        functions: Sequence[HostFunction] = (),
    ) -> None:  # fmt: skip
        """`functions` are those of the host steps that read no size."""
        self.spec, self.kernels, self.target = spec, kernels, target
        backend, self._allocate = backend_for(target), MEMORY[target.device]
        self.alignment = backend.alignment
        self.launch_list = backend.launch_list([*map(self._encode, spec.steps)], spec.first_write)
        steps, self.check_numbers = enumerate(spec.steps), spec.check_numbers()
        self._host_steps = {index: step for index, step in steps if isinstance(step, HostStep)}
        self._size_steps = [index for index, x in self._host_steps.items() if x.reads_a_size]
        others = [index for index in self._host_steps if index not in self._size_steps]
        self._functions = dict(zip(others, functions, strict=True))
        self._blank_slots = [0] * spec.own_slots
        self._phase_bytes = [
            evaluator([nbytes for _, nbytes in outputs + bins]) if outputs or bins else None
            for outputs, bins in spec.phases
        ]
        self.work = evaluator(spec.work)

    def _encode(self, step: Step) -> Any:
        if isinstance(step, Launch):
            return self.kernels[step.kernel].launcher(step.arguments)
        # A host step's stand-in only keeps the steps' indices: it is never run.
        return StopIfSet(Argument(0)) if isinstance(step, HostStep) else step

    def prepare(self, table: Table) -> None:
        """Appends the plan's own slots. A symbolic output with the address 0 is allocated too."""
        spec = self.spec
        if spec.repeat is not None:  # Memory is laid out for the last iteration.
            counter, _, last, _ = spec.repeat
            table[counter] = table[last]
        arena_slot = len(table) + spec.loop_slots
        table += self._blank_slots
        if spec.arena_bytes:
            table.arena = arena = self._allocate(spec.arena_bytes)
            table[arena_slot] = arena.address
        self._allocate_phase(table, 0)

    def _allocate_phase(self, table: Table, number: int) -> None:
        if (nbytes_of := self._phase_bytes[number]) is None:
            return
        (outputs, bins), sizes = self.spec.phases[number], nbytes_of(table)
        allocated = table.allocated = dict(table.allocated)
        for (slot, _), nbytes in zip(outputs, sizes, strict=False):
            if not table[slot]:
                allocated[slot] = memory = self._allocate(nbytes)
                table[slot] = memory.address
        if bins:
            allocated[bins[0][0]] = arena = self._allocate(sum(sizes[len(outputs) :]))
            address = arena.address
            for (slot, _), nbytes in zip(bins, sizes[len(outputs) :], strict=True):
                table[slot] = address
                address += nbytes

    def run(self, table: Table, start: int = 0, stop: int | None = None) -> int:
        """Runs `steps[start:stop]`. Returns the index of a check that fired, or -1."""
        run = self.launch_list.run
        for index, step in self._host_steps.items():
            if start <= index and (stop is None or index < stop):
                if start < index and (fired := run(table, start, index)) >= 0:
                    return fired
                self._take_host_step(table, index, step)
                start = index + 1
        return run(table, start, stop)

    def _take_host_step(self, table: Table, index: int, step: HostStep) -> None:
        device = self.target.device
        with host_bytes(device, table[step.sent_slot], step.sent_bytes) as sent:
            if not step.reads_a_size:
                place = table[step.received_slot], step.received_bytes
                with host_bytes(device, *place, written=True) as received:
                    self._functions[index](sent, received)
                return
            number, value = self._size_steps.index(index), int(sent.view(np.int64)[0])
        assert table.after_reading_a_size is not None
        table.after_reading_a_size(number, value)  # It raises if the plan does not fit the value.
        table[step.received_slot] = value
        self._allocate_phase(table, number + 1)

    def count(self, table: Table) -> None:
        """Adds a run to `GlobalCounters`."""
        launches, flops, nbytes = self.work(table)
        GlobalCounters.kernel_count += launches
        GlobalCounters.global_ops += flops
        GlobalCounters.global_mem += nbytes
