"""The process in which candidates are compiled, checked and timed, on buffers of its own."""

from __future__ import annotations

import os
import pickle
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from uopc.dtype import DType, dtypes, from_bfloat16_bits, storage_type, to_bfloat16_bits
from uopc.runtime.compiler import Library, compile_object
from uopc.runtime.memory import Memory
from uopc.runtime.replay import Argument, Launch, Replay
from uopc.target import Target

Array = np.ndarray[Any, Any]
_MARGIN = 64  # Elements around each output that no kernel may touch.
_TIMED_SECONDS, _MOST_RUNS = 0.02, 50
_TOLERANCES = {
    dtypes.float16: 4e-3,
    dtypes.bfloat16: 3e-2,
    dtypes.float32: 1e-3,
    dtypes.float64: 1e-9,
}


class BufferSpec(NamedTuple):
    dtype: DType
    length: int
    is_output: bool


class Candidate(NamedTuple):
    source: str
    symbol: str
    tasks: int
    scratch_bytes: int


class Bench:
    """One kernel's buffers, and what its unscheduled form leaves in them."""

    def __init__(
        self,
        target: Target,
        specs: Sequence[BufferSpec],
        scalars: Sequence[int],
        reference: Candidate,
    ) -> None:
        self._target, self._specs = target, specs
        self._loaded: dict[Candidate, tuple[Replay, Library]] = {}
        self._arrays: list[Array] = []
        self._table = []
        for spec in specs:
            memory = Memory((spec.length + 2 * _MARGIN) * spec.dtype.itemsize)
            self._arrays.append(memory.array(storage_type(spec.dtype), spec.length + 2 * _MARGIN))
            self._table.append(memory.address + _MARGIN * spec.dtype.itemsize)
        self._table += scalars
        # Negative inputs test more, unless they make a NaN, which hides everything after it.
        for lowest in (-8, 1):
            self._initial = [_sample(spec, seed, lowest) for seed, spec in enumerate(specs)]
            self._expected = self._outputs_of(reference)
            if all(np.isfinite(values).all() for values in self._expected):
                break

    def _time(self, candidate: Candidate) -> float:
        if candidate not in self._loaded:
            library = Library(compile_object(candidate.source, self._target), [candidate.symbol])
            arguments = tuple([Argument(slot, 0) for slot in range(len(self._table))])
            address = library.address(candidate.symbol)
            launch = Launch(address, candidate.tasks, candidate.scratch_bytes, arguments)
            self._loaded[candidate] = Replay([launch]), library
        replay = self._loaded[candidate][0]
        began = time.perf_counter()
        replay.run(self._table, self._target.threads)
        return time.perf_counter() - began

    def _outputs_of(self, candidate: Candidate) -> list[Array]:
        for array, initial in zip(self._arrays, self._initial, strict=True):
            array[:] = initial
        self._time(candidate)
        return [
            from_bfloat16_bits(array) if spec.dtype is dtypes.bfloat16 else array.copy()
            for spec, array in zip(self._specs, self._arrays, strict=True)
            if spec.is_output
        ]

    def measure(self, candidate: Candidate, give_up_after: float) -> tuple[float, bool]:
        types = [spec.dtype for spec in self._specs if spec.is_output]
        correct = all(map(_agrees, self._outputs_of(candidate), self._expected, types))
        times = [self._time(candidate)]
        while len(times) < 3 or (sum(times) < _TIMED_SECONDS and len(times) < _MOST_RUNS):
            if min(times) > 2 * give_up_after or (len(times) > 2 and min(times) > give_up_after):
                break
            times.append(self._time(candidate))
        return statistics.median_low(times), correct

    def compare(self, first: Candidate, second: Candidate) -> float:
        ratios: list[float] = []
        began = time.perf_counter()
        while len(ratios) < 5 or time.perf_counter() - began < 3 * _TIMED_SECONDS:
            ratios.append(self._time(first) / self._time(second))
        return statistics.median(ratios)


def _sample(spec: BufferSpec, seed: int, lowest: int) -> Array:
    """Sixteenths, whose sums are exact in any order. Outputs start as values that stand out."""
    rng, count = np.random.default_rng(seed), spec.length + 2 * _MARGIN
    if not spec.dtype.is_float:
        return rng.integers(0, 2 if spec.dtype is dtypes.bool else 100, count, dtype=np.int8)
    values = rng.integers(lowest, 12, count, dtype=np.int8).astype(np.float32) / 16
    values = values - 3 if spec.is_output else values
    return to_bfloat16_bits(values) if spec.dtype is dtypes.bfloat16 else values


def _agrees(got: Array, expected: Array, dtype: DType) -> bool:
    if np.array_equal(got, expected) or not dtype.is_float:
        return bool(np.array_equal(got, expected))
    written = np.abs(expected[_MARGIN:-_MARGIN], dtype=np.float64)
    finite = written[np.isfinite(written)]
    tolerance, typical = _TOLERANCES[dtype], float(finite.mean()) if finite.size else 0.0
    return bool(np.allclose(got, expected, tolerance, tolerance * typical, equal_nan=True))


def serve() -> None:
    """Answers requests from the parent on standard input, until that closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    bench = None
    while True:
        try:
            method, *arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            if method == "prepare":
                bench = None  # Its buffers go before the next ones come.
                bench, reply = Bench(*arguments), None
            else:
                reply = getattr(bench, method)(*arguments)
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
        pickle.dump(reply, replies)
        replies.flush()
