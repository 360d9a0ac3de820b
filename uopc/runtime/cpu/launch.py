"""Runs a list of kernel launches in one native call.

A kernel is `void kernel(int64_t *args, int64_t task, void *scratch)`.
"""

import ctypes
import functools
import hashlib
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import llvmlite.binding as llvm

from uopc.runtime import cache
from uopc.runtime.cpu import thread_pool
from uopc.runtime.cpu.llvm import LLVM_LOCK, Library, compile_object, compiler_version
from uopc.runtime.cpu.memory import size_class, zeroed_block
from uopc.runtime.formulas import Formula, evaluator, with_slots
from uopc.runtime.steps import Argument, StopIfSet
from uopc.target import PAGE_BYTES, Target

SCRATCH_KEPT = 64 << 20  # A thread's scratch beyond this size lasts for one run.
_MAX_TASKS = 1 << 48  # The pool counts unclaimed tasks in 48 bits.


class CpuLaunch(NamedTuple):
    """Calls `function` for each task, in any order. Each thread has `scratch_bytes` of its own."""

    function: int
    tasks: int
    scratch_bytes: Formula
    arguments: tuple[Argument, ...]
    most_threads: Formula = thread_pool.MAX_THREADS  # Small sizes are not worth waking many.


class CpuLaunchList:
    """A `LaunchList`, encoded once for launch.ll. The caller keeps its kernels loaded.

    Ctrl-C can stop a run before any step up to `first_write`, the first one that writes state.
    """

    def __init__(
        self, steps: Sequence[CpuLaunch | StopIfSet], threads: int, first_write: int = 0
    ) -> None:
        self._first_write = first_write
        launches = [_as_launch(step) for step in steps]
        arguments = [argument for launch in launches for argument in launch.arguments]
        if any(argument.slot < 0 for argument in arguments):
            raise ValueError("a slot cannot be negative")
        # The values of the launches' `most_threads` go before the table.
        limits = [_in_table(launch.most_threads, launch) for launch in launches]
        limit_slots = {limit: slot for slot, limit in enumerate(dict.fromkeys(limits))}
        self._thread_limits, shift = evaluator(list(limit_slots)), len(limit_slots)
        self._arguments = array("q", [x for slot, at in arguments for x in (slot + shift, at)])
        self._steps = array("q")
        address, _ = self._arguments.buffer_info()
        for launch, limit in zip(launches, limits, strict=True):
            count = len(launch.arguments)
            self._steps.extend((launch.function, launch.tasks, count, address, limit_slots[limit]))
            address += 16 * count
        self._address, _ = self._steps.buffer_info()
        self._length = len(launches)
        self._slots = max((argument.slot + 1 for argument in arguments), default=0)
        self._most_arguments = max((len(launch.arguments) for launch in launches), default=0)
        most_tasks = max([1, *(launch.tasks for launch in launches)])
        self._threads = min(threads, most_tasks, thread_pool.MAX_THREADS)
        fixed = [(x.scratch_bytes, x.tasks) for x in launches if isinstance(x.scratch_bytes, int)]
        self._caller_bytes = max([0, *(nbytes for nbytes, _ in fixed)])
        self._worker_bytes = max([0, *(nbytes for nbytes, tasks in fixed if tasks > 1)])
        symbolic = {
            _in_table(each.scratch_bytes, each)
            for each in launches
            if not isinstance(each.scratch_bytes, int)
        }
        self._symbolic_bytes = evaluator(list(symbolic)) if symbolic else None
        with LLVM_LOCK:  # There must be only one pool.
            _, self._run_natively = _load_pool()

    def run(self, table: Sequence[int], start: int = 0, stop: int | None = None) -> int:
        if stop is None and start >= 0:
            stop = self._length
        else:
            start, stop, _ = slice(start, stop).indices(self._length)
        if len(table) < self._slots:
            raise ValueError(f"the steps read {self._slots} slots, but the table has {len(table)}")
        try:
            scratch = _idle_scratch.pop()
        except IndexError:
            scratch = _Scratch(0, 0, 1)
        caller_bytes, worker_bytes = self._caller_bytes, self._worker_bytes
        if self._symbolic_bytes is not None:  # Rounded up, so that slowly growing sizes reuse it.
            most = size_class(max(0, *self._symbolic_bytes(table)))
            caller_bytes, worker_bytes = max(caller_bytes, most), max(worker_bytes, most)
        if (
            scratch.caller_bytes < caller_bytes
            or scratch.worker_bytes < worker_bytes
            or scratch.threads < self._threads
        ):
            scratch = _Scratch(
                max(scratch.caller_bytes, caller_bytes),
                max(scratch.worker_bytes, worker_bytes),
                max(scratch.threads, self._threads),
            )
        limits = self._thread_limits(table)
        while True:  # A long run pauses now and then, so that Python can handle signals.
            request = _packer(len(limits) + len(table))(
                self._address, start, stop, self._threads, self._most_arguments, scratch.caller,
                scratch.workers, scratch.worker_bytes, self._first_write, *limits, *table,
            )  # fmt: skip
            if (stopped_at := self._run_natively(request)) >= -1:
                break
            start = -1 - stopped_at
        if scratch.caller_bytes <= SCRATCH_KEPT:
            _idle_scratch.append(scratch)
        return stopped_at

    def time(self, table: Sequence[int], start: int, stop: int) -> float:
        began = perf_counter()
        self.run(table, start, stop)
        return perf_counter() - began


