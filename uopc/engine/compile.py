"""From a kernel and its schedule to loaded machine code, through the cache on disk."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Sequence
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
        "engine/dynamic.*",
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


def load(kernel: Kernel, target: Target, opts: Sequence[Opt] | None) -> LoadedKernel:
    key = code_key(kernel, target, opts)
    if (loaded := _loaded.get(key)) is not None:
        return loaded
    if (data := cache.read(key)) is not None:
        compiled = CompiledKernel.from_bytes(data)
    else:
        compiled = build(scheduled(kernel, target, opts))
        GlobalCounters.compile_count += 1
        cache.write(key, compiled.to_bytes())
    launcher = backend_for(target).load(compiled.code, compiled.entry)
    return _loaded.put(key, LoadedKernel(compiled.name, compiled.opts, launcher))
