"""onnxruntime's fused norms, activations and matmuls, which its optimisers leave in models."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from uopc.decode.packed_weights import unpack_fields
from uopc.dtype import dtypes
from uopc.onnx.elements import name_of
from uopc.onnx.ops.activations import IN_FUSED_PRODUCTS
from uopc.onnx.ops.conv_pool import conv, geometry, window_op
from uopc.onnx.ops.linalg import gemm
from uopc.onnx.ops.shapes import axis_in, index_axis
from uopc.onnx.registry import Refusal, op, unless_among
from uopc.tensor import Tensor

contrib_op = functools.partial(op, domain="com.microsoft", symbolic=True)
_refuses_activation = unless_among(activation=IN_FUSED_PRODUCTS)
_WITH_STATISTICS = (0, None, None, 0)  # The mean and inv_std are float32 for any input.


@op("SimplifiedLayerNormalization", symbolic=True, typed_like=(1, None))
def root_mean_square_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """Over the axes from `axis` on. Also returns the inverse of the root mean square."""
    axes = tuple(range(axis_in(axis, x.ndim), x.ndim))
    inv_std = ((x * x).mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x * inv_std * scale).cast(scale.dtype), inv_std.float()


def _layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns the mean and the inverse standard deviation."""
    y = _plus(x.layernorm(-1, epsilon) * weight, bias)
    variance, mean = x.var_mean(-1, keepdim=True, correction=0)
    return y.cast(weight.dtype), mean.float(), (variance + epsilon).rsqrt().float()


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@contrib_op("SkipLayerNormalization", typed_like=_WITH_STATISTICS)
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None,
    *, epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:  # fmt: skip
    summed = _plus(x + skip, bias)
    return *_layer_norm(summed, gamma, beta, epsilon), summed.cast(x.dtype)


@contrib_op("SkipSimplifiedLayerNormalization", typed_like=_WITH_STATISTICS)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    summed = _plus(x + skip, bias)
    y, inv_std = root_mean_square_norm(summed, gamma, epsilon=epsilon)
    return y, inv_std.zeros_like(), inv_std, summed.cast(x.dtype)


