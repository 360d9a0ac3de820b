"""Orders a plan's kernels, and decides which values share a buffer.

A value that replaces another takes over its buffer, so its kernel must wait for the readers of the
old value. Where no order allows that, the old value is copied out first. No kernel writes *state*,
the memory of an existing tensor, until every index check has passed and every size has been read.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from uopc.dtype import INDEX, VOID
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.kernel import Kernel, flat_index, load, make_loops, make_range, param, store
from uopc.ir.ops import Axis, AxisType, Ops
from uopc.ir.rewrite import substitute
from uopc.ir.uop import UOp
from uopc.rangeify import KernelCall, KernelGraph


class CheckStep(NamedTuple):
    """Stops the run if `flag` is set."""

    number: int  # In `GraphSignature.checks`.
    flag: UOp


Step: TypeAlias = KernelCall | CheckStep


class StepOrder(NamedTuple):
    steps: list[Step]
    first_write: int  # The first step that writes state.
    owners: dict[UOp, UOp]  # For each computed value, the value in whose buffer it is stored.
    outputs: list[UOp]  # The graph's, some of them replaced by copies.


def is_size_variable(value: UOp) -> bool:
    """No kernel stores one, so a step that writes it is a host call that reads a size."""
    return value.op is Ops.VAR and value.dtype is INDEX


def copy_call(source: UOp, copy: UOp) -> KernelCall:
    size = sym.product(source.shape)
    scalars = sym.variables_in([size])
    if isinstance(size, UOp):  # In a kernel they are named by their place among its arguments.
        renamed = {
            var: UOp(Ops.VAR, var.dtype, (), var.arg._replace(name=str(number)))
            for number, var in enumerate(scalars, 2)
        }
        (size,) = substitute([size], renamed, sym.SIMPLIFY)
    ranges = (make_range(Axis(0, 0, AxisType.LOOP), size),) * (size != 1 and size != 0)
    index = flat_index(ranges)
    write = store(param(0, copy.dtype, size), index, load(param(1, copy.dtype, size), index))
    kernel = Kernel(UOp(Ops.SINK, VOID, (make_loops(ranges), write)), ranges)
    return KernelCall(kernel, (copy, source), tuple(scalars), (copy,), None)


def order(graph: KernelGraph, replaces: Sequence[int | None]) -> StepOrder:
    """`replaces` says which outputs are state, as `GraphSignature.replaces` does."""
    calls, outputs = list(graph.calls), list(graph.outputs)
    used = [value for call in calls for value in (*call.buffers, call.base) if value is not None]
    inputs = {value.arg.number: value for value in used if value.op is Ops.PARAM}
    sizes_read = [call.writes[0] for call in calls if is_size_variable(call.writes[0])]
    before_checks = _computed_for([*graph.checks.values(), *sizes_read], calls)
    state: dict[UOp, UOp | None] = {}  # Each such output, and its old value if a kernel reads that.
    for number, (value, slot) in enumerate(zip(graph.outputs, replaces, strict=True)):
        if slot is not None:
            if value in before_checks:  # It goes to a temporary first, and to its tensor last.
                outputs[number] = dag.distinct(value, "checked")
                calls.append(copy_call(value, outputs[number]))
            state[outputs[number]] = inputs.get(slot)
    calls, owners, overwrites = _share_buffers(calls, outputs, state, before_checks)
    steps, first_write = _Sequencer(calls, graph.checks, owners, overwrites, set(state)).run()
    return StepOrder(steps, first_write, owners, outputs)


def _inputs_of(call: KernelCall) -> list[UOp]:
    base = [] if call.base is None else [call.base]
    return [*call.reads, *filter(is_size_variable, call.scalars), *base]


def _computed_for(values: list[UOp], calls: Sequence[KernelCall]) -> set[UOp]:
    """Everything that is written by the kernels on which `values` depend."""
    producer = {value: call for call in calls for value in call.writes}
    found: set[UOp] = set()
    while values:
        if (call := producer.get(values.pop())) is not None and call.writes[0] not in found:
            found.update(call.writes)
            values += _inputs_of(call)
    return found


def _share_buffers(
    calls: list[KernelCall], outputs: list[UOp], state: dict[UOp, UOp | None], early: set[UOp]
) -> tuple[list[KernelCall], dict[UOp, UOp], dict[UOp, UOp]]:
    """Does each partial write in its base's buffer, or in a copy if the base is needed later.

    The `early` values precede a check, so they cannot be stored in state. Returns the calls with
    those copies, the `StepOrder.owners`, and the old value that each value overwrites.
    """
    owners: dict[UOp, UOp] = {}
    overwrites: dict[UOp, UOp] = {}
    fixed, read_later = set(outputs), set()
    result = []
    for call in reversed(calls):
        result.append(call)
        read_later.update(call.reads)
        for value in call.writes:
            owner, base = owners.setdefault(value, value), call.base
            old_state = state.get(owner)
            if base is None or base is old_state:
                if old_state is not None:
                    overwrites[value] = old_state
                continue
            is_temporary = base.op is not Ops.PARAM and base not in fixed and base not in owners
            if not is_temporary or base in read_later or (owner in state and base in early):
                copy = dag.distinct(value, "base")
                result[-1] = call._replace(base=copy)
                result.append(copy_call(base, copy))
                read_later.add(base)
                base = copy
                if old_state is not None:
                    overwrites[copy] = old_state
            owners[base], overwrites[value] = owner, base
    return result[::-1], owners, overwrites


class _Sequencer:
    """A list scheduler. It keeps the calls' order, but puts off those that write state."""

    def __init__(
        self, calls: list[KernelCall], checks: dict[int, UOp], owners: dict[UOp, UOp],
        overwrites: dict[UOp, UOp], state: set[UOp],
    ) -> None:  # fmt: skip
        self._calls, self._owners, self._overwrites = calls, owners, overwrites
        self._writes_state = [any(owners[v] in state for v in call.writes) for call in calls]
        self._checks: dict[UOp, list[CheckStep]] = defaultdict(list)
        for number, flag in checks.items():
            self._checks[flag].append(CheckStep(number, flag))
        self._steps: list[Step] = []
        # Calls go by their position in `calls`.
        self._pending_readers: dict[UOp, set[int]] = defaultdict(set)
        self._dependents: dict[UOp, list[int]] = defaultdict(list)
        self._missing_inputs = [0] * len(calls)
        for number, call in enumerate(calls):
            for value in call.reads:
                self._pending_readers[value].add(number)
            for value in owners.keys() & _inputs_of(call):
                self._dependents[value].append(number)
                self._missing_inputs[number] += 1

    def run(self) -> tuple[list[Step], int]:
        """The steps, and the first of them that writes state."""
        for flag, checks in self._checks.items():  # A flag that no kernel computes is tested first.
            self._steps += [] if flag in self._owners else checks
        ready = [(self._writes_state[n], n) for n, k in enumerate(self._missing_inputs) if not k]
        heapq.heapify(ready)
        blocked: list[int] = []
        first_write = None
        while ready or blocked:
            if ready:
                _, number = heapq.heappop(ready)
                if self._would_clobber(number):
                    blocked.append(number)
                    continue
            else:
                number = next((n for n in blocked if not self._would_clobber(n)), blocked[0])
                blocked.remove(number)
                for old in self._would_clobber(number):
                    self._copy_out(old)
            if self._writes_state[number] and first_write is None:
                first_write = len(self._steps)
            for dependent in self._emit(number):
                heapq.heappush(ready, (self._writes_state[dependent], dependent))
        assert not any(self._missing_inputs), "the kernels of a plan wait for each other"
        return self._steps, len(self._steps) if first_write is None else first_write

    def _would_clobber(self, number: int) -> list[UOp]:
        """The values that this call would overwrite while something still has to read them."""
        call, found = self._calls[number], []
        for value in call.writes:
            if (old := self._overwrites.get(value)) is None or not self._pending_readers[old]:
                continue
            if self._pending_readers[old] != {number} or not call.may_overwrite(old, value):
                found.append(old)
        return found

    def _copy_out(self, old: UOp) -> None:
        saved = dag.distinct(old, "saved")
        self._owners[saved] = saved
        self._steps.append(copy_call(old, saved))
        for number in self._pending_readers.pop(old):
            call = self._calls[number]
            buffers = tuple([saved if value is old else value for value in call.buffers])
            self._calls[number] = call._replace(buffers=buffers)

    def _emit(self, number: int) -> list[int]:
        """Appends a call, and the checks of its results. Returns the calls that become ready."""
        call, ready = self._calls[number], []
        self._steps.append(call)
        for value in call.reads:
            self._pending_readers[value].discard(number)
        for value in call.writes:
            self._steps += self._checks.get(value, ())
            for dependent in self._dependents[value]:
                self._missing_inputs[dependent] -= 1
                ready += [] if self._missing_inputs[dependent] else [dependent]
        return ready
