"""Convolutions. One and its two gradients are three products, each the gradient of the others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from uopc.dtype import DType, DTypeLike
from uopc.errors import ShapeError
from uopc.ir import graph, symbolic
from uopc.ir.uop import Shape, UOp, upper
from uopc.tensor.arguments import fixed
from uopc.tensor.contraction import (
    Labels,
    T,
    accumulator,
    has_history,
    position,
    product,
    require_tensors,
    result_type,
)
from uopc.tensor.products import Products
from uopc.tensor.sweep import (
    Padding,
    Sizes,
    Sweep,
    framed,
    interleave,
    paddings,
    per_axis,
    sweeps_over,
    windows_of,
)

_TILE = 16


class Geometry(NamedTuple):
    groups: int
    sweeps: tuple[Sweep, ...]

    def labels(self, kind: str) -> Labels:
        return tuple([(kind, axis) for axis in range(len(self.sweeps))])

    def grouped(self, x: UOp, axis: int) -> UOp:
        channels = upper(x.shape[axis]) // self.groups
        return graph.reshape(x, (*x.shape[:axis], self.groups, channels, *x.shape[axis + 1 :]))

    def ungrouped(self, x: UOp, axis: int) -> UOp:
        channels = self.groups * upper(x.shape[axis + 1])
        return graph.reshape(x, (*x.shape[:axis], channels, *x.shape[axis + 2 :]))


def _forward(x: UOp, weight: UOp, geometry: Geometry) -> UOp:
    places, taps = geometry.labels("place"), geometry.labels("tap")
    patches = windows_of(geometry.grouped(x, 1), geometry.sweeps)
    weight = geometry.grouped(weight, 0)
    shape = (x.shape[0], *weight.shape[:2], *[sweep.windows for sweep in geometry.sweeps])
    result = product(
        patches, ("batch", "group", "in", *places, *taps),
        weight, ("group", "out", "in", *taps),
        ("batch", "group", "out", *places), shape,
    )  # fmt: skip
    return geometry.ungrouped(result, 1)


def _weight_gradient(x: UOp, grad: UOp, geometry: Geometry) -> UOp:
    places, taps = geometry.labels("place"), geometry.labels("tap")
    patches = windows_of(geometry.grouped(x, 1), geometry.sweeps)
    grad = geometry.grouped(grad, 1)
    shape = (*grad.shape[1:3], patches.shape[2], *[sweep.taps for sweep in geometry.sweeps])
    result = product(
        grad, ("batch", "group", "out", *places),
        patches, ("batch", "group", "in", *places, *taps),
        ("group", "out", "in", *taps), shape,
    )  # fmt: skip
    return geometry.ungrouped(result, 0)


def _spread(grad: UOp, sweeps: Sequence[Sweep]) -> tuple[UOp, list[Sweep]]:
    """Puts zeros between the windows of each dilated axis, whose stride then becomes 1."""
    count, gaps = len(sweeps), [sweep.step if sweep.dilation > 1 else 1 for sweep in sweeps]
    if max(gaps) > 1:
        grad = framed(graph.reshape(grad, grad.shape + (1,) * count), [0] * count, gaps)
        grad = interleave(grad, 3, 3 + count, count)
    return grad, [sweep._replace(step=1) if sweep.dilation > 1 else sweep for sweep in sweeps]


def _phased(weight: UOp, rounds: Sequence[int], phases: Sequence[int]) -> UOp:
    """Splits each axis of taps into (round, phase), with the rounds in reverse order."""
    pairs = list(zip(rounds, phases, strict=True))
    weight = framed(weight, [0] * len(pairs), [length * width for length, width in pairs])
    weight = graph.reshape(weight, (*weight.shape[:3], *[size for pair in pairs for size in pair]))
    starts, steps = [0, 0, 0], [1, 1, 1]
    for length in rounds:
        starts += [length - 1, 0]
        steps += [-1 if length > 1 else 1, 1]
    return graph.slice_(weight, starts, weight.shape, steps)


def _off_the_padding(
    geometry: Geometry, forwards: Sequence[Sweep], backwards: Sequence[Sweep], shape: Shape
) -> Callable[[Labels, Shape], UOp]:
    """A mask of the input gradient's terms that are not of padding, where that saves much.

    A register tile cannot run along a masked axis, so one is masked only if another can serve.
    """
    batch, _, channels = map(upper, shape[:3])

    def visible(labels: Labels, shape: Shape) -> UOp:
        conditions = []
        for axis, (forward, sweep) in enumerate(zip(forwards, backwards, strict=True)):
            place, tap, phase = (
                position(geometry.labels(kind)[axis], labels, shape)
                for kind in ("place", "tap", "phase")
            )
            if sweep.taps == 1:
                continue
            if sweep.windows > 1.1 * sweep.size and (batch >= _TILE or axis < len(forwards) - 1):
                read = place + tap * sweep.dilation - sweep.before
                conditions += [read >= 0, read < sweep.size]
            if forward.taps % forward.step and channels >= _TILE:
                conditions.append((sweep.taps - 1 - tap) * forward.step + phase < forward.taps)
        return functools.reduce(UOp.__and__, conditions, symbolic.TRUE)

    return visible


def _input_gradient(grad: UOp, weight: UOp, geometry: Geometry) -> UOp:
    """A convolution of stride 1 for each phase of the stride, so that no product is of a gap.

    Element `q * step + phase` of the padded input gets tap `round * step + phase` of window
    `q - round`.
    """
    grad, sweeps = _spread(geometry.grouped(grad, 1), geometry.sweeps)
    phases = [min(sweep.step, sweep.taps) for sweep in sweeps]
    backwards = []
    for sweep, size in zip(sweeps, grad.shape[3:], strict=True):
        first, last = sweep.before // sweep.step, (sweep.before + sweep.size - 1) // sweep.step
        rounds = -(-sweep.taps // sweep.step)
        before = (rounds - 1) * sweep.dilation - first
        backwards.append(Sweep(upper(size), last - first + 1, rounds, 1, sweep.dilation, before))
    weight = _phased(geometry.grouped(weight, 0), [sweep.taps for sweep in backwards], phases)
    places, taps, phase = map(geometry.labels, ("place", "tap", "phase"))
    shape: Shape = (*grad.shape[:2], weight.shape[2], *phases, *[s.windows for s in backwards])
    split_taps = [label for pair in zip(taps, phase, strict=True) for label in pair]
    result = product(
        windows_of(grad, backwards), ("batch", "group", "out", *places, *taps),
        weight, ("group", "out", "in", *split_taps),
        ("batch", "group", "in", *phase, *places), shape,
        visible=_off_the_padding(geometry, sweeps, backwards, shape),
    )  # fmt: skip
    count = len(sweeps)
    every_phase = [sweep.step for sweep in sweeps] + [sweep.windows for sweep in backwards]
    result = interleave(framed(result, [0] * 2 * count, every_phase), 3 + count, 3, count)
    result = framed(result, [-(s.before % s.step) for s in sweeps], [s.size for s in sweeps])
    return geometry.ungrouped(result, 1)


def convolve(x: T, weight: T, geometry: Geometry) -> T:
    def rule(grad: T, _: T, x: T, weight: T) -> list[T | None]:
        return [
            transpose_convolve(grad, weight, geometry) if has_history(x) else None,
            correlate(x, grad, geometry) if has_history(weight) else None,
        ]

    return x._apply(lambda x, weight: _forward(x, weight, geometry), rule, weight)


def transpose_convolve(y: T, weight: T, geometry: Geometry) -> T:
    def rule(grad: T, _: T, y: T, weight: T) -> list[T]:
        return [convolve(grad, weight, geometry), correlate(grad, y, geometry)]

    return y._apply(lambda y, weight: _input_gradient(y, weight, geometry), rule, weight)


def correlate(x: T, y: T, geometry: Geometry) -> T:
    def rule(grad: T, _: T, x: T, y: T) -> list[T]:
        return [transpose_convolve(y, grad, geometry), convolve(x, grad, geometry)]

    return x._apply(lambda x, y: _weight_gradient(x, y, geometry), rule, y)


def _check(op: str, x: T, weight: T, bias: T | None, groups: int, transposed: bool) -> None:
    require_tensors(op, weight=weight)
    if bias is not None:
        require_tensors(op, bias=bias)
    shapes = f"{op}: input {x.shape}, weight {weight.shape}, groups={groups}"
    if weight.ndim < 3 or x.ndim not in (weight.ndim, weight.ndim - 1):
        raise ShapeError(
            f"{shapes}: expected ([batch,] channels, sizes...) and a tap axis per size"
        )
    whole, each = fixed(op, weight.shape)[:2]
    if groups < 1 or whole % groups:
        raise ShapeError(f"{shapes}: the groups must divide the weight's first size")
    taken, given = (whole, each * groups) if transposed else (each * groups, whole)
    if (channels := x.shape[1 - weight.ndim]) != taken:
        raise ShapeError(f"{shapes}: expected {taken} input channels, got {channels}")
    if bias is not None and bias.shape != (given,):
        raise ShapeError(f"{shapes}: expected a bias of shape {(given,)}, got {bias.shape}")


def _finish(result: T, bias: T | None, batched: bool, dtype: DType) -> T:
    if bias is not None:
        result = result + bias.cast(result.dtype)._reshape(bias.shape + (1,) * (result.ndim - 2))
    return (result if batched else result._reshape(result.shape[1:])).cast(dtype)


class Convolution(Products):
    __slots__ = ()

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Padding = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Convolves (batch, in, sizes...) with (out, in / groups, taps...), on any number of axes.

        `padding` is one size, one for each axis, or (left, right, top, bottom, ...). It may be
        negative.
        """
        _check("conv2d", self, weight, bias, groups, transposed=False)
        taps = fixed("conv2d", weight.shape[2:])
        sweeps = sweeps_over("conv2d", self.shape, taps, stride, dilation, padding)
        operands = [self, weight] if bias is None else [self, weight, bias]
        work = accumulator(result := result_type(operands, dtype, widen=True))
        x = self.cast(work)._reshape((1, *self.shape)[-weight.ndim :])
        convolved = convolve(x, weight.cast(work), Geometry(groups, sweeps))
        return _finish(convolved, bias, self.ndim == weight.ndim, result)

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
    ) -> Self:
        """The transpose of `conv2d`, with a weight of shape (in, out / groups, taps...)."""
        op = "conv_transpose2d"
        _check(op, self, weight, bias, groups, transposed=True)
        count, sweeps = weight.ndim - 2, []
        for windows, taps, step, gap, (before, after), extra in zip(
            fixed(op, self.shape[-count:]),
            per_axis(op, "the window", fixed(op, weight.shape[2:]), count),
            per_axis(op, "stride", stride, count),
            per_axis(op, "dilation", dilation, count),
            paddings(op, padding, count),
            per_axis(op, "output_padding", output_padding, count, least=0),
            strict=True,
        ):
            sweep = Sweep(0, windows, taps, step, gap, before)
            if (size := sweep.reach - before - after + extra) < 1 or windows < 1:
                raise ShapeError(
                    f"{op}: input {self.shape}, weight {weight.shape} and padding {padding} "
                    "leave no output"
                )
            sweeps.append(sweep._replace(size=size))
        operands = [self, weight] if bias is None else [self, weight, bias]
        work = accumulator(result := result_type(operands, None, widen=True))
        y = self.cast(work)._reshape((1, *self.shape)[-weight.ndim :])
        spread = transpose_convolve(y, weight.cast(work), Geometry(groups, tuple(sweeps)))
        return _finish(spread, bias, self.ndim == weight.ndim, result)
