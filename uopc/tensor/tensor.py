"""The class that joins every family of operations."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from uopc.engine.planning import kernels_of
from uopc.tensor.loss import Loss
from uopc.tensor.random import Generator, Random

if TYPE_CHECKING:
    from uopc.ir.kernel import Kernel
    from uopc.target import Target


class Tensor(Loss):
    """An array that is computed when its value is needed, and that records gradients.

    It copies `data`: a number, nested lists, a NumPy array, bytes or anything with `__dlpack__`.
    """

    __slots__ = ()

    def kernels(self, target: Target | None = None) -> list[Kernel]:
        """The unscheduled kernels that would compute this tensor on `target`. Nothing runs."""
        return kernels_of(self.uop, target)


Random._generator = Generator(
    seed=Tensor(np.array(int.from_bytes(os.urandom(8)), np.uint64)),
    counter=Tensor(np.array(0, np.uint64)),
)
