"""Look at schedules, time them, and search for better ones."""

from __future__ import annotations

from uopc.engine import schedules
from uopc.engine.compile import source_of
from uopc.engine.measure import WorkerClock
from uopc.ir.kernel import Kernel
from uopc.opt.actions import actions
from uopc.opt.scheduler import Scheduler
from uopc.opt.search import Measurement, SearchResult, Trial
from uopc.target import Target

__all__ = ["Measurement", "SearchResult", "Trial", "actions", "beam_search", "measure", "source"]


def source(scheduler: Scheduler) -> str:
    """The LLVM IR of a schedule."""
    return source_of(scheduler)


def measure(scheduler: Scheduler) -> Measurement:
    """Times a schedule in a worker process, and checks it against the unscheduled kernel."""
    return WorkerClock(scheduler.ast.unscheduled, scheduler.target).measure(scheduler)


def beam_search(kernel: Kernel, width: int = 2, *, seconds: float | None = None) -> SearchResult:
    """Searches for about `seconds` at most. Later runs of the kernel use the result."""
    if not isinstance(kernel, Kernel):
        raise TypeError(
            f"beam_search: expected one of Tensor.kernels(), got {type(kernel).__name__}"
        )
    if not isinstance(width, int) or width < 1:
        raise ValueError(f"beam_search: the width must be 1 or more, got {width!r}")
    budget = width * schedules.SECONDS_PER_KERNEL if seconds is None else seconds
    return schedules.search(kernel.unscheduled, Target.cpu(), width, budget)
