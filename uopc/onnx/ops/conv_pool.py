"""Convolutions and pools, on any number of axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from uopc.dtype import Number, dtypes
from uopc.ir.symbolic import as_dim, maximum, product
from uopc.ir.uop import is_fixed
from uopc.onnx.registry import family, op, unless_among
from uopc.onnx.values import Ints, require_rank, require_shape
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed
from uopc.tensor.ops.windows import overlap_added, window_axes, windowed

Sizes = Sequence[int]
_refuses_modes = unless_among(
    auto_pad=("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), storage_order=(0, 1)
)


def _refuses_padding(attributes: Mapping[str, Any]) -> str | None:
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" and any(attributes.get("pads", ())):
        return "pads and auto_pad cannot both be given"
    return _refuses_modes(attributes)


class WindowGeometry(NamedTuple):
    """Per spatial axis. The fields are in the order of the arguments of Tensor's pools."""

    taps: Sizes  # The kernel's shape.
    strides: Sizes
    dilations: Sizes
    pads: list[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * d + 1 for n, d in zip(self.taps, self.dilations, strict=True)]


def _per_axis(name: str, given: Sizes, count: int, default: int) -> Sizes:
    if given and (len(given) != count or min(given) < default):
        raise ValueError(f"expected {count} {name} of {default} or more, got {list(given)}")
    return given or [default] * count


def _split_padding(total: Any, auto_pad: str) -> tuple[Any, Any]:
    less, more = as_dim(total // 2), as_dim(total - total // 2)
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def geometry(
    sizes: Sequence[Any], taps: Sizes, *, strides: Sizes = (), dilations: Sizes = (),
    pads: Sizes = (), auto_pad: str = "NOTSET",
) -> WindowGeometry:  # fmt: skip
    """Validates ONNX's attributes for spatial axes of `sizes`, and fills in the defaults."""
    if not (count := len(taps)) or count != len(sizes):
        raise ValueError(f"a window of {list(taps)} does not fit axes of the sizes {list(sizes)}")
    pads = _per_axis("pads", pads, 2 * count, 0)
    found = WindowGeometry(
        taps, _per_axis("strides", strides, count, 1), _per_axis("dilations", dilations, count, 1),
        list(zip(pads[:count], pads[count:], strict=True)),
    )  # fmt: skip
    if not auto_pad.startswith("SAME"):
        return found
    axes = zip(sizes, found.strides, found.spans, strict=True)
    totals = [maximum(span - 1 - (n - 1) % step, 0) for n, step, span in axes]
    return found._replace(pads=[_split_padding(total, auto_pad) for total in totals])


def _with_fixed_pads(x: Tensor, win: WindowGeometry, fill: Number) -> tuple[Tensor, WindowGeometry]:
    """Pads `x` beforehand, if a stride makes its padding depend on a symbolic size."""
    if all(map(is_fixed, win.pads)):
        return x, win
    return x.pad([None, None, *win.pads], value=fill), win._replace(pads=[(0, 0)] * len(win.pads))


def taps_of(weight: Tensor, kernel_shape: Sizes) -> Sizes:
    taps = fixed("the weight", weight.shape[2:])
    if kernel_shape and tuple(kernel_shape) != taps:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, but the weight is {weight.shape}")
    return taps


window_op = functools.partial(op, symbolic=True, refuses=_refuses_padding, forwards_to=[geometry])


@window_op("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1,
    kernel_shape: Sizes = (), **window: Any,
) -> Tensor:  # fmt: skip
    x, win = _with_fixed_pads(x, geometry(x.shape[2:], taps_of(weight, kernel_shape), **window), 0)
    return x.conv2d(weight, bias, group, win.strides, win.dilations, win.pads)


@window_op("ConvTranspose")
def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1,
    kernel_shape: Sizes = (), auto_pad: str = "NOTSET", output_padding: Sizes = (),
    output_shape: Sizes = (), **window: Any,
) -> Tensor:  # fmt: skip
    sizes = x.shape[2:]
    win = geometry(sizes, taps_of(weight, kernel_shape), **window)
    extras, sides = _per_axis("output_padding", output_padding, len(sizes), 0), win.pads
    axes = list(zip(sizes, win.strides, win.spans, extras, strict=True))
    full = [(size - 1) * stride + span + extra for size, stride, span, extra in axes]
    if len(output_shape) == x.ndim:  # Some exporters include the batch and the channels.
        output_shape = output_shape[2:]
    if output_shape or auto_pad.startswith("SAME"):
        same = [size * stride for size, stride, _, _ in axes]
        wanted = output_shape and _per_axis("sizes in output_shape", output_shape, len(sizes), 1)
        pairs = zip(full, wanted or same, strict=True)
        totals = fixed("ConvTranspose", [as_dim(size - kept) for size, kept in pairs])
        sides = [_split_padding(total, auto_pad) if total > 0 else (0, total) for total in totals]
    return x.conv_transpose2d(weight, bias, group, win.strides, win.dilations, sides, extras)


