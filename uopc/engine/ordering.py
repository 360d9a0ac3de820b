"""Orders a plan's kernels, and decides which values share a buffer.

A value that replaces another takes over its buffer, so it must wait for that one's readers. Where
no order allows that, the old value is copied out first. No kernel writes the user's state until
every check has passed.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from uopc.dtype import VOID
from uopc.ir import graph
from uopc.ir.kernel import Kernel, flat_index, load, make_loops, make_range, param, store
from uopc.ir.ops import Axis, AxisType, Ops
from uopc.ir.uop import UOp, capacity
from uopc.rangeify.kernels import Call, Cut


class Ordered(NamedTuple):
    steps: list[Call | int]  # A number stops the run if that check has failed.
    first_write: int  # The first step that writes the user's state.
    homes: dict[UOp, UOp]  # For each value, the one whose buffer it is in.


def copy_call(source: UOp, copy: UOp) -> Call:
    size = capacity(source.shape)
    ranges = (make_range(Axis(0, size, AxisType.LOOP)),) * (size > 1)
    index = flat_index(ranges)
    write = store(param(0, copy.dtype, size), index, load(param(1, copy.dtype, size), index))
    kernel = Kernel(UOp(Ops.SINK, VOID, (make_loops(ranges), write)), ranges)
    return Call(kernel, (copy, source), (), (copy,), None)


def order(
    cut: Cut, replaced: Sequence[UOp | None], is_state: Sequence[bool]
) -> tuple[Ordered, list[UOp]]:
    """`replaced[i]` is the input whose buffer output i takes. Also gives the final outputs."""
    calls, outputs = list(cut.calls), list(cut.outputs)
    producer = {value: call for call in calls for value in call.writes}
    checked = _behind(list(cut.checks.values()), producer)
    for number, value in enumerate(outputs):
        if is_state[number] and value in checked:  # It is needed early, so it goes home last.
            outputs[number] = graph.distinct(value, "checked")
            calls.append(copy_call(value, outputs[number]))
    state = {value for value, flag in zip(outputs, is_state, strict=True) if flag}
    previous = {v: old for v, old in zip(outputs, replaced, strict=True) if old is not None}
    calls, homes, takes_over = _share_buffers(calls, outputs, previous, state, checked)
    return _Sequencer(calls, cut.checks, homes, takes_over, state).run(), outputs


def _behind(values: list[UOp], producer: dict[UOp, Call]) -> set[UOp]:
    """Everything that the kernels which lead to `values` write."""
    found: set[UOp] = set()
    while values:
        if (call := producer.get(values.pop())) is not None and call.writes[0] not in found:
            found.update(call.writes)
            values += [*call.reads, *([] if call.base is None else [call.base])]
    return found


def _share_buffers(
    calls: list[Call],
    outputs: list[UOp],
    previous: dict[UOp, UOp],
    state: set[UOp],
    checked: set[UOp],
) -> tuple[list[Call], dict[UOp, UOp], dict[UOp, UOp]]:
    """A partial write goes into its base's buffer where the base is not needed afterwards."""
    homes: dict[UOp, UOp] = {}
    takes_over: dict[UOp, UOp] = {}
    fixed, read_later = set(outputs), set()
    result = []
    for call in reversed(calls):
        result.append(call)
        read_later.update(call.reads)
        for value in call.writes:
            home = homes.setdefault(value, value)
            base = call.base
            if base is None or base is previous.get(home):
                if home in previous:
                    takes_over[value] = previous[home]
                continue
            is_temporary = base.op is not Ops.PARAM and base not in fixed and base not in homes
            if not is_temporary or base in read_later or (home in state and base in checked):
                filled = graph.distinct(value, "base")
                result[-1] = call._replace(base=filled)
                result.append(copy_call(base, filled))
                read_later.add(base)
                base = filled
                if home in previous:
                    takes_over[filled] = previous[home]
            homes[base], takes_over[value] = home, base
    return result[::-1], homes, takes_over


class _Sequencer:
    """Runs kernels as early as they came, but those that write state only when no other can."""

    def __init__(
        self, calls: list[Call], checks: dict[int, UOp], homes: dict[UOp, UOp],
        takes_over: dict[UOp, UOp], state: set[UOp],
    ) -> None:  # fmt: skip
        self._calls, self._homes, self._takes_over = calls, homes, takes_over
        self._writes_state = [any(homes[value] in state for value in call.writes) for call in calls]
        self._checks: dict[UOp, list[int]] = defaultdict(list)
        for number, flag in checks.items():
            self._checks[flag].append(number)
        self._steps: list[Call | int] = []
        self._readers: dict[UOp, set[int]] = defaultdict(set)
        self._followers: dict[UOp, list[int]] = defaultdict(list)
        self._waiting = [0] * len(calls)
        for number, call in enumerate(calls):
            for value in call.reads:
                self._readers[value].add(number)
            for value in homes.keys() & {*call.reads, call.base}:
                self._followers[value].append(number)
                self._waiting[number] += 1

    def run(self) -> Ordered:
        for flag, numbers in self._checks.items():
            self._steps += [] if flag in self._homes else numbers
        ready = [(self._writes_state[n], n) for n, count in enumerate(self._waiting) if not count]
        heapq.heapify(ready)
        blocked: list[int] = []
        first_write = None
        while ready or blocked:
            if ready:
                number = heapq.heappop(ready)[1]
                if self._in_the_way(number):
                    blocked.append(number)
                    continue
            else:
                number = next((n for n in blocked if not self._in_the_way(n)), blocked[0])
                blocked.remove(number)
                for old in self._in_the_way(number):
                    self._copy_out(old)
            if self._writes_state[number] and first_write is None:
                first_write = len(self._steps)
            for follower in self._run(number):
                heapq.heappush(ready, (self._writes_state[follower], follower))
        assert not any(self._waiting), "the kernels of a plan wait for each other"
        end = len(self._steps)
        return Ordered(self._steps, end if first_write is None else first_write, self._homes)

    def _in_the_way(self, number: int) -> list[UOp]:
        """The values that this call would overwrite while something still has to read them."""
        call, found = self._calls[number], []
        for value in call.writes:
            if (old := self._takes_over.get(value)) is None or not self._readers[old]:
                continue
            if self._readers[old] != {number} or not call.may_overwrite(old, value):
                found.append(old)
        return found

    def _copy_out(self, old: UOp) -> None:
        saved = graph.distinct(old, "saved")
        self._homes[saved] = saved
        self._steps.append(copy_call(old, saved))
        for number in self._readers.pop(old):
            call = self._calls[number]
            buffers = tuple([saved if value is old else value for value in call.buffers])
            self._calls[number] = call._replace(buffers=buffers)

    def _run(self, number: int) -> list[int]:
        """Returns the calls that were waiting for this one alone."""
        call, released = self._calls[number], []
        self._steps.append(call)
        for value in call.reads:
            self._readers[value].discard(number)
        for value in call.writes:
            self._steps += self._checks.get(value, ())
            for follower in self._followers[value]:
                self._waiting[follower] -= 1
                released += [] if self._waiting[follower] else [follower]
        return released
