"""Collects what happens while a profile is open. Importing it does not load the compiler."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from uopc.engine.observe.records import Span
from uopc.runtime.devices import bytes_in_use

if TYPE_CHECKING:
    from uopc.engine.observe.attribution import PlanAtCallSite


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


def note_span(kind: str, name: str, began: float, ended: float | None = None) -> None:
    for recorder in RECORDERS:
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
