"""Expands the elementary functions (exp, log, sin, ...) into branch-free arithmetic.

Each formula reduces its argument to a small interval, evaluates a minimax polynomial there, and
undoes the reduction. Unlike a call to libm, it vectorises and gives the same bits on each target.
"""

from collections.abc import Callable

from uopc.codegen.elementary import exponential, periodic
from uopc.dtype import dtypes
from uopc.ir.ops import ELEMENTARY, Ops
from uopc.ir.rewrite import Pattern, Rules
from uopc.ir.uop import UOp

EXPAND_ELEMENTARY = Rules("expand_elementary")

_FORMULAS: dict[Ops, Callable[..., UOp]] = {
    Ops.EXP: exponential.exp,
    Ops.EXP2: exponential.exp2,
    Ops.EXPM1: exponential.expm1,
    Ops.TANH: exponential.tanh,
    Ops.ERF: exponential.erf,
    Ops.LOG: exponential.log,
    Ops.LOG2: exponential.log2,
    Ops.LOG1P: exponential.log1p,
    Ops.POW: exponential.power,
    Ops.SIN: periodic.sin,
    Ops.COS: periodic.cos,
    Ops.ATAN: periodic.atan,
    Ops.FMOD: periodic.fmod,
}


@EXPAND_ELEMENTARY.rule(Pattern(ELEMENTARY, name="call", dtype=(dtypes.float32, dtypes.float64)))
def replace_with_formula(call: UOp) -> UOp:
    return _FORMULAS[call.op](*call.src)
