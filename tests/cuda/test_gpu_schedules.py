"""Every legal GPU schedule gives the CPU's results, with no race, under emulation."""

import contextlib
import dataclasses
import random

import pytest

from tests.cuda.comparison import FULL, GPU, check, scheduled
from tests.cuda.workloads import SMALL, attention
from tests.support import manual
from uopc.ir.kernel import is_unrolled, own_ranges, volume
from uopc.opt import AxisType, Opt, OptError, OptOps
from uopc.opt.gpu import alternatives, proposals, schedule

# Stages that do not fit go to scratch memory, and blocks take several turns.
CRAMPED = dataclasses.replace(GPU, shared_bytes=2048, blocks=3)


def any_step(scheduler, rng):
    """Half are those of the search. The rest have odd amounts, and most of them are illegal."""
    if rng.random() < 0.5 and (steps := proposals(scheduler)):
        op = rng.choice(sorted({step.op for step in steps}, key=str))
        scheduler.apply_opt(rng.choice([step for step in steps if step.op is op]))
    elif rng.random() < 0.1 and scheduler.rngs:
        scheduler.shift_to(rng.choice(scheduler.rngs), rng.choice([2, 4]), AxisType.WARP)
    else:
        op = rng.choice([op for op in OptOps if op is not OptOps.NOLOCALS])
        axis = rng.randrange(max(scheduler.shape_len, 1)) // rng.choice([1, 1, 3])
        scheduler.apply_opt(Opt(op, axis, rng.choice([0, 1, 2, 2, 3, 4, 5, 8, 33])))


def random_schedule(kernel, rng):
    target = CRAMPED if rng.random() < 0.25 else GPU
    from_nothing = rng.random() < 0.6
    if from_nothing:
        scheduler = scheduled(kernel, target=target)
    else:
        scheduler = rng.choice([schedule(kernel, target), *alternatives(kernel, target)])
    wanted = rng.randint(2, 8) if from_nothing else rng.randint(0, 2)
    for _ in range(100):
        with contextlib.suppress(OptError):
            if wanted:
                any_step(trial := scheduler.copy(), rng)
                if is_quick(trial):
                    scheduler, wanted = trial, wanted - 1
    return scheduler


def is_quick(scheduler):
    for block in scheduler.ast.blocks:
        ranges = {*block.ranges, *own_ranges(block)}
        unrolled = [r for r in ranges if is_unrolled(r) and not r.arg.fragment]
        if volume(unrolled) > 64 or volume(ranges) > 1 << 21:
            return False
    return True


@pytest.mark.parametrize("name", SMALL)
def test_the_heuristics_are_right_and_can_be_replayed(name):
    for kernel in SMALL[name]().kernels(GPU):
        check(scheduler := schedule(kernel, GPU))
        assert scheduled(kernel, *scheduler.applied_opts).ast.ast is scheduler.ast.ast


@pytest.mark.parametrize("name", SMALL)
def test_no_opts_are_right(name):
    check(scheduled(SMALL[name]().kernels(GPU)[-1]))


@pytest.mark.parametrize("name", SMALL)
def test_random_schedules_are_right(name):
    kernels, rng = SMALL[name]().kernels(GPU), random.Random(name)
    kernel = max(kernels[::-1], key=lambda each: (len(each.order), each.flops))
    for _ in range(40 if FULL else 5):
        check(random_schedule(kernel, rng))


def test_a_stage_is_overwritten_only_after_its_last_reader():
    (kernel,) = attention(32, 4, heads=1, causal=False).kernels(GPU)
    scheduler = scheduled(kernel)
    while loops := scheduler.axes_of(AxisType.LOOP):
        scheduler.apply_opt(Opt.local(loops[0], 0))
    assert check(scheduler).shared_bytes == 32 * 4


def test_the_example_in_the_manual_is_right():
    exec(manual.code("cuda-schedules.md").replace("1024", "128"), names := {})
    assert check(names["s"]).block == (128, 1, 1)
