"""Logarithms. With x = 2^n (1 + f) and s = f / (2 + f), log(x) is n ln(2) + 2 atanh(s)."""

from __future__ import annotations

import math

from uopc.codegen.elementary import coefficients
from uopc.codegen.elementary.floats import (
    LN2,
    LOG2_E,
    bits_of,
    exponent_bias,
    fma,
    mantissa_bits,
    polynomial,
)
from uopc.dtype import dtypes, to_bits
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp


def log(x: UOp) -> UOp:
    n, f = split_exponent(x)
    return _with_special_values(x, fma(n, LN2, fma(*_shortfall(f), f)))


def log2(x: UOp) -> UOp:
    n, f = split_exponent(x)
    s, factor = _shortfall(f)
    return _with_special_values(x, n + fma(f, LOG2_E, s * factor * LOG2_E))


def log1p(x: UOp) -> UOp:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    n, f = split_exponent(rounded, denormals=False)
    result = _with_special_values(rounded, fma(n, LN2, f + fma(*_shortfall(f), lost)))
    return x.eq(0).where(x, result)


def split_exponent(x: UOp, denormals: bool = True) -> tuple[UOp, UOp]:
    """For a positive x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2): n and f."""
    dtype, width = x.dtype, mantissa_bits(x.dtype)
    lowest = to_bits(math.sqrt(0.5), dtype)
    # AVX2 can neither shift 64-bit integers with their sign nor convert them, so keep n positive.
    excess = 0 if dtype is dtypes.float32 else 2048
    origin = bits_of(x).const_like(lowest - (excess << width))
    if denormals:
        is_denormal = x < 2.0 ** (1 - exponent_bias(dtype))
        x = is_denormal.where(x * 2.0**width, x)
        origin = is_denormal.where(origin.arg + (width << width), origin)
    distance = bits_of(x) - origin
    f = ((distance & ((1 << width) - 1)) + lowest).bitcast(dtype) - 1
    if dtype is dtypes.float32:
        return distance.bitcast(dtypes.int32).alu(Ops.RAW_SHR, width).cast(dtype), f
    shifted = distance.alu(Ops.RAW_SHR, width) | to_bits(2.0**width, dtype)
    return shifted.bitcast(dtype) - (2.0**width + excess), f


def _shortfall(f: UOp) -> tuple[UOp, UOp]:
    """Two factors of log(1 + f) - f. Since 2 s is f - s f, the rounding of s matters little."""
    s = f / (f + 2)
    return s, fma(s * s, polynomial(s * s, coefficients.LOG[f.dtype]), -f)


def with_limits(x: UOp, logarithm: UOp) -> UOp:
    """Corrects a logarithm where x is zero, infinity or NaN."""
    return x.eq(0).where(-math.inf, (x < math.inf).where(logarithm, x))


def _with_special_values(x: UOp, logarithm: UOp) -> UOp:
    return (x < 0).where(math.nan, with_limits(x, logarithm))
