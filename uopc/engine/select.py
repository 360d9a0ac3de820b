"""Which schedule each kernel of a plan gets: none, a stored one, a searched one or the default."""

import time
from collections.abc import Sequence

from uopc import settings
from uopc.engine.autotune import database, tune, validate
from uopc.engine.compile import LoadedKernel, load_kernels
from uopc.engine.observe.kernel_names import NAMES, ScheduledKernel
from uopc.engine.observe.recorder import note_span
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.ir.uop import UOp
from uopc.target import Target


def load_all(
    kernels: Sequence[Kernel], target: Target, on_all_ranks: bool = False
) -> tuple[dict[UOp, ScheduledKernel], dict[UOp, LoadedKernel]]:
    """The schedule and the machine code of each kernel, by its AST. Under BEAM, searches first."""
    now = settings.current()
    if now.beam and not now.noopt:
        began = time.perf_counter()
        tune.tune_plan(kernels, target, now.beam, on_all_ranks)
        note_span("search", f"BEAM={now.beam}", began)
    distinct = {kernel.ast: kernel for kernel in kernels}.values()
    wanted, schedules, code = [(kernel, opts_for(kernel, target)) for kernel in distinct], {}, {}
    began = time.perf_counter()
    results = load_kernels(wanted, target)
    # Kernels compile side by side, so each is given its share of the wait.
    scale = (time.perf_counter() - began) / (sum(seconds for _, seconds in results) or 1)
    for (kernel, opts), (loaded, seconds) in zip(wanted, results, strict=True):
        ast, name = kernel.ast, NAMES.give(loaded.name, kernel, target, loaded.opts)
        code[ast] = loaded
        if seconds:
            note_span("compile", name, began, began := began + seconds * scale)
        chosen_by = opts_from(kernel, target, opts)
        schedules[ast] = ScheduledKernel(name, kernel, target, opts, chosen_by)
    return schedules, code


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
