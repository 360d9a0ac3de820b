"""What can be shown here of other systems."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from uopc import Tensor, dtypes, tuning
from uopc.opt import Target
from uopc.runtime.cpu.llvm import assembly

WITHOUT_LINUX = """
import mmap, os, pathlib
for module, name in (os, "sched_getaffinity"), (mmap, "MADV_HUGEPAGE"):
    vars(module).pop(name, None)
import llvmlite.binding as llvm
from uopc import Tensor, target
def unknown():
    raise RuntimeError
llvm.get_host_cpu_features = unknown
target.Path = lambda path: pathlib.Path("/nonexistent" + path)
x = Tensor.ones(300, 300).contiguous()
assert (x @ x).exp2().isinf().all().item()
assert target.Target.cpu().threads == os.cpu_count()
"""


def python(source):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_it_runs_without_what_only_linux_tells():
    result = python(WITHOUT_LINUX)
    assert result.returncode == 0, result.stderr


def test_windows_gets_one_clear_error():
    pretend = "sys.platform = 'win32'; sys.modules['fcntl'] = None; del os.register_at_fork"
    result = python(f"import os, sys, numpy; {pretend}; import uopc")
    assert re.fullmatch("ImportError: uopc needs POSIX.*WSL 2", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        ("arm64-apple-darwin24", "apple-m1", ""),
        ("aarch64-unknown-linux-gnu", "generic", ""),
        ("x86_64-apple-darwin24", "ivybridge", "+f16c"),
        ("x86_64-unknown-linux-gnu", "ivybridge", "+f16c"),
        ("x86_64-unknown-linux-gnu", "sandybridge", ""),
        ("x86_64-unknown-linux-gnu", "x86-64", ""),
    ],
)
def test_kernels_for_other_systems_call_only_the_c_library(triple, cpu, features):
    """Helpers such as `__extendhfsf2` are in a compiler's own library, which is not loaded."""
    target = replace(Target.cpu("neon"), triple=triple, arch=cpu, features=features)
    x, whole = Tensor.empty(5, 19, dtype=dtypes.half), Tensor.empty(19, dtype=dtypes.uint64)
    results = [
        (x @ x.T).softmax(-1).cast(dtypes.bfloat16),
        (x.double().sin() * x.cos()).round().half() % x,
        (whole // whole.flip(0)).float().pow(whole.double()).cast(dtypes.uint64),
    ]
    called = set()
    for kernel in (kernel for result in results for kernel in result.kernels(target)):
        text = assembly(tuning.source(tuning.heuristic(kernel, target)), target)
        called.update(re.findall(r"^\s+(?:bl|callq?)\s+\*?(\w+)", text, re.MULTILINE))
    names = {name.removeprefix("_") if "apple" in triple else name for name in called}
    assert names
    assert not {name for name in names if name.startswith("_") and "sincos" not in name}
