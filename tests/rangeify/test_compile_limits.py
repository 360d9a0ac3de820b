"""Compiling always ends, and its code stays small."""

import numpy as np
import pytest

from uopc import Context, Tensor
from uopc.engine.compile import scheduled, source_of
from uopc.errors import CompileError
from uopc.ir.ops import Ops
from uopc.ir.rewrite import Pattern, Rules, rewrite
from uopc.ir.symbolic import variable
from uopc.opt import Target, cpu
from uopc.opt.cpu.code_size import estimate_code_size
from uopc.params.cpu import CPU, CpuParams

LONGEST, PARTS = 5000, 4


def _never_ending(replace):
    rules = Rules("toy")

    @rules.rule(Pattern({Ops.MAX, Ops.MIN}, name="x"))
    def goes_on(x):
        return replace(x)

    return rules


@pytest.mark.parametrize(
    "replace",
    [
        lambda x: x + 1,
        lambda x: x.src[0].alu(Ops.MIN if x.op is Ops.MAX else Ops.MAX, x.src[1]),
        lambda x: (x.src[0] + 1).alu(x.op, x.src[1]),
    ],
    ids=["contains itself", "alternates", "grows"],
)
def test_a_rule_that_loops_is_named(replace):
    with pytest.raises(CompileError, match=r"toy\.goes_on"):
        rewrite(variable("n", 0, 9).alu(Ops.MAX, 3), _never_ending(replace))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(
    "build",
    [lambda x: x.sum(0), lambda x: x[:, :8].T @ x[:, :8], lambda x: x.cumsum(0)],
    ids=["sum", "product", "scan"],
)
@pytest.mark.slow
def test_every_length_is_cut_and_scheduled(build, part):
    target = Target.cpu("avx512")
    with Context(UOPC_VERIFY=0):
        for length in range(1 + part, LONGEST + 1, PARTS):
            kernels = build(Tensor.empty(length, 64)).kernels(target)
            assert len(kernels) <= 3, length
            for kernel in kernels:
                size = estimate_code_size(scheduled(kernel, target, None).ast, target)
                assert size <= CPU.code_budget, length


@pytest.mark.parametrize("length", [2051, 2477, 4099])
def test_a_long_sum_whose_length_has_no_small_divisor(length):
    assert Tensor(np.ones((length, 64), np.float32)).sum(0).tolist() == [length] * 64


def _gradient_of_a_maximum():
    x = Tensor.empty(127, 191, requires_grad=True)
    return x.max(0).square().sum().gradient(x)[0]


def _correlation():
    z = ((x := Tensor.empty(246, 117)) - x.mean(0)) / x.std(0)
    return z.T @ z


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("build", [_gradient_of_a_maximum, _correlation])
def test_a_sum_inside_a_staged_row_shares_its_vectors(build, isa):
    target = Target.cpu(isa)
    for kernel in build().kernels(target):
        assert source_of(scheduled(kernel, target, None)).count("\n") < 1500


def test_the_heuristics_unroll_less_to_keep_to_the_budget(monkeypatch):
    target = Target.cpu("avx512")
    (kernel,) = (Tensor.empty(100, 70) @ Tensor.empty(70, 90)).gelu().kernels(target)
    whole = scheduled(kernel, target, None)
    budget = estimate_code_size(whole.ast, target) // 3
    monkeypatch.setattr(cpu, "CPU", CpuParams(code_budget=budget))
    smaller = scheduled(kernel, target, None)
    assert estimate_code_size(smaller.ast, target) <= budget
    assert len(source_of(smaller)) < len(source_of(whole))
