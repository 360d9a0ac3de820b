"""Machine code by its key: loaded already, or else on disk. It needs no compiler."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from uopc.engine.backend import Launcher, backend_for
from uopc.runtime import cache
from uopc.runtime.formulas import from_json
from uopc.runtime.steps import EntryPoint
from uopc.target import Target
from uopc.util.lru import LRUCache

if TYPE_CHECKING:
    from uopc.ir.kernel import Kernel
    from uopc.ir.opts import Opt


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


_loaded: LRUCache[str, LoadedKernel] = LRUCache(512)  # Plans also keep their own kernels loaded.


def code_key(kernel: Kernel, target: Target, opts: Sequence[Opt] | None) -> str:
    version = backend_for(target).compiler_version()
    return cache.key_for(kernel.ast.key, target, target.costs, version, opts)


def find(key: str, target: Target) -> LoadedKernel | None:
    if (loaded := _loaded.get(key)) is None and (data := cache.read(key)) is not None:
        return _load(key, CompiledKernel.from_bytes(data), target)
    return loaded


def add(key: str, compiled: CompiledKernel, target: Target) -> LoadedKernel:
    cache.write(key, compiled.to_bytes())
    return _load(key, compiled, target)


def _load(key: str, compiled: CompiledKernel, target: Target) -> LoadedKernel:
    launcher = backend_for(target).load(compiled.code, compiled.entry)
    return _loaded.put(key, LoadedKernel(compiled.name, compiled.opts, launcher))
