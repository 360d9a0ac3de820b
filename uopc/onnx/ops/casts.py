"""Casts, including those to the narrow types: float8, float6, float4, int4 and int2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from uopc.dtype import dtypes, integer_type
from uopc.onnx.elements import FP16_OR_BF16, dtype_of, element_for, is_narrow, name_of, numpy_type
from uopc.onnx.native import TensorProto
from uopc.onnx.registry import op
from uopc.onnx.values import AnyValue, as_float, as_tensor, is_symbolic, type_of
from uopc.tensor import Tensor

CAST, TO_HALF = "onnx.Cast-6", "uopc.ToHalf-1"


def int_range(element: int) -> tuple[int, int]:
    """The least and the greatest value of any integer type."""
    if not is_narrow(element):
        return int(dtype_of(element).min), int(dtype_of(element).max)
    import ml_dtypes  # It is slow to import.

    info = ml_dtypes.iinfo(numpy_type(element))  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def round_to_narrow(x: Tensor, to: int, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The result is in the carrier. To an integer type, integers wrap and large floats give 0."""
    if not (carrier := dtype_of(to)).is_float:
        low, high = int_range(to)
        if x.dtype.is_float:
            return ((x > low - 1) & (x < high + 1)).where(x, 0).cast(carrier)
        return (((x.long() - low) & (high - low)) + low).cast(carrier)
    x = as_float(x)
    if to == TensorProto.FLOAT8E8M0:
        return _round_to_e8m0(x.double(), saturate, round_mode).cast(carrier)
    import ml_dtypes

    info = ml_dtypes.finfo(numpy_type(to))  # type: ignore[no-untyped-call]
    largest, least = float(info.max), float(info.smallest_normal)
    x = x.clamp(-2 * largest, 2 * largest)
    ulp = _floor_pow2(x).maximum(least) * 2.0**-info.nmant
    y = (x / ulp).round() * ulp
    if info.bits < 8:  # It has no NaN and no infinity.
        y = x.isnan().where(-0.0, y.clamp(-largest, largest))
    elif saturate:
        y = y.clamp(-largest, largest)
    else:
        beyond = math.inf if to == TensorProto.FLOAT8E5M2 else math.nan
        y = (y.abs() > largest).where(y * beyond, y)
    return ((y == 0).where(0.0, y) if name_of(to).endswith("uz") else y).cast(carrier)


def _floor_pow2(x: Tensor) -> Tensor:
    """The largest power of two that is at most `abs(x)`: its exponent bits alone."""
    exponent, mantissa = dtypes.finfo(x.dtype)
    bits = x.detach().bitcast(integer_type(x.dtype.itemsize))
    return (bits & ((1 << exponent) - 1 << mantissa)).bitcast(x.dtype)


def _round_to_e8m0(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    x, least, largest = x.abs(), 2.0**-127, 2.0**127
    below = _floor_pow2(x)
    if round_mode not in ("up", "down", "nearest"):
        raise ValueError(f"round_mode is {round_mode!r}, not one of 'up', 'down', 'nearest'")
    rounds_up = x > below if round_mode == "up" else x >= below * 1.5
    y = below if round_mode == "down" else rounds_up.where(below * 2, below)
    is_nan = x.isnan() if saturate else x.isnan() | (x < least) | (x > largest)
    return is_nan.where(math.nan, y.clamp(least, largest))


@op("Cast", 6, symbolic=True, forwards_to=[round_to_narrow])
def cast(x: AnyValue, *, to: int, input_types: Sequence[int] = (0,), **rounding: Any) -> AnyValue:
    if to in FP16_OR_BF16 and input_types[0] == to:  # It may be held in float32, and then stays so.
        return x
    if is_narrow(to):
        return round_to_narrow(as_tensor(x), to, **rounding)
    if type_of(x) is (dtype := dtype_of(to)):
        return x
    if isinstance(x, np.ndarray) and not is_symbolic(x) and dtype is not dtypes.bfloat16:
        with np.errstate(all="ignore"):
            result = x.astype(dtype.name)
            # NumPy and the kernels differ on floats that an integer type cannot hold.
            if not (dtype.is_int and type_of(x).is_float) or np.array_equal(result, np.trunc(x)):
                return result
    return as_tensor(x).cast(dtype)


@op("CastLike", 15, symbolic=True, forwards_to=[round_to_narrow])
def cast_like(x: AnyValue, y: AnyValue, *, input_types: Sequence[int], **rounding: Any) -> AnyValue:
    to = input_types[1] or element_for(type_of(y))
    return cast(x, to=to, input_types=input_types, **rounding)


@op("ToHalf", domain="uopc", symbolic=True)
def to_half(x: AnyValue = None, *, to: int) -> AnyValue:
    """Rounds a value that may be held in float32: a tensor, a sequence or an optional."""
    if isinstance(x, list):
        return [cast(item, to=to) for item in x]
    return None if x is None else cast(x, to=to)