@contrib_op("EmbedLayerNormalization", typed_like=(2, 0, 2))
def embed_layer_normalization(
    input_ids: Tensor, segment_ids: Tensor | None = None, word_embedding: Tensor | None = None,
    position_embedding: Tensor | None = None, segment_embedding: Tensor | None = None,
    gamma: Tensor | None = None, beta: Tensor | None = None, mask: Tensor | None = None,
    position_ids: Tensor | None = None, *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> tuple[Tensor, ...]:  # fmt: skip
    if word_embedding is None or position_embedding is None or gamma is None:
        raise ValueError("word_embedding, position_embedding and gamma cannot be left out")
    positions = Tensor.arange(input_ids.shape[1]) if position_ids is None else position_ids
    summed = word_embedding[input_ids] + position_embedding[positions]
    if segment_ids is not None and segment_embedding is not None:
        summed = summed + segment_embedding[segment_ids]
    counts = (input_ids.zeros_like() if mask is None else mask.eq(1)).sum(1).int()
    return _layer_norm(summed, gamma, beta, epsilon)[0], counts, summed


@contrib_op("Gelu")
def gelu(x: Tensor) -> Tensor:
    return x.gelu("none")


@contrib_op("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).gelu("none")


@contrib_op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _plus(x, bias).gelu("tanh")


@contrib_op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).sigmoid()


@contrib_op("FusedMatMul")
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
    transBatchA: int = 0, transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    def arranged(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = x.permute(*range(1, x.ndim - 1), 0, x.ndim - 1) if has_rows_first else x
        return x.transpose(-2, -1) if is_transposed and x.ndim > 1 else x

    return arranged(a, transBatchA, transA).matmul(arranged(b, transBatchB, transB)) * alpha


def _unpack_in_order(packed: Tensor, bits: int) -> Tensor:
    return unpack_fields(packed, bits).transpose(-2, -1).flatten(-2)


def unless_unset(*flags: str) -> Refusal:
    """Each of these attributes must be absent or 0."""
    return lambda given: next((f"{x} is not supported" for x in flags if given.get(x)), None)


def _refuses_packing(attributes: Mapping[str, Any]) -> str | None:
    if (bits := attributes.get("bits", 4)) not in (2, 4, 8):
        return f"{bits} bits are not supported"
    if (size := attributes.get("block_size", 128)) < 16 or size & (size - 1):
        return f"block_size must be a power of two from 16 on, got {size}"
    return unless_unset("weight_prepacked")(attributes)


@contrib_op("MatMulNBits", refuses=_refuses_packing)
def matmul_n_bits(
    a: Tensor, b: Tensor, scales: Tensor, zero_points: Tensor | None = None,
    g_idx: Tensor | None = None, bias: Tensor | None = None, *, K: int, N: int, block_size: int,
    bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
) -> Tensor:  # fmt: skip
    """Never quantises `a`, whatever `accuracy_level` allows."""
    if a.shape[-1:] != (K,):
        raise ValueError(f"the last size of {a.shape} is not K, which is {K}")
    if b.numel() == 0:
        return _plus(Tensor.zeros(*a.shape[:-1], N, dtype=a.dtype), bias)
    blocks, per_byte = -(-K // block_size), 8 // bits
    layout = (blocks, block_size // per_byte, per_byte)
    factors, zeros = scales.reshape(N, blocks).float(), Tensor.full((N, blocks), 2.0 ** (bits - 1))
    if zero_points is not None:
        zeros = zero_points.reshape(N, -1)
        zeros = zeros if zeros.dtype.is_float else _unpack_in_order(zeros, bits)[:, :blocks]

    def to_field_order(x: Tensor) -> Tensor:
        """Permutes K to the order of `unpack_fields`, so that the weights need no shuffle."""
        return x.pad((0, blocks * block_size - K)).unflatten(-1, layout).transpose(-2, -1)

    block_of = (..., None, None) if g_idx is None else (..., to_field_order(g_idx))
    factors, zeros = factors[block_of], zeros.float()[block_of]
    weights = (unpack_fields(b.reshape(N, *layout[:2]), bits).float() - zeros) * factors
    rows = to_field_order(a.float()).flatten(-3).contiguous()
    return _plus(rows @ weights.flatten(1).T, bias).cast(a.dtype)


@contrib_op("GatherBlockQuantized", refuses=_refuses_packing, typed_like=(2,))
def gather_block_quantized(
    data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None, *,
    input_types: tuple[int, ...], bits: int = 4, block_size: int = 128, gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:  # fmt: skip
    """An index that is out of range gives zeros."""
    along, axis = axis_in(quantize_axis, data.ndim), axis_in(gather_axis, data.ndim)
    default_zero = 0
    if data.dtype is dtypes.uint8 and name_of(input_types[0]) != "uint4":
        data, default_zero = _unpack_in_order(data, bits), 2 ** (bits - 1)
        if zero_points is not None:
            zero_points = _unpack_in_order(zero_points, bits)[..., : scales.shape[-1]]

    def per_element(x: Tensor) -> Tensor:
        return x.repeat_interleave(block_size, along)._narrow(along, 0, data.shape[along]).float()

    zeros = default_zero if zero_points is None else per_element(zero_points)
    table = (data.float() - zeros) * per_element(scales)
    size = Tensor(data.shape[axis], dtype=dtypes.int64)
    is_inside = (indices >= -size) & (indices < size)
    picked = index_axis(table, axis, is_inside.where(indices, 0))
    is_inside = is_inside.reshape(*indices.shape, *[1] * (data.ndim - axis - 1))
    return is_inside.where(picked, 0).cast(scales.dtype)


def _activated(x: Tensor, name: str, numbers: Sequence[float]) -> Tensor:
    """onnxruntime has no defaults for the numbers here."""
    function, defaults = IN_FUSED_PRODUCTS[name]
    if len(numbers) != len(defaults):
        raise ValueError(f"{name!r} takes {len(defaults)} parameters, and has {len(numbers)}")
    return function(x, *numbers)


@window_op(
    "FusedConv", domain="com.microsoft", refuses=_refuses_activation, forwards_to=[conv, geometry]
)
def fused_conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, added: Tensor | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), **window: Any,
) -> Tensor:  # fmt: skip
    y = conv(x, w, bias, **window)
    return _activated(y if added is None else y + added, activation, activation_params)


@contrib_op("FusedGemm", refuses=_refuses_activation, forwards_to=[gemm])
def fused_gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None, **named: Any,
) -> Tensor:  # fmt: skip
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(gemm(a, b, c, **named), activation, given)
