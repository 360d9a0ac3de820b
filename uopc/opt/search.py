"""Beam search over whole schedules. It is handed a way to measure, and runs nothing itself."""

from __future__ import annotations

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from uopc.ir.kernel import Kernel, volume
from uopc.ir.ops import AxisType
from uopc.ir.opts import Opt, OptOps
from uopc.opt.actions import proposals
from uopc.opt.errors import OptError
from uopc.opt.heuristics import heuristic
from uopc.opt.scheduler import Scheduler
from uopc.target import Target

_PER_ROUND = 8  # New candidates from each member of the beam.
_PATIENCE = 3  # Rounds without a gain.
_GAIN = 0.97  # Less than this is taken for noise.
_WORTH_THREADS = 30e-6
_AMOUNTS = (OptOps.UPCAST, OptOps.UNROLL, OptOps.LANES, OptOps.TILE, OptOps.THREAD, OptOps.PREFETCH)


class Measurement(NamedTuple):
    """`seconds` is infinite, and `error` says why, for a candidate that crashed or hung."""

    seconds: float
    correct: bool
    error: str = ""


class Trial(NamedTuple):
    scheduler: Scheduler
    seconds: float
    correct: bool
    error: str = ""


class SearchResult(NamedTuple):
    best: Scheduler
    trials: list[Trial]  # The heuristic's comes first.


class Clock(Protocol):
    def measure(self, scheduler: Scheduler, give_up_after: float = math.inf) -> Measurement: ...

    def compare(self, first: Scheduler, second: Scheduler) -> float:
        """The time of `first` over that of `second`, measured in alternation."""


def beam_search(
    kernel: Kernel, target: Target, clock: Clock, width: int, seconds: float,
    on_trial: Callable[[Trial], None] = lambda _: None,
) -> SearchResult:  # fmt: skip
    """Starts from the heuristic's schedule, and leaves it only for a gain that repeats."""
    rng = random.Random(kernel.ast.key)
    start = heuristic(kernel, target)
    seen: set[object] = set()
    trials: list[Trial] = []

    def leaders() -> list[Trial]:
        return sorted((t for t in trials if t.correct), key=lambda trial: trial.seconds)[:width]

    def attempt(candidate: Scheduler) -> bool:
        if (identity := (candidate.ast.ast, candidate.ast.order)) in seen:
            return False
        seen.add(identity)
        if (
            trials
            and trials[0].seconds > _WORTH_THREADS
            and _busy_threads(candidate) < _busy_threads(start)
        ):
            return False  # It could win only while other processes hold the cores.
        limit = min((1.5 * trial.seconds for trial in leaders()), default=math.inf)
        trials.append(Trial(candidate, *clock.measure(candidate, limit)))
        on_trial(trials[-1])
        return True

    attempt(start)
    deadline = time.monotonic() + seconds
    for variant in _variants(kernel, target):
        if time.monotonic() < deadline:
            attempt(variant)
    idle_rounds = 0
    while idle_rounds < _PATIENCE and (beam := leaders()) and time.monotonic() < deadline:
        for parent in beam:
            tried = 0
            for mutant in _mutants(kernel, parent.scheduler, rng):
                if tried == _PER_ROUND or time.monotonic() > deadline:
                    break
                tried += attempt(mutant)
        idle_rounds = 0 if leaders()[0].seconds < _GAIN * beam[0].seconds else idle_rounds + 1

    best = (
        start
        if trials[0].correct
        else next((t.scheduler for t in leaders()), Scheduler(kernel, target))
    )
    for rival in leaders():
        if rival.scheduler is not best and all(
            clock.compare(rival.scheduler, best) < _GAIN for _ in range(2)
        ):
            best = rival.scheduler
    return SearchResult(best, trials)


def _busy_threads(scheduler: Scheduler) -> int:
    return min(volume(scheduler.ranges_of(AxisType.THREAD)), scheduler.target.threads)


def _replay(kernel: Kernel, target: Target, opts: Sequence[Opt]) -> Scheduler | None:
    scheduler = Scheduler(kernel, target)
    try:
        for opt in opts:
            scheduler.apply_opt(opt)
    except OptError:
        return None
    return scheduler


def _variants(kernel: Kernel, target: Target) -> Iterator[Scheduler]:
    """What the heuristics would do on slightly different machines: whole schedules that fit."""
    changes = [
        {"l2_bytes": target.l2_bytes // 4},
        {"l2_bytes": target.l2_bytes * 2},
        {"threads": 1},
        {"threads": target.threads * 2 if target.threads > 1 else 1},
        {"vector_bytes": target.vector_bytes * 2},
        {"vector_bytes": target.vector_bytes // 2},
        {"vector_registers": target.vector_registers * 3 // 4},
        {"vector_registers": target.vector_registers - 2},
    ]
    for change in changes:
        opts = heuristic(kernel, dataclasses.replace(target, **change)).applied_opts  # type: ignore[arg-type]
        if (variant := _replay(kernel, target, opts)) is not None:
            yield variant


def _mutants(kernel: Kernel, parent: Scheduler, rng: random.Random) -> Iterator[Scheduler]:
    """Another amount, a step less or a step more, in turn."""
    opts = parent.applied_opts
    resized = [
        [*opts[:i], opt._replace(arg=amount), *opts[i + 1 :]]
        for i, opt in enumerate(opts)
        if opt.op in _AMOUNTS and opt.arg
        for amount in {
            opt.arg * 2,
            opt.arg // 2,
            *((opt.arg + 1, opt.arg - 1) if opt.arg < 8 else ()),
        }
        if amount > 0
    ]
    shorter = [[*opts[:i], *opts[i + 1 :]] for i in range(len(opts))]
    longer = [[*opts, opt] for opt in proposals(parent)]
    for family in resized, shorter, longer:
        rng.shuffle(family)
    for group in itertools.zip_longest(resized[::2], longer, resized[1::2], shorter):
        for candidate in group:
            if candidate is not None and (mutant := _replay(kernel, parent.target, candidate)):
                yield mutant
