"""Finds a convolution, or the gradient of its weight, in a sum of products over windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.contraction import Contraction, with_factor
from uopc.ir.ops import MOVEMENT, Ops
from uopc.ir.panels import unbroadcast
from uopc.ir.uop import UOp


class Slide(NamedTuple):
    """One axis of the image, and the two axes of the terms that run along it."""

    image_axis: int
    position: int
    tap: int
    is_dense: bool  # Whether both the stride and the dilation are 1.


class Convolution(NamedTuple):
    """Each role has some axes of the terms. For a weight's gradient, the sum is over the batch."""

    reduction: UOp
    side: int  # Of the factor that has the windows.
    image: UOp  # What they slide over, with its padding.
    steps: list[UOp]  # From there to the factor.
    image_axes: dict[int, int]  # By the axes of the terms, taps aside.
    slides: list[Slide]
    groups: list[int]
    batch: list[int]
    channels: list[int]
    outputs: list[int]
    is_weight_gradient: bool

    @property
    def terms(self) -> UOp:
        return self.reduction.source

    @property
    def other(self) -> UOp:
        """The weight, or else the gradient of the result, with size 1 where it does not vary."""
        return unbroadcast(self.terms.src[1 - self.side])

    def count(self, axes: Sequence[int]) -> int:
        return sym.elements(tuple([self.terms.shape[axis] for axis in axes]))

    def channels_last(self) -> UOp:
        """The image as (groups, batch, sizes..., channels)."""
        sizes = [[slide.position] for slide in self.slides]
        roles = self.groups, self.batch, *sizes, self.channels
        return arranged(self.image, [[self.image_axes[axis] for axis in role] for role in roles])

    def with_factor(self, factor: UOp) -> UOp:
        """The same reduction, with another form of the windows."""
        return with_factor(self.reduction, self.side, factor)


def arranged(x: UOp, roles: Sequence[Sequence[int]]) -> UOp:
    """Merges each role's axes into one. Those in no role have size 1."""
    listed = [axis for role in roles for axis in role]
    rest = [axis for axis in range(len(x.shape)) if axis not in listed]
    shape = tuple([sym.product([x.shape[axis] for axis in role]) for role in roles])
    return dag.reshape(dag.permute(x, [*listed, *rest]), shape)


def convolution_in(reduction: UOp, matmul: Contraction[int]) -> Convolution | None:
    terms = reduction.source
    sides = [side for side, factor in enumerate(matmul.factors) if factor.is_windowed]
    if terms.op is not Ops.MUL or len(sides) != 1:
        return None
    (side,), (_, steps) = sides, dag.peel(terms.src[sides[0]], MOVEMENT)
    first = next((n for n, step in enumerate(steps) if step.op is Ops.WINDOW), None)
    if first is None or (traced := _trace_axes(steps[first:])) is None:
        return None
    image_axes, taps = traced
    other = unbroadcast(terms.src[1 - side])
    varying = {axis for axis, size in enumerate(other.shape) if size != 1}
    positions = {axis: position for position, axis in image_axes.items()}
    if not taps or any(window.arg.axis not in positions for window in taps.values()):
        return None
    slides = sorted(
        Slide(axis, positions[axis], tap, step == dilation == 1)
        for tap, (axis, step, dilation) in ((tap, window.arg) for tap, window in taps.items())
    )
    sliding = {x.position for x in slides}
    is_gradient = slides[0].position in matmul.summed
    inner, outer = (sliding, set(taps)) if is_gradient else (set(taps), sliding)
    if len(sliding) < len(slides) or not inner <= matmul.summed & varying:
        return None
    plain = image_axes.keys() - sliding
    if not outer.isdisjoint(matmul.summed | varying) or matmul.summed - inner - (plain & varying):
        return None
    summed, free = sorted(plain & matmul.summed), sorted(plain - varying)
    batch, channels = (summed, free) if is_gradient else (free, summed)
    groups, outputs = sorted(plain & varying - matmul.summed), sorted(varying - plain - inner)
    return Convolution(
        reduction, side, steps[first].source, steps[first:], image_axes, slides, groups, batch,
        channels, outputs, is_gradient,
    )  # fmt: skip


def _trace_axes(steps: Sequence[UOp]) -> tuple[dict[int, int], dict[int, UOp]] | None:
    """For the axes after these movements, the image's axis or the WINDOW that each comes from."""
    origins: list[int | UOp | None] = list(range(len(steps[0].source.shape)))
    for step in steps:
        before = step.source.shape
        origins = [None if size == 1 else x for x, size in zip(origins, before, strict=True)]
        if step.op is Ops.WINDOW:
            is_moved = origins[step.arg.axis] not in (step.arg.axis, None)
            if is_moved or (step.shape[-1] == 1 and step.arg.step != 1):
                return None
            origins.append(step)
        elif step.op is Ops.PERMUTE:
            origins = [origins[axis] for axis in step.arg.order]
        elif step.op is Ops.RESHAPE and _without_ones(before) == _without_ones(step.shape):
            kept = iter([x for x, size in zip(origins, before, strict=True) if size != 1])
            origins = [None if size == 1 else next(kept) for size in step.shape]
        elif step.op is not Ops.EXPAND:
            return None
    axes = [(n, x) for n, x in enumerate(origins) if steps[-1].shape[n] != 1]
    return {n: x for n, x in axes if isinstance(x, int)}, {
        n: x for n, x in axes if isinstance(x, UOp)
    }


def _without_ones(shape: Sequence[object]) -> list[object]:
    return [size for size in shape if size != 1]
