"""The bit fields of a float, and the building blocks that the formulas share."""

from collections.abc import Sequence

from uopc.dtype import DType, dtypes, integer_type
from uopc.ir.ops import Ops
from uopc.ir.uop import Operand, UOp


def mantissa_bits(dtype: DType) -> int:
    return dtypes.finfo(dtype)[1]


def exponent_bias(dtype: DType) -> int:
    return (1 << (dtypes.finfo(dtype)[0] - 1)) - 1


def rounding_shift(dtype: DType, offset: int = 0) -> float:
    """Adding this rounds a float to a whole number n, and leaves n + offset in the lowest bits."""
    return float((3 << (mantissa_bits(dtype) - 1)) + offset)


def bits_of(x: UOp) -> UOp:
    return x.bitcast(integer_type(x.dtype.itemsize, signed=False))


def from_exponent(biased_exponent: UOp, dtype: DType) -> UOp:
    """The power of two whose exponent field is the lowest bits of an integer."""
    return biased_exponent.alu(Ops.RAW_SHL, mantissa_bits(dtype)).bitcast(dtype)


def sign_bit(x: UOp) -> UOp:
    return bits_of(x) & (1 << (x.dtype.bitsize - 1))


def flip_sign(x: UOp, sign: UOp) -> UOp:
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def fma(x: UOp, factor: Operand, addend: Operand) -> UOp:
    return x.alu(Ops.FMA, factor, addend)


def polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    """Horner's rule. The lowest power comes first."""
    total = x.const_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    return total
