"""x^y as e^(y log|x|). The exponential magnifies errors, so the logarithm needs extra bits."""

from __future__ import annotations

import math

from uopc.codegen.elementary import coefficients
from uopc.codegen.elementary.exponential import exp, moderate_exp2
from uopc.codegen.elementary.floats import (
    LN2,
    LN2_REST,
    clamp,
    flip_sign,
    fma,
    polynomial,
    sign_bit,
)
from uopc.codegen.elementary.logarithm import split_exponent, with_limits
from uopc.dtype import dtypes
from uopc.ir.ops import Ops
from uopc.ir.uop import Operand, UOp

_TWO_THIRDS_REST = 2.0**-53 / 3


def power(x: UOp, y: UOp) -> UOp:
    """The special cases are those of C99."""
    size = x.alu(Ops.ABS)
    result = _in_float64(size, y) if x.dtype is dtypes.float32 else _in_pairs(size, y)
    result = (size.eq(1) | y.eq(0)).where(1, result)
    whole = y.alu(Ops.TRUNC)
    is_odd = whole.eq(y) & (whole * 0.5).alu(Ops.TRUNC).ne(whole * 0.5)
    is_complex = whole.ne(y) & (x < 0) & (size < math.inf)
    return is_complex.where(math.nan, flip_sign(result, is_odd.where(sign_bit(x), 0)))


def _in_float64(x: UOp, y: UOp) -> UOp:
    x, y = x.cast(dtypes.float64), y.cast(dtypes.float64)
    n, f = split_exponent(x, denormals=False)
    s = f / (f + 2)
    log2 = with_limits(x, fma(s, polynomial(s * s, coefficients.WIDE_LOG2), n))
    return moderate_exp2(clamp(y * log2, -200, 200), coefficients.WIDE_EXP2).cast(dtypes.float32)


def _in_pairs(x: UOp, y: UOp) -> UOp:
    log, log_rest = _log_as_pair(x)
    exponent, rest = _product(y, with_limits(x, log))
    in_range = exponent.alu(Ops.ABS) < 1000  # Beyond it the rest may be huge, or NaN.
    return exp(exponent, in_range.where(fma(y, log_rest, rest), 0))


def _log_as_pair(x: UOp) -> tuple[UOp, UOp]:
    """n ln(2) + 2 s + 2 s^3 / 3 + ..., keeping what rounding takes from the first three terms."""
    n, f = split_exponent(x)
    divisor, divisor_rest = _sum(f.const_like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_rest = fma(-s, divisor_rest, fma(-s, divisor, f)) * inverse
    square, square_rest = _product(s, s)
    cube, cube_rest = _product(square, s)
    cubic, cubic_rest = _product(cube, 2 / 3)
    whole, whole_rest = _product(n, LN2)
    total, first_rest = _sum(whole, s + s)
    total, second_rest = _sum(total, cubic)

    rest = fma(n, LN2_REST[x.dtype], whole_rest) + first_rest + second_rest + cubic_rest
    rest = fma(fma(square_rest, s, cube_rest), 2 / 3, fma(cube, _TWO_THIRDS_REST, rest))
    rest = fma(s_rest, polynomial(square, (2, 2, 2)), rest)  # The slope of 2 atanh(s).
    return _sum(total, fma(cube * square, polynomial(square, coefficients.LOG_TAIL), rest))


def _sum(larger: UOp, smaller: UOp) -> tuple[UOp, UOp]:
    """The rounded sum, and exactly what rounding took."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _product(x: UOp, factor: Operand) -> tuple[UOp, UOp]:
    """The rounded product, and exactly what rounding took."""
    product = x * factor
    return product, fma(x, factor, -product)
