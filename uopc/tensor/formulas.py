"""Functions of float32 and float64 values, in forms that neither cancel nor overflow early."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uopc.dtype import dtypes, integer_type
from uopc.ir import graph
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp

# Tanh-gelu is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
QUICK_GELU_SCALE = 1.702

_HUGE = 2.0**28  # Beyond it, 1 is lost beside a square.


def is_negative(x: UOp) -> UOp:
    """Whether the sign bit is set, as it is in -0.0."""
    return x.bitcast(integer_type(x.dtype.itemsize)) < 0


def with_sign(magnitude: UOp, source: UOp) -> UOp:
    return is_negative(source).where(-magnitude, magnitude)


def floor_divide(x: UOp, y: UOp) -> UOp:
    """As Python's `//`: `floor(x / y)` is one too large where the quotient rounds up."""
    remainder, quotient = x.alu(Ops.FMOD, y), x / y
    whole = ((x - remainder) / y).alu(Ops.ROUND)
    whole = (remainder.ne(0) & (remainder < 0).ne(y < 0)).where(whole - 1, whole)
    return y.eq(0).where(quotient, whole.eq(0).where(quotient * 0, whole))


def log_add_exp(x: UOp, y: UOp) -> UOp:
    gap = x.eq(y).where(0, (x - y).alu(Ops.ABS))  # Equal infinities have no difference.
    return x.alu(Ops.MAX, y) + (-gap).alu(Ops.EXP).alu(Ops.LOG1P)


def log10(x: UOp) -> UOp:
    """Computed in float64, so that float32 powers of ten give whole numbers."""
    return (x.cast(dtypes.float64).alu(Ops.LOG2) * math.log10(2)).cast(x.dtype)


def tan(x: UOp) -> UOp:
    return x.alu(Ops.SIN) / x.alu(Ops.COS)


def asin(x: UOp) -> UOp:
    return (x / ((1 - x) * (1 + x)).alu(Ops.SQRT)).alu(Ops.ATAN)


def acos(x: UOp) -> UOp:
    return 2 * ((1 - x) / (1 + x)).alu(Ops.SQRT).alu(Ops.ATAN)


def sinh(x: UOp) -> UOp:
    size = x.alu(Ops.ABS)
    is_large = size > 40
    grown = is_large.where(size * 0.5, size).alu(Ops.EXPM1)
    large = (grown + 1) * 0.5 * (grown + 1)
    return with_sign(is_large.where(large, (grown + grown / (grown + 1)) * 0.5), x)


def cosh(x: UOp) -> UOp:
    size = x.alu(Ops.ABS)
    is_large = size > 40
    grown = is_large.where(size * 0.5, size).alu(Ops.EXP)
    return is_large.where(grown * 0.5 * grown, grown * 0.5 + 0.5 / grown)


def _log_of_a_sum(x: UOp, excess: UOp) -> UOp:
    """`log(1 + excess)`, which is `log(2 * x)` for a huge `x`."""
    is_huge = x > _HUGE
    return is_huge.where(x - 1, excess).alu(Ops.LOG1P) + is_huge.cast(x.dtype) * math.log(2)


def asinh(x: UOp) -> UOp:
    size, square = x.alu(Ops.ABS), x * x
    return with_sign(_log_of_a_sum(size, size + square / (1 + (1 + square).alu(Ops.SQRT))), x)


def acosh(x: UOp) -> UOp:
    return (x < 1).where(math.nan, _log_of_a_sum(x, x - 1 + ((x - 1) * (x + 1)).alu(Ops.SQRT)))


def atanh(x: UOp) -> UOp:
    size = x.alu(Ops.ABS)
    return with_sign(((size + size) / (1 - size)).alu(Ops.LOG1P) * 0.5, x)


def times_sigmoid(factor: UOp | int, x: UOp) -> UOp:
    return factor / (1 + (-x).alu(Ops.EXP))


def softplus(x: UOp) -> UOp:
    return x.alu(Ops.MAX, 0) + (-x.alu(Ops.ABS)).alu(Ops.EXP).alu(Ops.LOG1P)


def tanh_gelu(x: UOp) -> UOp:
    return times_sigmoid(x, x * (x * x * GELU_CUBIC + GELU_LINEAR))


def erf_gelu(x: UOp) -> UOp:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).alu(Ops.ERF))


def along(x: UOp, reduced: UOp) -> UOp:
    """A reduction of `x`, stretched back over it."""
    return graph.expand(reduced, x.shape)


def below_the_maximum(x: UOp, axes: Sequence[int]) -> UOp:
    return x - along(x, graph.reduce(x, Ops.MAX, axes))


def softmax(x: UOp, axes: Sequence[int]) -> UOp:
    weights = below_the_maximum(x, axes).alu(Ops.EXP)
    return weights * along(x, 1 / graph.reduce(weights, Ops.ADD, axes))


def log_softmax(x: UOp, axes: Sequence[int]) -> UOp:
    shifted = below_the_maximum(x, axes)
    return shifted - along(x, graph.reduce(shifted.alu(Ops.EXP), Ops.ADD, axes).alu(Ops.LOG))


def log_sum_exp(x: UOp, axes: Sequence[int]) -> UOp:
    peak = graph.reduce(x, Ops.MAX, axes)
    peak = peak.alu(Ops.ABS).eq(math.inf).where(0, peak)
    return graph.reduce((x - along(x, peak)).alu(Ops.EXP), Ops.ADD, axes).alu(Ops.LOG) + peak
