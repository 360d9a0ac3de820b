"""What the GPU's heuristics share: distributing axes over threads and vector lanes.

A warp's accesses coalesce when adjacent threads touch adjacent elements, so threads and vector
lanes go first to the axes with the least stride.
"""

import math
from collections.abc import Sequence

from uopc.ir.gpu_layout import is_aligned
from uopc.ir.kernel import body_of, size_of, stride
from uopc.ir.ops import Ops
from uopc.ir.opts import OptOps
from uopc.ir.uop import UOp
from uopc.opt.builder import ScheduleBuilder
from uopc.opt.queries import ceil_div
from uopc.params.gpu import GPU

WARP_SIZE = 32
BUSY_THREADS = GPU.busy_threads_per_sm * GPU.sm_count  # Enough to fill the whole GPU.


def vector_width(index: UOp, rng: UOp, limit: int) -> int:
    """The width of the widest aligned vectors along an axis. It need not divide the axis."""
    width = limit if stride(index, rng) == 1 else 1
    while width > 1 and not (size_of(rng) >= width and is_aligned(index, [rng], width)):
        width //= 2
    return width


def pow2_factors(sizes: Sequence[int], amount: int, max_padding: float) -> list[int]:
    """A power of two for each size, with a product of at most `amount`.

    Each doubling goes to the first size that it pads by at most `max_padding`, else to the size
    that it pads least.
    """
    factors = [1] * len(sizes)
    while 2 * math.prod(factors) <= amount:
        padding = {
            i: ceil_div(size, 2 * factor) * 2 * factor / size
            for i, (size, factor) in enumerate(zip(sizes, factors, strict=True))
            if factor < size
        }
        if not padding:
            break
        fitting = [i for i in padding if padding[i] <= max_padding]
        factors[fitting[0] if fitting else min(padding, key=padding.__getitem__)] *= 2
    return factors


def distribute(
    builder: ScheduleBuilder, op: OptOps, axes: Sequence[int], amount: int, max_padding: float
) -> int:
    """Splits the axes with `op`, by at most `amount` in all. Returns the amount that it reached."""
    factors = pow2_factors([builder.size(axis) for axis in axes], amount, max_padding)
    for axis, factor in reversed(list(zip(axes, factors, strict=True))):
        builder.split(op, axis, factor)
    return math.prod(factors)


def global_loads(block: UOp) -> list[UOp]:
    """A block's loads from global memory, except those that only compute another load's index."""
    loads = [node for node in body_of(block) if node.op is Ops.LOAD]
    in_indices = {node for each in loads for node in body_of(each)}
    return [node for node in loads if node.buffer.op is Ops.PARAM and node not in in_indices]
