"""How threads share the engine.

`LOCK` guards the state of tensors. It is let go for the two things that take long: making a plan,
and running one. A run then *claims* the memory that it reads and writes, and whoever needs that
memory waits for it. The waiter keeps `LOCK`, which the run does not need in order to end, so there
is no deadlock. `LOCK` is re-entrant and is let go only once, so code that holds it around a
`realize` stays atomic.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from uopc.util.forks import hold_across_forks

Result = TypeVar("Result")

LOCK = threading.RLock()  # Building a graph needs none.
COMPILER_LOCK = threading.RLock()  # Never take `LOCK` while holding this one.


class _Claim(NamedTuple):
    reads: Collection[object]
    writes: Collection[object]
    busy: Any  # A lock, held until the run ends.


CLAIMS: list[_Claim] = []


def wait_for_memory(reads: Collection[object], writes: Collection[object] = ()) -> None:
    """Returns when no run in another thread writes any of them, or reads any of `writes`."""
    for claim in CLAIMS.copy():
        theirs = set(claim.writes)
        if not (theirs.isdisjoint(reads) and theirs.union(claim.reads).isdisjoint(writes)):
            _wait_for(claim)


def _wait_for(claim: _Claim) -> None:
    with claim.busy:
        pass


def run_unlocked(
    action: Callable[[], Result], reads: Collection[object], writes: Collection[object]
) -> Result:
    """Runs `action`, which must not take `LOCK`, while other threads may."""
    claim = _Claim(reads, writes, threading.RLock())

    def claimed() -> Result:
        try:
            return action()
        finally:
            claim.busy.release()

    try:
        claim.busy.acquire()
        CLAIMS.append(claim)
        return _without_the_lock(claimed)
    finally:
        CLAIMS[:] = [other for other in CLAIMS if other is not claim]


def compile_unlocked(action: Callable[[], Result]) -> Result:
    def alone() -> Result:
        with COMPILER_LOCK:
            return action()

    return _without_the_lock(alone)


def _without_the_lock(action: Callable[[], Result]) -> Result:
    try:
        LOCK.release()
        return action()
    finally:
        try:
            LOCK.acquire()
        except KeyboardInterrupt:  # The caller is about to release it.
            if not LOCK._is_owned():  # type: ignore[attr-defined]
                LOCK.acquire()
            raise


class _RunsInProgress:
    """Makes a fork wait for them, so that the child inherits no half-written tensor."""

    def acquire(self) -> None:
        for claim in CLAIMS.copy():
            _wait_for(claim)
        CLAIMS.clear()

    def release(self) -> None:
        """`LOCK`, which the fork holds too, is what keeps new runs from starting."""


for _lock in LOCK, _RunsInProgress(), COMPILER_LOCK:
    hold_across_forks(_lock)
