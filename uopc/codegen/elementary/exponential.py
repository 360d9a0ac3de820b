"""Exponentials, logarithms and powers, which all split off a power of two."""

import math
from collections.abc import Sequence

from uopc.codegen.elementary import coefficients, floats
from uopc.codegen.elementary.floats import bits_of, flip_sign, fma, polynomial, sign_bit
from uopc.dtype import dtypes, to_bits
from uopc.ir.ops import Ops
from uopc.ir.uop import Operand, UOp

LN2 = math.log(2)
LOG2_E = 1 / LN2
# What is left of ln(2), and of 2 / 3, once it has been rounded to the type.
LN2_REST = {dtypes.float32: -1.9046542e-09, dtypes.float64: 2.3190468138462996e-17}
_TWO_THIRDS_REST = 2.0**-53 / 3


def exp(x: UOp, correction: UOp | None = None) -> UOp:
    """e^(x + correction), where the correction is too small to be added to x."""
    bias = floats.exponent_bias(x.dtype)
    exponent, remainder = _split_by_ln2(_clamp(x, -2 * bias * LN2, (bias + 2) * LN2), 2 * bias)
    if correction is not None:
        remainder += correction
    return _scale(polynomial(remainder, (1, *coefficients.EXP[x.dtype])), exponent)


def exp2(x: UOp) -> UOp:
    bias = floats.exponent_bias(x.dtype)
    exponent, fraction = _split_integer(_clamp(x, -2 * bias, bias + 2), 2 * bias)
    return _scale(polynomial(fraction, (1, *coefficients.EXP2[x.dtype])), exponent)


def _exp2_normal(x: UOp, fit: Sequence[float]) -> UOp:
    """2^x, only for results that are normal numbers. `fit` approximates (2^r - 1) / r."""
    exponent, fraction = _split_integer(x, floats.exponent_bias(x.dtype))
    return polynomial(fraction, (1, *fit)) * floats.from_exponent(exponent, x.dtype)


def expm1(x: UOp) -> UOp:
    """2^n (e^r - 1) + (2^n - 1), computed at half its size, where 2^n cannot overflow."""
    bias, digits = floats.exponent_bias(x.dtype), floats.mantissa_bits(x.dtype) + 1
    exponent, r = _split_by_ln2(_clamp(x, -(digits + 2) * LN2, (bias + 1.25) * LN2), bias - 1)
    small = fma(r * r, polynomial(r, coefficients.EXPM1[x.dtype]), r)
    half_scale = floats.from_exponent(exponent, x.dtype)
    half = fma(half_scale, small, half_scale - 0.5)
    return (x.alu(Ops.ABS) < 2.0**-digits).where(x, half + half)


def tanh(x: UOp) -> UOp:
    """With |x| = n ln(2) / 2 + r and d = r coth(r), e^(2|x|) is 2^n (d + r) / (d - r).

    So tanh |x| is (m (d + r) + r) / (m (d + r) + d), with m = (2^n - 1) / 2. Nothing cancels, and
    the series of d is far shorter than that of e^r.
    """
    saturated = (floats.mantissa_bits(x.dtype) + 8) * LN2 / 2
    magnitude = x.alu(Ops.ABS).alu(Ops.MIN, saturated)
    shift = floats.rounding_shift(x.dtype, floats.exponent_bias(x.dtype) - 1)
    shifted = fma(magnitude, 2 * LOG2_E, shift)
    r = fma(shifted - shift, -LN2 / 2, magnitude)
    d = polynomial(r * r, (1, *coefficients.COTH[x.dtype]))
    m = floats.from_exponent(bits_of(shifted), x.dtype) - 0.5
    return flip_sign(fma(m, d + r, r) / fma(m, d + r, d), sign_bit(x))


