"""onnxruntime's own attention ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from uopc.dtype import INDEX
from uopc.ir import symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim
from uopc.onnx.ops.attention import (
    append_to_past,
    attend,
    join_heads,
    rotate_heads,
    scatter_into_past,
    split_heads,
    window_mask,
)
from uopc.onnx.ops.contrib import contrib_op, root_mean_square_norm, unless_unset
from uopc.onnx.values import AnyValue, as_dims
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed


def _as_length(value: AnyValue) -> Dim:
    """Reads one length. A Cast to int32 turns a symbolic one into a tensor, which this undoes."""
    if isinstance(value, Tensor):
        node = value.uop
        while node.op is Ops.RESHAPE or (
            node.op is Ops.CAST and node.dtype.max >= 2**31 - 1 and node.dtype.is_int
        ):
            node = node.source
        if node.dtype is INDEX and not node.shape:
            return symbolic.as_dim(node)
    if len(sizes := as_dims(value)) != 1:
        raise ValueError(f"expected one length, got {sizes}")
    return sizes[0]


def _unsupported_input(attributes: Mapping[str, Any], names: Mapping[int, str]) -> str | None:
    types = attributes["input_types"]
    given = [name for index, name in names.items() if index < len(types) and types[index]]
    return f"the input {given[0]} is not supported" if given else None


def _refuses_grouped(attributes: Mapping[str, Any]) -> str | None:
    if {attributes.get(f"{kind}_quant_type", "NONE") for kind in "kv"} != {"NONE"}:
        return "a quantised cache is not supported"
    if attributes.get("sliding_window_cache"):
        return "sliding_window_cache is not supported"
    return _unsupported_input(attributes, {12: "k_scale", 13: "v_scale", 16: "query_seqlens"})


@contrib_op("GroupQueryAttention", refuses=_refuses_grouped)
def group_query_attention(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None,
    past_key: AnyValue = None, past_value: AnyValue = None, seqlens_k: Tensor | None = None,
    total_sequence_length: AnyValue = None, cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None, position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None, head_sink: Tensor | None = None, k_scale: AnyValue = None,
    v_scale: AnyValue = None, q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None, query_seqlens: AnyValue = None, *, num_heads: int,
    kv_num_heads: int, input_types: tuple[int, ...], scale: float = 0.0, softcap: float = 0.0,
    causal: int = 1, local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0,
    smooth_softmax: int = 0, qk_output: int = 0, qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0, k_norm_epsilon: float = 0.0, k_quant_type: str = "NONE",
    v_quant_type: str = "NONE", kv_cache_bit_width: int = 0, sliding_window_cache: int = 0,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Each row of the batch has its own length, and its new keys go at the end of that."""
    if seqlens_k is None or total_sequence_length is None:
        raise ValueError("seqlens_k and total_sequence_length cannot be left out")
    if any(x is not None for x in (k_scale, v_scale, query_seqlens)):
        raise ValueError("k_scale, v_scale and query_seqlens are not supported")
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_heads(query, sum(counts)).split(counts, 1)
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))
    if q_norm_weight is not None:
        q = root_mean_square_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
    if k_norm_weight is not None:
        k = root_mean_square_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)[0]
    tokens, stored = q.shape[2], 0 if past_key is None else past_key.shape[2]
    stated = symbolic.as_uop(_as_length(total_sequence_length))
    total = symbolic.maximum(stated, stored)
    lengths = seqlens_k.reshape(q.shape[0], 1) + 1
    is_outside = (lengths < 0) | (lengths > Tensor(total))
    lengths = lengths._check(is_outside, "seqlens_k is beyond the total length")
    slots = (lengths - Tensor(tokens)).maximum(0) + Tensor.arange(tokens)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        positions = slots
        if position_ids is not None:  # For a first prompt, onnxruntime reads only the first id.
            is_first = Tensor(tokens).eq(Tensor(symbolic.as_dim(stated)))
            positions = is_first.where(position_ids[:1, :1] + slots, position_ids)
        q = rotate_heads(q, cos_cache, sin_cache, positions, rotary_interleaved)
        k = rotate_heads(k, cos_cache, sin_cache, positions, rotary_interleaved)
    k = scatter_into_past(past_key, k, slots, total)
    v = scatter_into_past(past_value, v, slots, total)
    before = local_window_size - 1 if local_window_size > 0 else -1
    is_near = window_mask(slots[:, None], total, before, 0 if causal else -1)
    masks = [is_near, Tensor.arange(total) < lengths[:, None, None]]
    reach = total if attention_bias is None else attention_bias.shape[-1]
    if head_sink is None and smooth_softmax == 1:
        head_sink = Tensor.zeros(1)
    y, scores = attend(
        q, k[:, :, :reach], v[:, :, :reach],
        [*[mask[..., :reach] for mask in masks if mask is not None], attention_bias],
        scale or None, softcap=softcap, sinks=head_sink, wants_scores=qk_output > 0,
    )  # fmt: skip
    if scores is None or not qk_output:
        return join_heads(y), k, v
    shown = scores.weights if qk_output == 2 else scores.masked.isinf().where(0, scores.masked)
    return join_heads(y), k, v, shown[..., :stated]


def _refuses_sharing(attributes: Mapping[str, Any]) -> str | None:
    return _unsupported_input(attributes, {8: "past_sequence_length", 9: "cache_indirection"})


