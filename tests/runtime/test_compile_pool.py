"""Helper processes give the code that the caller would, and their failures cost only time."""

import shutil
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from uopc.errors import CompileError
from uopc.opt import Target
from uopc.runtime.cpu import compile_pool
from uopc.runtime.cpu.llvm import compile_object

TARGET = replace(Target.cpu(), threads=3)
SOURCES = [f"define i64 @f{n}() {{\n  ret i64 {n}\n}}" for n in range(8)]


@pytest.fixture(autouse=True)
def helpers_at_once(monkeypatch):
    monkeypatch.setattr(compile_pool, "BACKLOG_PER_HELPER", 1)


def test_helpers_compile_while_the_sources_are_made():
    received, made = {}, []

    def sources():
        while len(received) < 3:  # Meanwhile the caller itself compiles nothing.
            made.append(SOURCES[len(made) % len(SOURCES)])
            yield made[-1]
            assert len(made) < 3000, "no helper answers"
            time.sleep(0.01)

    for number, code, _ in compile_pool.compile_all(sources(), TARGET):
        received[number] = code
    assert received == {n: compile_object(source, TARGET) for n, source in enumerate(made)}


@pytest.mark.parametrize("python", ["/no/such/python", shutil.which("false")])
def test_without_helpers_the_caller_compiles_everything(python):
    with mock.patch.object(sys, "executable", python):
        numbers = [compiled.number for compiled in compile_pool.compile_all(SOURCES, TARGET)]
    assert numbers == list(range(len(SOURCES)))


def test_an_error_in_a_helper_reaches_the_caller():
    def sources():
        yield from [SOURCES[0], "nonsense"]
        for _ in range(3000):
            yield SOURCES[0]
            time.sleep(0.01)
        raise AssertionError("no helper took it")

    with pytest.raises(CompileError, match="cannot compile"):
        list(compile_pool.compile_all(sources(), TARGET))
