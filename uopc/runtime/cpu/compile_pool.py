"""Compiles many kernels at once, on the cores that would otherwise wait.

llvmlite holds one lock around LLVM, so only processes compile side by side. The caller's thread
makes the sources while helpers compile them, and then compiles what is left. Helpers start once
enough is waiting, and end with the batch. What one fails to compile, the caller compiles.
"""

import contextlib
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterable
from typing import NamedTuple

import llvmlite

from uopc.runtime.cpu import code_generator
from uopc.runtime.cpu.llvm import compile_object
from uopc.runtime.steps import Compiled
from uopc.target import Target

BACKLOG_PER_HELPER = 80_000  # Characters of IR, which take longer than a helper needs to start.
_MAX_HELPERS = 7  # One thread cannot make sources for more.


class _Job(NamedTuple):
    number: int
    source: str


def compile_all(sources: Iterable[str], target: Target) -> Generator[Compiled, None, None]:
    """Gives each one's object code when it is ready, in any order."""
    waiting = queue.SimpleQueue[_Job | None]()
    answers = queue.SimpleQueue[Compiled | _Job]()  # A job comes back if its helper has died.
    helpers: list[_Helper] = []
    is_python = sys.executable and not getattr(sys, "frozen", False)  # Not an application.
    most_helpers = min(target.threads - 1, _MAX_HELPERS) if is_python else 0
    lengths: dict[int, int] = {}  # Of the sources that are not yet compiled.

    def finished(item: Compiled | _Job | None) -> Compiled:
        assert item is not None
        del lengths[item.number]
        if isinstance(item, Compiled):
            return item
        began = time.perf_counter()
        code = compile_object(item.source, target)
        return Compiled(item.number, code, time.perf_counter() - began)

    try:
        for number, source in enumerate(sources):
            wanted = sum(lengths.values()) // BACKLOG_PER_HELPER
            if len(helpers) < min(wanted, most_helpers):
                helpers.append(_Helper(waiting, answers, target))
                helpers[-1].start()
            lengths[number] = len(source)
            waiting.put(_Job(number, source))
            while not answers.empty():
                yield finished(answers.get())
        while lengths:
            try:
                item: Compiled | _Job | None = waiting.get_nowait()
            except queue.Empty:
                item = answers.get()
            yield finished(item)
    finally:
        for helper in helpers:
            waiting.put(None)
            helper.stop()


class _Helper(threading.Thread):
    """Feeds one process."""

    def __init__(
        self, waiting: queue.SimpleQueue[_Job | None], answers: queue.SimpleQueue[Compiled | _Job],
        target: Target,
    ) -> None:  # fmt: skip
        super().__init__(name="uopc compiler", daemon=True)
        self._waiting, self._answers = waiting, answers
        self._machine = target.triple, target.arch, target.features
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):  # In a group of its own, Ctrl-C does not reach it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", code_generator.__file__], stdin=subprocess.PIPE,
                stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0,
            )  # fmt: skip

    def run(self) -> None:
        if (process := self._process) is None or process.stdin is None or process.stdout is None:
            return
        job = None
        try:
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), process:
                if pickle.load(process.stdout) != llvmlite.__file__:
                    return
                while (job := self._waiting.get()) is not None:
                    pickle.dump((job.source, *self._machine), process.stdin)
                    process.stdin.flush()
                    self._answers.put(Compiled(job.number, *pickle.load(process.stdout)))
                    job = None
        finally:
            if job is not None:
                self._answers.put(job)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
