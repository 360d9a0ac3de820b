"""Periodic functions, and the arctangent."""

import math

from uopc.codegen.elementary import coefficients, floats
from uopc.codegen.elementary.floats import bits_of, flip_sign, fma, polynomial, sign_bit
from uopc.dtype import dtypes
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp

# pi / 2 as a sum of three floats, and the largest argument that they reduce accurately.
_HALF_PI = {
    dtypes.float32: (1.5707964, -4.371139e-08, -1.7151245e-15),
    dtypes.float64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_REDUCIBLE = {dtypes.float32: 2.0**18, dtypes.float64: 2.0**40}


def sin(x: UOp) -> UOp:
    magnitude = x.alu(Ops.ABS)
    usual = flip_sign(_sine(magnitude, quarter_turns=0), sign_bit(x))
    return _libm_where(magnitude > _REDUCIBLE[x.dtype], usual, Ops.SIN, x)


def cos(x: UOp) -> UOp:
    magnitude = x.alu(Ops.ABS)
    usual = _sine(magnitude, quarter_turns=1)
    return _libm_where(magnitude > _REDUCIBLE[x.dtype], usual, Ops.COS, x)


def atan(x: UOp) -> UOp:
    """Above 1, atan(x) is pi / 2 - atan(1 / x)."""
    magnitude = x.alu(Ops.ABS)
    is_steep = magnitude > 1
    t = is_steep.where(1 / magnitude, magnitude)
    cube, series = t * t * t, polynomial(t * t, coefficients.ATAN[x.dtype])
    half_pi, half_pi_rest, _ = _HALF_PI[x.dtype]
    steep = half_pi - (t + fma(cube, series, -half_pi_rest))
    return flip_sign(is_steep.where(steep, fma(cube, series, t)), sign_bit(x))


def fmod(x: UOp, y: UOp) -> UOp:
    """While the quotient fits the mantissa it is at most 1 too large, and each step is exact."""
    magnitude, period = x.alu(Ops.ABS), y.alu(Ops.ABS)
    quotient = (magnitude / period).alu(Ops.TRUNC)
    rest = fma(-quotient, period, magnitude)
    rest = (rest < 0).where(rest + period, rest)
    usual = (magnitude < period).where(x, flip_sign(rest, sign_bit(x)))
    return _libm_where(quotient >= 2.0 ** floats.mantissa_bits(x.dtype), usual, Ops.FMOD, x, y)


def _sine(x: UOp, quarter_turns: int) -> UOp:
    """sin(x + quarter_turns pi / 2), by Cody and Waite's reduction to a quadrant."""
    shift = floats.rounding_shift(x.dtype, quarter_turns)
    shifted = fma(x, 2 / math.pi, shift)
    r = x
    for part in _HALF_PI[x.dtype]:
        r = fma(shifted - shift, -part, r)
    sine = fma(r * r * r, polynomial(r * r, coefficients.SIN[x.dtype]), r)
    cosine = polynomial(r * r, (1, *coefficients.COS[x.dtype]))
    quadrant = bits_of(shifted)
    sign = (quadrant & 2).alu(Ops.RAW_SHL, x.dtype.bitsize - 2)
    return flip_sign((quadrant & 1).eq(0).where(sine, cosine), sign)


def _libm_where(condition: UOp, usual: UOp, op: Ops, *operands: UOp) -> UOp:
    """`usual`, except that where `condition` holds the C library computes `op`."""
    return UOp(Ops.RARELY, usual.dtype, (condition, usual, *operands), op, usual.shape)
