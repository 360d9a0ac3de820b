"""3x3 convolutions with frozen weights, by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016).

Each 2x2 tile of results takes 16 multiplications per pair of channels instead of 36.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from uopc.dtype import dtypes
from uopc.ir import dag
from uopc.ir.panels import in_panels
from uopc.ir.symbolic import as_dim, maximum
from uopc.ir.uop import const
from uopc.onnx.ops.conv_pool import Sizes, WindowGeometry, conv, geometry, taps_of, window_op
from uopc.target import Target
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed
from uopc.tensor.sizes import at_most

FROZEN_CONV = "uopc.FrozenConv-1"
# With fewer channels the transforms outweigh the matmuls. With more, images are small, and the
# time goes to reading weights, of which this form has 16 for every 9.
_MIN_CHANNELS, _MAX_CHANNEL_PAIRS = 64, 256 * 256


@window_op("FrozenConv", domain="uopc")
def frozen_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1,
    kernel_shape: Sizes = (), **window: Any,
) -> Tensor:  # fmt: skip
    """A Conv whose weight is the same in every run."""
    win = geometry(x.shape[2:], taps_of(weight, kernel_shape), **window)
    if group == 1 and _applies_to(weight, win):
        return _by_tiles(x, _transformed(weight), bias, win)
    return conv(x, weight, bias, group=group, kernel_shape=kernel_shape, **window)


def _panel_width() -> int:
    return 2 * Target.cpu().vector_bytes // dtypes.float32.itemsize


def _applies_to(weight: Tensor, win: WindowGeometry) -> bool:
    is_plain = [*win.taps, *win.strides, *win.dilations] == [3, 3, 1, 1, 1, 1]
    if not (is_plain and weight.dtype is dtypes.float32 and weight.device == "CPU"):
        return False
    outputs, inputs = fixed("Conv", weight.shape[:2])
    is_wide = min(outputs, inputs) >= _MIN_CHANNELS and outputs % _panel_width() == 0
    return is_wide and outputs * inputs <= _MAX_CHANNEL_PAIRS


def _transformed(weight: Tensor) -> Tensor:
    """G w G^T, as 16 matrices from input to output channels, each packed in panels."""
    g = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
    both = Tensor(np.kron(g, g), weight.device).detach()
    taps = weight.flatten(2)
    matrices = sum(both[:, n, None, None] * taps[..., n] for n in range(9))
    assert isinstance(matrices, Tensor)
    return matrices._apply(lambda x: in_panels(x, 1, _panel_width()), None).transpose(1, 2)


def _times_bt(windows: Tensor, axis: int) -> Tensor:
    """B^T d along one axis of taps: d0 - d2, d1 + d2, d2 - d1 and d1 - d3."""
    i = dag.iota(4)
    first, second = i - i // 3 * 2, 2 - i // 2 + i // 3 * 2
    left, right = (
        windows._gather(windows._across(axis, windows._wrap(index.cast(dtypes.int32))), axis)
        for index in (first, second)
    )
    sign = windows._wrap((i.eq(1)).where(const(1.0, windows.dtype), -1.0))
    return left + windows._across(axis, sign) * right


def _times_at(m: Sequence[Tensor], axis: int) -> Tensor:
    """A^T m, the output transform along one axis, which grows from size 1 to 2."""
    is_second = Tensor.arange(2, device=m[0].device).reshape(2, *[1] * (m[0].ndim - 1 - axis)) > 0
    return m[1] + is_second.where(-m[2] - m[3], m[0] + m[2])


def _by_tiles(x: Tensor, matrices: Tensor, bias: Tensor | None, win: WindowGeometry) -> Tensor:
    sizes, sides = x.shape[2:], win.pads
    height, width = (size + sum(side) - 2 for size, side in zip(sizes, sides, strict=True))
    if x.shape[1] != matrices.shape[1] or not (at_most(1, height) and at_most(1, width)):
        raise ValueError(f"3x3 weights of {matrices.shape[1]} channels do not fit {x.shape}")
    height, width, batch = maximum(height, 0), maximum(width, 0), x.shape[0]
    rows, columns = as_dim((height + 1) // 2), as_dim((width + 1) // 2)
    (top, _), (left, _) = sides
    whole_tiles = batch, as_dim(2 * rows + 2), as_dim(2 * columns + 2), x.shape[1]
    padded = x.permute(0, 2, 3, 1)._pad((0, top, left, 0), whole_tiles).contiguous()
    windows = padded.unfold(1, 4, 2).unfold(2, 4, 2)
    parts = _times_bt(_times_bt(windows, 4), 5).permute(4, 5, 0, 1, 2, 3).flatten(0, 1).contiguous()
    matmuls = (parts.flatten(1, 3) @ matrices).contiguous().unflatten(1, (batch, rows, columns))
    tiles = [matmuls[number, :, :, None, :, None] for number in range(16)]
    y = _times_at([_times_at(tiles[first : first + 4], 4) for first in range(0, 16, 4)], 2)
    y = y.reshape(batch, 2 * rows, 2 * columns, y.shape[-1]).shrink_to(None, height, width, None)
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)
