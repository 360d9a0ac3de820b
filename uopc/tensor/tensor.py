"""The class that joins every family of operations."""

from __future__ import annotations

import secrets

import numpy as np

from uopc.engine.plan import kernels_of
from uopc.ir.kernel import Kernel
from uopc.target import Target
from uopc.tensor.loss import Loss
from uopc.tensor.random import Generator, Random


class Tensor(Loss):
    """An array that is computed when its value is needed, and that records gradients.

    It copies `data`: a number, nested lists, a NumPy array, bytes or anything with `__dlpack__`.
    """

    __slots__ = ()

    def kernels(self, target: Target | None = None) -> list[Kernel]:
        """The unscheduled kernels that would compute this tensor on `target`. Nothing runs."""
        return kernels_of(self.uop, target)


Random._generator = Generator(
    seed=Tensor(np.array(secrets.randbits(64), np.uint64)), counter=Tensor(np.array(0, np.uint64))
)
