"""Serves FIND_NAN, DUMP, DEBUG and profiles for the runs of one plan."""

import functools
import time

from uopc import settings
from uopc.engine.autotune.select import opts_from
from uopc.engine.executable import Executable
from uopc.engine.layout import PlanLayout, work_in_plan
from uopc.engine.observe import debug, dump, find_nan
from uopc.engine.observe.attribution import PlanAtCallSite, PlanInfo
from uopc.engine.observe.kernel_names import NAMES
from uopc.engine.observe.recorder import RECORDERS, note_launch, note_run
from uopc.engine.observe.scheduled_kernel import ScheduledKernel
from uopc.engine.signature import GraphSignature
from uopc.engine.size_formulas import size_evaluator
from uopc.engine.table import Table
from uopc.ir.opts import parse_opt
from uopc.runtime.devices import host_bytes
from uopc.runtime.steps import ControlFlow


class PlanObserver:
    def __init__(
        self, executable: Executable, layout: PlanLayout, evaluate: find_nan.Evaluate
    ) -> None:
        self._executable, self._evaluate = executable, evaluate
        target, schedules = executable.target, {}
        each = zip(layout.kernels(), executable.spec.kernels, executable.kernels, strict=True)
        for kernel, spec, loaded in each:
            name = NAMES.give(loaded.name, spec.ast_key, target.device, loaded.opts)
            opts = None if spec.opts is None else tuple(map(parse_opt, spec.opts))
            chosen_by = opts_from(kernel, target, opts)
            schedules[kernel.ast] = ScheduledKernel(name, kernel, target, opts, chosen_by)
        self._info, self._control = PlanInfo(layout, schedules), ControlFlow(executable.spec.steps)
        self._launch_numbers = {step: number for number, step in enumerate(layout.launches)}
        work = [amount for call in layout.launches.values() for amount in work_in_plan(call)]
        self._work_of_each = size_evaluator(work)

    def prepare(self, table: Table, signature: GraphSignature) -> None:
        """`Executable.prepare`, and what comes before an observed run."""
        plan, now = self._info.at_call_site(signature), settings.current()
        if now.find_nan and (repeat := self._executable.spec.repeat) is not None:
            _, first, last, _ = repeat
            table[last] = table[first]  # It examines one iteration.
        given = len(table)
        self._executable.prepare(table)
        if now.find_nan:
            device = self._executable.target.device
            run = functools.partial(self._run_apart, table[signature.first_free_slot : given])
            find_nan.check(plan, signature, table, device, run, self._evaluate)
        request = now.debug, now.dump, settings.local.requests
        if (now.debug >= 3 or now.dump) and plan.shown_for != request:
            if now.dump:
                dump.write_all(now.dump, plan)
            if now.debug >= 3:
                debug.show_kernels(plan)
            plan.shown_for = request
        note_run(plan, table)
        if now.debug >= 2 or RECORDERS:
            table.run_timed = functools.partial(self._run_timed, plan)

    def _run_apart(self, sizes: list[int], table: Table) -> bool:
        """A run that nothing observes. False if a check stopped it."""
        table += sizes
        self._executable.prepare(table)
        return self._executable.run(table) < 0

    def _run_timed(self, plan: PlanAtCallSite, table: Table, start: int, stop: int | None) -> int:
        executable, work = self._executable, self._work_of_each(table)
        steps = range(len(executable.spec.steps))[start:stop]
        for step in self._control.walk(table, steps, self._is_set):
            if (number := self._launch_numbers.get(step)) is not None:
                began = time.perf_counter()
                seconds = executable.launch_list.time(table, step, step + 1)
                flops, nbytes = work[2 * number : 2 * number + 2]
                note_launch(plan, number, began, seconds, flops, nbytes)
                if settings.current().debug >= 2:
                    debug.show_launch(plan, number, seconds, flops, nbytes)
            elif executable.run(table, step, step + 1) >= 0:
                return step
            else:  # It may have read a size.
                work = self._work_of_each(table)
        return -1

    def _is_set(self, address: int) -> bool:
        with host_bytes(self._executable.target.device, address, 1) as flag:
            return bool(flag[0])
