"""Collects what happens while a profile is open. Importing it does not load the compiler."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from uopc import settings
from uopc.runtime.devices import bytes_in_use

if TYPE_CHECKING:
    from uopc.engine.observe.attribution import PlanAtCallSite
    from uopc.engine.observe.records import Span


class Recorder:
    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.ended: float | None = None
        self.runs: dict[PlanAtCallSite, int] = {}
        # Each with its number in the plan, its start and its seconds.
        self.launches: list[tuple[PlanAtCallSite, int, float, float]] = []
        # The arithmetic and the bytes of each launch of a plan, over all its runs.
        self.work: dict[tuple[PlanAtCallSite, int], tuple[int, int]] = {}
        self.spans: list[Span] = []
        self.peak_bytes = bytes_in_use()
        self.peak_run: tuple[PlanAtCallSite, list[int]] | None = None  # With its table.

    def note_memory(self) -> None:
        self.peak_bytes = max(self.peak_bytes, bytes_in_use())


RECORDERS: list[Recorder] = []  # Of the profiles that are open, in any thread.


def is_observed() -> bool:
    """Whether a profile, DEBUG, DUMP or FIND_NAN looks at this thread's runs."""
    return bool(RECORDERS or settings.local.watched)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work that the user's program did not ask for. Hold `LOCK` around it."""
    paused, RECORDERS[:] = list(RECORDERS), []
    try:
        with settings.Context(FIND_NAN=0, DEBUG=0, DUMP=""):
            yield
    finally:
        RECORDERS[:0] = paused


def note_span(kind: str, name: str, began: float, ended: float | None = None) -> None:
    for recorder in RECORDERS:
        from uopc.engine.observe.records import Span  # The profile has loaded it.

        seconds = (ended or time.perf_counter()) - began
        recorder.spans.append(Span(kind, name, began - recorder.began, seconds))


def note_run(plan: PlanAtCallSite, table: list[int]) -> None:
    for recorder in RECORDERS:
        if bytes_in_use() >= recorder.peak_bytes:
            recorder.peak_run = plan, list(table)
        recorder.runs[plan] = recorder.runs.get(plan, 0) + 1
        recorder.note_memory()


def note_launch(
    plan: PlanAtCallSite, launch: int, began: float, seconds: float, flops: int, nbytes: int
) -> None:
    for recorder in RECORDERS:
        recorder.launches.append((plan, launch, began - recorder.began, seconds))
        flops_before, bytes_before = recorder.work.get((plan, launch), (0, 0))
        recorder.work[plan, launch] = flops_before + flops, bytes_before + nbytes
