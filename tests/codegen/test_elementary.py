import math

import numpy as np
import pytest

from uopc import Tensor
from uopc.ir.ops import ELEMENTARY, Ops

# The reference for each op, and the most ulps that it may be off by.
UNARY = {
    Ops.EXP: (np.exp, 2),
    Ops.EXP2: (np.exp2, 1),
    Ops.EXPM1: (np.expm1, 2),
    Ops.LOG: (np.log, 1.5),
    Ops.LOG2: (np.log2, 1.5),
    Ops.LOG1P: (np.log1p, 1.5),
    Ops.SIN: (np.sin, 2),
    Ops.COS: (np.cos, 2),
    Ops.TANH: (np.tanh, 3),
    Ops.ATAN: (np.arctan, 1.5),
    Ops.ERF: (np.vectorize(math.erf), 2),  # This reference is itself only a float64.
}
BINARY = {Ops.POW: (np.power, 1.5), Ops.FMOD: (np.fmod, 0)}
COUNT = 4001


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with np.errstate(all="ignore"):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def special_values(dtype):
    info = np.finfo(dtype)
    extremes = [math.inf, math.nan, info.max, info.tiny, info.smallest_subnormal]
    near_one = [1 - info.epsneg, 1, 1 + info.eps]
    overflow = [math.log(info.max), info.maxexp, -math.log(info.smallest_subnormal)]
    values = np.array([0, 0.5, 1.5, 2, 3, 2.0**info.nmant + 1, *extremes, *near_one, *overflow])
    return np.concatenate([values, -values]).astype(dtype)


def any_floats(rng, dtype):
    return np.frombuffer(rng.bytes(COUNT * np.dtype(dtype).itemsize), dtype)


def compute(op, *operands):
    first, *others = map(Tensor, operands)
    return first._alu(op, *others).numpy()


def assert_accurate(op, *operands):
    reference, allowed = (UNARY | BINARY)[op]
    actual, info = compute(op, *operands), np.finfo(operands[0].dtype)
    wide = np.float64 if info.bits == 32 else np.longdouble
    if allowed and np.finfo(wide).nmant == info.nmant:
        allowed += 1  # This system has nothing wider, so the reference is rounded too.
    exact = reference(*(operand.astype(wide) for operand in operands))
    rounded = exact.astype(info.dtype)
    ulp = np.ldexp(wide(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    close = np.where(
        np.isfinite(rounded) & (exact != 0), abs(actual - exact) <= allowed * ulp, actual == rounded
    )
    right = np.where(np.isnan(exact), np.isnan(actual), close)
    right &= np.isnan(exact) | (np.signbit(actual) == np.signbit(exact))
    assert actual.dtype == info.dtype
    assert right.all(), f"{[x[~right] for x in operands]}: {actual[~right]}, not {rounded[~right]}"


def test_every_elementary_op_is_covered():
    assert set(UNARY | BINARY) == ELEMENTARY


@pytest.mark.parametrize("op", UNARY)
def test_functions_are_accurate_over_the_whole_range(op, dtype, rng):
    past_overflow = 1.5 * np.finfo(dtype).maxexp
    samples = [
        special_values(dtype),
        any_floats(rng, dtype),
        *(rng.uniform(-limit, limit, COUNT) for limit in (0.5, 2, 8, past_overflow)),
        2 ** rng.uniform(-60, 45, COUNT),
        1 + rng.uniform(-1e-4, 1e-4, COUNT),
        np.round(2 ** rng.uniform(0, 42, COUNT)) * (math.pi / 2),
    ]
    assert_accurate(op, np.concatenate(samples).astype(dtype))


@pytest.mark.parametrize("op", BINARY)
def test_every_pair_of_special_values_follows_c99(op, dtype):
    x, y = np.meshgrid(special_values(dtype), special_values(dtype))
    assert_accurate(op, x.ravel(), y.ravel())


def test_powers_are_accurate_up_to_overflow_and_down_to_denormals(dtype, rng):
    bases = np.concatenate([abs(any_floats(rng, dtype)), rng.uniform(0.6, 1.5, COUNT)])
    logarithms = rng.uniform(-1.2, 1.05, bases.size) * math.log(np.finfo(dtype).max)
    x = np.concatenate([bases, rng.uniform(-9, 9, COUNT)])
    y = np.concatenate([logarithms / np.log(bases), rng.integers(-30, 30, COUNT)])
    assert_accurate(Ops.POW, x.astype(dtype), y.astype(dtype))


def test_fmod_is_exact(dtype, rng):
    periods = rng.uniform(0, 5, COUNT).astype(dtype)
    near_multiples = periods * np.round(2 ** rng.uniform(0, np.finfo(dtype).nmant + 3, COUNT))
    x = np.concatenate([any_floats(rng, dtype), near_multiples.astype(dtype)])
    assert_accurate(Ops.FMOD, x, np.concatenate([any_floats(rng, dtype), periods]))


def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers, exponents = np.ldexp(dtype(1), exponents), exponents.astype(dtype)
    np.testing.assert_array_equal(compute(Ops.EXP2, exponents), powers)
    np.testing.assert_array_equal(compute(Ops.LOG2, powers), exponents)
    np.testing.assert_array_equal(compute(Ops.POW, np.full_like(powers, 2), exponents), powers)


def test_small_whole_powers_are_exact(dtype):
    x, y = np.meshgrid(np.arange(-15, 16), np.arange(7))
    np.testing.assert_array_equal(compute(Ops.POW, x.astype(dtype), y.astype(dtype)), x**y)


@pytest.mark.parametrize("op", [Ops.TANH, Ops.ERF])
def test_saturating_functions_are_odd_and_reach_one_without_passing_it(op, dtype):
    x = np.linspace(0, 40, COUNT, dtype=dtype)
    result = compute(op, x)
    assert result.max() == result[-1] == 1
    np.testing.assert_array_equal(compute(op, -x), -result)
