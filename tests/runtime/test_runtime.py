import copy
import ctypes
import gc
import math
import os
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.support.paths import ROOT
from uopc.errors import CompileError
from uopc.runtime import cache
from uopc.runtime.cpu import launch, memory, thread_pool
from uopc.runtime.cpu.launch import CpuLaunch, CpuLaunchList
from uopc.runtime.cpu.llvm import Library, assembly, compile_object
from uopc.runtime.cpu.memory import Memory, bytes_in_use, copy_memory
from uopc.runtime.steps import Argument, StopIfSet
from uopc.settings import Context
from uopc.target import Target
from uopc.util import files

HOST = Target("CPU", "generic", llvm.get_process_triple())
BYTE = np.dtype(np.uint8)
KEY = "ab" * 16
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

KERNELS = """
declare i64 @pthread_self()
declare i32 @usleep(i32)
declare i32 @sched_yield()
declare double @cbrt(double)

define double @cube_root(double %x) {
  %root = call double @cbrt(double %x)
  ret double %root
}

; args[0][task] += args[1], by way of the scratch
define void @add(ptr %args, i64 %task, ptr %scratch) {
  %both = load { ptr, i64 }, ptr %args
  %out = extractvalue { ptr, i64 } %both, 0
  %amount = extractvalue { ptr, i64 } %both, 1
  %at = getelementptr i64, ptr %out, i64 %task
  %old = load i64, ptr %at
  store volatile i64 %old, ptr %scratch
  %kept = load volatile i64, ptr %scratch
  %new = add i64 %kept, %amount
  store i64 %new, ptr %at
  ret void
}

; args[0][task] = args[task]
define void @echo(ptr %args, i64 %task, ptr %scratch) {
  %out = load ptr, ptr %args
  %from = getelementptr i64, ptr %args, i64 %task
  %to = getelementptr i64, ptr %out, i64 %task
  %word = load i64, ptr %from
  store i64 %word, ptr %to
  ret void
}

; args[0][task] = (thread, scratch), after a nap that lets other threads join in
define void @identify(ptr %args, i64 %task, ptr %scratch) {
  call i32 @usleep(i32 500)
  %out = load ptr, ptr %args
  %thread = call i64 @pthread_self()
  %thread_at = getelementptr { i64, ptr }, ptr %out, i64 %task, i32 0
  %scratch_at = getelementptr { i64, ptr }, ptr %out, i64 %task, i32 1
  store i64 %thread, ptr %thread_at
  store ptr %scratch, ptr %scratch_at
  ret void
}

; Returns only once args[1] tasks are running at the same time.
define void @meet(ptr %args, i64 %task, ptr %scratch) {
  %both = load { ptr, i64 }, ptr %args
  %counter = extractvalue { ptr, i64 } %both, 0
  %expected = extractvalue { ptr, i64 } %both, 1
  atomicrmw add ptr %counter, i64 1 seq_cst
  br label %wait
wait:
  call i32 @sched_yield()
  %arrived = load atomic i64, ptr %counter seq_cst, align 8
  %all = icmp eq i64 %arrived, %expected
  br i1 %all, label %end, label %wait
end:
  ret void
}
"""
LIBRARY = Library(compile_object(KERNELS, HOST), ["add", "echo", "identify", "meet"])
FIRST, SECOND = Argument(0, 0), Argument(1, 0)


def launch_of(name, tasks, scratch_bytes=8, arguments=(FIRST, SECOND)):
    return CpuLaunch(LIBRARY.address(name), tasks, scratch_bytes, arguments)


def counts_are_exact(threads, launches=300):
    sizes = np.random.default_rng(threads).integers(0, 40, launches)
    out = np.zeros(40, np.int64)
    CpuLaunchList([launch_of("add", int(size)) for size in sizes], threads).run(
        [out.ctypes.data, 1]
    )
    return out.tolist() == [(sizes > task).sum() for task in range(40)]


def threads_meet(threads):
    counter = np.zeros(1, np.int64)
    CpuLaunchList([launch_of("meet", threads)], threads).run([counter.ctypes.data, threads])
    return counter[0] == threads


def python_command(script):
    prelude = f"import runpy, threading; globals().update(runpy.run_path({__file__!r}))\n"
    root = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    return [sys.executable, "-c", root + prelude + textwrap.dedent(script)]


