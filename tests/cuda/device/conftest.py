"""Tests that need the device CUDA: a real card, or the stand-in driver. They run when named."""

import pytest

from uopc import Context
from uopc.engine import compile as engine
from uopc.engine import planner
from uopc.target import Target

_compiled = {}  # The kernels that NVRTC has accepted, by architecture.


def pytest_addoption(parser):
    parser.addoption("--every-row", action="store_true", help="not just one for each operation")
    parser.addoption("--part", default="1/1", metavar="K/N", help="run one of N slices of the rows")
    parser.addoption(
        "--also", default="", metavar="ARCH[:STRIDE],...",
        help="compile each kernel, or every STRIDE-th, for these architectures too",
    )  # fmt: skip


def pytest_terminal_summary(terminalreporter):
    if counts := ", ".join(f"{len(keys)} for {arch}" for arch, keys in _compiled.items()):
        terminalreporter.write_line(f"distinct kernels compiled: {counts}")


@pytest.fixture(autouse=True)
def default_is_the_cpu():
    with Context(DEV="CPU"):
        yield


@pytest.fixture(autouse=True)
def other_architectures(request, monkeypatch):
    wanted = [item.partition(":") for item in request.config.getoption("also").split(",") if item]
    describe = planner.describe

    def describe_and_compile(signature, layout, target):
        spec, scheduled = describe(signature, layout, target)
        for kernel, _ in scheduled if target.is_gpu else ():
            key = kernel.ast.key
            _compiled.setdefault(target.arch, set()).add(key)
            for arch, _, stride in wanted:
                done = _compiled.setdefault(arch, set())
                if key not in done and key[0] % int(stride or 1) == 0:
                    engine.build(engine.scheduled(kernel, Target.cuda(arch), None))
                    done.add(key)
        return spec, scheduled

    monkeypatch.setattr(planner, "describe", describe_and_compile)
