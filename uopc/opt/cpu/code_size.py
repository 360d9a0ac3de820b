"""Estimates how much code a scheduled CPU kernel lowers to, which is what compiling it costs."""

import math

from uopc.dtype import INDEX
from uopc.ir import symbolic as sym
from uopc.ir.kernel import Kernel, body_of, own_guards, size_of, stride
from uopc.ir.ops import ELEMENTARY, ELEMENTWISE, Ops
from uopc.ir.uop import UOp
from uopc.opt.queries import ceil_div, is_address_term, iteration_space, unrolled_volume
from uopc.params.cpu import CPU
from uopc.target import Target


def estimate_code_size(kernel: Kernel, target: Target) -> int:
    """The instructions of each block's unrolled body, times the copies that loop peeling makes."""
    copies = _peeled_copies(kernel)
    enclosing: dict[UOp | None, list[UOp]] = {None: []}  # A loop, and the loops around it.
    total = 0
    for block in reversed(kernel.blocks):
        parent, own = kernel.nest_of(block)
        loops = enclosing.get(parent, [])
        for loop in own:
            loops = enclosing[loop] = [*loops, loop]
        total += _body_size(kernel, block, target) * math.prod(copies.get(r, 1) for r in loops)
    return total


def _peeled_copies(kernel: Kernel) -> dict[UOp, int]:
    """How often a loop's body is emitted: once more for each end at which it needs a mask."""
    masked_ends: dict[UOp, set[bool]] = {}
    for guard in [guard for block in kernel.blocks for guard in own_guards(block)]:
        loops = kernel.loops_among(guard.counters)
        if loops and len(loops) < len(guard.counters):
            loop = max(loops, key=kernel.ranks.__getitem__)
            masked_ends.setdefault(loop, set()).add(sym.weights_of(guard).get(loop, 0) > 0)
    return {loop: 1 + len(ends) for loop, ends in masked_ends.items()}


def _body_size(kernel: Kernel, block: UOp, target: Target) -> int:
    lane = kernel.vector_axis_of(block)

    def size(ranges: frozenset[UOp], itemsize: int, index: UOp | None = None) -> int:
        """The instructions for one operation, once the unrolled axes in `ranges` are expanded."""
        elements = unrolled_volume(ranges)
        if lane is None or lane not in ranges:
            return elements
        if (spacing := 1 if index is None else stride(index, lane)) is None:  # A gather.
            return elements
        if not -1 <= spacing <= CPU.max_shuffled_stride:
            return elements * CPU.scattered_lane_instructions
        registers = ceil_div(size_of(lane) * itemsize, target.vector_bytes)
        return elements // size_of(lane) * registers * max(spacing, 1)

    total = 0
    for node in body_of(block):
        if node.op in (Ops.LOAD, Ops.STORE):
            total += size(node.ranges, node.buffer.dtype.itemsize, node.index)
        elif node.op in ELEMENTWISE and not is_address_term(node):
            dtype = node.source.dtype
            count = size(node.ranges, CPU.index_itemsize if dtype is INDEX else dtype.itemsize)
            total += count * (CPU.elementary_instructions if node.op in ELEMENTARY else 1)
    if block.op is not Ops.SINK:  # A FOLD accumulates, and a STAGE writes to scratch memory.
        index = block.index if block.op is Ops.STAGE else None
        total += size(iteration_space(block), block.dtype.itemsize, index)
    return total
