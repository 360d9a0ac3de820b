"""From a kernel and its schedule to loaded machine code, through the cache on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from uopc.engine.backend import Launcher, RenderedKernel, backend_for
from uopc.engine.counters import GlobalCounters
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt.heuristics import heuristic
from uopc.opt.replay import replay
from uopc.opt.scheduler import Scheduler
from uopc.runtime import cache
from uopc.runtime.formulas import from_json
from uopc.runtime.steps import EntryPoint
from uopc.target import Target
from uopc.util.lru import LRUCache


class CompiledKernel(NamedTuple):
    name: str
    opts: str
    entry: EntryPoint
    code: bytes  # An object file, or a cubin.

    def to_bytes(self) -> bytes:
        return json.dumps([self.name, self.opts, self.entry]).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(data: bytes) -> CompiledKernel:
        header, code = data.split(b"\n", 1)
        name, opts, entry = json.loads(header)
        return CompiledKernel(name, opts, EntryPoint._make(map(from_json, entry)), code)


class LoadedKernel(NamedTuple):
    name: str
    opts: str
    launcher: Launcher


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


@functools.cache
def _compiler_digest() -> bytes:
    """Changes whenever the code that turns a kernel into machine code does."""
    digest, package = hashlib.blake2b(), Path(__file__).parent.parent
    folders = [f"{name}/**/*" for name in ("ir", "params", "opt", "codegen", "runtime")]
    for pattern in (
        *folders,
        "target.*",
        "engine/backend.*",
        "engine/compile.*",
        "engine/size_formulas.*",
    ):
        for path in sorted(package.glob(pattern)):
            if path.suffix in (".py", ".pyc", ".ll") and "__pycache__" not in path.parts:
                digest.update(path.read_bytes())
    return digest.digest()


_loaded: LRUCache[str, LoadedKernel] = LRUCache(512)  # Plans also keep their own kernels loaded.


def code_key(kernel: Kernel, target: Target, opts: Sequence[Opt] | None) -> str:
    version = backend_for(target).compiler_version()
    described = _compiler_digest() + kernel.ast.key + repr((target, version, opts)).encode()
    return hashlib.blake2b(described, digest_size=20).hexdigest()


def load_kernels(
    wanted: Sequence[tuple[Kernel, Sequence[Opt] | None]], target: Target
) -> list[tuple[LoadedKernel, float]]:
    """Each kernel under its opts, and the seconds that compiling it took: 0 if it was cached."""
    backend, keys = backend_for(target), [code_key(kernel, target, opts) for kernel, opts in wanted]
    found: dict[int, tuple[LoadedKernel, float]] = {}
    rendered: list[tuple[int, CompiledKernel, float]] = []  # Still without their code.

    def keep(position: int, compiled: CompiledKernel, seconds: float) -> None:
        launcher = backend.load(compiled.code, compiled.entry)
        loaded = LoadedKernel(compiled.name, compiled.opts, launcher)
        found[position] = _loaded.put(keys[position], loaded), seconds

    def missing_sources() -> Iterator[str]:
        for position, (key, (kernel, opts)) in enumerate(zip(keys, wanted, strict=True)):
            if (loaded := _loaded.get(key)) is not None:
                found[position] = loaded, 0
            elif (data := cache.read(key)) is not None:
                keep(position, CompiledKernel.from_bytes(data), 0)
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
            cache.write(keys[position], (compiled := described._replace(code=code)).to_bytes())
            keep(position, compiled, rendering + seconds)
    return [found[position] for position in range(len(wanted))]
