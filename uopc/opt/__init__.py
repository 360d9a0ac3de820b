"""Schedules: the Scheduler, and the steps that it applies to a kernel."""

from uopc.ir.ops import AxisType
from uopc.ir.opts import KernelInfo, Opt, OptOps
from uopc.opt.errors import (
    AxisMissing,
    AxisOutOfBounds,
    BadAmount,
    OptError,
    OverLimit,
    WrongAxisType,
)
from uopc.opt.scheduler import Scheduler
from uopc.target import Target

__all__ = [
    "AxisMissing",
    "AxisOutOfBounds",
    "AxisType",
    "BadAmount",
    "KernelInfo",
    "Opt",
    "OptError",
    "OptOps",
    "OverLimit",
    "Scheduler",
    "Target",
    "WrongAxisType",
]
