"""Which schedule each kernel of a plan gets: none, a stored one, a searched one or the default."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from uopc import settings
from uopc.engine import database, debug
from uopc.engine.compile import Loaded, load
from uopc.engine.measure import WorkerClock
from uopc.ir.kernel import Kernel
from uopc.ir.uop import UOp
from uopc.opt.errors import OptError
from uopc.opt.search import SearchResult, Trial, beam_search
from uopc.target import Target

# For each unit of the beam's width.
SECONDS_PER_KERNEL, _SECONDS_PER_PLAN = 4.0, 20.0
_SHORTEST_SEARCH = 0.4
_LEAST_COST = 20e-6  # A kernel this quick has nothing to gain that could be measured.

_searches = 0


def generation() -> int:
    """Changes when a search stores a result, after which older plans are out of date."""
    return _searches


def _rough_seconds(kernel: Kernel) -> float:
    return kernel.flops / 100e9 + kernel.bytes_moved / 20e9


def load_all(kernels: Sequence[Kernel], target: Target) -> dict[UOp, Loaded]:
    """The machine code of each kernel, by its AST."""
    now = settings.current()
    distinct = {kernel.ast: kernel for kernel in kernels}
    if now.beam and not now.noopt:
        _tune(kernels, target, now.beam)
    loaded = {}
    for ast, kernel in distinct.items():
        entry = None if now.noopt else database.read(kernel, target)
        opts = () if now.noopt else entry and entry.opts
        try:
            loaded[ast] = load(kernel, target, opts)
        except OptError as error:
            path = database.path_of(kernel, target)
            warnings.warn(f"uopc skips the tuning entry {path}: {error}", stacklevel=2)
            loaded[ast] = load(kernel, target, opts := None)
        debug.show_kernel(kernel, loaded[ast], target, opts)
    return loaded


def _tune(kernels: Sequence[Kernel], target: Target, width: int) -> None:
    """Searches the kernels that have no result yet, each for its share of the plan's time."""
    costs: Counter[UOp] = Counter()
    for kernel in kernels:
        costs[kernel.ast] += _rough_seconds(kernel)  # type: ignore[assignment]
    budgets = []
    for kernel in {kernel.ast: kernel for kernel in kernels}.values():
        share = costs[kernel.ast] / max(costs.total(), _LEAST_COST)
        seconds = width * min(share * _SECONDS_PER_PLAN, SECONDS_PER_KERNEL)
        if _rough_seconds(kernel) >= _LEAST_COST and seconds >= _SHORTEST_SEARCH:
            entry = database.read(kernel, target)
            budgets += [(kernel, seconds)] * (entry is None or entry.width < width)
    if not budgets:
        return
    from tqdm.auto import tqdm  # Slow to import, and most runs search nothing.

    with tqdm(budgets, desc=f"BEAM={width}", unit="kernel") as progress:
        for kernel, seconds in progress:

            def show(trial: Trial, name: str = kernel.name) -> None:
                progress.set_postfix_str(f"{name} {trial.seconds * 1e6:.0f} us", refresh=False)
                progress.update(0)

            search(kernel, target, width, seconds, show)


def search(
    kernel: Kernel, target: Target, width: int, seconds: float,
    on_trial: Callable[[Trial], None] = lambda _: None,
) -> SearchResult:  # fmt: skip
    """Searches one kernel and stores the result."""
    global _searches
    found = beam_search(kernel, target, WorkerClock(kernel, target), width, seconds, on_trial)
    for trial in found.trials:
        if not trial.correct and not trial.error.startswith("no answer"):
            fault = trial.error or "a wrong result"
            warnings.warn(
                f"uopc rejects {trial.scheduler!r} of {kernel.name}: {fault}", stacklevel=2
            )
    first = found.trials[0]
    if first.error:  # Nothing could be measured, so nothing was learnt.
        return SearchResult(first.scheduler, found.trials)
    best = next((t.seconds for t in found.trials if t.scheduler is found.best), None)
    opts = None if found.best is first.scheduler else tuple(found.best.applied_opts)
    database.write(kernel, target, database.Entry(opts, width, best, first.seconds))
    debug.show_search(kernel, found)
    _searches += 1
    return found
