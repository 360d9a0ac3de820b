"""Converts float16 with integer arithmetic, for x86 CPUs that lack the F16C instructions.

There LLVM would call `__extendhfsf2` and `__truncsfhf2`, which are in a C compiler's own library.
These formulas vectorise, and give the bits that F16C gives, those of NaNs included.
"""

from uopc.dtype import dtypes
from uopc.ir.ops import Ops
from uopc.ir.rewrite import Pattern, Rules, any_
from uopc.ir.uop import UOp

# Runs after `to_machine_ops`, which leaves only moves of float16 and casts to and from float32.
CONVERT_IN_SOFTWARE = Rules("convert_float16")

# Bit patterns are held as int32, because SSE2 compares and converts only signed integers.
_EXTRA_BITS = 23 - 10  # Of the mantissa.
_EXTRA_BIAS = (127 - 15) << 23  # Of the exponent, shifted to its bits in a float32.
_FP16_MIN_NORMAL, _FP16_INFINITY, _FP16_QUIET_NAN = 0x0400, 0x7C00, 0x7E00
_INFINITY, _QUIET_NAN, _ONE_HALF = 0x7F80_0000, 0x7FC0_0000, 0x3F00_0000


@CONVERT_IN_SOFTWARE.rule(Pattern(Ops.CAST, any_("x", dtypes.float16), dtype=dtypes.float32))
def widen(x: UOp) -> UOp:
    """From float16 to float32, which is exact."""
    bits = x.bitcast(dtypes.uint16).cast(dtypes.int32)
    magnitude = bits & 0x7FFF
    aligned = magnitude.alu(Ops.RAW_SHL, _EXTRA_BITS)
    subnormal = (magnitude.cast(dtypes.float32) * 2.0**-24).bitcast(dtypes.int32)
    finite = (magnitude < _FP16_MIN_NORMAL).where(subnormal, aligned + _EXTRA_BIAS)
    special = magnitude.eq(_FP16_INFINITY).where(_INFINITY, aligned | _QUIET_NAN)
    sign = (bits & 0x8000).alu(Ops.RAW_SHL, 16)
    return ((magnitude < _FP16_INFINITY).where(finite, special) | sign).bitcast(dtypes.float32)


@CONVERT_IN_SOFTWARE.rule(Pattern(Ops.CAST, any_("x", dtypes.float32), dtype=dtypes.float16))
def narrow(x: UOp) -> UOp:
    """From float32 to the nearest float16, with ties to even."""
    bits = x.bitcast(dtypes.int32)
    magnitude = bits & 0x7FFF_FFFF
    kept = magnitude.alu(Ops.RAW_SHR, _EXTRA_BITS)
    # Adding just under half an ulp, or half if the last kept bit is odd, carries when it should
    # round up. A carry may run on into the exponent, and from there into infinity.
    rounded = magnitude - _EXTRA_BIAS + ((1 << (_EXTRA_BITS - 1)) - 1) + (kept & 1)
    normal = rounded.alu(Ops.RAW_SHR, _EXTRA_BITS).alu(Ops.MIN, _FP16_INFINITY)
    # From 0.5 on, float32's ulp is 2^-24, like that of float16's subnormals, so the sum rounds.
    subnormal = (magnitude.bitcast(dtypes.float32) + 0.5).bitcast(dtypes.int32) - _ONE_HALF
    is_subnormal = magnitude < _EXTRA_BIAS + (_FP16_MIN_NORMAL << _EXTRA_BITS)
    nan = (kept & 0x3FF) | _FP16_QUIET_NAN
    result = (magnitude > _INFINITY).where(nan, is_subnormal.where(subnormal, normal))
    sign = bits.alu(Ops.RAW_SHR, 16) & 0x8000
    return (result | sign).cast(dtypes.uint16).bitcast(dtypes.float16)
