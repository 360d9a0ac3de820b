"""Look at schedules, time them, search for better ones, and plug in searches of your own."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from uopc import settings
from uopc.engine import kernel_file
from uopc.engine.autotune import database, tune, validate
from uopc.engine.autotune.client import WorkerMeasurer, is_this_machine
from uopc.engine.backend import target_of
from uopc.engine.compile import build, scheduled, source_of
from uopc.engine.observe.records import KernelRecord
from uopc.engine.observe.scheduled_kernel import BY_RECORD
from uopc.errors import CompileError
from uopc.ir.choices import Choice, Decision
from uopc.ir.kernel import Kernel
from uopc.opt.heuristics import actions
from uopc.opt.replay import follows_from_opts, warn_of_other_changes
from uopc.opt.scheduler import Scheduler
from uopc.opt.search.beam import beam
from uopc.opt.search.features import features
from uopc.opt.search.model import CostModel, LearnedModel
from uopc.opt.search.plans import PlanSearch, PlanStrategy, PlanTrial
from uopc.opt.search.session import Measurement, Search, SearchResult, Strategy, Trial
from uopc.target import Target
from uopc.util.warn import warn

__all__ = [
    "Choice",
    "CostModel",
    "Decision",
    "LearnedModel",
    "Measurement",
    "PlanSearch",
    "PlanTrial",
    "Search",
    "SearchResult",
    "Strategy",
    "Trial",
    "actions",
    "beam",
    "beam_search",
    "compare",
    "compile",
    "features",
    "heuristic",
    "load_kernel",
    "measure",
    "pin",
    "save_kernel",
    "scheduler_of",
    "search",
    "source",
    "unpin",
    "using",
]


def heuristic(kernel: Kernel, target: Target | None = None) -> Scheduler:
    """The schedule that a kernel gets without search. The default target is that of DEV."""
    return scheduled(_unscheduled("heuristic", kernel), _or_default(target), None)


def scheduler_of(row: KernelRecord) -> Scheduler:
    """The schedule that ran, for a row of `profile.kernels` or of an explanation's."""
    if not isinstance(row, KernelRecord):
        raise TypeError(f"scheduler_of: expected a row of a profile, got {type(row).__name__}")
    if (kernel := BY_RECORD.get(id(row))) is None:
        raise ValueError(f"scheduler_of: the row of {row.name} was not recorded in this process")
    return kernel.scheduler.copy()


def source(scheduler: Scheduler) -> str:
    """The LLVM IR or the CUDA C of a schedule."""
    return source_of(_scheduler("source", scheduler))


def compile(scheduler: Scheduler) -> bytes:
    """The object file or the cubin of a schedule. Its target need not be present."""
    return build(_scheduler("compile", scheduler)).code


def measure(scheduler: Scheduler) -> Measurement:
    """Times a schedule in a worker process, and checks it against the unscheduled kernel."""
    return _measurer("measure", scheduler).measure(scheduler)


def compare(first: Scheduler, second: Scheduler) -> float:
    """The time of `first` over that of `second`, two schedules of one kernel timed alternately."""
    measurer = _measurer("compare", first)
    if _scheduler("compare", second).ast.unscheduled.ast is not first.ast.unscheduled.ast:
        raise ValueError(f"compare: {first} and {second} are schedules of different kernels")
    if second.target != first.target:
        warn(
            f"compare: {second} was made for another target, but both schedules run with the "
            f"instructions and the {first.target.threads} threads of the first"
        )
    return measurer.compare(first, second)


def search(
    kernel: Kernel, strategy: Strategy, *, seconds: float = 10.0, trials: int | None = None,
    model: CostModel | None = None, heuristic: bool = True, seed: int = 0,
    target: Target | None = None,
) -> SearchResult:  # fmt: skip
    """Calls `strategy` with a `Search`, until it returns or `seconds` or `trials` are used up.

    It neither reads nor writes the database. With `heuristic=False` it starts from nothing.
    """
    if not callable(strategy):
        raise TypeError(f"search: expected a function of a Search, got {type(strategy).__name__}")
    if trials is not None and (trials < 1 or trials != int(trials)):
        raise ValueError(f"search: trials must be a whole number, 1 or more, got {trials!r}")
    return tune.search(
        _unscheduled("search", kernel), _or_default(target), strategy, _budget(seconds),
        model=model, trials=trials, heuristic=heuristic, seed=seed,
    )  # fmt: skip