def output_of(script):
    """Runs in a new process that has this file's names, so that a hang is a failure."""
    result = subprocess.run(
        python_command(script), capture_output=True, text=True, timeout=120, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("nbytes", [0, 1, 256, 257, 5000, 1 << 17, (1 << 21) + 1])
def test_memory_is_aligned_counted_and_reused(nbytes):
    gc.collect()
    before = bytes_in_use()
    block = Memory(nbytes)
    address = block.address
    block.array(BYTE, nbytes)[:] = 7
    assert address % 64 == 0
    assert bytes_in_use() == before + nbytes
    del block
    assert bytes_in_use() == before
    assert Memory(nbytes).address == address


def test_a_view_keeps_its_memory_alive():
    block = Memory(64)
    alive, view = weakref.ref(block), block.array(np.dtype(np.float32), 16)[2:]
    del block
    assert alive() is not None
    del view
    assert alive() is None


def test_large_blocks_start_in_different_cache_sets():
    memory.release_idle()
    blocks = [Memory(1 << 21) for _ in range(8)]
    assert len({block.address % 4096 for block in blocks}) == 8


def test_idle_memory_is_bounded():
    blocks = [Memory(memory.IDLE_LIMIT // 3) for _ in range(4)]
    blocks.clear()
    assert 0 < memory._idle_bytes <= memory.IDLE_LIMIT


@pytest.mark.parametrize("nbytes", [1 << 60, 1 << 70])
def test_exhaustion_empties_the_pool_and_raises(nbytes):
    Memory(1000)
    with pytest.raises(MemoryError, match="cannot allocate"):
        Memory(nbytes)
    assert memory._idle_bytes == 0


def test_copying_memory():
    source, destination = Memory(5), Memory(8)
    source.array(BYTE, 5)[:] = range(5)
    copy_memory(destination, source)
    assert destination.array(BYTE, 5).tolist() == [0, 1, 2, 3, 4]


def test_memory_refuses_misuse():
    with pytest.raises(ValueError, match="cannot allocate -1"):
        Memory(-1)
    with pytest.raises(ValueError, match="do not hold"):
        Memory(8).array(BYTE, 9)
    with pytest.raises(ValueError, match="cannot copy"):
        copy_memory(Memory(1), Memory(2))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(Memory(8))


@pytest.mark.parametrize(
    ("isa", "expected"), [("avx2", "ymm"), ("avx512", "zmm"), ("neon", "fmla")]
)
def test_code_is_generated_for_every_instruction_set(isa, expected):
    source = """
    define void @square(ptr %at) {
      %x = load <16 x float>, ptr %at
      %y = call <16 x float> @llvm.fma.v16f32(<16 x float> %x, <16 x float> %x, <16 x float> %x)
      store <16 x float> %y, ptr %at
      ret void
    }"""
    assert expected in assembly(source, Target.cpu(isa))
    assert compile_object(source, Target.cpu(isa)).startswith(b"\x7fELF")


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_the_pool_compiles_for_other_systems(triple):
    assert "yield" in assembly(thread_pool.source(triple), Target("CPU", "generic", triple))


@pytest.mark.parametrize("source", ["nonsense", "define i8 @f() {\n%a = add i8 %a, 1\nret i8 %a }"])
def test_bad_ir_is_a_compile_error(source):
    with pytest.raises(CompileError, match="cannot compile"):
        compile_object(source, HOST)


def test_a_library_calls_the_c_library():
    library = Library(compile_object(KERNELS, HOST), ["cube_root"])
    cube_root = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("cube_root"))
    assert math.isclose(cube_root(27.0), 3.0)


def test_a_missing_symbol_is_a_compile_error():
    with pytest.raises(CompileError, match="absent"):
        Library(compile_object(KERNELS, HOST), ["absent"])


@on_linux
def test_dead_libraries_are_unloaded():
    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    code, before = compile_object(KERNELS, HOST), mappings()
    for _ in range(200):
        Library(code, ["add"])
    assert mappings() < before + 50


def test_a_linker_goes_with_the_last_of_its_libraries():
    code = compile_object("define i32 @seven() { ret i32 7 }", HOST)
    kept = Library(code, ["seven"])
    linkers = [weakref.ref(Library(code, ["seven"])._linker) for _ in range(300)]
    assert all(linker() is None for linker in linkers[100:200])
    assert ctypes.CFUNCTYPE(ctypes.c_int32)(kept.address("seven"))() == 7


def test_the_cache_returns_only_whole_entries_under_their_own_key(tmp_path):
    with Context(UOPC_CACHE=tmp_path):
        assert cache.read(KEY) is None
        cache.write(KEY, b"code")
        assert cache.read(KEY) == b"code"
        path = tmp_path / "code" / KEY
        entry = path.read_bytes()
        path.with_name("cd" * 16).write_bytes(entry)
        assert cache.read("cd" * 16) is None
        for position in range(len(entry)):
            flipped = entry[:position] + bytes([entry[position] ^ 1]) + entry[position + 1 :]
            for damaged in entry[:position], flipped:
                path.write_bytes(damaged)
                assert cache.read(KEY) is None


def test_an_unusable_cache_folder_is_a_miss(tmp_path):
    (tmp_path / "code").touch()
    with Context(UOPC_CACHE=tmp_path):
        cache.write(KEY, b"code")
        assert cache.read(KEY) is None


def test_a_failed_atomic_write_raises_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        files.write_atomically(tmp_path / "folder", b"data")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize("threads", [1, 2, 7, 3])
def test_each_task_runs_once(threads):
    assert counts_are_exact(threads, launches=3000)


def test_arguments_are_a_slot_plus_an_offset():
    out = np.zeros(500, np.int64)
    arguments = (FIRST, *(Argument(1, -offset) for offset in range(499)))
    CpuLaunchList([launch_of("echo", 500, 0, arguments)], 2).run([out.ctypes.data, -(1 << 62)])
    assert out[1:].tolist() == [-(1 << 62) - offset for offset in range(499)]


def test_a_set_flag_stops_the_run():
    out, flags = np.zeros(1, np.int64), np.array([0, 128], np.uint8)
    add = launch_of("add", 1)
    steps = CpuLaunchList([add, StopIfSet(Argument(2, 0)), add, StopIfSet(Argument(2, 1)), add], 2)
    table = [out.ctypes.data, 1, flags.ctypes.data]
    assert (steps.run(table), out[0]) == (3, 2)
    assert (steps.run(table, start=4), out[0]) == (-1, 3)
    assert (steps.run(table, start=1, stop=3), out[0]) == (-1, 4)
    assert CpuLaunchList([], 2).run([]) == -1


def test_a_launch_list_refuses_misuse():
    with pytest.raises(ValueError, match="read 2 slots"):
        CpuLaunchList([launch_of("add", 1)], 1).run([0])
    with pytest.raises(ValueError, match="cannot run"):
        CpuLaunchList([launch_of("add", -1)], 2)
    with pytest.raises(ValueError, match="negative"):
        CpuLaunchList([StopIfSet(Argument(-1, 0))], 2)
    with pytest.raises(MemoryError):
        CpuLaunchList([launch_of("add", 1, 1 << 60)], 1).run([0, 0])


@pytest.mark.parametrize("threads", [5, 1, 2])
def test_no_more_threads_than_asked_take_part_each_with_its_own_scratch(threads):
    out = np.zeros((40, 2), np.int64)
    CpuLaunchList([launch_of("identify", 40, 10_001)], threads).run([out.ctypes.data, 0])
    pairs = np.unique(out, axis=0)
    assert len(pairs) == len(set(pairs[:, 0])) <= threads
    assert (pairs[:, 1] % 64 == 0).all()
    assert (np.diff(np.sort(pairs[:, 1])) >= 10_001).all()


def test_huge_scratch_is_not_kept():
    out = np.zeros(2, np.int64)
    CpuLaunchList([launch_of("add", 2, 2 * launch.SCRATCH_KEPT)], 2).run([out.ctypes.data, 5])
    assert out.tolist() == [5, 5]
    assert all(kept.caller_bytes <= launch.SCRATCH_KEPT for kept in launch._idle_scratch)


def test_python_threads_launch_at_once():
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(counts_are_exact, [2, 3, 4, 1] * 8))


def test_no_wake_up_is_lost_as_workers_fall_asleep():
    script = """
        def after(delay):
            time.sleep(delay)
            return threads_meet(3)
        print(all(after(step * 2e-6) for step in range(300)))
    """
    assert output_of(script) == ["True"]


def test_a_forked_child_has_its_own_memory_pool_and_compiler():
    script = """
        def keep_busy():
            while True:
                counts_are_exact(2)
                compile_object(KERNELS, HOST)
                time.sleep(0.001)
        threading.Thread(target=keep_busy, daemon=True).start()
        view = Memory(1 << 20).array(BYTE, 1)
        view[0] = 1
        for _ in range(5):
            time.sleep(0.01)
            if os.fork() == 0:
                signal.alarm(60)
                view[0] = 2
                Library(compile_object(KERNELS, HOST), ["add"])
                os._exit(0 if threads_meet(3) else 1)
            print(os.wait()[1], view[0])
    """
    assert output_of(script) == ["0", "1"] * 5


@on_linux
def test_workers_start_on_demand_and_block_signals():
    script = """
        before = set(os.listdir("/proc/self/task"))
        counts_are_exact(1)
        print(len(set(os.listdir("/proc/self/task")) - before))
        threads_meet(3)
        for thread in set(os.listdir("/proc/self/task")) - before:
            status = Path(f"/proc/self/task/{thread}/status").read_text().split()
            print(int(status[status.index("SigBlk:") + 1], 16) >> (signal.SIGINT - 1) & 1)
    """
    assert output_of(script) == ["0", "1", "1"]


def test_the_pool_survives_being_stopped_and_continued():
    script = """
        stop = threading.Thread(target=sys.stdin.read)
        stop.start()
        print(threads_meet(3), flush=True)
        while stop.is_alive():
            assert counts_are_exact(3) and threads_meet(3)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python_command(script), text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "True\n"
            for number in [signal.SIGSTOP, signal.SIGCONT] * 10:
                os.kill(process.pid, number)
                time.sleep(0.005)
            process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
