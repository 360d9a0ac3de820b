"""Attention and its helpers in the default domain, and the parts that all attention ops share."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from uopc.decode.kv_cache import KVCache
from uopc.decode.rope import apply_rope
from uopc.dtype import DType, dtypes
from uopc.ir import symbolic
from uopc.ir.uop import Dim
from uopc.onnx.elements import dtype_of
from uopc.onnx.ops.shapes import axis_in
from uopc.onnx.registry import op
from uopc.onnx.values import AnyValue, as_tensor, type_of
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed, replace_axis


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, token, heads * depth) to (batch, head, token, depth)."""
    if x.ndim != 3 or heads < 1 or not isinstance(x.shape[2], int) or x.shape[2] % heads:
        raise ValueError(f"cannot split the shape {x.shape} into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _cast_like_past(new: Tensor, past: AnyValue) -> Tensor:
    """An fp16 or bf16 past keeps its dtype, although ops compute the new tokens in float32."""
    if past is None:
        return new
    dtype = type_of(past.buffer if isinstance(past, KVCache) else past)
    return new.cast(dtype) if dtype.is_float and new.dtype.is_float else new


def append_to_past(past: AnyValue, new: Tensor) -> Tensor:
    """Extends past keys or values: a `KVCache` in place, and a tensor by copying."""
    new = _cast_like_past(new, past)
    if isinstance(past, KVCache):
        return past.append(new)
    return new if past is None else as_tensor(past).cat(new, dim=2)


def scatter_into_past(past: AnyValue, new: Tensor, positions: Tensor, length: Dim) -> Tensor:
    """Extends `past` to `length` on axis 2, with `new` at `positions`, which is (batch, token)."""
    new, index = _cast_like_past(new, past), positions[:, None, :, None].expand(new.shape)
    if isinstance(past, KVCache):
        return past.scatter(new, index, length)
    old = new[:, :, :0] if past is None else as_tensor(past)
    added = symbolic.as_dim(symbolic.sub(length, old.shape[2]))
    grown = old.cat(Tensor.zeros(replace_axis(new.shape, 2, added), dtype=new.dtype), dim=2)
    is_older = Tensor.arange(length)[:, None] < positions[:, None, :1, None]
    return is_older.where(grown, 0).scatter(2, index, new)


def window_mask(positions: Tensor, keys: Dim, before: int, after: int) -> Tensor | None:
    """Selects the keys at most `before` and `after` away from each position. -1 is no limit."""
    distance = Tensor.arange(keys) - positions[..., None]
    near = [distance >= -before] * (before >= 0) + [distance <= after] * (after >= 0)
    return functools.reduce(operator.and_, near) if near else None


class Scores(NamedTuple):
    """The stages of the attention weights, which ops may give as a further output."""

    raw: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, masks: Sequence[Tensor | None], scale: float | None, *,
    causal: bool = False, softcap: float = 0.0, sinks: Tensor | None = None,
    precision: DType = dtypes.float32, wants_scores: bool = False,
) -> tuple[Tensor, Scores | None]:  # fmt: skip
    """Each mask is boolean or additive. `causal` hides from query i the keys after i.

    `sinks` has one extra logit for each head, which adds only to the softmax's denominator.
    """
    heads, kv_heads = fixed("the heads", [q.shape[1], k.shape[1]])
    if not q.ndim == k.ndim == v.ndim == 4 or kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"the heads of query {q.shape}, key {k.shape}, value {v.shape} do not fit")
    dtype = q.dtype
    work = dtypes.float64 if dtypes.float64 in (dtype, precision) else dtypes.float32
    q, k, v = (x.cast(work) for x in (q, k, v))
    if scale is None:
        scale = 1 / math.sqrt(fixed("the default scale", q.shape[-1:])[0] or 1)
    is_plain = softcap <= 0 and sinks is None and not wants_scores
    if causal and not is_plain:
        masks = [*masks, window_mask(Tensor.arange(q.shape[2]), k.shape[2], -1, 0)]
    mask = _combine_masks([mask for mask in masks if mask is not None], work)
    if is_plain:
        return q.scaled_dot_product_attention(k, v, mask, 0, causal, True, scale).cast(dtype), None
    k, v = (x.repeat_interleave(heads // kv_heads, 1) for x in (k, v))
    raw = q @ k.transpose(2, 3) * scale
    masked = capped = (raw / softcap).tanh() * softcap if softcap > 0 else raw
    if mask is not None:
        mask = mask.expand(raw.shape)
        masked = mask.where(capped, -math.inf) if mask.dtype is dtypes.bool else capped + mask
    weights = _safe_softmax(masked, None if sinks is None else sinks.cast(work).reshape(-1, 1, 1))
    stages = [x.cast(dtype) for x in (raw, capped, masked, weights)]
    return (weights @ v).cast(dtype), Scores(*stages)


def _combine_masks(masks: Sequence[Tensor], dtype: DType) -> Tensor | None:
    flags = [mask for mask in masks if mask.dtype is dtypes.bool]
    terms = [mask.cast(dtype) for mask in masks if mask.dtype is not dtypes.bool]
    visible = functools.reduce(operator.and_, flags) if flags else None
    bias = functools.reduce(operator.add, terms) if terms else None
    if visible is None or bias is None:
        return bias if visible is None else visible
    return visible.where(bias, -math.inf)


def _safe_softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A fully masked row gives 0, not NaN."""
    highest = scores.max(-1, keepdim=True)
    highest = (highest if sinks is None else highest.maximum(sinks)).detach()
    highest = highest.eq(-math.inf).where(0, highest)
    denominator = (exps := (scores - highest).exp()).sum(-1, keepdim=True)
    denominator = denominator if sinks is None else denominator + (sinks - highest).exp()
    return exps / denominator.eq(0).where(1, denominator)


def _pad_mask(mask: Tensor, keys: Dim) -> Tensor:
    """A mask that is too short hides the keys after its end."""
    if not mask.ndim or (more := symbolic.as_dim(symbolic.sub(keys, mask.shape[-1]))) == 0:
        return mask
    if mask.dtype is not dtypes.bool and not mask.dtype.is_float:
        mask = mask.float()
    hidden = False if mask.dtype is dtypes.bool else -math.inf
    return mask.cat(Tensor.full((*mask.shape[:-1], more), hidden, dtype=mask.dtype), dim=-1)


@op("Attention", 23, symbolic=True)
def attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, past_key: AnyValue = None,
    past_value: AnyValue = None, nonpad_kv_seqlen: Tensor | None = None, *, output_count: int,
    is_causal: int = 0, q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None,
    softcap: float = 0.0, softmax_precision: int = 1, qk_matmul_output_mode: int = 0,
    left_window_size: int = -1, right_window_size: int = -1,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is not None and nonpad_kv_seqlen is not None:
        raise ValueError("nonpad_kv_seqlen cannot be given with a past")
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise ValueError("a window's size must be -1 or more, and qk_matmul_output_mode 0 to 3")
    if is_flat := q.ndim == 3:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    start = 0 if past_key is None else past_key.shape[2]
    k, v = append_to_past(past_key, k), append_to_past(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    masks = [None if attn_mask is None else _pad_mask(attn_mask, keys)]
    positions = Tensor.arange(start, symbolic.as_dim(symbolic.add(start, queries)))
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape(-1, 1, 1)
        positions = lengths + Tensor.arange(-queries, 0)
        masks.append(Tensor.arange(keys) < lengths[..., None])
    is_lower_triangle = bool(is_causal) and start == 0 and nonpad_kv_seqlen is None
    after = -1 if is_lower_triangle else 0 if is_causal else right_window_size
    masks.append(window_mask(positions, keys, left_window_size, after))
    y, scores = attend(
        q, k, v, masks, scale, causal=is_lower_triangle, softcap=softcap,
        precision=dtype_of(softmax_precision), wants_scores=output_count > 3,
    )  # fmt: skip
    return join_heads(y) if is_flat else y, k, v, scores and scores[qk_matmul_output_mode]


def rotate_heads(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: int
) -> Tensor:
    """RoPE on (batch, head, token, depth). `positions` picks rows of `cos` and `sin`, if given."""
    if positions is not None:  # A negative one is out of range, and does not count from the end.
        cos = cos[(positions < 0).where(Tensor(cos.shape[0], dtype=positions.dtype), positions)]
        sin = sin[(positions < 0).where(Tensor(sin.shape[0], dtype=positions.dtype), positions)]
    if x.ndim != 4 or cos.ndim != 3 or sin.ndim != 3:
        raise ValueError(f"cannot rotate {x.shape} by cosines {cos.shape} and sines {sin.shape}")
    cos, sin = cos[:, None], sin[:, None]
    return apply_rope(x, cos, sin, interleaved=bool(interleaved), select_sign=True)


@op("RotaryEmbedding", 23, symbolic=True)
def rotary_embedding(
    x: Tensor, cos_cache: Tensor, sin_cache: Tensor, position_ids: Tensor | None = None, *,
    interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0,
) -> Tensor:  # fmt: skip
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    if cos_cache.shape[-1] * 2 != (width := rotary_embedding_dim or heads.shape[-1]):
        raise ValueError(f"to rotate {width} elements, the caches cannot be {cos_cache.shape}")
    rotated = rotate_heads(heads, cos_cache, sin_cache, position_ids, interleaved)
    return join_heads(rotated) if x.ndim == 3 else rotated


@op("TensorScatter", 24, symbolic=True)
def tensor_scatter(
    past_cache: Tensor, update: Tensor, write_indices: Tensor | None = None, *, axis: int = -2,
    mode: str = "linear",
) -> Tensor:  # fmt: skip
    if (axis := axis_in(axis, past_cache.ndim)) == 0 or mode not in ("linear", "circular"):
        raise ValueError(f"cannot write on axis {axis} in the mode {mode!r}")
    if replace_axis(past_cache.shape, axis) != replace_axis(update.shape, axis):
        raise ValueError(f"the update {update.shape} does not fit the cache {past_cache.shape}")
    index = Tensor.arange(update.shape[axis]).reshape(-1, *[1] * (update.ndim - axis - 1))
    if write_indices is not None:
        index = index + write_indices.reshape(update.shape[0], *[1] * (update.ndim - 1))
    if mode == "circular":
        index = index % Tensor(past_cache.shape[axis])
    return past_cache.scatter(axis, index.expand(update.shape), update)
