"""Windows that slide over the last axes of an array: the geometry of convolutions and pools."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from uopc.errors import ShapeError
from uopc.ir import dag
from uopc.ir.ops import Ops, Window
from uopc.ir.symbolic import as_dim, maximum, minimum, product
from uopc.ir.uop import Dim, Shape, UOp
from uopc.tensor.along_axis import narrow
from uopc.tensor.arguments import fixed, integer
from uopc.tensor.ops.base import T
from uopc.tensor.sizes import at_most, with_value

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]


class WindowAxis(NamedTuple):
    """Tap t of window p reads element `p * stride + t * dilation - before` of an axis of `size`."""

    size: Dim
    windows: Dim
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    may_overrun: bool = True  # If false, no tap lies past the end. Bounds cannot always show that.

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Dim:
        """From the first tap of the first window to the last tap of the last."""
        return as_dim((self.windows - 1) * self.stride + self.span)


def per_axis(op: str, name: str, given: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    items = given if isinstance(given, Sequence) else [given]
    sizes = tuple([integer(op, name, item) for item in items])
    if len(sizes) not in (1, count) or any(size < least for size in sizes):
        raise ShapeError(
            f"{op}: expected 1 or {count} sizes of {least} or more for {name}: {given}"
        )
    return sizes * count if len(sizes) == 1 else sizes


def paddings(op: str, given: Padding, count: int) -> list[tuple[int, int]]:
    """A (before, after) pair for each axis. A flat list of pairs starts from the last axis."""
    items: list[Any] = list(given) if isinstance(given, Sequence) else [given]
    if len(items) == count and all(isinstance(item, Sequence) and len(item) == 2 for item in items):
        return paddings(op, [side for pair in items[::-1] for side in pair], count)
    if isinstance(given, str) or len(items) not in (1, count, 2 * count):
        raise ShapeError(f"{op}: expected 1, {count} or {2 * count} sizes for padding: {given!r}")
    sizes = [integer(op, "padding", item) for item in items]
    if len(sizes) == 2 * count:
        return list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    return [(size, size) for size in (sizes * count)[:count]]


def window_axes(
    op: str,
    shape: Shape,
    taps: Sequence[int],
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    ceil_mode: bool = False,
) -> tuple[WindowAxis, ...]:
    """The windows that fit in the last axes of `shape`."""
    if not 0 < (count := len(taps)) <= len(shape):
        raise ShapeError(f"{op}: a window of {tuple(taps)} does not fit the shape {shape}")
    axes = []
    for size, width, step, gap, (before, after) in zip(
        shape[-count:],
        per_axis(op, "the window", taps, count),
        per_axis(op, "stride", stride, count),
        per_axis(op, "dilation", dilation, count),
        paddings(op, padding, count),
        strict=True,
    ):
        slack = before + size + after - (width - 1) * gap - 1
        windows = (slack + (step - 1) * ceil_mode) // step + 1
        if ceil_mode:  # The last one is left out if it would start in the padding.
            windows = minimum(windows, maximum(windows - 1, (before + size - 1) // step + 1))
        if not at_most(1, windows):
            raise ShapeError(
                f"{op}: a window of {tuple(taps)} with dilation {dilation} is larger than "
                f"the shape {with_value(shape)} with padding {padding}"
            )
        may_overrun = ceil_mode or after > 0
        axes.append(WindowAxis(size, maximum(windows, 0), width, step, gap, before, may_overrun))
    return tuple(axes)


def transposed_axes(
    op: str, shape: Shape, taps: Sequence[int], stride: Sizes, dilation: Sizes, padding: Padding
) -> Iterator[WindowAxis]:
    """The inverse of `window_axes`: the shortest axes with as many windows as `shape` ends in."""
    count = len(taps)
    windows, strides = shape[-count:], per_axis(op, "stride", stride, count)
    dilations = per_axis(op, "dilation", dilation, count)
    for i, (before, after) in enumerate(paddings(op, padding, count)):
        axis = WindowAxis(0, windows[i], taps[i], strides[i], dilations[i], before)
        yield axis._replace(size=as_dim(axis.reach - before - after))


def pad_or_crop(
    x: UOp, before: Sequence[int], sizes: Sequence[Dim], fill: UOp | None = None
) -> UOp:
    """The last axes of `x`, shifted by `before` and then padded or cropped to `sizes`."""
    lead = x.shape[: len(x.shape) - len(sizes)]
    if UOp in map(type, (*x.shape[len(lead) :], *sizes)):  # Which of the two it is may vary.
        return dag.pad(x, [*[0] * len(lead), *before], (*lead, *sizes), fill)
    starts, kept, gaps = [0] * len(lead), list(lead), [0] * len(lead)
    olds, news = fixed("pad", x.shape[len(lead) :]), fixed("pad", sizes)
    for old, shift, new in zip(olds, before, news, strict=True):
        starts.append(max(-shift, 0))
        gaps.append(max(shift, 0))
        if (count := min(old - starts[-1], new - gaps[-1])) <= 0:
            return dag.expand(x.const_like(0) if fill is None else fill, (*lead, *sizes))
        kept.append(count)
    return dag.pad(dag.slice_(x, starts, tuple(kept)), gaps, (*lead, *sizes), fill)


def windows_of(x: UOp, axes: Sequence[WindowAxis], fill: UOp | None = None) -> UOp:
    """The shape (..., sizes...) becomes (..., windows..., taps...)."""
    for axis, window in enumerate(axes, len(x.shape) - len(axes)):
        if isinstance(window.size, UOp) and not window.may_overrun:
            x = narrow(x, axis, 0, maximum(window.reach - window.before, 0))
    x = pad_or_crop(x, [window.before for window in axes], [window.reach for window in axes], fill)
    for axis, window in enumerate(axes, len(x.shape) - len(axes)):
        x = dag.window(x, axis, window.taps, window.stride, window.dilation)
    return x


def interleave(x: UOp, outer: int, inner: int, count: int) -> UOp:
    """Merges axis `outer + i` with axis `inner + i`, which varies faster, for `i < count`."""
    lead = min(outer, inner)
    order = [axis for i in range(count) for axis in (outer + i, inner + i)]
    merged = [product([x.shape[outer + i], x.shape[inner + i]]) for i in range(count)]
    return dag.reshape(dag.permute(x, [*range(lead), *order]), (*x.shape[:lead], *merged))


def overlap_add(x: UOp, axes: Sequence[WindowAxis]) -> UOp:
    """The transpose of `windows_of`: sums every tap into the element that it read."""
    count = len(axes)
    lead = len(x.shape) - 2 * count
    if all(window.dilation == 1 and window.taps <= window.stride for window in axes):
        x = pad_or_crop(x, [0] * count, [window.stride for window in axes])
        x = interleave(x, lead, lead + count, count)
    else:
        for axis, window in reversed(list(enumerate(axes, lead))):
            x = dag.unwindow(x, Window(axis, window.stride, window.dilation), window.reach)
            x = dag.reshape(dag.reduce(x, Ops.ADD, [len(x.shape) - 1]), x.shape[:-1])
    return pad_or_crop(x, [-window.before for window in axes], [window.size for window in axes])


def windowed(x: T, axes: Sequence[WindowAxis]) -> T:
    """`windows_of` for tensors. It and `overlap_added` are each other's gradient."""
    return x._apply(lambda x: windows_of(x, axes), lambda g, *_: [overlap_added(g, axes)])


def overlap_added(x: T, axes: Sequence[WindowAxis]) -> T:
    return x._apply(lambda x: overlap_add(x, axes), lambda g, *_: [windowed(g, axes)])
