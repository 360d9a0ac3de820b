"""Rebuilds a schedule from its list of opts, which is the form in which schedules are stored."""

from collections.abc import Iterable

from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt.errors import OptError
from uopc.opt.scheduler import Scheduler
from uopc.target import Target
from uopc.util.warn import warn


def replay(
    kernel: Kernel, target: Target, opts: Iterable[Opt] = (), *, skip_illegal: bool = False
) -> Scheduler:
    """Applies `opts` to the unscheduled kernel."""
    scheduler = Scheduler(kernel.unscheduled, target)
    scheduler.convert_loop_to_global()
    for opt in opts:
        try:
            scheduler.apply_opt(opt)
        except OptError:
            if not skip_illegal:
                raise
    return scheduler


def follows_from_opts(scheduler: Scheduler) -> bool:
    """False after a change that is not an opt, such as `shift_to`, which storing would lose."""
    replayed = replay(scheduler.ast, scheduler.target, scheduler.applied_opts, skip_illegal=True)
    return is_same_schedule(replayed, scheduler)


def is_same_schedule(first: Scheduler, second: Scheduler) -> bool:
    has_same_loops = first.ast.ast is second.ast.ast and first.ast.order == second.ast.order
    return has_same_loops and first.applied_opts == second.applied_opts


def warn_of_other_changes(scheduler: Scheduler, consequence: str) -> None:
    warn(
        f"{scheduler!r} is not what its opts give, so {consequence}. Make every change with "
        "apply_opt, not shift_to, and on a GPU after convert_loop_to_global"
    )