class _Scratch:
    """The scratch memory of every thread in one run: the caller's, then each worker's."""

    __slots__ = ("_block", "caller", "caller_bytes", "threads", "worker_bytes", "workers")

    def __init__(self, caller_bytes: int, worker_bytes: int, threads: int) -> None:
        # Whole pages, so that one core's prefetcher does not take lines that another writes.
        self.caller_bytes = caller_bytes + -caller_bytes % PAGE_BYTES
        self.worker_bytes = worker_bytes + -worker_bytes % PAGE_BYTES
        self.threads = threads
        nbytes = self.caller_bytes + (threads - 1) * self.worker_bytes
        self._block = zeroed_block(PAGE_BYTES + nbytes)
        self.caller = self._block.address + -self._block.address % PAGE_BYTES
        self.workers = self.caller + self.caller_bytes


_idle_scratch: list[_Scratch] = []


def _in_table(formula: Formula, launch: CpuLaunch) -> Formula:
    return with_slots(formula, [slot for slot, _ in launch.arguments])


def _as_launch(step: CpuLaunch | StopIfSet) -> CpuLaunch:
    if isinstance(step, StopIfSet):
        return CpuLaunch(0, 0, 0, (step.flag,))  # To launch.ll, a null function is a check.
    is_negative = isinstance(step.scratch_bytes, int) and step.scratch_bytes < 0
    if not step.function or not 0 <= step.tasks < _MAX_TASKS or is_negative:
        raise ValueError(f"cannot run {step}")
    return step


@functools.lru_cache(maxsize=1024)
def _packer(slots: int) -> Callable[..., bytes]:
    """Packs a `Request` and its table: ctypes takes far longer over separate arguments."""
    return struct.Struct(f"{9 + slots}q").pack


@functools.cache
def _load_pool() -> tuple[Library, Callable[[bytes], int]]:
    """The pool's code, which the cache keeps loaded for its workers, and `uopc_run` in it."""
    # The baseline instruction set will do, whatever target the kernels are compiled for.
    target = Target("CPU", "generic", llvm.get_process_triple())
    text = thread_pool.source(target.triple)
    key = hashlib.sha256(f"{compiler_version()} {target.triple} {text}".encode()).hexdigest()
    if (object_code := cache.read(key)) is None:
        object_code = compile_object(text, target)
        cache.write(key, object_code)
    library = Library(object_code, ["uopc_reset", "uopc_run"])
    reset = ctypes.CFUNCTYPE(None)(library.address("uopc_reset"))
    reset()
    os.register_at_fork(after_in_child=reset)
    return library, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(library.address("uopc_run"))
