"""Questions about a kernel's loops and accesses, for transformations, heuristics and search."""

import math
from collections.abc import Collection, Iterable

from uopc.dtype import INDEX
from uopc.ir.kernel import body_of, is_unrolled, own_guards, own_ranges, size_of, stride, volume
from uopc.ir.ops import BLOCKS, Ops
from uopc.ir.uop import UOp, toposort


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def iteration_space(block: UOp) -> frozenset[UOp]:
    """The axes over which a block's body runs: its own, and the enclosing ones that it reads."""
    return block.ranges.union(own_ranges(block))


def iterations(block: UOp) -> int:
    return volume(iteration_space(block))


def unrolled_volume(ranges: Iterable[UOp]) -> int:
    return volume(filter(is_unrolled, ranges))


def accesses_in(block: UOp) -> list[UOp]:
    return [node for node in body_of(block) if node.op in (Ops.LOAD, Ops.STORE)]


def reads_block(*values: UOp) -> bool:
    """Whether any of the values depends on a reduction or a stage."""
    return any(node.op in BLOCKS for node in toposort(values))


def has_guard_on(block: UOp, ranges: Collection[UOp]) -> bool:
    return any(not guard.counters.isdisjoint(ranges) for guard in own_guards(block))


def stride_or_inf(index: UOp, rng: UOp) -> float:
    """The absolute stride, for sorting axes: infinite if it is 0 or not a constant."""
    return abs(stride(index, rng) or math.inf)


def by_stride(ranges: Iterable[UOp], index: UOp) -> list[UOp]:
    """The axes from the least stride in `index` to the greatest. In a tie, the innermost first."""
    return sorted(ranges, key=lambda rng: -stride_or_inf(index, rng))[::-1]


def transposed_axis(
    sink: UOp, accesses: Iterable[UOp], axis: UOp, max_stride: int, min_side: int
) -> UOp | None:
    """The contiguous axis of an access that has a long stride along `axis`, if neither is short."""
    for access in accesses:
        if abs(stride(access.index, axis) or 0) > max_stride and size_of(axis) >= min_side:
            for rng in own_ranges(sink):
                is_long = size_of(rng) >= min_side
                if is_long and stride(access.index, rng) == 1 and not rng.arg.ordered:
                    return rng
    return None


def is_address_term(node: UOp) -> bool:
    """Whether it is a sum or a product of indices, which costs next to nothing in a loop."""
    return node.op is Ops.AFFINE or (node.op is Ops.MUL and node.dtype is INDEX)
