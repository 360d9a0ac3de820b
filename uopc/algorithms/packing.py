"""A matmul may read either operand from a copy in panels, which all its tasks then share."""

from uopc.ir.contraction import Contraction, matmul_in_graph, with_factor
from uopc.ir.panels import packed_operand
from uopc.ir.uop import UOp
from uopc.target import Target


def packings(matmul: Contraction[int], target: Target) -> list[str]:
    lanes = target.vector_bytes // max(matmul.lhs.value.dtype.itemsize, 4)
    return [
        f"{name}{width}"
        for side, name in ((1, "right"), (0, "left"))
        for width in (4 * lanes, 2 * lanes)
        if matmul.free_axes[side] and packed_operand(matmul, side, width) is not None
    ]


def with_packing(node: UOp, packing: str) -> UOp:
    if packing == "usual" or (matmul := matmul_in_graph(node)) is None:
        return node
    side = int(packing.startswith("right"))
    width = int(packing.removeprefix(("left", "right")[side]))
    if (packed := packed_operand(matmul, side, width)) is None:
        return node
    return with_factor(node, side, packed)
