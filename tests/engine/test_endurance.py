"""Crashes, full disks, shared caches, exhausted memory and long runs: see docs/limits.md."""

import contextlib
import gc
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from bench import endurance
from uopc import Context, GlobalCounters, Tensor, jit, tuning
from uopc.engine import code_cache, plan_cache, storage
from uopc.engine.autotune.client import stop_worker
from uopc.graph import Program
from uopc.nn.state import safe_load, safe_save
from uopc.opt import Scheduler
from uopc.runtime import cache
from uopc.runtime.cpu import memory
from uopc.util import files
from uopc.util.lru import LRUCache

KEYS = [f"{number:040x}" for number in range(400)]
_sizes = itertools.count(3001)


def start(source, **variables):
    command, pipe = [sys.executable, "-c", source], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | variables, stdout=pipe, text=True)


def output_of(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return output.split()


def compile_something_new():
    size, before = next(_sizes), GlobalCounters.compile_count
    assert (Tensor(np.arange(size, dtype=np.int32)) ^ 1).numpy()[2] == 3
    assert GlobalCounters.compile_count > before


@contextlib.contextmanager
def full_disk(room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_killed_save_leaves_the_old_file_and_the_next_save_tidies_up(tmp_path):
    safe_save({"w": Tensor([1.0])}, path := tmp_path / "first")
    killed = start(f"""
import os, signal, safetensors, uopc
write = safetensors.serialize_file
def half(specs, path, notes):
    write(specs, path, notes)
    os.truncate(path, 30)
    os.kill(os.getpid(), signal.SIGKILL)
safetensors.serialize_file = half
uopc.nn.state.safe_save({{"w": uopc.Tensor([2.0])}}, {str(path)!r})
""")
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert safe_load(path)["w"].item() == 1
    assert len(os.listdir(tmp_path)) == 2
    with files.replacing(tmp_path / "slow") as draft:  # A save that is under way is left alone.
        draft.write_text("whole")
        safe_save({"w": Tensor([3.0])}, tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second", "slow"]


def test_a_save_follows_links_keeps_permissions_and_fills_a_pipe(tmp_path):
    (path := tmp_path / ("n" * 250)).touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    Program().save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Program().save(pipe)
        assert reader.read() == path.read_bytes() != b""


@pytest.mark.parametrize("kind", ["checkpoint", "program", "kernel"])
def test_a_save_to_a_full_disk_names_the_file_and_leaves_the_old_one(tmp_path, kind):
    weights, (kernel,) = {"w": Tensor(np.ones(99))}, (Tensor.empty(9) + 1).kernels()
    save = {
        "checkpoint": lambda path: safe_save(weights, path),
        "program": Program().save,
        "kernel": lambda path: tuning.save_kernel(kernel, path),
    }[kind]
    (path := tmp_path / "precious").write_text("old")
    with pytest.raises(OSError, match="precious"), full_disk(20):
        save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("precious", "old")]


def test_kernels_run_when_the_cache_is_full_or_read_only(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(30, "Read-only file system")

    with Context(UOPC_CACHE=tmp_path):
        with full_disk(20):
            compile_something_new()
        assert not list(tmp_path.glob("code/*"))
        cache.write(KEYS[0], b"code")
        monkeypatch.setattr(Path, "write_bytes", refuse)  # Permissions do not stop root.
        compile_something_new()
        assert cache.read(KEYS[0]) == b"code"
    assert [path.name for path in tmp_path.glob("code/*")] == KEYS[:1]


def test_eight_processes_share_a_cold_cache(tmp_path):
    source = """
import os, numpy as np
from uopc import GlobalCounters, Tensor
import uopc.engine.planner
def work():
    x = np.arange(35.0).reshape(5, 7)
    right = (Tensor(x) @ Tensor(x).T).max(1).tolist() == (x @ x.T).max(1).tolist()
    os.write(1, f"{right}:{GlobalCounters.compile_count > 0} ".encode())
    os._exit(0)
for count in 8, 1:
    for child in [os.fork() or work() for _ in range(count)]:
        os.waitpid(child, 0)
"""
    *cold, warm = output_of(start(source, UOPC_CACHE=str(tmp_path)))
    assert [result.split(":")[0] for result in cold] == ["True"] * 8
    assert "True:True" in cold
    assert warm == "True:False"
    assert not list(tmp_path.glob("code/.*"))


def test_writers_that_trim_and_are_killed_never_show_a_reader_half_an_entry(tmp_path):
    source = f"""
import itertools, os, signal
from uopc.runtime import cache
keys, found = {KEYS[:40]}, 0
def write():
    for key in itertools.cycle(keys):
        cache.write(key, key.encode() * 2000)
for _ in range(3):
    writers, goal = [os.fork() or write() for _ in range(2)], found + 100
    try:
        for key in itertools.cycle(keys):
            assert (data := cache.read(key)) in (None, key.encode() * 2000)
            if (found := found + bool(data)) == goal:
                break
    finally:
        for writer in writers:
            os.kill(writer, signal.SIGKILL)
            os.waitpid(writer, 0)
"""
    output_of(start(source, UOPC_CACHE=str(tmp_path), UOPC_CACHE_MB="1"))
    with Context(UOPC_CACHE=tmp_path):
        left = [path.name for path in tmp_path.glob("code/[!.]*")]
        assert left
        assert all(cache.read(key) == key.encode() * 2000 for key in left)


def test_the_cache_keeps_to_its_limit_and_removes_only_its_own_files(tmp_path):
    def make(name, age=1e6):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
        os.utime(path, (time.time() - age,) * 2)
        return path

    draft = f".{'a' * 16}.tmp"
    going = [make(f"code/{draft}"), make(f"tuning/x/{draft}"), make(f"faults/{'a' * 12}.json")]
    staying = [make("code/main.py"), make("faults/notes.json"), make(f"tuning/x/{'a' * 32}.json")]
    staying.append(make(f"code/.{'b' * 16}.tmp", age=0))
    with Context(UOPC_CACHE=tmp_path, UOPC_CACHE_MB=1):
        for number, key in enumerate(KEYS):
            cache.write(key, bytes(8000))
            os.utime(tmp_path / "code" / key, (time.time() - 1000 + number,) * 2)
            os.utime(tmp_path / "code" / KEYS[0])  # As if it were read.
            assert len(os.listdir(tmp_path / "code")) <= 128 + 3
        kept = [key for key in KEYS if cache.read(key)]
    assert len(kept) > 100
    assert kept == [KEYS[0], *KEYS[1 - len(kept) :]]
    assert [path for path in going + staying if path.exists()] == staying


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce RLIMIT_AS")
def test_a_process_lives_on_after_memory_runs_out():
    source = """
import resource, numpy as np
from uopc import Tensor, jit
x, state = Tensor(np.ones(1 << 14, np.float32)), Tensor([0.0])
@jit
def step(x):
    state.assign(state + 1)
    return x[:, None] + x
step(x[:4]).realize()
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (300 << 20),) * 2)
def hoard():
    return [(x[:256, None] + x + n).realize() for n in range(64)]
for attempt in (x[:, None] + x).realize, lambda: step(x), hoard:
    try:
        attempt()
    except MemoryError:
        print(state.item(), (x[:2048, None] + x).contiguous().sum().item() / 2**26)
"""
    assert output_of(start(source, THREADS="1")) == ["1.0"] * 6


@pytest.mark.parametrize("jitted", [False, True])
def test_no_room_for_an_old_version_never_gives_a_reader_the_new_one(monkeypatch, jitted):
    def no_room(*_):
        raise MemoryError

    def step():
        Tensor.realize(*[weight.assign(weight + 1) for weight in weights])

    weights = [Tensor([0.0, 0.0]) for _ in range(2)]
    step = jit(step) if jitted else step
    step()
    readers = [weight * 2 for weight in weights]
    with monkeypatch.context() as patches:
        patches.setattr(storage, "copy_to", no_room)
        with pytest.raises(MemoryError):
            step()
    for reader, weight in zip(readers, weights, strict=True):
        if jitted:  # The call did not happen.
            assert (reader.tolist(), weight.tolist()) == ([2, 2], [1, 1])
        else:
            assert weight.tolist() == [2, 2]
            with pytest.raises(RuntimeError, match="memory ran out"):
                reader.tolist()


def growth(work, count):
    """Python's objects and the bytes of tensors, gained in a second `count` steps."""
    levels = []
    for _ in range(2):
        for _ in range(count):
            next(work)
        gc.collect()
        levels.append(np.array([sys.getallocatedblocks(), memory.bytes_in_use()]))
    work.close()
    return levels[1] - levels[0]


def test_jitted_steps_leave_nothing_behind():
    objects, nbytes = growth(endurance.steps(), 500)
    assert (objects < 100, nbytes) == (True, 0)


def test_distinct_kernels_leave_only_their_names_behind(monkeypatch):
    for name in "_plans", "_by_sharing_graph", "_families":
        monkeypatch.setattr(plan_cache, name, LRUCache(4))
    monkeypatch.setattr(code_cache, "_loaded", LRUCache(4))
    with Context(DYNAMIC=0):
        objects, nbytes = growth(endurance.kernels(first=5000), 30)
    assert (objects < 30 * 10, nbytes) == (True, 0)


@pytest.mark.parametrize("graph", endurance.GRAPHS)
def test_the_work_for_a_graph_is_linear_in_its_size(graph):
    def calls(ops):
        counter = itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            with Context(UOPC_VERIFY=0):
                endurance.compute(graph, ops)
        finally:
            sys.setprofile(None)
        return next(counter)

    ops = 700 if graph in ("chain", "backward", "program") else 80
    endurance.compute(graph, ops // 2)
    assert calls(3 * ops) < 4 * calls(ops)  # Either may also compile a kernel or two.


def test_search_works_with_many_open_files():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if most < 1200:
        pytest.skip("too few files may be open")
    stop_worker()
    with contextlib.ExitStack() as stack:
        for _ in range(1050):
            stack.enter_context(open(os.devnull))
        assert tuning.measure(Scheduler((Tensor.empty(9) + 1).kernels()[0])).correct
