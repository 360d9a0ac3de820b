"""From a kernel and its schedule to loaded machine code, through the cache on disk."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from uopc.engine import code_cache
from uopc.engine.backend import RenderedKernel, backend_for
from uopc.engine.code_cache import CompiledKernel, LoadedKernel
from uopc.engine.counters import GlobalCounters
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt.heuristics import heuristic
from uopc.opt.replay import replay
from uopc.opt.scheduler import Scheduler
from uopc.runtime import cache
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


def code_key(kernel: Kernel, target: Target, opts: Sequence[Opt] | None) -> str:
    return cache.key_for(kernel.ast.key, target, backend_for(target).compiler_version(), opts)


def load_kernels(
    wanted: Sequence[tuple[Kernel, Sequence[Opt] | None]], target: Target
) -> list[tuple[LoadedKernel, float]]:
    """Each kernel under its opts, and the seconds that compiling it took: 0 if it was cached."""
    backend, keys = backend_for(target), [code_key(kernel, target, opts) for kernel, opts in wanted]
    found: dict[int, tuple[LoadedKernel, float]] = {}
    rendered: list[tuple[int, CompiledKernel, float]] = []  # Still without their code.

    def missing_sources() -> Iterator[str]:
        for position, (key, (kernel, opts)) in enumerate(zip(keys, wanted, strict=True)):
            if (loaded := code_cache.find(key, target)) is not None:
                found[position] = loaded, 0
            else:
                began = time.perf_counter()
                name, source, entry = render(scheduler := scheduled(kernel, target, opts))
                described = CompiledKernel(name, opts_text(scheduler), entry, b"")
                rendered.append((position, described, time.perf_counter() - began))
                yield source

    with contextlib.closing(backend.compile_all(missing_sources())) as batch:
        for number, code, seconds in batch:
            position, described, rendering = rendered[number]
            GlobalCounters.compile_count += 1
            loaded = code_cache.add(keys[position], described._replace(code=code), target)
            found[position] = loaded, rendering + seconds
    return [found[position] for position in range(len(wanted))]
