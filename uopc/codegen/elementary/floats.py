"""The parts of a float, and the small steps that every formula is made of."""

from __future__ import annotations

import math
from collections.abc import Sequence

from uopc.dtype import DType, dtypes, integer_type
from uopc.ir.ops import Ops
from uopc.ir.uop import Operand, UOp

LN2 = math.log(2)
LOG2_E = 1 / LN2
# What is left of ln(2) once it has been rounded to the type.
LN2_REST = {dtypes.float32: -1.9046542e-09, dtypes.float64: 2.3190468138462996e-17}


def mantissa_bits(dtype: DType) -> int:
    return dtypes.finfo(dtype)[1]


def exponent_bias(dtype: DType) -> int:
    return (1 << (dtypes.finfo(dtype)[0] - 1)) - 1


def rounder(dtype: DType, offset: int = 0) -> float:
    """Adding this rounds a float to a whole number n, and leaves n + offset in the lowest bits."""
    return float((3 << (mantissa_bits(dtype) - 1)) + offset)


def bits_of(x: UOp) -> UOp:
    return x.bitcast(integer_type(x.dtype.itemsize, signed=False))


def power_of_two(biased_exponent: UOp, dtype: DType) -> UOp:
    """The float whose exponent field is the lowest bits of an integer."""
    return biased_exponent.alu(Ops.RAW_SHL, mantissa_bits(dtype)).bitcast(dtype)


def sign_bit(x: UOp) -> UOp:
    return bits_of(x) & (1 << (x.dtype.bitsize - 1))


def flip_sign(x: UOp, sign: UOp) -> UOp:
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def clamp(x: UOp, low: float, high: float) -> UOp:
    return x.alu(Ops.MAX, low).alu(Ops.MIN, high)


def fma(x: UOp, factor: Operand, addend: Operand) -> UOp:
    return x.alu(Ops.FMA, factor, addend)


def polynomial(x: UOp, coefficients: Sequence[float]) -> UOp:
    """Horner's rule. The lowest power comes first."""
    total = x.const_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    return total
