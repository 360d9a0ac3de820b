"""Locks that a `fork` waits for, so that the child inherits no half-finished work."""

import os
from typing import Any

_locks: list[Any] = []
_held: list[Any] = []


def hold_across_forks(lock: Any) -> None:
    """Register outer locks first: a fork must take them in the order that other threads do."""
    _locks.append(lock)


def _acquire() -> None:
    for lock in _locks:
        lock.acquire()
        _held.append(lock)


def _release() -> None:
    for _ in range(len(_held)):  # With the last one free, another thread's fork may begin.
        _held.pop().release()


os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
