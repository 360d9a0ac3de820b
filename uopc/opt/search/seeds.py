"""Whole schedules to start a search from, and a way to recognise similar kernels."""

from collections.abc import Iterator

from uopc.ir.kernel import Kernel, body_of, stride
from uopc.ir.ops import Ops
from uopc.opt.heuristics import heuristics_for
from uopc.opt.scheduler import Scheduler
from uopc.target import Target


def variants(kernel: Kernel, target: Target) -> Iterator[Scheduler]:
    """The heuristics' choices other than their first."""
    yield from heuristics_for(target).alternatives(kernel, target)


def family_of(kernel: Kernel) -> str:
    """The types of the axes, and the axis along which each load of a reduction is contiguous.

    Kernels of one family differ in their sizes and elementwise work, but similar opts suit them.
    """
    rngs = kernel.rngs
    contiguous = [
        next((str(axis) for axis, rng in enumerate(rngs) if stride(node.index, rng) == 1), "-")
        for block in kernel.blocks[:-1]
        for node in body_of(block)
        if node.op is Ops.LOAD
    ]
    return " ".join(["".join(rng.arg.type.value for rng in rngs), *contiguous])