@window_op("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Sizes, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    win = geometry(x.shape[2:], kernel_shape, **window)
    return x.avg_pool2d(*win, bool(ceil_mode), bool(count_include_pad))


@window_op("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Sizes, ceil_mode: int = 0, storage_order: int = 0,
    output_count: int = 1, **window: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    win = geometry(x.shape[2:], kernel_shape, **window)
    if output_count == 1:
        x, win = _with_fixed_pads(x, win, x.dtype.min)
        return (x.max_pool2d(*win, bool(ceil_mode)),)
    y, indices = x.max_pool2d(*win, bool(ceil_mode), return_indices=True)
    sizes, indices = x.shape[2:], indices.long()
    if storage_order:
        by_rows, indices = indices, indices.zeros_like()
        for size in reversed(sizes):
            indices, by_rows = indices * size + by_rows % size, by_rows // size
    planes = y._positions(0).long() * x.shape[1] + y._positions(1)
    return y, planes * product(sizes) + indices


def _norm(x: Tensor, p: float, count: int, keepdim: bool) -> Tensor:
    """The p-norm over the last `count` axes."""
    return x.abs().pow(p).sum(tuple(range(-count, 0)), keepdim).pow(1 / p).cast(x.dtype)


@window_op("LpPool")
def lp_pool(
    x: Tensor, *, kernel_shape: Sizes, ceil_mode: int = 0, p: float = 2, **window: Any
) -> Tensor:
    win = geometry(x.shape[2:], kernel_shape, **window)
    windows = windowed(x, window_axes("LpPool", x.shape, *win, bool(ceil_mode)))
    return _norm(windows, p, len(kernel_shape), keepdim=False)


@family({"GlobalAveragePool": Tensor.mean, "GlobalMaxPool": Tensor.max})
def global_pool(reduce: Callable[..., Tensor], x: Tensor) -> Tensor:
    return reduce(x, tuple(range(2, x.ndim)), True)


@op("GlobalLpPool", symbolic=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _norm(x, p, x.ndim - 2, keepdim=True)


@op("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Ints | None = None, *,
    kernel_shape: Sizes, strides: Sizes = (), pads: Sizes = (),
) -> Tensor:  # fmt: skip
    require_shape("indices", indices, *x.shape)
    shape = fixed("MaxUnpool", x.shape)
    win = geometry(shape[2:], kernel_shape, strides=strides, pads=pads)
    axes = zip(shape[2:], win.strides, win.taps, win.pads, strict=True)
    sizes = [(size - 1) * stride + taps - sum(sides) for size, stride, taps, sides in axes]
    full = output_shape or [*shape[:2], *sizes]
    zeros = Tensor.zeros(math.prod(full), dtype=x.dtype)
    return zeros.scatter(0, indices.flatten(), x.flatten()).reshape(full)


@op("Col2Im")
def col2im(
    x: Tensor, image_shape: Ints, block_shape: Ints, *,
    strides: Sizes = (), dilations: Sizes = (), pads: Sizes = (),
) -> Tensor:  # fmt: skip
    require_rank(x, 3, 3)
    win = geometry(image_shape, block_shape, strides=strides, dilations=dilations, pads=pads)
    axes, count = window_axes("Col2Im", tuple(image_shape), *win), len(image_shape)
    terms = (x.int() if x.dtype is dtypes.bool else x).unflatten(1, (-1, *block_shape))
    terms = terms.unflatten(-1, [axis.windows for axis in axes])
    order = [0, 1, *range(2 + count, 2 + 2 * count), *range(2, 2 + count)]
    return overlap_added(terms.permute(order), axes).cast(x.dtype)
