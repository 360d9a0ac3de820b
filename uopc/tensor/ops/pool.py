"""Pooling and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self, overload

from uopc.dtype import DType, dtypes
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.symbolic import maximum, product
from uopc.ir.uop import Dim, UOp, const
from uopc.tensor.along_axis import position_type, positions
from uopc.tensor.arguments import dim_of, one_of
from uopc.tensor.ops.base import TensorBase, require_tensors
from uopc.tensor.ops.promotion import accumulator, float_type
from uopc.tensor.ops.windows import (
    Padding,
    Sizes,
    WindowAxis,
    overlap_added,
    paddings,
    transposed_axes,
    window_axes,
    windowed,
    windows_of,
)
from uopc.tensor.sizes import at_most

_LINEAR_MODES = ("linear", "bilinear", "trilinear")


def _taps_and_stride(kernel_size: Sizes, stride: Sizes | None) -> tuple[Sequence[int], Sizes]:
    taps = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size, kernel_size)
    return taps, taps if stride is None else stride


def _over_taps(windows: UOp, op: Ops, count: int) -> UOp:
    return dag.reduce(windows, op, range(len(windows.shape) - count, len(windows.shape)))


def _windows_for_max(x: UOp, axes: Sequence[WindowAxis]) -> UOp:
    return windows_of(x, axes, dag.identity(Ops.MAX, x.dtype))


def _first_maxima(x: UOp, axes: Sequence[WindowAxis]) -> tuple[UOp, UOp]:
    """The index of each tap, and of each window's first maximum, in the flattened pooled axes."""
    windows = _windows_for_max(x, axes)
    maxima = _over_taps(windows, Ops.MAX, len(axes))
    sizes = tuple([axis.size for axis in axes])
    dtype = position_type(product(sizes) + 1)
    nowhere = const(dtype.max, dtype)
    indices = dag.reshape(dag.iota(product(sizes)), sizes).cast(dtype)
    indices = dag.expand(windows_of(indices, axes, nowhere), windows.shape)
    is_maximum = windows.eq(dag.expand(maxima, windows.shape)) | windows.ne(windows)
    return indices, _over_taps(is_maximum.where(indices, nowhere), Ops.MIN, len(axes))


def _tap_counts(axis: WindowAxis, counted_padding: Sequence[int]) -> list[int] | UOp:
    """For each window, the number of its taps that an average divides by."""
    before, after = counted_padding
    if isinstance(axis.windows, int) and isinstance(axis.size, int):
        starts = [window * axis.stride - axis.before for window in range(axis.windows)]
        taps = range(0, axis.span, axis.dilation)
        return [sum(-before <= at + tap < axis.size + after for tap in taps) for at in starts]
    window, tap = (positions((axis.windows, axis.taps), each) for each in (0, 1))
    index = window * axis.stride + tap * axis.dilation - axis.before
    is_counted = (index >= -before) & (index < axis.size + after)
    return dag.reduce(is_counted.cast(dtypes.int32), Ops.ADD, [1])


