"""Prepacks frozen weights into the panels that a GEMM kernel reads.

Such a kernel is two vectors wide along the output channels, and would otherwise pack the weights
on every run. The graph reads them through a view with their own shape, so no op has to know.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from uopc.graph import Node
from uopc.onnx.registry import op, type_of_op
from uopc.onnx.values import Unwidened
from uopc.target import Target
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

FROM_PANELS = "uopc.FromPanels-1"
_MIN_ELEMENTS = 1 << 14  # Packing fewer at run time costs nothing.


def panel_order(node: Node, weight: Tensor) -> tuple[int, ...] | None:
    """The weight's output axis, then its contracted axes. None if it should not be packed."""
    kind, rank = type_of_op(node.op), weight.ndim
    order: tuple[int, ...]
    if kind in ("MatMul", "Gemm") and rank == 2:
        order = (0, 1) if node.attributes.get("transB") else (1, 0)
    elif kind == "Conv" and rank > 2 and node.attributes.get("group", 1) == 1:
        order = (0, *range(2, rank), 1)
    elif kind == "Conv" and _is_depthwise(weight):
        return (0, *range(2, rank), 1)
    else:
        return None
    sizes = fixed(kind, weight.shape)
    if weight.device != "CPU" or not weight.dtype.is_float or math.prod(sizes) < _MIN_ELEMENTS:
        return None
    return None if sizes[order[0]] % _panel_width(weight) else order


def _is_depthwise(weight: Tensor) -> bool:
    return weight.ndim > 2 and weight.shape[1] == 1 and 0 not in weight.shape


def _panel_width(weight: Tensor) -> int:
    if _is_depthwise(weight):  # No weight is used by two channels, so one panel has them all.
        return fixed("Conv", weight.shape)[0]
    return 2 * Target.cpu().vector_bytes // max(weight.dtype.itemsize, 4)


def to_panels(weight: Tensor, order: Sequence[int]) -> Tensor:
    split = weight.permute(order).unflatten(0, (-1, _panel_width(weight)))
    return split.permute(0, *range(2, split.ndim), 1)


@op("FromPanels", domain="uopc", symbolic=True)
def from_panels(panels: Unwidened, *, order: Sequence[int]) -> Tensor:
    """A view of the panels with the weight's own shape, which fuses into the kernel's indexing."""
    joined = panels.permute(0, -1, *range(1, panels.ndim - 1)).flatten(0, 1)
    return joined.permute([*map(list(order).index, range(joined.ndim))])
