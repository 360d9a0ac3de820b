"""Helper processes give the code that the caller would, and their failures cost only time."""

import contextlib
import shutil
import sys
from dataclasses import replace
from unittest import mock

import pytest

from uopc import Tensor
from uopc.engine import compile_pool
from uopc.engine.compile import build, scheduled
from uopc.engine.compile_pool import Batch, Job
from uopc.opt import AxisOutOfBounds, Opt, OptOps, Target

TARGET = replace(Target.cpu(), threads=2)


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.setattr(compile_pool, "KERNELS_PER_HELPER", 1)
    monkeypatch.setattr(compile_pool, "_helpers", [])
    found = [(Tensor.empty(n, 8) + 1).sum(1).kernels(TARGET) for n in range(2, 8)]
    return [Job(str(n), each[0], None) for n, each in enumerate(found)]


def built_by_a_batch(jobs):
    with contextlib.closing(Batch(TARGET)) as batch:
        for job in jobs:
            batch.add(job)
        return {built.key: built.compiled for built in batch.results()}


def built_here(jobs):
    return {job.key: build(scheduled(job.kernel, TARGET, job.opts)) for job in jobs}


def wait_for_a_helper():
    compile_pool.start_helpers(1, TARGET)
    (helper,) = compile_pool._helpers
    assert helper.connection.poll(60)
    return helper


def test_a_helper_builds_what_the_caller_would(jobs):
    wait_for_a_helper()
    with mock.patch.object(compile_pool, "_build", wraps=compile_pool._build) as by_the_caller:
        assert built_by_a_batch(jobs) == built_here(jobs)
    assert by_the_caller.call_count < len(jobs)


@pytest.mark.parametrize("python", ["/no/such/python", shutil.which("false")])
def test_without_helpers_the_caller_builds_everything(jobs, python):
    with mock.patch.object(sys, "executable", python):
        assert built_by_a_batch(jobs) == built_here(jobs)


def test_the_jobs_of_a_helper_that_dies_are_built_by_the_caller(jobs):
    helper = wait_for_a_helper()
    with contextlib.closing(Batch(TARGET)) as batch:
        for job in jobs:
            batch.add(job)
        helper._process.kill()
        assert {built.key: built.compiled for built in batch.results()} == built_here(jobs)


def test_an_error_in_a_helper_reaches_the_caller_and_spoils_no_later_batch(jobs):
    wait_for_a_helper()
    with pytest.raises(AxisOutOfBounds):
        built_by_a_batch([jobs[0]._replace(opts=[Opt(OptOps.UPCAST, 9, 2)]), *jobs[1:]])
    assert built_by_a_batch(jobs) == built_here(jobs)
