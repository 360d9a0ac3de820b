"""A plan: the compiled kernels of one graph signature, in order, ready to run on any buffers.

Making one takes four steps. `lay_out` cuts the graph into kernels and orders them. `_assign_memory`
gives each value a slot of the table or a range of the arena. `load_all` schedules and compiles the
kernels. The back end then encodes the launches as one launch list.

Each run brings a *table* of words: the inputs' addresses, the scalars, the outputs' addresses, and
last the arena's. `start` runs every step that precedes the first write to an existing tensor,
which includes all index checks, so a failed run changes nothing. `finish` runs the rest. Between
the two, `realize` saves the old values that other graphs still read.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from uopc import settings
from uopc.engine import arena
from uopc.engine.autotune import database
from uopc.engine.backend import backend_for, target_of
from uopc.engine.compile import LoadedKernel
from uopc.engine.counters import GlobalCounters
from uopc.engine.host_calls import LaunchListWithHostCalls, is_host_call, with_host_calls
from uopc.engine.observe import debug, dump, find_nan
from uopc.engine.observe.attribution import PlanAtCallSite, PlanInfo
from uopc.engine.observe.recorder import RECORDERS, note_launch, note_run, note_span
from uopc.engine.observe.replan_reason import why_new
from uopc.engine.ordering import CheckStep, Step, StepOrder, order
from uopc.engine.select import load_all
from uopc.engine.signature import GraphSignature, bits_of, check_error
from uopc.engine.storage import allocate, memory_of, nbytes_of
from uopc.ir.kernel import Kernel
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, KernelGraph, cut_into_kernels
from uopc.runtime.devices import MEMORY, AnyMemory, on
from uopc.runtime.steps import Argument, StopIfSet
from uopc.target import Target
from uopc.util.lru import LRUCache


class Plan:
    def __init__(self, signature: GraphSignature, target: Target, reason: str) -> None:
        began, compiled_before = time.perf_counter(), GlobalCounters.compile_count
        backend, layout = backend_for(target), lay_out(signature, target)
        steps, self._first_write = layout.order.steps, layout.order.first_write
        self.alignment, self._device = backend.alignment, target.device
        self.writes_state = any(slot is not None for slot in signature.replaces)

        locations, self.arena_bytes = _assign_memory(layout.order, signature, self.alignment)
        calls = list(layout.launches.values())
        kernels = [call.kernel for call in calls]
        # Holding `_code` keeps the machine code loaded.
        schedules, self._code = load_all(kernels, target, bool(signature.host_calls))
        encoded = [_encode(step, locations, self._code) for step in steps]
        self._launch_list = backend.launch_list(encoded, self._first_write)
        if signature.host_calls:
            host_steps = [index for index, step in enumerate(steps) if is_host_call(step)]
            by_step = dict(zip(host_steps, signature.host_calls, strict=True))
            self._launch_list = LaunchListWithHostCalls(self._launch_list, self._device, by_step)

        # For each step that is a kernel, or a check, its number among those.
        self._launch_numbers = {step: number for number, step in enumerate(layout.launches)}
        self._check_numbers = {i: s.number for i, s in enumerate(steps) if isinstance(s, CheckStep)}
        self._step_count = len(steps)
        self._flops = sum(kernel.flops for kernel in kernels)
        self._bytes = sum(kernel.bytes_moved for kernel in kernels)
        self._info = PlanInfo(calls, schedules, layout.graph, layout.node_ids)
        self._timed: PlanAtCallSite | None = None  # Set while a run's launches are being timed.

        compiled = GlobalCounters.compile_count - compiled_before
        seconds = time.perf_counter() - began
        debug.show_plan(len(calls), compiled, self.arena_bytes, seconds, reason)
        note_span("plan", f"{len(calls)} kernels", began)

    def start(self, table: list[int], signature: GraphSignature, whole: bool = False) -> UOp | None:
        """Runs up to the first write of state, or the `whole` plan. Returns a CHECK that failed."""
        is_observed = RECORDERS or settings.local.watched
        self._timed = self._observe(table, signature) if is_observed else None
        GlobalCounters.kernel_count += len(self._launch_numbers)
        GlobalCounters.global_ops += self._flops
        GlobalCounters.global_mem += self._bytes
        run = self._launch_list.run if self._timed is None else self._run
        stopped = run(table, 0, None if whole else self._first_write)
        return None if stopped < 0 else signature.checks[self._check_numbers[stopped]]

    def finish(self, table: Sequence[int]) -> None:
        self._run(table, self._first_write, None)

    def _observe(self, table: Sequence[int], signature: GraphSignature) -> PlanAtCallSite | None:
        """Serves FIND_NAN, DUMP, DEBUG and profiles. Returns None unless launches are timed."""
        plan, now = self._info.at_call_site(signature), settings.current()
        if now.find_nan:
            find_nan.check(plan, signature, table, self._device, self._launch_list, _evaluate)
        request = now.debug, now.dump, settings.local.requests
        if (now.debug >= 3 or now.dump) and plan.shown_for != request:
            if now.dump:
                dump.write_all(now.dump, plan)
            if now.debug >= 3:
                debug.show_kernels(plan)
            plan.shown_for = request
        note_run(plan)
        return plan if now.debug >= 2 or RECORDERS else None

    def _run(self, table: Sequence[int], start: int, stop: int | None) -> int:
        if (plan := self._timed) is None:
            return self._launch_list.run(table, start, stop)
        for step in range(self._step_count)[start:stop]:
            if step in self._launch_numbers:
                began, seconds = time.perf_counter(), self._launch_list.time(table, step, step + 1)
                note_launch(plan, self._launch_numbers[step], began, seconds)
                if settings.current().debug >= 2:
                    debug.show_launch(plan, self._launch_numbers[step], seconds)
            elif self._launch_list.run(table, step, step + 1) >= 0:
                return step
        return -1


class PlanLayout(NamedTuple):
    """A plan before anything is scheduled or compiled."""

    graph: KernelGraph
    node_ids: dict[UOp, int]  # Of each UOp of the graph that was cut.
    order: StepOrder
    launches: dict[int, KernelCall]  # The steps that are kernels, by their index among all steps.


def lay_out(signature: GraphSignature, target: Target) -> PlanLayout:
    outputs, node_ids = signature.abstract()
    graph = cut_into_kernels(outputs, target, len(signature.host_calls))
    graph = with_host_calls(graph, signature.host_calls)
    ordered = order(graph, signature.replaces)
    steps = enumerate(ordered.steps)
    launches = {i: s for i, s in steps if isinstance(s, KernelCall) and not is_host_call(s)}
    return PlanLayout(graph, node_ids, ordered, launches)


def _assign_memory(
    ordered: StepOrder, signature: GraphSignature, alignment: int
) -> tuple[dict[UOp, Argument], int]:
    """Where each value that a step uses is stored, and the size of the arena."""
    arena_slot = signature.first_output_slot + len(ordered.outputs)
    locations = {v: Argument(n) for n, v in enumerate(ordered.outputs, signature.first_output_slot)}
    lifetimes: dict[UOp, arena.Lifetime] = {}
    for index, step in enumerate(ordered.steps):
        for value in [step.flag] if isinstance(step, CheckStep) else step.buffers:
            if value.op is Ops.PARAM:
                locations[value] = Argument(value.arg.number)
            elif (owner := ordered.owners[value]) not in locations:
                first = lifetimes[owner].first_step if owner in lifetimes else index
                lifetimes[owner] = arena.Lifetime(first, index, nbytes_of(owner))
    offsets, arena_bytes = arena.pack(lifetimes, alignment)
    locations |= {owner: Argument(arena_slot, offset) for owner, offset in offsets.items()}
    shared = {v: locations[owner] for v, owner in ordered.owners.items() if owner in locations}
    return locations | shared, arena_bytes


def _encode(step: Step, locations: Mapping[UOp, Argument], code: Mapping[UOp, LoadedKernel]) -> Any:
    """The step as a launch list takes it."""
    if isinstance(step, CheckStep):
        return StopIfSet(locations[step.flag])
    if is_host_call(step):  # This only keeps the steps' indices: it is never run.
        return StopIfSet(locations[step.writes[0]])
    buffers = [locations[value] for value in step.buffers]
    scalars = [Argument(scalar.arg.slot) for scalar in step.scalars]
    return code[step.kernel.ast].launcher((*buffers, *scalars))


_plans: LRUCache[Any, Plan] = LRUCache(512)


def plan_for(signature: GraphSignature, device: str) -> Plan:
    now = settings.current()
    choices = now.beam, now.beam_seconds, now.noopt, now.threads, now.tf32, now.cache, now.tuning
    key = (signature.key, device, choices, database.generation())
    if (plan := _plans.get(key)) is None:
        reason = why_new(key, _plans.latest_keys()) if now.debug else ""
        plan = _plans.put(key, Plan(signature, target_of(device), reason))
    return plan


def _evaluate(values: Sequence[UOp], device: str, words: Mapping[UOp, int]) -> list[AnyMemory]:
    """Computes `values` for FIND_NAN. `words` overrides BUFFERs' addresses and VARs' bits."""
    signature = GraphSignature(values, [None] * len(values))
    plan = plan_for(signature, device)
    inputs = {node: on(device, memory_of(node)) for node in signature.buffers if node not in words}
    results, temporaries = [allocate(v, device) for v in values], MEMORY[device](plan.arena_bytes)
    table = [words[node] if node in words else inputs[node].address for node in signature.buffers]
    table += [words[node] if node in words else bits_of(node) for node in signature.scalars]
    table += [memory.address for memory in (*results, temporaries)]
    if (failed := plan.start(table, signature, whole=True)) is not None:
        raise check_error(failed)
    return results


def kernels_of(value: UOp, target: Target | None, device: str) -> list[Kernel]:
    """The unscheduled kernels that would compute `value` on `target`, or else on `device`."""
    if target is not None and not isinstance(target, Target):
        raise TypeError(f"kernels: expected a Target, got {type(target).__name__}")
    if value.op is Ops.BUFFER:
        return []
    layout = lay_out(GraphSignature([value], [None]), target or target_of(device))
    return [call.kernel for call in layout.launches.values()]
