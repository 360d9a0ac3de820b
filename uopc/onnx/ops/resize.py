"""Resize and Upsample: an axis at a time, by tables of indices and weights made on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from uopc.onnx.ops.shapes import along_axis, index_axis
from uopc.onnx.registry import op, unless_among
from uopc.onnx.values import Host, Ints, as_float, as_tensor
from uopc.tensor import Tensor
from uopc.tensor.arguments import axes_of, fixed


class _Scaling(NamedTuple):
    old: int
    new: int
    scale: Any  # This and the crop's ends, which are fractions, are float32 if given.
    start: Any = 0.0
    end: Any = 1.0


def _half_pixel(at: Host, axis: _Scaling) -> Any:
    return (at + 0.5) / axis.scale - 0.5


def _cropped(at: Host, axis: _Scaling) -> Any:
    last = axis.old - 1
    if axis.new == 1:
        return at + 0.5 * (axis.start + axis.end) * last
    return axis.start * last + at * (axis.end - axis.start) * last / (axis.new - 1)


# From an output index to its coordinate in the input.
_COORDINATES: dict[str, Callable[[Host, _Scaling], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda at, axis: (
        axis.old / 2 * (1 - axis.new / (axis.scale * axis.old)) + _half_pixel(at, axis)
    ),
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) if axis.new > 1 else at,
    "align_corners": lambda at, axis: at * (axis.old - 1) / max(axis.new - 1, 1),
    "asymmetric": lambda at, axis: at / axis.scale,
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
_TIE = 1e-6  # A coordinate this near to a half is a tie, but for float32's rounding.
_ROUNDINGS: dict[str, Callable[[Host], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def cubic_weight(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys's kernel, for distances up to 1 and for those from 1 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def _filter(sources: Host, cubic: float | None, stretch: float) -> tuple[Host, Host]:
    """The indices around each source coordinate and their weights, as (output, tap)."""
    reach = int(np.ceil((1 if cubic is None else 2) * stretch))
    indices = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(indices - sources[:, None]) / stretch
    if cubic is None:
        return indices, np.maximum(1 - distance, 0)
    return indices, np.select([distance <= 1, distance < 2], cubic_weight(distance, cubic))


def _take(x: Tensor, axis: int, indices: Host) -> Tensor:
    (size,) = fixed("Resize", [x.shape[axis]])
    indices, copies = indices.clip(0, size - 1).astype(np.int64), max(len(indices) // size, 1)
    if np.array_equal(indices, np.arange(size).repeat(copies)):
        return x.repeat_interleave(copies, axis)
    return index_axis(x, axis, indices)


def _along(x: Tensor, axis: int, table: Host) -> Tensor:
    return along_axis(as_tensor(table), axis, x.ndim)


def _interpolate(x: Tensor, axis: int, indices: Host, weights: Host) -> Tensor:
    weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype.name)
    if indices.shape[1] > 4:
        taps = _take(x, axis, indices.ravel()) * _along(x, axis, weights.ravel())
        return taps.unflatten(axis, indices.shape).sum(axis + 1)
    first, *rest = (
        _take(x, axis, tap) * _along(x, axis, weight)
        for tap, weight in zip(indices.T, weights.T, strict=True)
    )
    return sum(rest, first)


def _sizes_and_scales(
    olds: Sequence[int], scales: Host | None, sizes: Ints | None, policy: str
) -> tuple[Host, Host]:
    given = [np.ravel(array) for array in (scales, sizes) if array is not None and np.size(array)]
    if [len(array) for array in given] != [len(olds)]:
        raise ValueError(f"expected either scales or sizes, one for each of {len(olds)} axes")
    old, wanted = np.array(olds, np.float32), given[0].astype(np.float32)
    if not np.all(np.isfinite(wanted) & (wanted >= 0 if sizes else wanted > 0)):
        raise ValueError(f"cannot resize by {given[0].tolist()}")
    if not sizes:
        return np.floor(old * wanted), wanted
    if np.any((old == 0) & (wanted > 0)):
        raise ValueError(f"cannot resize the empty {list(olds)} to {sizes}")
    ratios = np.divide(wanted, old, np.ones_like(old), where=old > 0)
    if policy == "stretch":
        return given[0], ratios
    ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
    return np.floor(old * ratios + 0.5), ratios


@op(
    "Resize", 11,
    refuses=unless_among(
        mode=("nearest", "linear", "cubic"), coordinate_transformation_mode=_COORDINATES,
        nearest_mode=_ROUNDINGS, keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    ),
)  # fmt: skip
def resize(
    x: Tensor, roi: Host | None = None, scales: Host | None = None, sizes: Ints | None = None, *,
    mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, antialias: int = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0.0, axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    along, shape = axes_of("Resize", axes or None, x.shape), list(fixed("Resize", x.shape))
    olds, crops = [shape[n] for n in along], coordinate_transformation_mode == "tf_crop_and_resize"
    news, factors = _sizes_and_scales(olds, scales, sizes, keep_aspect_ratio_policy)
    if crops and (roi is None or roi.size != 2 * len(along)):
        raise ValueError(f"expected a start and an end in roi for each of {len(along)} axes")
    ends = roi.astype(np.float32).reshape(2, -1) if crops and roi is not None else ()
    by_axis = dict(zip(along, map(_Scaling, olds, map(int, news), factors, *ends), strict=True))
    if 0 in (shape := [by_axis[n].new if n in by_axis else old for n, old in enumerate(shape)]):
        return Tensor.zeros(shape, dtype=x.dtype)
    y = x if mode == "nearest" else as_float(x)
    outside = []
    # Axes that shrink go first, which leaves less work for the others.
    for n, axis in sorted(by_axis.items(), key=lambda item: float(item[1].scale)):
        if axis.scale == 1 and (axis.start, axis.end) == (0, 1):
            continue
        at = np.arange(axis.new, dtype=np.float32)
        sources = _COORDINATES[coordinate_transformation_mode](at, axis).astype(np.float64)
        if crops:
            outside.append(_along(y, n, (sources < 0) | (sources > axis.old - 1)))
        if mode == "nearest":
            y = _take(y, n, _ROUNDINGS[nearest_mode](sources))
            continue
        stretch = max(1 / float(axis.scale), 1) if antialias else 1
        sources = sources.clip(-1, axis.old)
        indices, weights = _filter(sources, cubic_coeff_a if mode == "cubic" else None, stretch)
        if exclude_outside:
            inside = weights * ((indices >= 0) & (indices < axis.old))
            weights = np.where(inside.any(1, keepdims=True), inside, weights)
        y = _interpolate(y, n, indices, weights)
    for flags in outside:
        y = flags.where(Tensor(extrapolation_value).cast(y.dtype), y)
    if y.dtype.is_float and x.dtype.is_int:
        y = y.round().clamp(float(x.dtype.min), float(x.dtype.max))
    return y.cast(x.dtype)


@op("Upsample", 7, refuses=unless_among(mode=("nearest", "linear")))
@op("Resize", 10, refuses=unless_among(mode=("nearest", "linear")))
def resize_by_scales(x: Tensor, scales: Host, *, mode: str = "nearest") -> Tensor:
    """In these versions "nearest" rounds down when it enlarges, and up when it shrinks."""
    for factors, rounding in (np.maximum(scales, 1), "floor"), (np.minimum(scales, 1), "ceil"):
        x = resize(
            x, None, factors, mode=mode, nearest_mode=rounding,
            coordinate_transformation_mode="asymmetric",
        )  # fmt: skip
    return x