def erf(x: UOp) -> UOp:
    """An odd polynomial below 1. Above, 1 - erfc, whose logarithm is close to a parabola."""
    magnitude = x.alu(Ops.ABS).alu(Ops.MIN, 4 if x.dtype is dtypes.float32 else 6)
    near = fma(magnitude, polynomial(magnitude * magnitude, coefficients.ERF[x.dtype]), magnitude)
    log2_erfc = polynomial(magnitude - 1, coefficients.ERFC[x.dtype])
    far = 1 - _exp2_normal(log2_erfc, coefficients.EXP2[x.dtype])
    return flip_sign((magnitude < 1).where(near, far), sign_bit(x))


def _clamp(x: UOp, low: float, high: float) -> UOp:
    return x.alu(Ops.MAX, low).alu(Ops.MIN, high)


def _split_integer(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """For x = n + r: an integer with n + offset in its lowest bits, and r."""
    shift = floats.rounding_shift(x.dtype, offset)
    shifted = x + shift
    return bits_of(shifted), x - (shifted - shift)


def _split_by_ln2(x: UOp, offset: int) -> tuple[UOp, UOp]:
    """For x = n ln(2) + r: an integer with n + offset in its lowest bits, and r."""
    shift = floats.rounding_shift(x.dtype, offset)
    shifted = fma(x, LOG2_E, shift)
    n = shifted - shift
    return bits_of(shifted), fma(n, -LN2_REST[x.dtype], fma(n, -LN2, x))


def _scale(x: UOp, exponent: UOp) -> UOp:
    """x 2^n, where `exponent` holds n plus twice the bias.

    Two factors reach the denormals and infinity. At the lowest n both are exactly 0, so -inf and
    masked scores never take the processor's slow path for underflow.
    """
    first = floats.from_exponent(exponent.alu(Ops.RAW_SHR, 1), x.dtype)
    both = exponent.alu(Ops.RAW_SHL, floats.mantissa_bits(x.dtype))
    return x * first * (both - bits_of(first)).bitcast(x.dtype)


def log(x: UOp) -> UOp:
    """With x = 2^n (1 + f) and s = f / (2 + f), this is n ln(2) + 2 atanh(s)."""
    n, f = _split_exponent(x)
    return _with_special_values(x, fma(n, LN2, fma(*_correction_factors(f), f)))


def log2(x: UOp) -> UOp:
    n, f = _split_exponent(x)
    s, factor = _correction_factors(f)
    return _with_special_values(x, n + fma(f, LOG2_E, s * factor * LOG2_E))


def log1p(x: UOp) -> UOp:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    n, f = _split_exponent(rounded, denormals=False)
    result = _with_special_values(rounded, fma(n, LN2, f + fma(*_correction_factors(f), lost)))
    return x.eq(0).where(x, result)


def _split_exponent(x: UOp, denormals: bool = True) -> tuple[UOp, UOp]:
    """For a positive x = 2^n (1 + f), with 1 + f from sqrt(1/2) to sqrt(2): n and f."""
    dtype, width = x.dtype, floats.mantissa_bits(x.dtype)
    lowest = to_bits(math.sqrt(0.5), dtype)
    # AVX2 can neither shift 64-bit integers with their sign nor convert them, so keep n positive.
    excess = 0 if dtype is dtypes.float32 else 2048
    origin = bits_of(x).const_like(lowest - (excess << width))
    if denormals:
        is_denormal = x < 2.0 ** (1 - floats.exponent_bias(dtype))
        x = is_denormal.where(x * 2.0**width, x)
        origin = is_denormal.where(origin.arg + (width << width), origin)
    distance = bits_of(x) - origin
    f = ((distance & ((1 << width) - 1)) + lowest).bitcast(dtype) - 1
    if dtype is dtypes.float32:
        return distance.bitcast(dtypes.int32).alu(Ops.RAW_SHR, width).cast(dtype), f
    shifted = distance.alu(Ops.RAW_SHR, width) | to_bits(2.0**width, dtype)
    return shifted.bitcast(dtype) - (2.0**width + excess), f


def _correction_factors(f: UOp) -> tuple[UOp, UOp]:
    """Two factors of log(1 + f) - f. Since 2 s is f - s f, the rounding of s matters little."""
    s = f / (f + 2)
    return s, fma(s * s, polynomial(s * s, coefficients.LOG[f.dtype]), -f)


def _with_limits(x: UOp, logarithm: UOp) -> UOp:
    """Corrects a logarithm where x is zero, infinity or NaN."""
    return x.eq(0).where(-math.inf, (x < math.inf).where(logarithm, x))


def _with_special_values(x: UOp, logarithm: UOp) -> UOp:
    return (x < 0).where(math.nan, _with_limits(x, logarithm))


def power(x: UOp, y: UOp) -> UOp:
    """e^(y log|x|), with C99's special cases. Errors grow in exp, so log needs extra bits."""
    magnitude = x.alu(Ops.ABS)
    result = (_in_float64 if x.dtype is dtypes.float32 else _in_double_double)(magnitude, y)
    result = (magnitude.eq(1) | y.eq(0)).where(1, result)
    whole = y.alu(Ops.TRUNC)
    is_odd = whole.eq(y) & (whole * 0.5).alu(Ops.TRUNC).ne(whole * 0.5)
    is_complex = whole.ne(y) & (x < 0) & (magnitude < math.inf)
    return is_complex.where(math.nan, flip_sign(result, is_odd.where(sign_bit(x), 0)))


def _in_float64(x: UOp, y: UOp) -> UOp:
    x, y = x.cast(dtypes.float64), y.cast(dtypes.float64)
    n, f = _split_exponent(x, denormals=False)
    s = f / (f + 2)
    logarithm = _with_limits(x, fma(s, polynomial(s * s, coefficients.WIDE_LOG2), n))
    return _exp2_normal(_clamp(y * logarithm, -200, 200), coefficients.WIDE_EXP2).cast(
        dtypes.float32
    )


def _in_double_double(x: UOp, y: UOp) -> UOp:
    logarithm, log_rest = _log_double_double(x)
    exponent, rest = _two_product(y, _with_limits(x, logarithm))
    in_range = exponent.alu(Ops.ABS) < 1000  # Beyond it the rest may be huge, or NaN.
    return exp(exponent, in_range.where(fma(y, log_rest, rest), 0))


def _log_double_double(x: UOp) -> tuple[UOp, UOp]:
    """n ln(2) + 2 s + 2 s^3 / 3 + ..., keeping the rounding errors of the first three terms."""
    n, f = _split_exponent(x)
    divisor, divisor_rest = _two_sum(f.const_like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_rest = fma(-s, divisor_rest, fma(-s, divisor, f)) * inverse
    square, square_rest = _two_product(s, s)
    cube, cube_rest = _two_product(square, s)
    cubic, cubic_rest = _two_product(cube, 2 / 3)
    whole, whole_rest = _two_product(n, LN2)
    total, first_rest = _two_sum(whole, s + s)
    total, second_rest = _two_sum(total, cubic)

    rest = fma(n, LN2_REST[x.dtype], whole_rest) + first_rest + second_rest + cubic_rest
    rest = fma(fma(square_rest, s, cube_rest), 2 / 3, fma(cube, _TWO_THIRDS_REST, rest))
    rest = fma(s_rest, polynomial(square, (2, 2, 2)), rest)  # The slope of 2 atanh(s).
    return _two_sum(total, fma(cube * square, polynomial(square, coefficients.LOG_TAIL), rest))


def _two_sum(larger: UOp, smaller: UOp) -> tuple[UOp, UOp]:
    """The rounded sum, and its exact rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _two_product(x: UOp, factor: Operand) -> tuple[UOp, UOp]:
    """The rounded product, and its exact rounding error."""
    product = x * factor
    return product, fma(x, factor, -product)
