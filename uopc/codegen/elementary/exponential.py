"""Functions that split their argument into a power of two and a small remainder."""

from __future__ import annotations

from collections.abc import Sequence

from uopc.codegen.elementary import coefficients
from uopc.codegen.elementary.floats import (
    LN2,
    LN2_REST,
    LOG2_E,
    bits_of,
    clamp,
    exponent_bias,
    flip_sign,
    fma,
    mantissa_bits,
    polynomial,
    power_of_two,
    rounder,
    sign_bit,
)
from uopc.dtype import dtypes
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp


def exp(x: UOp, correction: UOp | None = None) -> UOp:
    """e^(x + correction), where the correction is too small to be added to x."""
    bias = exponent_bias(x.dtype)
    exponent, remainder = _split_by_ln2(clamp(x, -2 * bias * LN2, (bias + 2) * LN2), 2 * bias)
    if correction is not None:
        remainder += correction
    return _scale(polynomial(remainder, (1, *coefficients.EXP[x.dtype])), exponent)


def exp2(x: UOp) -> UOp:
    bias = exponent_bias(x.dtype)
    exponent, fraction = _split_whole(clamp(x, -2 * bias, bias + 2), 2 * bias)
    return _scale(polynomial(fraction, (1, *coefficients.EXP2[x.dtype])), exponent)


def moderate_exp2(x: UOp, fit: Sequence[float]) -> UOp:
    """2^x where that is a normal number. `fit` approximates (2^r - 1) / r."""
    exponent, fraction = _split_whole(x, exponent_bias(x.dtype))
    return polynomial(fraction, (1, *fit)) * power_of_two(exponent, x.dtype)


def expm1(x: UOp) -> UOp:
    """2^n (e^r - 1) + (2^n - 1), computed at half its size, where 2^n cannot overflow."""
    bias, digits = exponent_bias(x.dtype), mantissa_bits(x.dtype) + 1
    exponent, r = _split_by_ln2(clamp(x, -(digits + 2) * LN2, (bias + 1.25) * LN2), bias - 1)
    small = fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    half_scale = power_of_two(exponent, x.dtype)
    half = fma(half_scale, small, half_scale - 0.5)
    return (x.alu(Ops.ABS) < 2.0**-digits).where(x, half + half)


def tanh(x: UOp) -> UOp:
    """With |x| = n ln(2) / 2 + r and d = r coth(r), e^(2|x|) is 2^n (d + r) / (d - r).

    So tanh |x| is (m (d + r) + r) / (m (d + r) + d), with m = (2^n - 1) / 2. Nothing cancels, and
    the series of d is far shorter than that of e^r.
    """
    saturated = (mantissa_bits(x.dtype) + 8) * LN2 / 2
    size = x.alu(Ops.ABS).alu(Ops.MIN, saturated)
    shift = rounder(x.dtype, exponent_bias(x.dtype) - 1)
    shifted = fma(size, 2 * LOG2_E, shift)
    r = fma(shifted - shift, -LN2 / 2, size)
    d = polynomial(r * r, (1, *coefficients.COTH[x.dtype]))
    m = power_of_two(bits_of(shifted), x.dtype) - 0.5
    return flip_sign(fma(m, d + r, r) / fma(m, d + r, d), sign_bit(x))


def erf(x: UOp) -> UOp:
    """An odd polynomial below 1. Above, 1 - erfc, whose logarithm is close to a parabola."""
    size = x.alu(Ops.ABS).alu(Ops.MIN, 4 if x.dtype is dtypes.float32 else 6)
    near = fma(size, polynomial(size * size, coefficients.ERF[x.dtype]), size)
    log2_erfc = polynomial(size - 1, coefficients.ERFC[x.dtype])
    far = 1 - moderate_exp2(log2_erfc, coefficients.EXP2[x.dtype])
    return flip_sign((size < 1).where(near, far), sign_bit(x))


def _split_whole(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """For x = n + r: an integer with n + offset in its lowest bits, and r."""
    shift = rounder(x.dtype, offset)
    shifted = x + shift
    return bits_of(shifted), x - (shifted - shift)


def _split_by_ln2(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """For x = n ln(2) + r: an integer with n + offset in its lowest bits, and r."""
    shift = rounder(x.dtype, offset)
    shifted = fma(x, LOG2_E, shift)
    n = shifted - shift
    return bits_of(shifted), fma(n, -LN2_REST[x.dtype], fma(n, -LN2, x))


def _scale(x: UOp, exponent: UOp) -> UOp:
    """x 2^n, where `exponent` holds n plus twice the bias.

    Two factors reach the denormals and infinity. At the lowest n both are exactly 0, so -inf and
    masked scores never take the processor's slow path for underflow.
    """
    first = power_of_two(exponent.alu(Ops.RAW_SHR, 1), x.dtype)
    both = exponent.alu(Ops.RAW_SHL, mantissa_bits(x.dtype))
    return x * first * (both - bits_of(first)).bitcast(x.dtype)
