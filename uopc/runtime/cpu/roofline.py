"""Measures the CPU's roofline: its peak rate of fused multiply-adds, and its read bandwidth."""

import math
import time
from typing import Any, NamedTuple

import numpy as np

from uopc.runtime.cpu.launch import CpuLaunch, CpuLaunchList
from uopc.runtime.cpu.llvm import Library, compile_object
from uopc.runtime.steps import Argument
from uopc.target import Target

TASKS_PER_THREAD = 8
FMA_CHAINS = 12  # Enough to hide the latency, and few enough for 16 registers.
FMA_ITERATIONS = 50_000
READ_STREAMS = 4  # One stream alone does not keep the prefetchers busy.
READ_BYTES = 512 << 20  # Far more than any cache holds.


class Roofline(NamedTuple):
    flops: float
    bandwidth: float  # Bytes a second.

    def share(self, flops: float, bandwidth: float) -> float:
        """The share of the nearer limit that these rates reach. Cached data can take it past 1."""
        return max(flops / self.flops, bandwidth / self.bandwidth)

    def limit(self, flops: float, bandwidth: float) -> str:
        return "FMA" if flops / self.flops >= bandwidth / self.bandwidth else "memory"

    def __str__(self) -> str:
        return f"{self.flops / 1e9:.0f} GFLOP/s and {self.bandwidth / 1e9:.0f} GB/s"


def measure_roofline(target: Target, nbytes: int = READ_BYTES, seconds: float = 0.5) -> Roofline:
    """The bandwidth is for data of about `nbytes`, which a cache may hold. Takes 2 x `seconds`."""
    size = min(1 << max(round(math.log2(max(nbytes, 1))), 18), READ_BYTES)
    # A busy moment makes a limit look low, so the highest that was ever seen stands.
    rates = {0: _fma_peak(target, seconds), size: read_bandwidth(target, size, seconds)}
    for key, rate in rates.items():
        _highest[target, key] = max(rate, _highest.get((target, key), 0))
    return Roofline(_highest[target, 0], _highest[target, size])


_highest: dict[tuple[Target, int], float] = {}


def _fma_peak(target: Target, patience: float) -> float:
    lanes, tasks = target.vector_bytes // 4, TASKS_PER_THREAD * target.threads
    vector = f"<{lanes} x float>"
    chains = [
        f"%next{chain} = call {vector} @llvm.fmuladd.v{lanes}f32"
        f"({vector} %first0, {vector} %first0, {vector} %sum{chain})"
        for chain in range(FMA_CHAINS)
    ]
    data = np.ones(FMA_CHAINS * lanes, np.float32)
    seconds = _best_seconds(_loop(vector, FMA_ITERATIONS, chains), tasks, data, target, patience)
    return 2 * lanes * FMA_CHAINS * FMA_ITERATIONS * tasks / seconds


def read_bandwidth(target: Target, nbytes: int, patience: float) -> float:
    """Bytes a second, in the fastest of the passes that fit in `patience` seconds."""
    lanes, tasks = target.vector_bytes // 4, TASKS_PER_THREAD * target.threads
    vector = f"<{lanes} x float>"
    # Streams that lie a power of two apart would compete for the same cache sets.
    iterations = max(nbytes * 9 // 10 // (tasks * READ_STREAMS * target.vector_bytes), 1)
    chains = [
        f"%start{stream} = mul i64 %task, {READ_STREAMS * iterations}\n"
        f"%along{stream} = add i64 %iteration, {stream * iterations}\n"
        f"%index{stream} = add i64 %start{stream}, %along{stream}\n"
        f"%address{stream} = getelementptr {vector}, ptr %data, i64 %index{stream}\n"
        f"%read{stream} = load {vector}, ptr %address{stream}, align 4\n"
        f"%next{stream} = fadd {vector} %sum{stream}, %read{stream}"
        for stream in range(READ_STREAMS)
    ]
    data = np.ones(tasks * READ_STREAMS * iterations * lanes, np.float32)
    seconds = _best_seconds(_loop(vector, iterations, chains), tasks, data, target, patience)
    return tasks * READ_STREAMS * iterations * target.vector_bytes / seconds


def _loop(vector: str, iterations: int, chains: list[str]) -> str:
    """A kernel whose chain N makes `%nextN` from `%sumN`, which starts as `%firstN`."""

    def each(line: str) -> str:
        return "\n".join(line.format(n=number, vector=vector) for number in range(len(chains)))

    body = "\n".join(chains)
    return f"""
define void @loop(ptr %arguments, i64 %task, ptr %scratch) {{
entry:
  %data = load ptr, ptr %arguments
  %sink = alloca {vector}
  {each("%element{n} = getelementptr {vector}, ptr %data, i64 {n}")}
  {each("%first{n} = load {vector}, ptr %element{n}, align 4")}
  br label %again
again:
  %iteration = phi i64 [ 0, %entry ], [ %next_iteration, %again ]
  {each("%sum{n} = phi {vector} [ %first{n}, %entry ], [ %next{n}, %again ]")}
  {body}
  %next_iteration = add i64 %iteration, 1
  %more = icmp ult i64 %next_iteration, {iterations}
  br i1 %more, label %again, label %end
end:
  {each("store volatile {vector} %next{n}, ptr %sink")}
  ret void
}}
"""


def _best_seconds(
    source: str, tasks: int, data: np.ndarray[Any, Any], target: Target, patience: float
) -> float:
    library = Library(compile_object(source, target), ["loop"])
    launch = CpuLaunch(library.address("loop"), tasks, 0, (Argument(0),))
    launches, table = CpuLaunchList([launch], target.threads), [data.ctypes.data]
    times: list[float] = []
    deadline = time.perf_counter() + patience
    while time.perf_counter() < deadline or len(times) < 2:
        times.append(launches.time(table, 0, 1))
    return min(times)
