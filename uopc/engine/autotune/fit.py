"""Fits a target's costs to the machine, by timing the schedules that other costs would lead to.

It does not fit predicted times, whose errors mostly cancel between a kernel's candidates. It halves
and doubles one cost at a time, and keeps a change under which the heuristics choose better.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uopc.costs import Costs
from uopc.ir.kernel import Kernel
from uopc.opt.heuristics import heuristic
from uopc.opt.scheduler import Scheduler
from uopc.target import Target

_FACTORS = 2.0, 0.5
_MIN_GAIN, _MAX_LOSS = 0.04, 0.08  # In the mean of the kernels that change, and in any one of them.
Compare = Callable[[Scheduler, Scheduler], float]  # The time of the first over that of the second.


class Change(NamedTuple):
    name: str
    costs: Costs  # All of them, after it.
    ratios: list[float]  # For each kernel whose schedule it changes, the new time over the old.


def fit_costs(
    kernels: Sequence[Kernel], target: Target, compare: Compare, seconds: float
) -> Iterator[Change]:
    """Yields each change that it keeps, until none helps or the time is up."""
    deadline, current = time.monotonic() + seconds, [heuristic(x, target) for x in kernels]
    trials = [(name, factor) for name in Costs._fields for factor in _FACTORS]
    losers: set[object] = set()  # Schedules that were too slow.
    while trials and time.monotonic() < deadline:
        name, factor = trials.pop(0)
        costs = target.costs._replace(**{name: getattr(target.costs, name) * factor})
        schedules = [heuristic(kernel, replace(target, costs=costs)) for kernel in kernels]
        pairs = [
            x for x in zip(schedules, current, strict=True) if x[0].ast.ast is not x[1].ast.ast
        ]
        if not pairs or any(new.ast.ast in losers for new, _ in pairs):
            continue
        for _ in range(2):  # A gain has to repeat.
            ratios = [compare(new, old) for new, old in pairs]
            slow = [
                new for (new, _), ratio in zip(pairs, ratios, strict=True) if ratio > 1 + _MAX_LOSS
            ]
            losers.update(new.ast.ast for new in slow)
            if slow or statistics.fmean(map(math.log, ratios)) > math.log(1 - _MIN_GAIN):
                break
        else:
            target, current = replace(target, costs=costs), schedules
            trials.insert(0, (name, factor))
            yield Change(name, costs, ratios)
