"""Products through mma.sync give the CPU's results under emulation."""

import itertools

import numpy as np
import pytest

from tests.cuda.comparison import GPU, check, needs_nvrtc, scheduled
from tests.cuda.workloads import SMALL, E, gradient, product, some
from tools.cuda_driver import ptxas
from uopc import dtypes
from uopc.opt import Opt, OverLimit, Target, WrongAxisType
from uopc.opt.gpu import alternatives, schedule

TF32 = Target.cuda("sm_80", tf32=True)


def by_the_heuristics(tensor, target=GPU):
    return check(schedule(tensor.kernels(target)[-1], target)).source


@pytest.mark.parametrize(("turn_a", "turn_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_each_layout_loads_whole_matrices(dtype, turn_a, turn_b):
    source = by_the_heuristics(product(64, 96, 40, dtype, turn_a, turn_b))
    assert "mma.sync.aligned.m16n8k16" in source
    assert ("x4.trans" in source, "x2.trans" in source) == (turn_a, not turn_b)
    assert source.count("ldmatrix") == 2


def test_every_tile_is_right():
    (kernel,) = product(130, 80, 136, dtypes.half).kernels(GPU)
    schedules = alternatives(kernel, GPU)
    assert len(schedules) >= 4
    for scheduler in schedules:
        assert "mma.sync" in check(scheduler).source


@pytest.mark.parametrize("opt", [Opt.tc(), Opt.tc(1, 0)], ids=str)
def test_fragments_can_come_straight_from_buffers(opt):
    (kernel,) = product(35, 41, 19, dtypes.half).kernels(GPU)
    assert check(scheduled(kernel, opt)).shared_bytes == 0


def test_what_lies_past_a_symbolic_size_adds_nothing():
    def nan_past_the_size(dtype, count, rng):
        values = (rng.integers(-8, 8, (16, count // 16)) / 8).astype(dtype.name)
        values[:, 34:] = np.nan  # The size is 34 of at most 50.
        return values.ravel()

    n = some(50)
    a, b = (E(16, 50, dtype=dtypes.half)[:, :n] for _ in range(2))
    scheduler = schedule((a @ b.T).kernels(GPU)[-1], GPU)
    assert "mma.sync" in check(scheduler, nan_past_the_size).source


def test_fused_products_and_gradients_use_them_too():
    x, w, v = (E(32, 32, dtype=dtypes.half) for _ in range(3))
    assert "mma.sync" in by_the_heuristics((x @ w).relu() * (x @ v))
    assert "mma.sync" in by_the_heuristics(gradient(lambda a: a @ w, (48, 32), dtype=dtypes.half))


def test_float32_is_rounded_only_on_request():
    assert "mma" not in by_the_heuristics(product(40, 52, 24))
    assert "m16n8k8.row.col.f32.tf32" in by_the_heuristics(product(40, 52, 24), TF32)
    with pytest.raises(OverLimit, match="TF32"):
        scheduled(product(40, 52, 24).kernels(GPU)[0], Opt.tc())


@needs_nvrtc
def test_tf32_compiles():
    assert ptxas.resources(by_the_heuristics(product(40, 52, 24), TF32), "sm_80").spill_bytes == 0


def test_sm_75_has_shallower_instructions_and_none_for_bfloat16():
    turing = Target.cuda("sm_75")
    assert "m16n8k8.row.col.f32.f16" in by_the_heuristics(SMALL["half product"](), turing)
    assert "mma" not in by_the_heuristics(SMALL["ragged half product"](), turing)


def test_their_axes_are_fixed():
    scheduler = scheduled(SMALL["half product"]().kernels(GPU)[0], Opt.tc())
    assert scheduler.colored_shape() == "g3g5w8w4R4u2u2r16"
    for opt in Opt.tc(), Opt.group(0, 2), Opt.padto(2, 16), Opt.merge(2):
        with pytest.raises(WrongAxisType):
            scheduler.apply_opt(opt)
    with pytest.raises(WrongAxisType, match="matmul"):
        scheduled(E(64, 64).sum(1).kernels(GPU)[0], Opt.tc())
