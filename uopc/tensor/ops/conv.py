"""Convolutions.

A convolution and its two gradients are three contractions over sliding windows. The gradients of
each are the other two, so derivatives of any order need nothing more. In the contractions, arrays
have the axes (batch, group, channels in the group, spatial axes...).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from uopc.dtype import DTypeLike, to_dtype
from uopc.errors import ShapeError
from uopc.ir import dag, symbolic
from uopc.ir.uop import Shape, UOp
from uopc.tensor.arguments import fixed
from uopc.tensor.mixed_precision import narrowed
from uopc.tensor.ops.base import T, TensorBase, needs_grad, require_tensors
from uopc.tensor.ops.contraction import Labels, contraction, index_along
from uopc.tensor.ops.promotion import accumulator, common_type, sum_type
from uopc.tensor.ops.windows import (
    Padding,
    Sizes,
    WindowAxis,
    interleave,
    pad_or_crop,
    per_axis,
    transposed_axes,
    window_axes,
    windows_of,
)
from uopc.tensor.sizes import at_most, with_value

_TILE = 16  # An axis at least this long can hold a register tile.


class ConvGeometry(NamedTuple):
    groups: int
    axes: tuple[WindowAxis, ...]

    def labels(self, kind: str) -> Labels:
        return tuple([(kind, axis) for axis in range(len(self.axes))])

    def grouped(self, x: UOp, axis: int) -> UOp:
        channels = symbolic.as_dim(x.shape[axis] // self.groups)
        return dag.reshape(x, (*x.shape[:axis], self.groups, channels, *x.shape[axis + 1 :]))

    def ungrouped(self, x: UOp, axis: int) -> UOp:
        channels = symbolic.as_dim(self.groups * x.shape[axis + 1])
        return dag.reshape(x, (*x.shape[:axis], channels, *x.shape[axis + 2 :]))


def _forward(x: UOp, weight: UOp, geometry: ConvGeometry) -> UOp:
    spatial, taps = geometry.labels("spatial"), geometry.labels("tap")
    patches = windows_of(geometry.grouped(x, 1), geometry.axes)
    weight = geometry.grouped(weight, 0)
    shape = (x.shape[0], *weight.shape[:2], *[window.windows for window in geometry.axes])
    result = contraction(
        patches, ("batch", "group", "in", *spatial, *taps),
        weight, ("group", "out", "in", *taps),
        ("batch", "group", "out", *spatial), shape,
    )  # fmt: skip
    return geometry.ungrouped(result, 1)


def _weight_gradient(x: UOp, grad: UOp, geometry: ConvGeometry) -> UOp:
    spatial, taps = geometry.labels("spatial"), geometry.labels("tap")
    patches = windows_of(geometry.grouped(x, 1), geometry.axes)
    grad = geometry.grouped(grad, 1)
    shape = (*grad.shape[1:3], patches.shape[2], *[window.taps for window in geometry.axes])
    result = contraction(
        grad, ("batch", "group", "out", *spatial),
        patches, ("batch", "group", "in", *spatial, *taps),
        ("group", "out", "in", *taps), shape,
    )  # fmt: skip
    return geometry.ungrouped(result, 0)


def _undo_dilated_strides(grad: UOp, axes: Sequence[WindowAxis]) -> tuple[UOp, list[WindowAxis]]:
    """Puts zeros between the windows of each dilated axis, whose stride then becomes 1."""
    count, gaps = len(axes), [window.stride if window.dilation > 1 else 1 for window in axes]
    if max(gaps) > 1:
        grad = pad_or_crop(dag.reshape(grad, grad.shape + (1,) * count), [0] * count, gaps)
        grad = interleave(grad, 3, 3 + count, count)
    return grad, [window._replace(stride=1) if window.dilation > 1 else window for window in axes]


def _split_into_phases(weight: UOp, rounds: Sequence[int], phases: Sequence[int]) -> UOp:
    """Splits each axis of taps into (round, phase), with the rounds in reverse order."""
    pairs = list(zip(rounds, phases, strict=True))
    weight = pad_or_crop(weight, [0] * len(pairs), [length * width for length, width in pairs])
    weight = dag.reshape(weight, (*weight.shape[:3], *[size for pair in pairs for size in pair]))
    starts, steps = [0, 0, 0], [1, 1, 1]
    for length in rounds:
        starts += [length - 1, 0]
        steps += [-1 if length > 1 else 1, 1]
    return dag.slice_(weight, starts, weight.shape, steps)


def _padding_mask(
    axes: list[WindowAxis], backwards: list[WindowAxis], out: Shape, labels: Labels, shape: Shape
) -> UOp:
    """Masks out the input gradient's terms that read padding, where that saves much work.

    A register tile cannot run along a masked axis, so one is masked only if another can hold it.
    """
    batch, _, channels = map(symbolic.typical, out[:3])
    conditions = []
    for axis, (forward, window) in enumerate(zip(axes, backwards, strict=True)):
        if window.taps == 1:
            continue
        kinds = ("spatial", "tap", "phase")
        index, tap, phase = (index_along((kind, axis), labels, shape) for kind in kinds)
        is_mostly_padding = symbolic.typical(window.windows) > 1.1 * symbolic.typical(window.size)
        if is_mostly_padding and (batch >= _TILE or axis < len(backwards) - 1):
            read = index + tap * window.dilation - window.before
            conditions += [read >= 0, read < window.size]
        if forward.taps % forward.stride and channels >= _TILE:
            conditions.append((window.taps - 1 - tap) * forward.stride + phase < forward.taps)
    return functools.reduce(UOp.__and__, conditions, symbolic.TRUE)


def _input_gradient(grad: UOp, weight: UOp, geometry: ConvGeometry) -> UOp:
    """A convolution of stride 1 for each phase of the stride, so that no zeros are multiplied.

    Element `q * stride + phase` of the padded input gets tap `round * stride + phase` of window
    `q - round`.
    """
    grad, axes = _undo_dilated_strides(geometry.grouped(grad, 1), geometry.axes)
    phases = [min(window.stride, window.taps) for window in axes]
    backwards = []
    for window, size in zip(axes, grad.shape[3:], strict=True):
        first = window.before // window.stride
        last = (window.before + window.size - 1) // window.stride
        rounds = -(-window.taps // window.stride)
        before = (rounds - 1) * window.dilation - first
        count = symbolic.maximum(last - first + 1, 0)
        backwards.append(WindowAxis(size, count, rounds, 1, window.dilation, before))
    weight = _split_into_phases(geometry.grouped(weight, 0), [w.taps for w in backwards], phases)
    spatial, taps, phase = map(geometry.labels, ("spatial", "tap", "phase"))
    shape: Shape = (*grad.shape[:2], weight.shape[2], *phases, *[w.windows for w in backwards])
    split_taps = [label for pair in zip(taps, phase, strict=True) for label in pair]
    result = contraction(
        windows_of(grad, backwards), ("batch", "group", "out", *spatial, *taps),
        weight, ("group", "out", "in", *split_taps),
        ("batch", "group", "in", *phase, *spatial), shape,
        visible=functools.partial(_padding_mask, axes, backwards, shape),
    )  # fmt: skip
    count = len(axes)
    every_phase = [window.stride for window in axes] + [window.windows for window in backwards]
    result = interleave(pad_or_crop(result, [0] * 2 * count, every_phase), 3 + count, 3, count)
    result = pad_or_crop(result, [-(w.before % w.stride) for w in axes], [w.size for w in axes])
    return geometry.ungrouped(result, 1)


def _convolve(x: T, weight: T, geometry: ConvGeometry) -> T:
    def rule(grad: T, _: T, x: T, weight: T) -> list[T | None]:
        return [
            _transpose_convolve(grad, weight, geometry) if needs_grad(x) else None,
            _correlate(x, grad, geometry) if needs_grad(weight) else None,
        ]

    return x._apply(lambda x, weight: _forward(x, weight, geometry), rule, weight)


def _transpose_convolve(y: T, weight: T, geometry: ConvGeometry) -> T:
    def rule(grad: T, _: T, y: T, weight: T) -> list[T]:
        return [_convolve(grad, weight, geometry), _correlate(grad, y, geometry)]

    return y._apply(lambda y, weight: _input_gradient(y, weight, geometry), rule, weight)


def _correlate(x: T, y: T, geometry: ConvGeometry) -> T:
    def rule(grad: T, _: T, x: T, y: T) -> list[T]:
        return [_transpose_convolve(y, grad, geometry), _convolve(x, grad, geometry)]

    return x._apply(lambda x, y: _weight_gradient(x, y, geometry), rule, y)


def _check_shapes(op: str, x: T, weight: T, bias: T | None, groups: int, transposed: bool) -> None:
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


def _with_bias(
    convolve: Callable[[T, T, ConvGeometry], T],
    x: T, weight: T, bias: T | None, geometry: ConvGeometry, terms: Shape, asked: DTypeLike | None,
) -> T:  # fmt: skip
    """`convolve(x, weight) + bias`, batched or not. `terms` has the sizes that it sums over."""
    x, weight, bias = narrowed(x, weight, bias) if asked is None else (x, weight, bias)
    common = common_type([x, weight] if bias is None else [x, weight, bias])
    summed = sum_type(common, symbolic.product(terms), factors=2)
    work = accumulator(dtype := summed if asked is None else to_dtype(asked))
    batched = x.cast(work)._reshape((1, *x.shape)[-weight.ndim :])
    result = convolve(batched, weight.cast(work), geometry)
    if bias is not None:
        result = result + bias.cast(work)._reshape(bias.shape + (1,) * (result.ndim - 2))
    return (result if x.ndim == weight.ndim else result._reshape(result.shape[1:])).cast(dtype)


class ConvOps(TensorBase):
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
        _check_shapes("conv2d", self, weight, bias, groups, transposed=False)
        taps = fixed("conv2d", weight.shape[2:])
        axes = window_axes("conv2d", self.shape, taps, stride, dilation, padding)
        geometry = ConvGeometry(groups, axes)
        return _with_bias(_convolve, self, weight, bias, geometry, weight.shape[1:], dtype)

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
        _check_shapes(op, self, weight, bias, groups, transposed=True)
        taps = per_axis(op, "the window", fixed(op, weight.shape[2:]), weight.ndim - 2)
        shortest = list(transposed_axes(op, self.shape, taps, stride, dilation, padding))
        extras = per_axis(op, "output_padding", output_padding, len(taps), least=0)
        sizes = [window.size + extra for window, extra in zip(shortest, extras, strict=True)]
        if not all(at_most(1, size) for size in (*sizes, *self.shape[-len(taps) :])):
            shapes = f"input {with_value(self.shape)}, weight {weight.shape} and padding {padding}"
            raise ShapeError(f"{op}: {shapes} leave no output")
        pairs = zip(shortest, sizes, strict=True)
        axes = [window._replace(size=symbolic.maximum(size, 0)) for window, size in pairs]
        geometry, terms = ConvGeometry(groups, tuple(axes)), (weight.shape[0], *taps)
        return _with_bias(_transpose_convolve, self, weight, bias, geometry, terms, None)
