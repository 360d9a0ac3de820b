"""Prepares contractions of narrow operands for a CPU's dot instructions.

The widening moves to just before the product, so that whatever is stored stays narrow. An operand
that kernels could not read as the instruction's words is first stored in a form that they can.
"""

import functools
import math

from uopc.dtype import DType
from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.contraction import Contraction, matmul_in_graph
from uopc.ir.narrow_products import (
    DotMatch,
    Widened,
    before_widening,
    holds,
    match_dot,
    moved,
    with_other_sign,
)
from uopc.ir.ops import MOVEMENT, Ops
from uopc.ir.panels import is_panels, unbroadcast
from uopc.ir.rewrite import Pattern, Rules
from uopc.ir.uop import UOp
from uopc.params.cpu import CPU
from uopc.rangeify.prepare import PREPARE_FOR_CPU
from uopc.target import Target

_CHANNELS = 2  # A convolution's images have the axes (batch, group, channels, sizes...).


@functools.cache
def prepare_for(target: Target) -> Rules:
    narrow = Rules("prepare")

    @narrow.rule(Pattern(Ops.REDUCE, Pattern(Ops.MUL), name="reduction"))
    def keep_operands_narrow(reduction: UOp) -> UOp | None:
        return _with_narrow_operands(reduction, target)

    return Rules("prepare", narrow, PREPARE_FOR_CPU)


def _with_narrow_operands(reduction: UOp, target: Target) -> UOp | None:
    terms = reduction.source
    lhs, rhs = map(before_widening, terms.src)
    if not (lhs and rhs and (lhs[1] or rhs[1]) and (matmul := matmul_in_graph(reduction))):
        return None
    counts = [sym.elements(tuple([terms.shape[n] for n in axes])) for axes in matmul.free_axes]
    if min(counts) < CPU.min_packed_rows:  # Dot products read their operands as they lie.
        return None
    # One side is converted to suit the instruction: the image, or else the smaller.
    side = min((0, 1), key=lambda n: (not matmul.factors[n].is_windowed, counts[n]))
    may_swap = side == 0 and not matmul.is_convolution
    if converts_while_packing := may_swap and _right_changes_sign(lhs, rhs, terms, target):
        side = 1
    (array, steps), other = (lhs, rhs)[side], moved(*(lhs, rhs)[1 - side])
    spread = next((n for n, x in enumerate(steps) if x.op in (Ops.WINDOW, Ops.EXPAND)), len(steps))
    match = match_dot([lhs[0].dtype, rhs[0].dtype], terms.dtype, target, [side])
    if match is None or any(step.op is Ops.PAD for step in steps[spread:]):
        return None
    array, offset = _converted(original := moved(array, steps[:spread]), match.types[side])
    if matmul.is_convolution and not _sums_whole_words(matmul, array, steps, match):
        return None
    if any(step.op is Ops.WINDOW and step.shape[-1] != 1 for step in steps):
        order = [*range(_CHANNELS), *range(_CHANNELS + 1, len(array.shape)), _CHANNELS]
        array = dag.stored_in_order(array, order)
    elif array is not original and not converts_while_packing:
        array = dag.contiguous(array)
    converted = moved(array, steps[spread:])
    left, right = (other, converted) if side else (converted, other)
    total = dag.reduce(
        left.cast(terms.dtype) * right.cast(terms.dtype), Ops.ADD, reduction.arg.axes
    )
    return total - _excess(reduction, other, offset) if offset else total


def _excess(reduction: UOp, other: UOp, offset: int) -> UOp:
    """What the sum gains if `offset` is added to each element of the factor beside `other`."""
    axes, terms, other = reduction.arg.axes, reduction.source, unbroadcast(other)
    shape = tuple([terms.shape[n] if n in axes else size for n, size in enumerate(other.shape)])
    sums = dag.reduce(dag.expand(other, shape).cast(terms.dtype), Ops.ADD, axes)
    return dag.expand(dag.contiguous(sums * offset), reduction.shape)


def _right_changes_sign(lhs: Widened, rhs: Widened, terms: UOp, target: Target) -> bool:
    """If one operand must, the larger right one can do so for free, while a kernel packs it.

    The sums that make up for the change are then over the smaller.
    """
    match = match_dot([lhs[0].dtype, rhs[0].dtype], terms.dtype, target, [1])
    is_packed = is_panels(dag.peel(rhs[0], MOVEMENT)[0])
    return bool(match and not is_packed and not holds(match.types[1], rhs[0].dtype))


def _converted(array: UOp, dtype: DType) -> tuple[UOp, int]:
    """The array in that type, and the number that had to be added to its elements."""
    if holds(dtype, array.dtype):
        return array.cast(dtype), 0
    flipped, offset = with_other_sign(array)
    return flipped.cast(dtype), offset


def _sums_whole_words(
    matmul: Contraction[int], image: UOp, steps: list[UOp], match: DotMatch
) -> bool:
    """Whether it sums over the image's channels, as all but a weight's gradient do."""
    taps = math.prod(sym.typical(step.shape[-1]) for step in steps if step.op is Ops.WINDOW)
    depth = sym.elements(tuple([matmul.lhs.value.shape[axis] for axis in matmul.summed]))
    channels = image.shape[_CHANNELS] if len(image.shape) > _CHANNELS else None
    return (
        isinstance(channels, int)
        and channels * taps == depth
        and channels % match.terms_per_word == 0
    )
