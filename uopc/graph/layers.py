"""The built-in ops that own parameters. Parameters are named and laid out as in `uopc.nn`."""

from __future__ import annotations

from typing import Any

from uopc import nn
from uopc.graph.registry import OpContext, built_in
from uopc.tensor import Tensor


def _linear(context: OpContext, name: str, x: Tensor, width: Any, bias: bool) -> Tensor:
    y = x @ context.param(f"{name}.weight", (width, x.shape[-1]), dtype=x.dtype).T
    return y + context.param(f"{name}.bias", (width,), "zeros", x.dtype) if bias else y


def _norm(context: OpContext, name: str, x: Tensor, eps: float) -> Tensor:
    weight = context.param(f"{name}.weight", x.shape[-1:], "ones", x.dtype)
    scaled = x.layernorm(eps=eps) * weight
    return scaled + context.param(f"{name}.bias", x.shape[-1:], "zeros", x.dtype)


def _require_tokens(x: Tensor) -> None:
    if x.ndim < 2 or not x.dtype.is_float:
        got = f"{x.dtype.name}{list(x.shape)}"
        raise ValueError(f"expected floats of shape (batch..., tokens, width), got {got}")


@built_in("multi_head_attention", params=True)
def _attention(
    context: OpContext, x: Tensor, key: Tensor | None = None, value: Tensor | None = None, *,
    n_heads: int, causal: bool = True, dropout: float = 0.0, bias: bool = True,
) -> Tensor:  # fmt: skip
    key = x if key is None else key
    value = key if value is None else value
    for tokens in x, key, value:
        _require_tokens(tokens)
    if not isinstance(width := x.shape[-1], int) or n_heads < 1 or width % n_heads:
        raise ValueError(f"n_heads={n_heads} does not divide the width {width}")
    q, k, v = (
        _linear(context, name, source, width, bias).unflatten(-1, (n_heads, -1)).transpose(-2, -3)
        for name, source in (("q_proj", x), ("k_proj", key), ("v_proj", value))
    )
    mixed = q.scaled_dot_product_attention(k, v, None, dropout, causal)
    return _linear(context, "out_proj", mixed.transpose(-2, -3).flatten(-2), width, bias)


@built_in("transformer_block", params=True)
def _block(
    context: OpContext, x: Tensor, *, n_heads: int, causal: bool = True,
    ff_dim: int | str | None = None, dropout: float = 0.0, bias: bool = True, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    _require_tokens(x)
    width = x.shape[-1]
    attended = _attention(
        context.separate("attention"), _norm(context, "norm1", x, eps),
        n_heads=n_heads, causal=causal, dropout=dropout, bias=bias,
    )  # fmt: skip
    x = x + attended.dropout(dropout)
    inner = 4 * width if ff_dim is None else context.size(ff_dim)
    hidden = _linear(context, "linear1", _norm(context, "norm2", x, eps), inner, bias).gelu()
    return x + _linear(context, "linear2", hidden.dropout(dropout), width, bias).dropout(dropout)


@built_in("batch_norm", params=True)
def _batch_norm(
    context: OpContext, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *,
    eps: float = 1e-5, momentum: float = 0.1,
) -> Tensor:  # fmt: skip
    if x.ndim < 2 or not isinstance(channels := x.shape[1], int):
        raise ValueError(f"expected the shape (batch, channels, ...), got {x.shape}")
    layer = nn.BatchNorm(channels, eps, affine=False, momentum=momentum)
    layer.weight, layer.bias = weight, bias
    layer.running_mean = context.param("running_mean", (channels,), "zeros", frozen=True)
    layer.running_var = context.param("running_var", (channels,), "ones", frozen=True)
    return layer(x)
