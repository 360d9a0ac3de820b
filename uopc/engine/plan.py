"""A plan: the compiled kernels of one graph signature, in order, ready to run on any buffers.

Making one takes four steps. `lay_out` cuts the graph into kernels and orders them. `assign_memory`
gives each value a slot of the table or a range of the arena. `load_all` schedules and compiles the
kernels. The back end then encodes the launches as one launch list.

Each run brings a `Table` of words: the inputs' addresses, the scalars and the outputs' addresses.
The plan appends its pattern's sizes, its loops' slots, and the addresses of its arena and bins.
`start` runs every step that precedes the first write to an existing tensor, which includes all
index checks, so a failed run changes nothing. `finish` runs the rest. Between the two, `realize`
saves the old values that other graphs still read.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from uopc import settings
from uopc.engine.backend import backend_for, target_of
from uopc.engine.compile import LoadedKernel
from uopc.engine.counters import GlobalCounters
from uopc.engine.flatten import FIRST_PLACE, Place, PlacedStep
from uopc.engine.host_calls import LaunchListWithHostCalls
from uopc.engine.layout import lay_out
from uopc.engine.observe import debug, dump, find_nan
from uopc.engine.observe.attribution import PlanAtCallSite, PlanInfo, work_in_plan
from uopc.engine.observe.recorder import RECORDERS, note_launch, note_run, note_span
from uopc.engine.ordering import CheckStep, is_host_call
from uopc.engine.placement import assign_memory
from uopc.engine.select import load_all
from uopc.engine.signature import GraphSignature, Resized
from uopc.engine.size_formulas import size_evaluator
from uopc.engine.table import SymbolicAllocator, Table
from uopc.ir import symbolic as sym
from uopc.ir.kernel import Kernel
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.runtime.devices import MEMORY, host_bytes
from uopc.runtime.formulas import Evaluator
from uopc.runtime.steps import Argument, Assign, Branch, ControlFlow, StopIfSet
from uopc.target import Target


class Plan:
    def __init__(
        self, signature: GraphSignature, target: Target, reason: str, evaluate: find_nan.Evaluate,
        resized: Sequence[Resized] = (), sizes: Sequence[int] = (),
    ) -> None:  # fmt: skip
        """A `SizePattern` gives `resized`, and the `sizes` that make it this signature's graph."""
        began, compiled_before = time.perf_counter(), GlobalCounters.compile_count
        backend, layout = backend_for(target), lay_out(signature, target, resized, len(sizes))
        steps, self._first_write = layout.flat.steps, layout.flat.first_write
        self.alignment, self._device, self._evaluate = backend.alignment, target.device, evaluate
        self._repeat = layout.repeat
        self.writes_state = any(slot is not None for slot in signature.replaces)

        memory = assign_memory(layout.flat, layout.outputs, signature, self.alignment)
        self._arena_bytes, self._allocate = memory.arena_bytes, MEMORY[target.device]
        self._sizes, self._bins = list(sizes), [0] * sum(len(p.bins) for p in memory.phases)
        self._loop_slots = [0] * (layout.flat.end_slot - signature.first_free_slot - len(sizes))
        is_symbolic = any(phase.outputs or phase.bins for phase in memory.phases)
        self._allocator = SymbolicAllocator(memory.phases, self._device) if is_symbolic else None

        calls = list(layout.launches.values())
        is_collective = any(call.function is not None for call in signature.host_calls)
        # Holding `_code` keeps the machine code loaded.
        schedules, self._code = load_all([call.kernel for call in calls], target, is_collective)
        encoded = [_encode(step, memory.locations, self._code) for step in steps]
        self._launch_list = backend.launch_list(encoded, self._first_write)
        self._control = ControlFlow(encoded)
        if signature.host_calls:
            host_steps = [index for index, step in enumerate(steps) if is_host_call(step.action)]
            by_step = dict(zip(host_steps, signature.host_calls, strict=True))
            self._launch_list = LaunchListWithHostCalls(
                self._launch_list, self._device, by_step, self._allocator
            )

        # For each step that is a kernel, or a check, its number among those.
        self._launch_numbers = {step: number for number, step in enumerate(layout.launches)}
        self._check_numbers = {
            index: step.action.number
            for index, step in enumerate(steps)
            if isinstance(step.action, CheckStep)
        }
        self._step_count = len(steps)
        self._work = [amount for call in calls for amount in work_in_plan(call)]
        runs = [steps[index].runs for index in layout.launches]
        amounts = [1] * len(runs), self._work[::2], self._work[1::2]
        totals = [sym.add(*map(sym.product, zip(runs, each, strict=True))) for each in amounts]
        self._total_work = size_evaluator([*map(sym.as_dim, totals)])
        self._info = PlanInfo(layout, schedules)
        self._timed: PlanAtCallSite | None = None  # Set while a run's launches are being timed.

        compiled = GlobalCounters.compile_count - compiled_before
        bins = [nbytes for phase in memory.phases for nbytes in phase.bins.values()]
        temporaries = self._arena_bytes + sum(map(sym.estimate, bins))
        debug.show_plan(len(calls), compiled, temporaries, time.perf_counter() - began, reason)
        note_span("plan", f"{len(calls)} kernels", began)

    def at_sizes(self, sizes: list[int]) -> Plan:
        """The plan for another graph that matches its pattern."""
        other = copy.copy(self)
        other._sizes = sizes
        return other

    def start(self, table: Table, signature: GraphSignature, whole: bool = False) -> UOp | None:
        """Runs up to the first write of state, or the `whole` plan. Returns a CHECK that failed.

        An output whose size is symbolic may have the address 0, and is then allocated.
        """
        if (repeat := self._repeat) is not None:
            if settings.current().find_nan:  # It examines one iteration.
                table[repeat.last] = table[repeat.first]
            table[repeat.counter] = table[repeat.last]  # For the sizes of the memory.
        self._complete(table)
        is_observed = RECORDERS or settings.local.watched
        self._timed = self._observe(table, signature) if is_observed else None
        run = self._launch_list.run if self._timed is None else self._run
        GlobalCounters.kernel_count += len(self._launch_numbers)
        stopped = run(table, 0, None if whole else self._first_write)
        launches, flops, nbytes = self._total_work(table)
        GlobalCounters.kernel_count += launches - len(self._launch_numbers)  # Loops repeat some.
        GlobalCounters.global_ops += flops
        GlobalCounters.global_mem += nbytes
        return None if stopped < 0 else signature.checks[self._check_numbers[stopped]]

    def finish(self, table: Table) -> None:
        self._run(table, self._first_write, None)

    def _complete(self, table: Table) -> None:
        table += self._sizes
        table += self._loop_slots
        if self._arena_bytes:
            table.arena = memory = self._allocate(self._arena_bytes)
        table.append(memory.address if self._arena_bytes else 0)
        if self._allocator is not None:
            table += self._bins
            self._allocator.allocate(table, 0)

    def _run_apart(self, table: Table) -> bool:
        """A run that nothing observes. False if a check stopped it."""
        self._complete(table)
        return self._launch_list.run(table) < 0

    @cached_property
    def _work_of_each(self) -> Evaluator:
        return size_evaluator(self._work)

    def _observe(self, table: Table, signature: GraphSignature) -> PlanAtCallSite | None:
        """Serves FIND_NAN, DUMP, DEBUG and profiles. Returns None unless launches are timed."""
        plan, now = self._info.at_call_site(signature), settings.current()
        if now.find_nan:
            find_nan.check(plan, signature, table, self._device, self._run_apart, self._evaluate)
        request = now.debug, now.dump, settings.local.requests
        if (now.debug >= 3 or now.dump) and plan.shown_for != request:
            if now.dump:
                dump.write_all(now.dump, plan)
            if now.debug >= 3:
                debug.show_kernels(plan)
            plan.shown_for = request
        note_run(plan, table)
        return plan if now.debug >= 2 or RECORDERS else None

    def _run(self, table: Table, start: int, stop: int | None) -> int:
        if (plan := self._timed) is None:
            return self._launch_list.run(table, start, stop)
        work = self._work_of_each(table)
        for step in self._control.walk(table, range(self._step_count)[start:stop], self._is_set):
            if step in self._launch_numbers:
                began, seconds = time.perf_counter(), self._launch_list.time(table, step, step + 1)
                number = self._launch_numbers[step]
                flops, nbytes = work[2 * number : 2 * number + 2]
                note_launch(plan, number, began, seconds, flops, nbytes)
                if settings.current().debug >= 2:
                    debug.show_launch(plan, number, seconds, flops, nbytes)
            elif self._launch_list.run(table, step, step + 1) >= 0:
                return step
            else:  # It may have read a size.
                work = self._work_of_each(table)
        return -1

    def _is_set(self, address: int) -> bool:
        with host_bytes(self._device, address, 1) as flag:
            return bool(flag[0])


def _encode(
    step: PlacedStep, locations: Mapping[Place, Argument], code: Mapping[UOp, LoadedKernel]
) -> Any:
    """The step as a launch list takes it."""
    action, places, _ = step
    if isinstance(action, Assign | Branch):
        words: Any = [locations[places[0]] if x is FIRST_PLACE else x for x in action]
        return type(action)(*words)
    if isinstance(action, CheckStep):
        return StopIfSet(locations[places[0]])
    if is_host_call(action):  # This only keeps the steps' indices: it is never run.
        return StopIfSet(Argument(0))
    scalars = [Argument(scalar.arg.slot) for scalar in action.scalars]
    return code[action.kernel.ast].launcher((*map(locations.__getitem__, places), *scalars))


def kernels_of(value: UOp, target: Target | None, device: str) -> list[Kernel]:
    """The unscheduled kernels that would compute `value` on `target`, or else on `device`."""
    if target is not None and not isinstance(target, Target):
        raise TypeError(f"kernels: expected a Target, got {type(target).__name__}")
    if value.op is Ops.BUFFER:
        return []
    layout = lay_out(GraphSignature([value], [None]), target or target_of(device))
    return [call.kernel for call in layout.launches.values()]