def beam_search(
    kernel: Kernel, width: int = 2, *, seconds: float | None = None, target: Target | None = None
) -> SearchResult:
    """Searches for about `seconds` at most. Later runs of the kernel use the result."""
    kernel, strategy = _unscheduled("beam_search", kernel), beam(width)
    strategy = tune.plugins.get().strategy or strategy
    budget = width * tune.SECONDS_PER_KERNEL if seconds is None else _budget(seconds)
    return tune.search(kernel, _or_default(target), strategy, budget, stored_width=width)


@contextlib.contextmanager
def using(
    strategy: Strategy | None = None, *, model: CostModel | None = None,
    log: str | os.PathLike[str] | None = None, plan_strategy: PlanStrategy | None = None,
) -> Iterator[None]:  # fmt: skip
    """Makes BEAM use this strategy or cost model, and appends every trial to `log`.

    `plan_strategy` is a function of a `PlanSearch`, which looks for a plan's choices.
    """
    for function in strategy, plan_strategy:
        if not (function is None or callable(function)):
            raise TypeError(f"using: a strategy is a function, got {type(function).__name__}")
    # What is left out stays as an enclosing block set it.
    pairs = zip((strategy, model, log, plan_strategy), tune.plugins.get(), strict=True)
    chosen: list[Any] = [outer if given is None else given for given, outer in pairs]
    token = tune.plugins.set(tune.Plugins(*chosen))
    try:
        yield
    finally:
        tune.plugins.reset(token)


def pin(scheduler: Scheduler) -> None:
    """Checks a schedule and stores it. Its kernel then uses it, and no search replaces it."""
    kernel, target = _scheduler("pin", scheduler).ast.unscheduled, scheduler.target
    opts = tuple(scheduler.applied_opts)
    if not follows_from_opts(scheduler):
        raise ValueError(f"pin: {scheduler!r} is not what its opts give, and only opts are stored")
    entry = database.blank_entry(kernel, target)._replace(opts=opts, pinned=True)
    if is_this_machine(target):
        if not (measured := measure(scheduler)).correct:
            raise CompileError(f"pin: {scheduler!r} fails its check: {measured.error}")
        validate.approve(kernel, target, opts)
        entry = entry._replace(seconds=measured.seconds)
    database.store(entry)


def unpin(kernel: Kernel, target: Target | None = None) -> None:
    """Forgets what was pinned or found for a kernel."""
    database.remove(database.path_of(_unscheduled("unpin", kernel), _or_default(target)))


def save_kernel(kernel: Kernel | Scheduler, path: str | os.PathLike[str]) -> None:
    """Writes a kernel as JSON. Given a Scheduler, it writes the opts too."""
    scheduler = kernel if isinstance(kernel, Scheduler) else Scheduler(kernel)
    if not follows_from_opts(scheduler):
        warn_of_other_changes(scheduler, f"{path} holds another schedule")
    kernel_file.write(scheduler, path)


def load_kernel(path: str | os.PathLike[str]) -> Kernel:
    """The kernel in a file. A Scheduler of it starts with the opts that were saved."""
    scheduler = kernel_file.read(path)
    return scheduler.get_optimized_ast() if scheduler.applied_opts else scheduler.ast.unscheduled


def _unscheduled(name: str, kernel: Kernel) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name}: expected one of Tensor.kernels(), got {type(kernel).__name__}")
    return kernel.unscheduled


def _scheduler(name: str, scheduler: Scheduler) -> Scheduler:
    if not isinstance(scheduler, Scheduler):
        raise TypeError(f"{name}: expected a Scheduler, got {type(scheduler).__name__}")
    return scheduler


def _measurer(name: str, scheduler: Scheduler) -> WorkerMeasurer:
    return WorkerMeasurer(_scheduler(name, scheduler).ast.unscheduled, scheduler.target)


def _or_default(target: Target | None) -> Target:
    return target or target_of(settings.current().dev)


def _budget(seconds: float) -> float:
    if not seconds >= 0:
        raise ValueError(f"a search needs 0 seconds or more, got {seconds!r}")
    return seconds
