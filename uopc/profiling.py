"""`profile`: where the time of a block goes, by kernel and by line."""

import json
import os
import time
from pathlib import Path
from typing import Any, Self

from uopc.engine.locks import COMPILER_LOCK, LOCK
from uopc.engine.observe.format import profile_table
from uopc.engine.observe.recorder import RECORDERS, Recorder
from uopc.engine.observe.records import ProfileData, TimedKernel, TimedLine

__all__ = ["profile"]

_ROWS = 15
_COMPILER_TRACK, _TRACKS = 0, {"CPU": 1, "CUDA": 2}


class profile:
    """Times every kernel that runs, in any thread, during a `with` block. Print it afterwards."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._data: ProfileData | None = None

    def __enter__(self) -> Self:
        if self._recorder in RECORDERS:
            raise RuntimeError("profile: this one is open already: make another to nest them")
        with LOCK:
            self._recorder, self._data = Recorder(), None
            RECORDERS.append(self._recorder)
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._recorder is not None
        with LOCK:
            RECORDERS.remove(self._recorder)
        self._recorder.ended = time.perf_counter()
        self._recorder.note_memory()

    @property
    def data(self) -> ProfileData:
        """Everything recorded, as plain records. The first access measures the CPU's roofline."""
        if self._recorder is None:
            raise RuntimeError("profile: nothing is recorded yet: use `with uopc.profile() as p:`")
        if self._data is not None:
            return self._data
        with LOCK, COMPILER_LOCK:
            from uopc.engine.observe.aggregate import add_up  # It loads the compiler.

            data = add_up(self._recorder)
        self._data = None if self._recorder.ended is None else data
        return data

    @property
    def kernels(self) -> tuple[TimedKernel, ...]:
        """Each kernel with its lines, time and share of the roofline. The slowest is first."""
        return self.data.kernels

    @property
    def lines(self) -> tuple[TimedLine, ...]:
        """Each source line with its time. The slowest is first."""
        return self.data.lines

    def table(self, rows: int | None = _ROWS) -> str:
        """The tables by kernel and by line, each with that many rows, or all if it is None."""
        if rows is not None and rows < 0:
            raise ValueError(f"table: rows must be 0 or more, or None, got {rows}")
        return profile_table(self.data, rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline as JSON in Chrome's trace format, which Perfetto opens."""
        Path(path).write_text(json.dumps({"traceEvents": _events(self.data)}), encoding="utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a report in one file: graph, timeline, roofline, and each kernel's code."""
        from uopc.viz.report import report_html

        Path(path).write_text(report_html(self.data), encoding="utf-8", errors="replace")

    def __repr__(self) -> str:
        return "<profile, not yet entered>" if self._recorder is None else self.table()

    def _repr_html_(self) -> str | None:
        from uopc.viz.notebook import profile_html

        return None if self._recorder is None else profile_html(self.data)


def _events(data: ProfileData) -> list[dict[str, Any]]:
    def event(name: str, kind: str, track: int, start: float, seconds: float) -> dict[str, Any]:
        when = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
        return {"name": name, "cat": kind, "ph": "X", "pid": 1, "tid": track, **when}

    tracks = {"compiler": _COMPILER_TRACK} | {k.device: _TRACKS[k.device] for k in data.kernels}
    metadata: dict[str, Any] = {"name": "process_name", "ph": "M", "pid": 1}
    events = [metadata | {"args": {"name": "uopc"}}]
    for name, track in tracks.items():
        events.append(metadata | {"name": "thread_name", "tid": track, "args": {"name": name}})
    for kind, name, start, seconds in data.spans:
        events.append(event(f"{kind} {name}", kind, _COMPILER_TRACK, start, seconds))
    for number, start, seconds in data.launches:
        kernel = data.kernels[number]
        details = {
            "ops": ", ".join(kernel.ops),
            "lines": ", ".join(line.place for line in kernel.lines),
            "opts": f"{kernel.opts} ({kernel.opts_from})",
            "GFLOP/s": round(kernel.flops / seconds / 1e9, 2),
            "GB/s": round(kernel.bytes / seconds / 1e9, 2),
        }
        launch = event(kernel.name, "kernel", tracks[kernel.device], start, seconds)
        events.append(launch | {"args": details})
    return events