def _padding_mask(mask: Tensor, batch: Dim, keys: Dim) -> Tensor:
    """`mask` has a flag for each key, or each row's end, optionally followed by each start."""
    if mask.ndim > 3:
        raise ValueError(f"a mask of the shape {mask.shape} is not supported")
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    positions, ends = Tensor.arange(keys), mask[:, None, None, None]
    if mask.shape[0] == batch:
        return positions < ends
    if mask.shape[0] != 2 * batch:
        raise ValueError(f"a mask of the shape {mask.shape} is not supported for {batch} rows")
    return (positions < ends[:batch]) & (positions >= ends[batch:])


@contrib_op("MultiHeadAttention", refuses=_refuses_sharing)
def multi_head_attention(
    query: Tensor, key: Tensor | None = None, value: Tensor | None = None,
    bias: Tensor | None = None, key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None, past_key: AnyValue = None, past_value: AnyValue = None,
    past_sequence_length: AnyValue = None, cache_indirection: AnyValue = None, *,
    input_types: tuple[int, ...], output_count: int, num_heads: int, scale: float = 0.0,
    unidirectional: int = 0, mask_filter_value: float = -10000.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:  # fmt: skip
    if past_sequence_length is not None or cache_indirection is not None:
        raise ValueError("past_sequence_length and cache_indirection are not supported")
    if key is None:
        query, key, value = (query[:, :, :, part].flatten(2) for part in range(3))
    elif value is None:
        key, value = (key[:, :, :, part].flatten(2) for part in range(2))
    parts, width = [query, key, value], query.shape[2]
    if bias is not None:  # Keys and values that are split into heads already include it.
        biases = bias[:width], bias[width : 2 * width], bias[2 * width :]
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases, strict=True)]
    q, k, v = (split_heads(x, num_heads) if x.ndim == 3 else x for x in parts)
    start = 0 if past_key is None else past_key.shape[2]
    k, v = append_to_past(past_key, k), append_to_past(past_value, v)
    masks, keys = [attention_bias], k.shape[2]
    if key_padding_mask is not None:
        is_kept = _padding_mask(key_padding_mask, q.shape[0], keys)
        masks.append(is_kept.where(0.0, mask_filter_value))
    if unidirectional and (queries := q.shape[2]) != 1:
        positions = Tensor.arange(start, symbolic.as_dim(symbolic.add(start, queries)))
        is_earlier = Tensor.arange(keys) <= positions[:, None]
        masks.append(is_earlier | Tensor(queries).eq(1))  # A symbolic number may be 1 too.
    y, scores = attend(q, k, v, masks, scale or None, wants_scores=output_count > 3)
    return join_heads(y), k, v, scores and scores.masked


def attend_to_projections(
    qkv: Tensor, mask_index: Tensor | None, past: Tensor | None,
    attention_bias: Tensor | None = None, *, num_heads: int, qkv_hidden_sizes: tuple[int, ...] = (),
    scale: float = 0.0, unidirectional: int = 0, mask_filter_value: float = -10000.0,
    do_rotary: int = 0, rotary_embedding_dim: int = 0, past_present_share_buffer: int = 0,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """`past` has the keys and the values stacked."""
    widths = list(qkv_hidden_sizes) or [fixed("Attention", qkv.shape[-1:])[0] // 3] * 3
    q, k, v = qkv.split(widths, -1)
    y, keys, values, _ = multi_head_attention(
        q, k, v, None, mask_index, attention_bias, *() if past is None else (past[0], past[1]),
        input_types=(), output_count=3, num_heads=num_heads, scale=scale,
        unidirectional=unidirectional, mask_filter_value=mask_filter_value,
    )  # fmt: skip
    return y, keys.stack(values) if keys.shape == values.shape else None


@contrib_op(
    "Attention",
    refuses=unless_unset("do_rotary", "past_present_share_buffer"),
    forwards_to=[attend_to_projections],
)
def projected_attention(
    x: Tensor, weights: Tensor, bias: Tensor | None = None, mask_index: Tensor | None = None,
    past: Tensor | None = None, attention_bias: Tensor | None = None, **named: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    qkv = x @ weights if bias is None else x @ weights + bias
    return attend_to_projections(qkv, mask_index, past, attention_bias, **named)


@contrib_op("RotaryEmbedding", refuses=unless_unset("is_packed_batching"))
def rotary_embedding(
    x: Tensor, position_ids: Tensor, cos_cache: Tensor, sin_cache: Tensor, *, interleaved: int = 0,
    num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:  # fmt: skip
    """onnxruntime takes `scale` and does not use it."""
    width = rotary_embedding_dim or 2 * fixed("RotaryEmbedding", cos_cache.shape[-1:])[0]
    heads = x
    if x.ndim == 3:
        heads = split_heads(x, num_heads or fixed("RotaryEmbedding", x.shape[2:])[0] // width)
    if position_ids.ndim < 2:  # Only the first token's position is given.
        position_ids = position_ids.reshape(1, 1) + Tensor.arange(heads.shape[2])
    cos, sin = cos_cache[:, : width // 2], sin_cache[:, : width // 2]
    rotated = rotate_heads(heads, cos, sin, position_ids, interleaved)
    return join_heads(rotated) if x.ndim == 3 else rotated
