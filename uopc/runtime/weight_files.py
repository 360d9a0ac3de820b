"""Arrays in the cache folder, which are mapped into memory instead of being read.

A file is written once and never changed, so a mapping of it stays whole even if it is removed. It
holds only bytes. Where each array lies, and its checksum, is in the entries that use it.
"""

import contextlib
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uopc import settings
from uopc.runtime import cache
from uopc.runtime.cpu.memory import ALIGNMENT, MappedMemory
from uopc.util.files import write_atomically

_CHECKED_BLOCK_WORDS = 509  # A prime, so that no two rows or pages of an array sum alike by design.
_GAP = 83 * ALIGNMENT  # After a large array, so that equal indices in two use different cache sets.


class StoredArray(NamedTuple):
    file: str
    offset: int
    nbytes: int
    checksum: str


class StoredMemory(MappedMemory):
    __slots__ = ("is_checked", "stored")
    is_checked: bool
    stored: StoredArray

    def is_intact(self) -> bool:
        """Reads all of it, the first time."""
        if not self.is_checked:
            self.is_checked = _checksum(np.asarray(self)) == self.stored.checksum
        return self.is_checked


_read_only: weakref.WeakValueDictionary[StoredArray, StoredMemory] = weakref.WeakValueDictionary()


def store(
    arrays: Iterable[np.ndarray[Any, Any]], nbytes: int, writable: bool = False
) -> list[StoredMemory] | None:
    """Writes arrays, of `nbytes` in all, to one file, and maps them. None if there is no room."""
    records, end = list[StoredArray](), 0
    name = os.urandom(20).hex()  # So that no other process replaces it.

    def parts() -> Iterator[bytes | memoryview]:
        nonlocal end
        for content in (array.reshape(-1).view(np.uint8) for array in arrays):
            records.append(StoredArray(name, end, content.size, _checksum(content)))
            end += content.size + _padding(content.size)
            yield from (content.data, bytes(_padding(content.size)))

    if not cache.has_room_for(nbytes):
        return None
    try:
        write_atomically(_path(name), parts())
    except OSError:
        return None
    memories = map_arrays(records, writable)
    for memory in memories or ():
        memory.is_checked = True
    with contextlib.suppress(OSError):
        cache.account_for(end)
    return memories


def map_arrays(records: Sequence[StoredArray], writable: bool = False) -> list[StoredMemory] | None:
    """None if a file is gone or cut short. The caller has to ask whether each `is_intact`.

    Unless they are `writable`, those that this process has already serve.
    """
    mappings: dict[str, mmap.mmap] = {}
    memories = []
    for record in records:
        if writable or (memory := _read_only.get(record)) is None:
            try:
                if record.file not in mappings:
                    mappings[record.file] = map_file(_path(record.file))
            except (OSError, ValueError):
                return None
            if record.offset + record.nbytes > len(mappings[record.file]):
                return None
            memory = StoredMemory(mappings[record.file], record.offset, record.nbytes)
            memory.stored, memory.is_checked = record, False
            if not writable:
                _read_only[record] = memory
        memories.append(memory)
    return memories


def load(records: Sequence[StoredArray]) -> list[StoredMemory] | None:
    """The arrays, or None if any is missing or damaged."""
    memories = map_arrays(records)
    return memories if memories is not None and all(x.is_intact() for x in memories) else None


def map_file(path: str | os.PathLike[str]) -> mmap.mmap:
    """Writes to the mapping stay in this process."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _padding(nbytes: int) -> int:
    return -nbytes % ALIGNMENT + (_GAP if nbytes >= mmap.PAGESIZE else ALIGNMENT)


def _checksum(content: np.ndarray[Any, Any]) -> str:
    """A hash of the sums of short blocks, which runs at the speed of memory. A hash would not."""
    whole = content.size - content.size % (8 * _CHECKED_BLOCK_WORDS)
    sums = content[:whole].view(np.uint64).reshape(-1, _CHECKED_BLOCK_WORDS).sum(1)
    return hashlib.sha256(sums.tobytes() + content[whole:].tobytes()).hexdigest()[:32]


def _path(name: str) -> Path:
    try:
        return settings.cache_folder() / "weights" / name
    except RuntimeError as error:  # A "~" with no home folder to expand to.
        raise OSError(error) from None
