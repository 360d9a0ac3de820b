"""The loop transformations that opts are made of. Each takes a kernel and returns a new one.

`common.py` has those that mean the same everywhere. `cpu.py` and `gpu.py` each implement
`TargetTransforms`. What only a GPU has is in `gpu.py` too, except for the TC opt, which is in
`tensor_cores.py`. A transformation that would be illegal raises an `OptError`.
"""

from typing import Protocol

from uopc.ir.kernel import Kernel
from uopc.ir.ops import AxisType
from uopc.ir.uop import UOp
from uopc.opt.transforms import cpu, gpu
from uopc.target import Target


class TargetTransforms(Protocol):
    """What each kind of target does in its own way. A module implements it."""

    UNSUPPORTED_AXES: frozenset[AxisType]

    def stage(self, kernel: Kernel, access: UOp, level: UOp, dont_use_locals: bool) -> Kernel:
        """Copies what the load `access` reads, from the loop `level` inwards, to faster memory."""

    def check_limits(self, kernel: Kernel, target: Target) -> None:
        """Raises an OptError if the target cannot run the kernel as it is scheduled."""


def transforms_for(target: Target) -> TargetTransforms:
    return gpu if target.is_gpu else cpu
