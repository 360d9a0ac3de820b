"""Operators that read an image between its pixels, at coordinates that come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uopc.onnx.ops.conv_pool import Sizes, geometry, taps_of
from uopc.onnx.ops.resize import cubic_weight
from uopc.onnx.registry import op, unless_among
from uopc.onnx.values import Host, as_float, as_numbers, as_tensor, require_rank, require_shape
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed, replace_axis
from uopc.tensor.ops.windows import window_axes


class _Taps(NamedTuple):
    """The pixels that points interpolate, along one image axis. The last axis counts the taps."""

    indices: Tensor
    weights: Tensor


def _taps_at(at: Tensor, mode: str) -> _Taps:
    at = at.unsqueeze(-1)
    if mode == "nearest":
        return _Taps(at.round(), at.ones_like())
    reach = 2 if mode == "cubic" else 1
    below, offsets = at.floor().detach(), Tensor.arange(1 - reach, 1 + reach).cast(at.dtype)
    distance = (offsets > 0).where(offsets - (at - below), at - below - offsets)
    if mode == "cubic":
        return _Taps(below + offsets, (distance <= 1).where(*cubic_weight(distance, -0.75)))
    return _Taps(below + offsets, 1 - distance)


def _sample(x: Tensor, axes: Sequence[_Taps]) -> Tensor:
    """Weighted pixels (batch, channel, point, tap), from taps (batch, point, tap). 0 outside."""
    sizes, (batch, points, _) = fixed("the image", x.shape[2:]), axes[0].indices.shape
    flat, weight, inside = Tensor(0).long(), Tensor(1).cast(x.dtype), Tensor(True)
    for n, (size, taps) in enumerate(zip(sizes, axes, strict=True)):
        shape = (batch, points, *replace_axis((1,) * len(axes), n, taps.indices.shape[2]))
        indices, weights = (part.reshape(shape) for part in taps)
        fits = (indices >= 0) & (indices < size)
        flat = flat * size + fits.where(indices, 0).long()
        weight, inside = weight * weights.cast(x.dtype), inside & fits
    flat, weight, inside = (part.flatten(2).unsqueeze(1) for part in (flat, weight, inside))
    whole = (*x.shape[:2], *flat.shape[2:])
    pixels = x.flatten(2)._gather(flat.expand(whole).flatten(2), 2).reshape(whole)
    return inside.where(pixels * weight, 0)


def _reflected(at: Tensor, low: float, high: float) -> Tensor:
    if not (span := high - low):
        return at * 0
    return high - ((at - low) % (2 * span) - span).abs()


@op(
    "GridSample",
    refuses=unless_among(
        mode=("nearest", "linear", "cubic", "bilinear", "bicubic"),
        padding_mode=("zeros", "border", "reflection"),
    ),
)
def grid_sample(
    x: Tensor, grid: Tensor, *,
    mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0,
) -> Tensor:  # fmt: skip
    require_rank(x, 3)
    require_rank(grid, x.ndim, x.ndim)
    require_shape("a grid", grid, x.shape[0], *grid.shape[1:-1], x.ndim - 2)
    points, axes, mode = grid.flatten(1, -2), [], mode.removeprefix("bi")
    for n, size in enumerate(fixed("GridSample", x.shape[2:])):
        at, edge = points[..., -1 - n] + 1, 0 if align_corners else 0.5
        at = at / 2 * (size - 1) if align_corners else (at * size - 1) / 2
        if padding_mode == "reflection" and mode == "nearest":
            at = at.round()
        indices, weights = _taps_at(at, mode)
        if padding_mode == "reflection":
            indices = _reflected(indices, -edge, size - 1 + edge)
        indices = indices if padding_mode == "zeros" else indices.clamp(0, size - 1)
        axes.append(_Taps(indices, weights))
    y = _sample(as_float(x), axes).sum(-1)
    return y.cast(x.dtype).reshape(x.shape[:2] + grid.shape[1:-1])


@op("DeformConv")
def deform_conv(
    x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None = None,
    mask: Tensor | None = None, *, group: int = 1, offset_group: int = 1, kernel_shape: Sizes = (),
    strides: Sizes = (), dilations: Sizes = (), pads: Sizes = (),
) -> Tensor:  # fmt: skip
    batch, _, *sizes = fixed("DeformConv", x.shape)
    taps = taps_of(weight, kernel_shape)
    win = geometry(sizes, taps, strides=strides, dilations=dilations, pads=pads)
    spatial, count = window_axes("DeformConv", x.shape, *win), math.prod(taps)
    outs, parts = fixed("DeformConv", [axis.windows for axis in spatial]), batch * offset_group
    require_shape("offsets", offset, batch, offset_group * count * len(sizes), *outs)
    shifts = offset.reshape(parts, count, len(sizes), math.prod(outs))
    grid, axes = np.indices([*taps, *outs]).reshape(2, len(sizes), -1), []
    for n, axis in enumerate(spatial):
        plain = as_tensor(grid[0, n] * axis.dilation + grid[1, n] * axis.stride - axis.before)
        axes.append(_taps_at(shifts[:, :, n].flatten(1) + plain, "linear"))
    images = x.unflatten(1, (offset_group, -1)).flatten(0, 1)
    patches = _sample(images, axes).sum(-1)
    if mask is not None:
        require_shape("a mask", mask, batch, offset_group * count, *outs)
        patches = patches * mask.reshape(parts, 1, patches.shape[2])
    patches = patches.reshape(batch, x.shape[1] * count, *outs)
    flat = weight.flatten(1)
    return patches.conv2d(flat.reshape(flat.shape + (1,) * len(outs)), bias, group).cast(x.dtype)


def _bin_taps(start: Tensor, length: Tensor, counts: Tensor, shape: Sizes, size: int) -> _Taps:
    """The taps, as (region, bin, sample, tap). Regions with fewer samples repeat their first."""
    bins, samples = shape
    sample, width = Tensor.arange(samples), length / bins
    at = start + Tensor.arange(bins).unsqueeze(1) * width + (sample + 0.5) * width / counts
    at = (sample < counts).where(at, at[..., :1])  # A repeat does not change a maximum.
    indices, weights = _taps_at(at.clamp(0, size - 1), "linear")
    is_near = ((at >= -1) & (at <= size) & (counts > 0)).unsqueeze(-1)
    return _Taps(is_near.where(indices.minimum(size - 1), -1), weights)


@op(
    "RoiAlign",
    refuses=unless_among(
        mode=("avg", "max"), coordinate_transformation_mode=("half_pixel", "output_half_pixel")
    ),
)
def roi_align(
    x: Tensor, rois: Tensor, batch_indices: Tensor, *, mode: str = "avg", output_height: int = 1,
    output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel", opset: int,
) -> Tensor:  # fmt: skip
    """Without a `sampling_ratio` the number of samples depends on the regions, which it reads."""
    require_rank(x, 4, 4)
    require_shape("regions", rois, *batch_indices.shape[:1], 4)
    (regions,), bins = fixed("RoiAlign", batch_indices.shape), (output_height, output_width)
    is_centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois.reshape(regions, 4, 1, 1) * spatial_scale - 0.5 * is_centred
    sides, averages = [], []
    for n, size in enumerate(fixed("RoiAlign", x.shape[2:])):
        start, length = corners[:, 1 - n], corners[:, 3 - n] - corners[:, 1 - n]
        length = length if is_centred else length.maximum(1)
        counts = length.full_like(sampling_ratio) if sampling_ratio else (length / bins[n]).ceil()
        samples = sampling_ratio or int(as_numbers(counts).max(initial=1))
        sides.append(_bin_taps(start, length, counts, (bins[n], samples), size))
        averages.append((Tensor.arange(samples) < counts).where(1 / counts, 0))
    whole = (regions, *bins, sides[0].indices.shape[2], sides[1].indices.shape[2])
    rows = _Taps(*[part[:, :, None, :, None] for part in sides[0]])
    columns = _Taps(*[part[:, None, :, None] for part in sides[1]])
    image = batch_indices._checked_index("RoiAlign", x.shape[0], negatives=False)
    axes = [
        _Taps(*[part.expand(*whole, part.shape[-1]).flatten(0, -2)[None] for part in taps])
        for taps in (_taps_at(image.float().reshape(regions, 1, 1, 1, 1), "nearest"), rows, columns)
    ]
    terms = _sample(x.transpose(0, 1)[None], axes).reshape(x.shape[1], *whole, 4)
    if mode == "max":  # Of the weighted pixels, as ONNX's own cases have it.
        return terms.max((4, 5, 6)).transpose(0, 1).cast(x.dtype)
    average = averages[0][:, None, :, :, None, None] * averages[1][:, None, :, None, :, None]
    return (terms * average).sum((4, 5, 6)).transpose(0, 1).cast(x.dtype)


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Host, *, pooled_shape: Sizes, spatial_scale: float = 1.0
) -> Tensor:
    require_rank(x, 4, 4)
    if rois.shape[1:] != (5,) or len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"cannot pool regions of shape {rois.shape} to {list(pooled_shape)}")
    corners = rois[:, 1:].astype(np.float32) * np.float32(spatial_scale)
    corners, tables, filled = np.trunc(corners + np.copysign(0.5, corners)), [], []
    for n, size in enumerate(fixed("MaxRoiPool", x.shape[2:])):
        start, stop = corners[:, 1 - n, None], corners[:, 3 - n, None] + 1
        width = np.maximum(stop - start, 1) / np.float32(pooled_shape[n])
        edges = np.arange(pooled_shape[n] + 1, dtype=np.float32) * width
        low = (np.floor(edges[:, :-1]) + start).clip(0, size).astype(np.int64)
        high = (np.ceil(edges[:, 1:]) + start).clip(0, size).astype(np.int64)
        indices = low[..., None] + np.arange((high - low).max(initial=1))
        tables.append(np.minimum(indices, high[..., None] - 1).clip(0))
        filled.append(high > low)
    image = rois[:, 0].astype(np.int64).reshape(-1, 1, 1, 1, 1)
    rows, columns = tables
    pixels = x.transpose(0, 1)[:, image, rows[:, :, None, :, None], columns[:, None, :, None]]
    is_filled = as_tensor(filled[0][:, None, :, None] & filled[1][:, None, None])
    return is_filled.where(pixels.max((4, 5)).transpose(0, 1), 0)
