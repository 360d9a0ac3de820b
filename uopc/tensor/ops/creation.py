"""New tensors. Every function takes `dtype`, `device` and `requires_grad`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from uopc.dtype import DTypeLike, Number, default_float, dtypes, to_dtype
from uopc.engine.storage import allocate, buffer
from uopc.errors import ArgumentError, DTypeError
from uopc.ir import dag, symbolic
from uopc.ir.uop import Dim, UOp, is_fixed, upper
from uopc.tensor.along_axis import positions, size_as
from uopc.tensor.arguments import device_of, shape_of, warn_if_trained
from uopc.tensor.autograd.tape import mode
from uopc.tensor.ops.base import TensorBase
from uopc.tensor.ops.promotion import fits_in, number_as, number_type
from uopc.tensor.size_proxy import unwrapped


def _number(op: str, value: Any) -> Any:
    """A Python number or a symbolic one."""
    warn_if_trained(op, value=value)
    if isinstance(value := unwrapped(value), np.generic | TensorBase):
        value = value.item()
    if not isinstance(value, int | float | UOp):
        raise DTypeError(f"{op}: expected a number, got {type(value).__name__}")
    return symbolic.as_dim(value) if isinstance(value, UOp) else value


def _arange_length(start: Any, stop: Any, step: Any) -> Dim:
    numbers = [end for end in (start, stop, step) if not isinstance(end, UOp)]
    if isinstance(step, UOp) or step == 0 or not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"arange: cannot count from {start} to {stop} in steps of {step}")
    if any(isinstance(number, float) for number in numbers):
        if len(numbers) < 3:
            raise ArgumentError("arange: with a Variable, the other arguments must be integers")
        count: int = math.ceil((stop - start) / step)
        return max(count, 0)
    span = stop - start if step > 0 else start - stop
    steps = symbolic.as_dim((span + abs(step) - 1) // abs(step))
    return symbolic.maximum(steps, 0)


class CreationOps(TensorBase):
    @classmethod
    def empty(
        cls,
        *shape: Dim | Sequence[Dim],
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor whose elements are whatever its memory holds."""
        like = dag.empty(shape_of("empty", shape), to_dtype(dtype or default_float()))
        # Not every byte is a bool, and a trace's variables have no values to allocate by.
        if like.dtype is dtypes.bool or (mode.trace is not None and not is_fixed(like.shape)):
            return cls.full(like.shape, 0, like.dtype, device, requires_grad=requires_grad)
        value = buffer(allocate(like, device_of(device)), like.shape, like.dtype)
        tensor = cls._leaf_on(device_of(device), value, owns_buffer=True)
        if requires_grad is not None:
            tensor.requires_grad = requires_grad
        return tensor

    @classmethod
    def full(
        cls,
        shape: Dim | Sequence[Dim],
        fill_value: Number | UOp,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        buffer: bool = True,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor with `fill_value` everywhere, whose type it takes by default.

        `buffer` changes nothing: the tensor can be written to, and takes memory only if it must.
        """
        number = _number("full", fill_value)
        value = number_as(number, to_dtype(dtype or number_type(number)))
        return cls._created(dag.expand(value, shape_of("full", [shape])), device, requires_grad)

    @classmethod
    def zeros(cls, *shape: Dim | Sequence[Dim], **options: Any) -> Self:
        """A tensor of zeros, of the default float type unless `dtype` is given."""
        return cls.full(shape_of("zeros", shape), 0.0, **options)

    @classmethod
    def ones(cls, *shape: Dim | Sequence[Dim], **options: Any) -> Self:
        """A tensor of ones, of the default float type unless `dtype` is given."""
        return cls.full(shape_of("ones", shape), 1.0, **options)

    def empty_like(
        self, dtype: DTypeLike | None = None, device: str | None = None, **options: Any
    ) -> Self:
        """`empty`, with this tensor's shape and by default its type and device."""
        device = device or self.device
        return self.empty(self.shape, dtype=dtype or self.dtype, device=device, **options)

    def full_like(
        self,
        fill_value: Number | UOp,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        **options: Any,
    ) -> Self:
        """`full`, with this tensor's shape and by default its type and device."""
        device = device or self.device
        return self.full(self.shape, fill_value, dtype or self.dtype, device, **options)

    def zeros_like(self, **options: Any) -> Self:
        """Zeros, with this tensor's shape and by default its type and device."""
        return self.full_like(0, **options)

    def ones_like(self, **options: Any) -> Self:
        """Ones, with this tensor's shape and by default its type and device."""
        return self.full_like(1, **options)

    @classmethod
    def arange(
        cls,
        start: float | UOp,
        stop: float | UOp | None = None,
        step: float = 1,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """The numbers from `start` up to `stop`, which is left out. With one argument, from 0."""
        ends = (0, start, step) if stop is None else (start, stop, step)
        first, end, stride = (_number("arange", number) for number in ends)
        (count,) = shape_of("arange", [_arange_length(first, end, stride)])
        if any(isinstance(number, float) for number in (first, end, stride)):
            target, working = to_dtype(dtype or default_float()), dtypes.float64
        else:
            last = symbolic.as_dim(first + (count - 1) * stride) if upper(count) else first
            working = max(map(number_type, (first, last)), key=lambda own: own.max)
            target = to_dtype(dtype or working)
            if target.is_int and not (fits_in(first, target) and fits_in(last, target)):
                raise OverflowError(f"arange: {first} to {last} does not fit in {target}")
        value = dag.iota(count).cast(working)
        if stride != 1:
            value *= number_as(stride, working)
        if first != 0:
            value += number_as(first, working)
        return cls._created(value.cast(target), device, requires_grad)

    @classmethod
    def linspace(
        cls,
        start: float,
        stop: float,
        steps: int,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """`steps` evenly spaced numbers from `start` to `stop`, both included."""
        (count,) = shape_of("linspace", [steps])
        if (target := to_dtype(dtype or default_float())) is dtypes.bool:
            raise ArgumentError("linspace: bools cannot be evenly spaced")
        start, stop = _number("linspace", start), _number("linspace", stop)
        gap = (stop - start) / symbolic.maximum(count - 1, 1)
        first, last, step = (number_as(number, dtypes.float64) for number in (start, stop, gap))
        index = dag.iota(count).cast(dtypes.float64)
        # Each half is measured from its own end, so that both ends are exact.
        total = size_as(count, dtypes.float64)
        value = (index < total / 2).where(first + index * step, last - (total - 1 - index) * step)
        return cls._created(value.cast(target), device, requires_grad)

    @classmethod
    def eye(
        cls,
        n: Dim,
        m: Dim | None = None,
        dtype: DTypeLike | None = None,
        device: str | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A matrix of `n` rows and `m` (or `n`) columns, with ones on its diagonal."""
        shape = shape_of("eye", [n, n if m is None else m])
        value = positions(shape, 0).eq(positions(shape, 1))
        return cls._created(value.cast(to_dtype(dtype or default_float())), device, requires_grad)
