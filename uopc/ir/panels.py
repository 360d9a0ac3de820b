"""Packs a matmul's operand beforehand, into the *panels* that a CPU's register tile reads.

A panel has a few vectors of columns side by side, for each term of the sum in turn. The graph reads
the copy through a view with the operand's own shape, which fuses into the kernel's indices.
"""

from uopc.ir import dag
from uopc.ir.contraction import Contraction
from uopc.ir.ops import MOVEMENT, UNPADDED_MOVEMENT, Ops
from uopc.ir.uop import UOp

_TAG = "panels"


def is_panels(array: UOp) -> bool:
    return array.op is Ops.CONTIGUOUS and array.source.arg == _TAG


def in_panels(matrix: UOp, axis: int, width: int, innermost: int | None = None) -> UOp:
    """The same value, read from panels of `width` along `axis`, which that must divide.

    The other axes keep their order, except that `innermost` comes last.
    """
    kept = [n for n, size in enumerate(matrix.shape) if size != 1 or n == axis]
    if len(kept) < len(matrix.shape):  # So that matmuls of any rank share one copy.
        squeezed = dag.reshape(matrix, tuple([matrix.shape[n] for n in kept]))
        innermost = kept.index(innermost) if innermost in kept else None
        return dag.reshape(in_panels(squeezed, kept.index(axis), width, innermost), matrix.shape)
    shape = matrix.shape
    split = dag.reshape(matrix, (*shape[:axis], shape[axis] // width, width, *shape[axis + 1 :]))
    last = [] if innermost is None else [innermost + (innermost > axis)]
    last.append(axis + 1)
    order = [*(n for n in range(len(split.shape)) if n not in last), *last]
    panels = dag.contiguous(dag.distinct(dag.permute(split, order), _TAG))
    return dag.reshape(dag.permute(panels, [*map(order.index, range(len(order)))]), shape)


def packed_operand(matmul: Contraction[int], side: int, width: int) -> UOp | None:
    """The factor on that side, read from panels. None if it is already, or has no such axis."""
    weight, other = matmul.factors[side], matmul.factors[1 - side]
    matrix = unbroadcast(weight.value)
    if weight.is_windowed or is_panels(dag.peel(matrix, MOVEMENT)[0]):
        return None
    is_depthwise = other.is_windowed and not matmul.free_axes[side]
    if len(columns := matmul.batch_axes if is_depthwise else matmul.free_axes[side]) != 1:
        return None
    (axis,), summed = columns, sorted(matmul.summed)
    if not isinstance(size := matrix.shape[axis], int) or (size % width and not is_depthwise):
        return None
    # Images have their channels last, so a convolution's innermost loop runs over those.
    windows = [step for step in dag.peel(other.value, MOVEMENT)[1] if step.op is Ops.WINDOW]
    has_channels = 0 < sum(step.shape[-1] != 1 for step in windows) < len(summed)
    array, steps = dag.peel(matrix, UNPADDED_MOVEMENT)
    if array.op is Ops.CAST and array.source.dtype.itemsize < array.dtype.itemsize:
        matrix = dag.apply_steps(array.source, steps)  # The kernel widens it as it loads.
    packed = in_panels(
        matrix, axis, size if is_depthwise else width, summed[0] if has_channels else None
    )
    return dag.expand(packed.cast(weight.value.dtype), weight.value.shape)


def unbroadcast(factor: UOp) -> UOp:
    return factor.source if factor.op is Ops.EXPAND else factor
