"""Computes hoisted values, and computes them again when what they read has changed.

A value is named by its recipe and the identities of the versions that it reads. So all plans share
one copy of a packed weight. If those versions come from files, all processes do, through the cache.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from uopc import settings
from uopc.engine import plan_store
from uopc.engine.backend import target_of
from uopc.engine.plan_cache import evaluate, evaluate_each
from uopc.engine.rounding import is_float_sum
from uopc.engine.signature import GraphSignature, bits_of, reachable
from uopc.engine.storage import MutationEpoch, memory_of, nbytes_of
from uopc.ir.uop import UOp
from uopc.runtime import cache, weight_files
from uopc.runtime.cpu.memory import MappedMemory, Memory
from uopc.runtime.devices import AnyMemory
from uopc.runtime.weight_files import StoredArray

_HASHED_BYTES = 1 << 16  # A constant up to this size is named by its contents.
_Name = tuple[object, ...]

_shared: weakref.WeakValueDictionary[_Name, AnyMemory] = weakref.WeakValueDictionary()


class _Group:
    """Recipes that have to be computed together."""

    def __init__(self, recipes: Mapping[UOp, UOp], device: str) -> None:
        self.tracers, self.recipes = list(recipes), list(recipes.values())
        signature = GraphSignature(self.recipes, [None] * len(recipes))
        self.buffers = signature.buffers
        scalars = [*map(bits_of, signature.scalars)]
        self.key = plan_store.key_for(target_of(device), signature.portable_key(), scalars)


class HoistedValues:
    def __init__(self, recipes: Mapping[UOp, UOp], device: str) -> None:
        """`recipes` is by the tracer that stands for each in the plan."""
        self._device = device
        # The bits of a sum depend on the plan that computes it, so theirs is always the same one.
        sums = {k: x for k, x in recipes.items() if any(map(is_float_sum, reachable([x])))}
        self._exact = [_Group({k: x}, device) for k, x in recipes.items() if k not in sums]
        self._with_sums = [_Group(sums, device)] if sums else []
        buffers = {node for group in (*self._exact, *self._with_sums) for node in group.buffers}
        self.sources = [node for node in buffers if node.arg.memory is None]  # The tracers.
        self.memory: dict[UOp, AnyMemory] = {}  # It is replaced, and never changed.
        self._identities: dict[UOp, object] | None = None if recipes else {}

    def changed(self, versions: Mapping[UOp, UOp]) -> list[UOp] | None:
        """The sources whose `versions` are not those of `memory`. None before the first refresh."""
        if (known := self._identities) is None:
            return None
        return [x for x in self.sources if versions[x].arg.identity is not known[x]]

    def refresh(self, versions: Mapping[UOp, UOp]) -> None:
        """`versions` has the BUFFER of each source. Other threads may get `LOCK` meanwhile."""
        memory: dict[UOp, AnyMemory] = {}
        with settings.Context(BEAM=0):  # They run too seldom to repay a search.
            for groups in self._exact, self._with_sums:
                memory |= self._values_of(groups, versions)
        identities = {source: versions[source].arg.identity for source in self.sources}
        self.memory, self._identities = memory, identities
        MutationEpoch.bump()  # Another thread may have cached the old addresses.

    def _values_of(
        self, groups: Sequence[_Group], versions: Mapping[UOp, UOp]
    ) -> dict[UOp, AnyMemory]:
        names: dict[UOp, _Name] = {}
        for group in groups:
            identities = _identities_of([versions.get(node, node) for node in group.buffers])
            names |= {x: (group.key, n, *identities) for n, x in enumerate(group.tracers)}
        found = {x: known for x, name in names.items() if (known := _shared.get(name)) is not None}
        if self._device == "CPU":
            found |= _load({x: name for x, name in names.items() if x not in found})
        missing = [group for group in groups if not found.keys() >= set(group.tracers)]
        recipes = {
            x: y for group in missing for x, y in zip(group.tracers, group.recipes, strict=True)
        }

        def computed(tracers: Sequence[UOp]) -> Iterable[AnyMemory]:
            values = [recipes[tracer] for tracer in tracers]
            if groups is self._exact:
                return evaluate_each(values, self._device, versions)
            return evaluate(values, self._device, {}, versions) if values else ()

        keys = {tracer: key for tracer in recipes if (key := _key_on_disk(names[tracer]))}
        stored = _store(keys, computed) if keys else {}
        rest = [tracer for tracer in recipes if tracer not in stored]
        found |= stored | dict(zip(rest, computed(rest), strict=True))
        for node in {versions.get(node, node) for group in missing for node in group.buffers}:
            if isinstance(node.arg.identity, str) and isinstance(node.arg.memory, MappedMemory):
                node.arg.memory.release_pages()
        for tracer, memory in found.items():
            _shared[names[tracer]] = memory
        return found


def _identities_of(buffers: Sequence[UOp]) -> list[object]:
    """Small constants beside weights from a file are hashed, so that every process agrees."""
    has_a_file = any(isinstance(node.arg.identity, str) for node in buffers)
    identities: list[object] = []
    for node in buffers:
        version, memory = node.arg, memory_of(node)
        if version.identity is None:
            version.identity = object()
        is_small = isinstance(memory, Memory) and memory.nbytes <= _HASHED_BYTES
        if has_a_file and is_small and not isinstance(version.identity, str):
            identities.append(hashlib.sha256(np.asarray(memory).data).hexdigest())
        else:
            identities.append(version.identity)
    return identities


def _key_on_disk(name: _Name) -> str | None:
    identities = name[2:]
    is_portable = identities and all(isinstance(identity, str) for identity in identities)
    return cache.key_for("hoisted", name) if is_portable else None


def _load(names: Mapping[UOp, _Name]) -> dict[UOp, AnyMemory]:
    by_file: dict[str, dict[UOp, StoredArray]] = {}
    for tracer, name in names.items():
        if (key := _key_on_disk(name)) and (fields := cache.read_json(key)):
            record = StoredArray._make(fields)
            by_file.setdefault(record.file, {})[tracer] = record
    found: dict[UOp, AnyMemory] = {}
    for records in by_file.values():
        found.update(zip(records, weight_files.load([*records.values()]) or (), strict=False))
    return found


def _store(
    keys: Mapping[UOp, str], computed: Callable[[Sequence[UOp]], Iterable[AnyMemory]]
) -> dict[UOp, AnyMemory]:
    """Writes each as it comes, so that one buffer serves all. Returns them mapped, or none."""
    arrays = (np.asarray(memory) for memory in computed(list(keys)))
    nbytes = sum(map(nbytes_of, keys))
    stored = weight_files.store(arrays, nbytes) or ()
    for key, memory in zip(keys.values(), stored, strict=False):
        cache.write_json(key, memory.stored)
    return dict(zip(keys, stored, strict=False))
