"""Windows that slide over the last axes of an array: the geometry of convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from uopc.errors import ShapeError
from uopc.ir import graph
from uopc.ir.ops import Ops, Window
from uopc.ir.uop import Shape, UOp
from uopc.tensor.arguments import fixed, integer

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]


class Sweep(NamedTuple):
    """Tap t of window p reads element `p * step + t * dilation - before` of an axis of `size`."""

    size: int
    windows: int
    taps: int
    step: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """From the first tap of the first window to the last tap of the last."""
        return (self.windows - 1) * self.step + self.span


def per_axis(op: str, name: str, given: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    sizes = tuple(
        [integer(op, name, n) for n in (given if isinstance(given, Sequence) else [given])]
    )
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


def sweeps_over(
    op: str,
    shape: Shape,
    taps: Sequence[int],
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    ceil_mode: bool = False,
) -> tuple[Sweep, ...]:
    """The windows that fit in the last axes of `shape`."""
    if not 0 < (count := len(taps)) <= len(shape):
        raise ShapeError(f"{op}: a window of {tuple(taps)} does not fit the shape {shape}")
    sweeps = []
    for size, width, step, gap, (before, after) in zip(
        fixed(op, shape[-count:]),
        per_axis(op, "the window", taps, count),
        per_axis(op, "stride", stride, count),
        per_axis(op, "dilation", dilation, count),
        paddings(op, padding, count),
        strict=True,
    ):
        slack = before + size + after - (width - 1) * gap - 1
        windows = (slack + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (windows - 1) * step >= before + size:
            windows -= 1  # It would start in the padding.
        if windows < 1:
            raise ShapeError(
                f"{op}: a window of {tuple(taps)} with dilation {dilation} is larger than "
                f"the shape {shape} with padding {padding}"
            )
        sweeps.append(Sweep(size, windows, width, step, gap, before))
    return tuple(sweeps)


def framed(x: UOp, before: Sequence[int], sizes: Sequence[int], fill: UOp | None = None) -> UOp:
    """The last axes of `x`, moved on by `before` and then padded or cut to `sizes`."""
    lead = x.shape[: len(x.shape) - len(sizes)]
    starts, kept, gaps = [0] * len(lead), list(lead), [0] * len(lead)
    for old, shift, new in zip(fixed("pad", x.shape[len(lead) :]), before, sizes, strict=True):
        starts.append(max(-shift, 0))
        gaps.append(max(shift, 0))
        if (count := min(old - starts[-1], new - gaps[-1])) <= 0:
            return graph.expand(x.const_like(0) if fill is None else fill, (*lead, *sizes))
        kept.append(count)
    return graph.pad(graph.slice_(x, starts, tuple(kept)), gaps, (*lead, *sizes), fill)


def windows_of(x: UOp, sweeps: Sequence[Sweep], fill: UOp | None = None) -> UOp:
    """The shape (..., sizes...) becomes (..., windows..., taps...)."""
    x = framed(x, [sweep.before for sweep in sweeps], [sweep.reach for sweep in sweeps], fill)
    for axis, sweep in enumerate(sweeps, len(x.shape) - len(sweeps)):
        x = graph.window(x, axis, sweep.taps, sweep.step, sweep.dilation)
    return x


def interleave(x: UOp, outer: int, inner: int, count: int) -> UOp:
    """Merges each of `count` axes from `outer` on with its partner from `inner` on."""
    lead = min(outer, inner)
    order = [axis for i in range(count) for axis in (outer + i, inner + i)]
    sizes = fixed("interleave", x.shape[lead:])
    merged = [sizes[outer - lead + i] * sizes[inner - lead + i] for i in range(count)]
    return graph.reshape(graph.permute(x, [*range(lead), *order]), (*x.shape[:lead], *merged))


def overlap_add(x: UOp, sweeps: Sequence[Sweep]) -> UOp:
    """The transpose of `windows_of`: sums every tap into the place that it came from."""
    count = len(sweeps)
    lead = len(x.shape) - 2 * count
    if all(sweep.dilation == 1 and sweep.taps <= sweep.step for sweep in sweeps):
        x = framed(x, [0] * count, [sweep.step for sweep in sweeps])
        x = interleave(x, lead, lead + count, count)
    else:
        for axis, sweep in reversed(list(enumerate(sweeps, lead))):
            x = graph.unwindow(x, Window(axis, sweep.step, sweep.dilation), sweep.reach)
            x = graph.reshape(graph.reduce(x, Ops.ADD, [len(x.shape) - 1]), x.shape[:-1])
    return framed(x, [-sweep.before for sweep in sweeps], [sweep.size for sweep in sweeps])
