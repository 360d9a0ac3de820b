"""Mutable tensors over immutable graphs: storages, and the versions of their memory."""

from __future__ import annotations

import os
import threading
import weakref

from uopc.dtype import DType
from uopc.ir.ops import Ops
from uopc.ir.uop import Shape, UOp, capacity
from uopc.runtime.memory import Memory, copy_memory

# Held while anything is planned or run. Building a graph needs no lock.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire,
        after_in_parent=LOCK.release,
        after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )


class Version:
    """The argument of a BUFFER. Its contents never change, though they may move."""

    __slots__ = ("memory",)

    def __init__(self, memory: Memory | None) -> None:
        self.memory = memory  # None for the placeholders of a trace.

    def __repr__(self) -> str:
        return "Version()"


def buffer(memory: Memory | None, shape: Shape, dtype: DType) -> UOp:
    return UOp(Ops.BUFFER, dtype, (), Version(memory), shape)


def allocate(like: UOp) -> Memory:
    return Memory(capacity(like.shape) * like.dtype.itemsize)


class Memo:
    """What is remembered about a value, in `UOp.memo`."""

    __slots__ = ("evaluated", "holder", "known")

    def __init__(self) -> None:
        self.holder: weakref.ref[Storage] | None = None  # A storage that is waiting for it.
        self.known: UOp | None = None  # A BUFFER that has it.
        self.evaluated = False  # Whether a kernel has computed it before.


def memo(node: UOp) -> Memo:
    if node.memo is None:
        node.memo = Memo()
    found: Memo = node.memo
    return found


class Storage:
    """The value that a tensor and its views have now, and the memory that it ends up in."""

    __slots__ = ("__weakref__", "earlier", "lent", "resident", "value")

    def __init__(self, value: UOp, resident: bool = False) -> None:
        self.value = value
        self.resident = value if resident else None  # The BUFFER whose memory this one owns.
        self.lent = False  # Whether a graph may hold `resident`.
        self.earlier: tuple[UOp, ...] = ()  # Values to fall back on if a pending write fails.
        if not resident:
            self._await(value)

    def _await(self, value: UOp) -> None:
        notes = memo(value)
        if notes.holder is None or notes.holder() is None:
            notes.holder = weakref.ref(self)

    @property
    def is_pending(self) -> bool:
        return self.value is not self.resident

    @property
    def memory(self) -> Memory:
        assert self.resident is not None
        memory: Memory = self.resident.arg.memory
        return memory

    def read(self) -> UOp:
        self.lent = True
        return self.value

    def write(self, value: UOp) -> None:
        if value.checked:
            self.earlier += (self.value,)
        self.value = value
        self._await(value)

    def settle(self, memory: Memory) -> weakref.ref[UOp] | None:
        """Makes `memory` the value. Returns the version that it replaces, for `evict`."""
        replaced = None if self.resident is None else weakref.ref(self.resident)
        settled = buffer(memory, self.value.shape, self.value.dtype)
        if self.value.op is not Ops.BUFFER and self.value.src:
            memo(self.value).known = settled
        self.value = self.resident = settled
        self.lent, self.earlier = True, ()
        return replaced

    def make_writable(self) -> None:
        """Before a replay overwrites the memory: whoever reads the old version gets a copy."""
        if self.lent:
            evict(self.settle(self.memory))
            self.lent = False


def evict(replaced: weakref.ref[UOp] | None) -> None:
    """Copies a version out of memory that is about to be written, if anything still reads it."""
    if replaced is not None and (old := replaced()) is not None:
        version: Version = old.arg
        source, version.memory = version.memory, None  # If the copy fails, reading is an error.
        assert source is not None
        moved = allocate(old)
        copy_memory(moved, source)
        version.memory = moved


class _Due(threading.local):
    def __init__(self) -> None:
        self.storages: dict[int, weakref.ref[Storage]] = {}


_due = _Due()


def run_with_next_realize(storage: Storage) -> None:
    """Keeps a chain of writes from growing, and from holding on to what it has read."""
    due, key = _due.storages, id(storage)
    due[key] = weakref.ref(storage, lambda _: due.pop(key, None))


def take_due() -> list[Storage]:
    if not (due := _due.storages):
        return []
    storages = [storage for ref in list(due.values()) if (storage := ref()) is not None]
    due.clear()
    return storages
