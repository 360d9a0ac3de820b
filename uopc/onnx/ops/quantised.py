"""Quantising and dequantising, also of GGUF's packed formats."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from uopc.decode.packed_weights import unpack_fields
from uopc.dtype import dtypes
from uopc.onnx.elements import FLOATS, dtype_of, dtype_or, element_for, is_narrow
from uopc.onnx.native import TensorProto
from uopc.onnx.ops.casts import int_range, round_to_narrow
from uopc.onnx.ops.shapes import along_axis, axis_in
from uopc.onnx.registry import op, unless_among
from uopc.onnx.values import Unwidened, as_float, require_shape
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed, replace_axis
from uopc.tensor.sizes import at_most

_BLOCK = 32  # The elements in a block of each GGUF format that is supported.
# Adding it rounds a float32 to a whole number, which is then the low bits in two's complement.
_ROUNDER = 1.5 * 2**23
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def per_element(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Broadcasts a scale or a zero point, which is per tensor, per axis or per block, to `x`."""
    if values.numel() == 1:
        return values.reshape(())
    size = x.shape[axis := axis_in(axis, x.ndim)]
    if not block_size:
        require_shape("a scale or zero point", values, size)
        return along_axis(values, axis, x.ndim)
    blocks = -(-fixed("block_size", [size])[0] // block_size)
    require_shape("a scale or zero point", values, *replace_axis(x.shape, axis, blocks))
    return values.repeat_interleave(block_size, axis).shrink_to(x.shape)


def saturated(x: Tensor, zero: Tensor | None, element: int) -> Tensor:
    x, dtype, (low, high) = x._widened(), dtype_of(element), int_range(element)
    if x.dtype is not dtypes.float32 or dtype.itemsize > 2:
        return (x.round() if zero is None else x.round() + zero).clamp(low, high).cast(dtype)
    # This takes half the instructions, which bound a convolution with few channels.
    rounded = x + x._const(_ROUNDER)
    rounded = rounded if zero is None else rounded + zero
    rounded = rounded.clamp(x._const(_ROUNDER + low), x._const(_ROUNDER + high))
    return rounded.bitcast(dtypes.int32).cast(dtype)


@op("QuantizeLinear", symbolic=True)
def quantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1, input_types: Sequence[int],
) -> Tensor:  # fmt: skip
    element = output_dtype or TensorProto.UINT8
    if zero is not None:
        element = input_types[2] or output_dtype or element_for(zero.dtype)
        zero = per_element(zero, x, axis, block_size)
    scale = per_element(as_float(scale), x, axis, block_size)
    dtype = dtype_or(precision, scale.dtype)
    ratio = x.cast(dtype) / scale.cast(dtype)
    if dtype_of(element).is_float:
        return round_to_narrow(ratio if zero is None else ratio + zero, element, saturate=saturate)
    return saturated(ratio, zero, element)


@op("DequantizeLinear", symbolic=True)
def dequantize_linear(
    x: Tensor, scale: Unwidened, zero: Tensor | None = None, *,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    if output_dtype and is_narrow(output_dtype):
        raise ValueError("output_dtype must be a float of 16 bits or more")
    levels = centred(x, None if zero is None else per_element(zero, x, axis, block_size))
    y = levels.float() * per_element(scale, x, axis, block_size)
    return y.cast(dtype_or(output_dtype, scale.dtype))


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    wide = x if x.dtype.is_float else x.int()
    return wide if zero is None else wide - zero.expand(x.shape)


@op("DynamicQuantizeLinear", symbolic=True)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range, which always includes 0, is found a row at a time, since threads share rows."""
    x = x._stored()
    rows = x.reshape(-1, x.shape[-1]) if x.ndim > 1 and x.shape[-1] != 0 else x.reshape(1, -1)
    rows = rows if at_most(1, x.numel()) else Tensor.zeros(1, 1, dtype=x.dtype)
    high, low = (side.max(1)._stored().max().maximum(0) for side in (rows, -rows))
    scale = (high + low).ne(0).where((high + low) / 255, 1)._stored()
    zero = saturated(low / scale, None, TensorProto.UINT8)._stored()
    return saturated(x / scale, zero, TensorProto.UINT8), scale, zero


def _fp16(blocks: Tensor, index: int = 0) -> Tensor:
    return blocks[:, 2 * index : 2 * index + 2].bitcast(dtypes.float16).float()


def _four_bits(blocks: Tensor) -> Tensor:
    """The last 16 bytes hold elements 0 to 15 in their low nibbles, and the rest in the high."""
    nibbles = unpack_fields(blocks[:, -16:]).cast(dtypes.uint8)
    return nibbles[:, 0].cat(nibbles[:, 1], dim=1).int()


def _five_bits(blocks: Tensor) -> Tensor:
    fifth_bits = blocks[:, -20:-16].bitcast(dtypes.int32) >> Tensor.arange(_BLOCK)
    return _four_bits(blocks) + (fifth_bits & 1) * 16


def _eight_bits(blocks: Tensor) -> Tensor:
    return _fp16(blocks) * blocks[:, -_BLOCK:].bitcast(dtypes.int8)


def _microscaled(blocks: Tensor) -> Tensor:
    half_scale = ((blocks[:, :1].long() + (1023 - 128)) << 52).bitcast(dtypes.float64).float()
    return half_scale * Tensor(_TWICE_FLOAT4)[_four_bits(blocks)]


# A block's size in bytes, and the function that dequantises (blocks, bytes) to (blocks, 32).
_FORMATS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "gguf:q4_0": (18, lambda blocks: _fp16(blocks) * (_four_bits(blocks) - 8)),
    "gguf:q4_1": (20, lambda blocks: _fp16(blocks) * _four_bits(blocks) + _fp16(blocks, 1)),
    "gguf:q5_0": (22, lambda blocks: _fp16(blocks) * (_five_bits(blocks) - 16)),
    "gguf:q5_1": (24, lambda blocks: _fp16(blocks) * _five_bits(blocks) + _fp16(blocks, 1)),
    "gguf:q8_0": (34, _eight_bits),
    "gguf:q8_1": (36, _eight_bits),
    "gguf:iq4_nl": (18, lambda blocks: _fp16(blocks) * Tensor(_NONLINEAR)[_four_bits(blocks)]),
    "gguf:mxfp4": (17, _microscaled),
}


@op("DequantizePacked", refuses=unless_among(format=_FORMATS, output_dtype=FLOATS))
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = TensorProto.FLOAT
) -> Tensor:
    if not shape or min(shape) < 0 or shape[-1] % _BLOCK:
        raise ValueError(f"the shape {list(shape)} must end in a multiple of {_BLOCK}")
    (width, decode), count = _FORMATS[format], math.prod(shape) // _BLOCK
    require_shape("bytes", x, count * width)
    return decode(x.reshape(count, width)).reshape(shape).cast(dtype_of(output_dtype))
