"""3x3 convolutions with frozen weights, by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016).

Each 2x2 tile of results takes 16 multiplications per pair of channels instead of 36.
"""

from __future__ import annotations

from collections.abc import Sequence

from uopc.dtype import dtypes
from uopc.graph import Node
from uopc.ir.symbolic import as_dim, maximum
from uopc.onnx.ops.conv_pool import Sizes, geometry
from uopc.onnx.ops.prepack import from_panels, panel_order, to_panels
from uopc.onnx.registry import op, type_of_op
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed
from uopc.tensor.sizes import at_most

BY_TILES = "uopc.ConvByTiles-1"
# With fewer channels the transforms outweigh the matmuls. With more, images are small, and the
# time goes to reading weights, of which this form has 16 for every 9.
_MIN_CHANNELS, _MAX_CHANNEL_PAIRS = 64, 256 * 256


def applies_to(node: Node, weight: Tensor) -> bool:
    if type_of_op(node.op) != "Conv" or weight.shape[2:] != (3, 3) or not panel_order(node, weight):
        return False
    given, (outputs, inputs) = node.attributes, fixed("Conv", weight.shape[:2])
    return (
        weight.dtype is dtypes.float32
        and all(tuple(given.get(name) or (1, 1)) == (1, 1) for name in ("strides", "dilations"))
        and tuple(given.get("kernel_shape") or (3, 3)) == (3, 3)
        and min(outputs, inputs) >= _MIN_CHANNELS
        and outputs * inputs <= _MAX_CHANNEL_PAIRS
    )


def transform_weight(weight: Tensor) -> Tensor:
    """G w G^T, as 16 matrices from input to output channels, each packed in panels."""

    def times_g(taps: Tensor, axis: int) -> Tensor:
        left, middle, right = taps.split(1, axis)
        return left.cat((left + middle + right) / 2, (left - middle + right) / 2, right, dim=axis)

    return to_panels(times_g(times_g(weight, 2), 3).flatten(2), (0, 2, 1)).transpose(0, 1)


def _times_bt(d: Sequence[Tensor]) -> list[Tensor]:
    """B^T d, the input transform along one axis."""
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _times_at(m: Sequence[Tensor], axis: int) -> Tensor:
    """A^T m, the output transform along one axis, which grows from size 1 to 2."""
    is_second = Tensor.arange(2, device=m[0].device).reshape(2, *[1] * (m[0].ndim - 1 - axis)) > 0
    return m[1] + is_second.where(-m[2] - m[3], m[0] + m[2])


@op("ConvByTiles", domain="uopc", symbolic=True)
def conv_by_tiles(
    x: Tensor, matrices: Tensor, bias: Tensor | None = None, *, pads: Sizes = (),
    auto_pad: str = "NOTSET",
) -> Tensor:  # fmt: skip
    sizes = x.shape[2:]
    sides = geometry(sizes, (3, 3), pads=pads, auto_pad=auto_pad).pads
    height, width = (size + sum(side) - 2 for size, side in zip(sizes, sides, strict=True))
    if x.shape[1] != matrices.shape[2] or not (at_most(1, height) and at_most(1, width)):
        raise ValueError(f"3x3 weights of {matrices.shape[2]} channels do not fit {x.shape}")
    height, width, batch = maximum(height, 0), maximum(width, 0), x.shape[0]
    rows, columns = as_dim((height + 1) // 2), as_dim((width + 1) // 2)
    (top, _), (left, _) = sides
    whole_tiles = batch, as_dim(2 * rows + 2), as_dim(2 * columns + 2), x.shape[1]
    padded = x.permute(0, 2, 3, 1)._pad((0, top, left, 0), whole_tiles).contiguous()
    windows = padded.unfold(1, 4, 2).unfold(2, 4, 2)
    down = [_times_bt([windows[..., i, j] for i in range(4)]) for j in range(4)]
    parts = [part for row in zip(*down, strict=True) for part in _times_bt(row)]
    matmuls = [
        (part.contiguous() @ from_panels(matrices[number], order=(1, 0))).contiguous()
        for number, part in enumerate(parts)
    ]
    tiles = [matmul[:, :, None, :, None] for matmul in matmuls]
    y = _times_at([_times_at(tiles[first : first + 4], 4) for first in range(0, 16, 4)], 2)
    y = y.reshape(batch, 2 * rows, 2 * columns, y.shape[-1]).shrink_to(None, height, width, None)
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)
