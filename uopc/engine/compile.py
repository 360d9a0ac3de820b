"""From a kernel and its schedule to machine code."""

from __future__ import annotations

from collections.abc import Sequence

from uopc.engine.backend import RenderedKernel, backend_for
from uopc.engine.code_cache import CompiledKernel
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt.heuristics import heuristic
from uopc.opt.replay import replay
from uopc.opt.scheduler import Scheduler
from uopc.target import Target


def scheduled(kernel: Kernel, target: Target, opts: Sequence[Opt] | None) -> Scheduler:
    """The kernel with `opts` applied, or with the heuristics' opts if that is None."""
    return heuristic(kernel, target) if opts is None else replay(kernel, target, opts)


def opts_text(scheduler: Scheduler) -> str:
    return " ".join(map(str, scheduler.applied_opts))


def render(scheduler: Scheduler, name: str | None = None) -> RenderedKernel:
    return backend_for(scheduler.target).render(scheduler.get_optimized_ast(name))


def source_of(scheduler: Scheduler, name: str | None = None) -> str:
    return render(scheduler, name).source


def build(scheduler: Scheduler) -> CompiledKernel:
    name, source, entry = render(scheduler)
    code = backend_for(scheduler.target).compile(source)
    return CompiledKernel(name, opts_text(scheduler), entry, code)
