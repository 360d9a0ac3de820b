"""Packs a matmul's operand beforehand, into the *panels* that a CPU's register tile reads.

A panel has a few vectors of columns side by side, for each term of the sum in turn. The graph reads
the copy through a view with the operand's own shape, which fuses into the kernel's indices.
"""

from typing import Any

from uopc.ir import dag
from uopc.ir.contraction import Contraction
from uopc.ir.narrow_products import DotMatch
from uopc.ir.ops import MOVEMENT, UNPADDED_MOVEMENT, Ops
from uopc.ir.symbolic import as_dim
from uopc.ir.uop import Dim, UOp

PANELS = "panels"  # The tag of their COPY.


def is_panels(array: UOp) -> bool:
    return array.op is Ops.CONTIGUOUS and array.source.arg == PANELS


def in_panels(
    matrix: UOp, axis: int, width: int, innermost: int | None = None, group: int = 1
) -> UOp:
    """The same value, read from panels of `width` along `axis`, which that must divide.

    The other axes keep their order, except that `innermost` comes last. Each column has a `group`
    of consecutive elements along that one, as a dot instruction takes them.
    """
    shape = matrix.shape
    others = [n for n in range(len(shape)) if n != innermost]
    # Each new axis is named by the old one and its part. Those of size 1 are left out, so that
    # matmuls of any rank share one copy.
    parts = {axis: width} | ({} if innermost is None else {innermost: group})
    sizes: dict[tuple[int, bool], Dim] = {}
    for n, size in enumerate(shape):
        sizes |= {(n, False): as_dim(size // parts.get(n, 1)), (n, True): parts.get(n, 1)}
    names = [name for name, size in sizes.items() if size != 1]
    wanted: list[Any] = [
        *((n, False) for n in (*others, innermost)),
        (axis, True),
        (innermost, True),
    ]
    order = [names.index(name) for name in wanted if name in names]
    split = dag.reshape(matrix, tuple([sizes[name] for name in names]))
    panels = dag.contiguous(dag.distinct(dag.permute(split, order), PANELS))
    return dag.reshape(dag.permute(panels, dag.inverse_order(order)), shape)


def packed_operand(
    matmul: Contraction[int], side: int, width: int, dot: DotMatch | None = None
) -> UOp | None:
    """The factor on that side, read from panels. None if it is already, or has no such axis.

    `dot` is the instruction that takes it, if one does.
    """
    weight, other = matmul.factors[side], matmul.factors[1 - side]
    matrix = unbroadcast(weight.value)
    if weight.is_windowed or is_panels(dag.peel(matrix, MOVEMENT | {Ops.CAST})[0]):
        return None
    is_depthwise = other.is_windowed and not matmul.free_axes[side]
    if len(columns := matmul.batch_axes if is_depthwise else matmul.free_axes[side]) != 1:
        return None
    (axis,) = columns
    if not isinstance(size := matrix.shape[axis], int) or (size % width and not is_depthwise):
        return None
    array, steps = dag.peel(matrix, UNPADDED_MOVEMENT)
    if dag.is_widening(array):
        matrix = dag.apply_steps(array.source, steps)  # The kernel widens it as it loads.
    summed, are_channels = innermost_summed(matmul, side)
    innermost, group = summed if are_channels else None, 1
    if dot is not None and not is_depthwise:
        innermost, group = summed, dot.terms_per_word
        if not isinstance(depth := matrix.shape[innermost], int) or depth % group:
            return None
        matrix = matrix.cast(dot.types[side])
    packed = in_panels(matrix, axis, size if is_depthwise else width, innermost, group)
    return dag.expand(packed.cast(weight.value.dtype), weight.value.shape)


def innermost_summed(matmul: Contraction[int], side: int) -> tuple[int, bool]:
    """The axis of the sum's innermost loop, and whether it is an image's channels, which lie last.

    `side` is that of the weight.
    """
    summed, steps = sorted(matmul.summed), dag.peel(matmul.factors[1 - side].value, MOVEMENT)[1]
    windows = sum(step.op is Ops.WINDOW and step.shape[-1] != 1 for step in steps)
    return (summed[0], True) if 0 < windows < len(summed) else (summed[-1], False)


def unbroadcast(factor: UOp) -> UOp:
    return factor.source if factor.op is Ops.EXPAND else factor
