"""A plan: the compiled kernels of one graph signature, in order, ready to run on any buffers.

It is read from the disk (plan_store.py) or else made (planner.py), and runs as an `Executable`.
`start` runs every step that precedes the first write to an existing tensor, which includes all
index checks, so a failed run changes nothing. `finish` runs the rest. Between the two, `realize`
saves the old values that other graphs still read.
"""

from __future__ import annotations

import copy
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from uopc import settings
from uopc.engine import plan_store
from uopc.engine.autotune.stored_choices import plan_key
from uopc.engine.counters import GlobalCounters
from uopc.engine.executable import Executable
from uopc.engine.locks import CLAIMS, run_unlocked, wait_for_memory
from uopc.engine.observe.recorder import is_observed, note_span
from uopc.engine.plan_spec import Launch, PlanSpec
from uopc.engine.signature import GraphSignature, PlanForm
from uopc.engine.table import Table
from uopc.ir.uop import UOp
from uopc.runtime import cache
from uopc.runtime.steps import Branch
from uopc.target import Target

if TYPE_CHECKING:
    from uopc.engine.layout import PlanLayout
    from uopc.engine.observe.find_nan import Evaluate
    from uopc.engine.observe.observer import PlanObserver

# In bytes moved, or as long in arithmetic: about 50 microseconds. Handing the locks to another
# thread would cost a shorter run more than it saves.
_BRIEF_BYTES, _FLOPS_PER_BYTE = 1 << 20, 4


class Plan:
    def __init__(
        self, signature: GraphSignature, target: Target, form: PlanForm, reason: str,
        evaluate: Evaluate,
    ) -> None:  # fmt: skip
        """`reason` is for DEBUG, and `evaluate` for FIND_NAN."""
        began, compiled_before = time.perf_counter(), GlobalCounters.compile_count
        self._form, self._evaluate = form, evaluate
        self.sizes: Sequence[int] = ()
        self._observers: list[PlanObserver] = []  # One, once needed. Copies of the plan share it.
        functions = [call.function for call in signature.host_calls if call.function is not None]
        key = plan_store.key_for(
            target, plan_key(signature, form), form.choices, form.choices and form.has_algorithms
        )
        stored, self.is_settled = cache.read_json(key), True
        executable = stored and plan_store.load(PlanSpec.from_json(stored), target, functions)
        if not executable:
            from uopc.engine.planner import make_plan

            spec, kernels, layout, self.is_settled = make_plan(signature, target, form)
            executable = Executable(spec, kernels, target, functions)
            if self.is_settled:
                cache.write_json(key, spec.to_json())
            if is_observed():
                from uopc.engine.observe.observer import PlanObserver

                self._observers.append(PlanObserver(executable, layout, evaluate))
        self.executable: Executable = executable
        spec, self.alignment = executable.spec, executable.alignment
        self.writes_state = any(slot is not None for slot in signature.replaces)
        # A GPU only queues its launches, and every rank must make its collectives in one order.
        self._keeps_the_lock = target.is_gpu or bool(functions)
        self._may_run_on = any(isinstance(step, Branch) and step.flag for step in spec.steps)
        _report(spec, GlobalCounters.compile_count - compiled_before, began, reason)

    def at_sizes(self, sizes: Sequence[int]) -> Plan:
        """The plan of a pattern, for one graph that matches it."""
        other = copy.copy(self)
        other.sizes = sizes
        return other

    def start(self, table: Table, signature: GraphSignature, whole: bool = False) -> UOp | None:
        """Runs up to the first write of state, or the `whole` plan. Returns a CHECK that failed.

        The caller holds `LOCK`, and other threads may get it meanwhile. An output whose size is
        symbolic may have the address 0, and is then allocated.
        """
        executable = self.executable
        table += self.sizes
        if is_observed():
            self._observer(signature).prepare(table, signature)
        else:
            executable.prepare(table)
        if is_known := table.after_reading_a_size is None:
            executable.count(table)
        stopped = self._run(table, 0, None if whole else executable.spec.first_write)
        if not is_known:
            executable.count(table)
        return None if stopped < 0 else signature.checks[executable.check_numbers[stopped]]

    def finish(self, table: Table) -> None:
        self._run(table, self.executable.spec.first_write, None)

    def is_brief(self, table: Table) -> bool:
        if self._may_run_on or table.after_reading_a_size is not None:
            return False
        _, flops, nbytes = self.executable.work(table)
        return nbytes + flops // _FLOPS_PER_BYTE < _BRIEF_BYTES

    def _run(self, table: Table, start: int, stop: int | None) -> int:
        if CLAIMS:
            wait_for_memory(table.reads, table.writes)
        if table.run_timed is not None:
            return table.run_timed(table, start, stop)
        run = self.executable.run
        if self._keeps_the_lock or self.is_brief(table):
            return run(table, start, stop)
        return run_unlocked(lambda: run(table, start, stop), table.reads, table.writes)

    def layout(self, signature: GraphSignature) -> PlanLayout:
        """Its graph is cut again, since a plan keeps no kernels that nobody looks at."""
        from uopc.engine.layout import lay_out

        return lay_out(signature, self.executable.target, self._form)

    def _observer(self, signature: GraphSignature) -> PlanObserver:
        if not self._observers:
            from uopc.engine.observe.observer import PlanObserver

            layout = self.layout(signature)
            self._observers.append(PlanObserver(self.executable, layout, self._evaluate))
        return self._observers[0]


def _report(spec: PlanSpec, compiled: int, began: float, reason: str) -> None:
    launches = sum(type(step) is Launch for step in spec.steps)
    note_span("plan", f"{launches} kernels", began)
    if settings.current().debug >= 1:
        print(
            f"plan: {launches} kernels ({compiled} compiled), "
            f"{spec.typical_temporary_bytes / 1e6:.1f} MB of temporaries, "
            f"made in {(time.perf_counter() - began) * 1e3:.0f} ms, for {reason}",
            file=sys.stderr,
        )
