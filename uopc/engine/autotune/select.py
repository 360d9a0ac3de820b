"""Which schedule each kernel of a plan gets: none, a stored one, a searched one or the default."""

from uopc import settings
from uopc.engine.autotune import database, tune, validate
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.target import Target


def opts_from(kernel: Kernel, target: Target, opts: tuple[Opt, ...] | None) -> str:
    """Where the opts that `opts_for` returned came from: see `KernelRecord.opts_from`."""
    if opts is None or settings.current().noopt:
        return "heuristic" if opts is None else "NOOPT"
    if (entry := database.read(kernel, target)) is not None and entry.pinned:
        return "pinned"
    return "search" if (kernel.ast.key, opts) in tune.found_here else "database"


def opts_for(kernel: Kernel, target: Target) -> tuple[Opt, ...] | None:
    """The opts to apply, or None to leave the kernel to the heuristics."""
    if settings.current().noopt:
        return ()
    entry = database.read(kernel, target)
    return entry.opts if entry and validate.is_usable(kernel, target, entry) else None


def is_damaged(kernel: Kernel, target: Target, opts: tuple[Opt, ...] | None) -> bool:
    """For a kernel that has an entry, whether `opts_for` had to pass over it."""
    entry = database.read(kernel, target, quietly=True)
    return entry is None or (opts is None and entry.opts is not None)