class PoolOps(TensorBase):
    def avg_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Self:
        """The mean of each window over the last axes: two, or as many as `kernel_size` has."""
        taps, stride = _taps_and_stride(kernel_size, stride)
        axes = window_axes("avg_pool2d", self.shape, taps, stride, dilation, padding, ceil_mode)
        dtype, count = float_type(self.dtype), len(axes)
        sums = windowed(self.cast(accumulator(dtype)), axes).sum(tuple(range(-count, 0)))
        divisor: Self | int = 1
        for axis, sides in enumerate(paddings("avg_pool2d", padding, count), -count):
            counted = sides if count_include_pad else tuple([min(side, 0) for side in sides])
            if counted == sides and not ceil_mode:
                divisor = divisor * axes[axis].taps
                continue
            counts = _tap_counts(axes[axis], counted)
            shape = (axes[axis].windows, *[1] * (-axis - 1))
            if isinstance(counts, UOp):
                divisor = self._wrap(counts).reshape(shape) * divisor
            elif len(set(counts)) == 1:
                divisor = divisor * counts[0]
            else:
                divisor = self._as_tensor("avg_pool2d", counts).reshape(shape) * divisor
        return (sums / divisor).cast(dtype)

    @overload
    def max_pool2d(
        self,
        kernel_size: Sizes = ...,
        stride: Sizes | None = ...,
        dilation: Sizes = ...,
        padding: Padding = ...,
        ceil_mode: bool = ...,
        return_indices: Literal[False] = ...,
    ) -> Self: ...
    @overload
    def max_pool2d(
        self,
        kernel_size: Sizes = ...,
        stride: Sizes | None = ...,
        dilation: Sizes = ...,
        padding: Padding = ...,
        ceil_mode: bool = ...,
        *,
        return_indices: Literal[True],
    ) -> tuple[Self, Self]: ...
    def max_pool2d(
        self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Padding = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Self | tuple[Self, Self]:
        """The maximum of each window over the last axes: two, or as many as `kernel_size` has.

        The indices are into those axes, flattened. Of equal maxima the first is chosen, and it
        alone gets the gradient.
        """
        taps, stride = _taps_and_stride(kernel_size, stride)
        axes = window_axes("max_pool2d", self.shape, taps, stride, dilation, padding, ceil_mode)
        shape = (*self.shape[: -len(axes)], *[axis.windows for axis in axes])

        def rule(grad: Self, _: Self, x: Self) -> list[Self]:
            indices, first = _first_maxima(x.uop, axes)
            chosen = grad._wrap(indices.eq(dag.expand(first, indices.shape)))
            by_tap = chosen.where(grad._reshape(first.shape), 0)
            return [overlap_added(by_tap.cast(accumulator(x.dtype)), axes).cast(x.dtype)]

        def maxima(x: UOp) -> UOp:
            return dag.reshape(_over_taps(_windows_for_max(x, axes), Ops.MAX, len(axes)), shape)

        def indices(x: UOp) -> UOp:
            _, first = _first_maxima(x, axes)
            return dag.reshape(first, shape)

        x = self.cast(dtypes.uint8) if self.dtype is dtypes.bool else self
        result = x._apply(maxima, rule).cast(self.dtype)
        return (result, x._apply(indices, None)) if return_indices else result

    def max_unpool2d(
        self,
        indices: Self,
        kernel_size: Sizes = (2, 2),
        stride: Sizes | None = None,
        dilation: Sizes = 1,
        padding: Padding = 0,
        output_size: Sequence[Dim] | None = None,
    ) -> Self:
        """Puts each element back at the index that `max_pool2d` gave for it, among zeros."""
        op, (taps, stride) = "max_unpool2d", _taps_and_stride(kernel_size, stride)
        require_tensors(op, indices=indices)
        if indices.shape != self.shape or not 0 < (count := len(taps)) <= self.ndim:
            raise ShapeError(
                f"{op}: expected one shape with {len(taps)} or more axes for the values and the "
                f"indices, got {self.shape} and {indices.shape}"
            )
        if output_size is None:
            axes = transposed_axes(op, self.shape, taps, stride, dilation, padding)
            output_size = [axis.size for axis in axes]
        lead, sizes = self.shape[:-count], [dim_of(op, size) for size in output_size[-count:]]
        if len(sizes) not in (1, count) or not all(at_most(1, size) for size in sizes):
            raise ShapeError(f"{op}: expected {count} sizes of 1 or more for output_size: {sizes}")
        sizes = [maximum(size, 0) for size in (sizes * count)[:count]]
        zeros = self.zeros(*lead, product(sizes), dtype=self.dtype, device=self.device)
        filled = zeros.scatter(-1, indices.flatten(-count), self.flatten(-count))
        return filled._reshape((*lead, *sizes))

    def interpolate(
        self, size: Sequence[Dim], mode: str = "linear", align_corners: bool = False
    ) -> Self:
        """Resamples the last `len(size)` axes. `mode` is linear, nearest or nearest-exact."""
        one_of("interpolate", "mode", mode, *_LINEAR_MODES, "nearest", "nearest-exact")
        if align_corners and mode not in _LINEAR_MODES:
            raise ArgumentError(f"interpolate: align_corners is for the linear mode, not {mode!r}")
        if not isinstance(size, Sequence) or not 0 < len(size) <= self.ndim:
            raise ShapeError(f"interpolate: expected sizes for last axes of {self.shape}: {size}")
        olds, size = self.shape[-len(size) :], [dim_of("interpolate", each) for each in size]
        if not all(at_most(1, each) for each in (*size, *olds)):
            raise ShapeError(f"interpolate: cannot resample {self.shape} to {tuple(size)}")
        work = accumulator(float_type(self.dtype))
        x = self.cast(work) if mode in _LINEAR_MODES else self
        for axis in range(-1, -len(size) - 1, -1):
            x = x._resample(axis, olds[axis], maximum(size[axis], 0), mode, align_corners, work)
        return (x.round() if x.dtype.is_float and not self.dtype.is_float else x).cast(self.dtype)

    def _resample(
        self, axis: int, old: Dim, new: Dim, mode: str, align_corners: bool, work: DType
    ) -> Self:
        def at(source: Self) -> Self:
            index = source.cast(dtypes.int32).minimum(old - 1)
            return self[(..., index, *[slice(None)] * (-axis - 1))]

        target = self.arange(new, device=self.device)
        target = target.cast(work if mode in _LINEAR_MODES else dtypes.float32)
        if mode not in _LINEAR_MODES:
            return at((target if mode == "nearest" else target + 0.5) * (old / new))
        if align_corners:
            source = target * ((old - 1) / maximum(new - 1, 1))
        else:
            source = ((target + 0.5) * (old / new) - 0.5).maximum(0)
        below = source.floor()
        fraction = (source - below).reshape(new, *[1] * (-axis - 1))
        return at(below) * (1 - fraction) + at(below + 1) * fraction
