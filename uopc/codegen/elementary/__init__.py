"""Expands exp, log, sin and their kin into branch-free arithmetic, which vectorises."""

from __future__ import annotations

from collections.abc import Callable

from uopc.codegen.elementary import exponential, logarithm, periodic, power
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
    Ops.LOG: logarithm.log,
    Ops.LOG2: logarithm.log2,
    Ops.LOG1P: logarithm.log1p,
    Ops.SIN: periodic.sin,
    Ops.COS: periodic.cos,
    Ops.ATAN: periodic.atan,
    Ops.FMOD: periodic.fmod,
    Ops.POW: power.power,
}


@EXPAND_ELEMENTARY.rule(Pattern(ELEMENTARY, name="call", dtype=(dtypes.float32, dtypes.float64)))
def replace_with_formula(call: UOp) -> UOp:
    return _FORMULAS[call.op](*call.src)
