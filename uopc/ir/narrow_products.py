"""Matches a contraction of narrow operands with one of a CPU's dot instructions.

A graph widens both factors, and then multiplies. A dot instruction instead takes 32-bit *words*,
each of which holds a *group* of consecutive terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

from uopc.dtype import DType, by_name, dtypes
from uopc.ir import dag
from uopc.ir.ops import MOVEMENT, Ops
from uopc.ir.uop import UOp
from uopc.target import DotInstruction, Target, dot_instructions

WORD = dtypes.uint32
_OTHER_SIGN = {dtypes.int8: dtypes.uint8, dtypes.uint8: dtypes.int8}


class DotMatch(NamedTuple):
    instruction: DotInstruction
    types: tuple[DType, DType]  # That it takes, for the contraction's first and second factor.
    is_swapped: bool  # Whether the first factor is the instruction's second operand.

    @property
    def group(self) -> int:
        return WORD.itemsize // self.types[0].itemsize


def holds(wide: DType, narrow: DType) -> bool:
    are_ints = wide.is_int and narrow.is_int
    return wide is narrow or (are_ints and wide.min <= narrow.min and narrow.max <= wide.max)


def match_dot(
    types: Sequence[DType], accumulator: DType, target: Target, may_offset: Sequence[int] = ()
) -> DotMatch | None:
    """The best instruction for factors of these types.

    `may_offset` are those that could be shifted by 128, to the byte of the other sign.
    """
    if accumulator is not (dtypes.float32 if types[0].is_float else dtypes.int32):
        return None
    choices = [list(types)]
    for side in may_offset:
        choices.append([_OTHER_SIGN.get(x, x) if n == side else x for n, x in enumerate(types)])
    found = []
    for rank, given in enumerate(choices):
        for instruction in dot_instructions(target):
            lhs, rhs = by_name(instruction.lhs), by_name(instruction.rhs)
            for is_swapped, taken in enumerate([(lhs, rhs), (rhs, lhs)]):
                if all(map(holds, taken, given)):
                    found.append(
                        (lhs.itemsize, rank, DotMatch(instruction, taken, bool(is_swapped)))
                    )
    return min(found, key=lambda each: each[:2])[2] if found else None


def before_widening(factor: UOp) -> tuple[UOp, list[UOp]] | None:
    """In a graph, the narrow array behind a factor, and the movements between the two."""
    wide, steps = dag.peel(factor, MOVEMENT)
    if not dag.is_widening(wide):
        return None
    for step in steps:
        is_zero = step.op is Ops.PAD and step.fill.op is Ops.CONST and step.fill.arg == 0
        if step.op in (Ops.PAD, Ops.UNWINDOW) and not is_zero:
            return None
    return wide.source, steps


def moved(narrow: UOp, steps: Sequence[UOp]) -> UOp:
    """`dag.apply_steps`, for steps from `before_widening`."""
    for step in steps:
        is_a_pad = step.op is Ops.PAD
        offsets = dag.pad_offsets(step) if is_a_pad else ()
        narrow = dag.pad(narrow, offsets, step.shape) if is_a_pad else dag.move_like(step, narrow)
    return narrow
