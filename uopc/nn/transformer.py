"""The layers of a transformer. They take (batch..., tokens, width)."""

from collections.abc import Callable

from uopc.dtype import DTypeLike
from uopc.errors import ShapeError
from uopc.nn.layers import Linear
from uopc.nn.norms import LayerNorm
from uopc.tensor import Tensor


class MultiHeadAttention:
    """Attention with learned projections. With fewer `num_kv_heads`, heads share their keys."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        num_kv_heads: int | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if min(num_heads, kv_heads) < 1 or embed_dim % num_heads or num_heads % kv_heads:
            raise ShapeError(
                f"MultiHeadAttention: num_kv_heads={kv_heads} must divide num_heads={num_heads}, "
                f"and that must divide embed_dim={embed_dim}"
            )
        self.num_heads, self.num_kv_heads, self.dropout = num_heads, kv_heads, dropout
        self.head_dim = embed_dim // num_heads
        self.q_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        self.k_proj = Linear(embed_dim, kv_heads * self.head_dim, bias, dtype=dtype)
        self.v_proj = Linear(embed_dim, kv_heads * self.head_dim, bias, dtype=dtype)
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)

    def __call__(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`.

        The mask is as in `Tensor.scaled_dot_product_attention`: true where a query may look.
        """
        key = query if key is None else key
        value = key if value is None else value
        q = self._split_heads(self.q_proj(query), self.num_heads)
        k = self._split_heads(self.k_proj(key), self.num_kv_heads)
        v = self._split_heads(self.v_proj(value), self.num_kv_heads)
        heads = q.scaled_dot_product_attention(k, v, attn_mask, self.dropout, is_causal, True)
        return self.out_proj(heads.transpose(-2, -3).flatten(-2))

    def _split_heads(self, x: Tensor, heads: int) -> Tensor:
        return x.unflatten(-1, (heads, self.head_dim)).transpose(-2, -3)


class TransformerBlock:
    """Self-attention and then a two-layer network, each added to its input.

    `ff_dim` is `4 * embed_dim` by default. Each part's input is normalised, or each sum if not
    `prenorm`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        ff_dim: int | None = None,
        dropout: float = 0.0,
        activation: Callable[[Tensor], Tensor] = Tensor.gelu,
        prenorm: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        ff_dim = 4 * embed_dim if ff_dim is None else ff_dim
        self.dropout, self.activation, self.prenorm = dropout, activation, prenorm
        self.norm1, self.norm2 = (
            LayerNorm(embed_dim, dtype=dtype),
            LayerNorm(embed_dim, dtype=dtype),
        )
        self.attention = MultiHeadAttention(embed_dim, num_heads, dropout, bias, dtype=dtype)
        self.linear1 = Linear(embed_dim, ff_dim, bias, dtype=dtype)
        self.linear2 = Linear(ff_dim, embed_dim, bias, dtype=dtype)

    def __call__(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        x = self._add(x, self.norm1, lambda h: self.attention(h, None, None, attn_mask, is_causal))
        return self._add(x, self.norm2, self._feed_forward)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.activation(self.linear1(x)).dropout(self.dropout))

    def _add(self, x: Tensor, norm: LayerNorm, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """A residual connection."""
        if self.prenorm:
            return x + sublayer(norm(x)).dropout(self.dropout)
        return norm(x + sublayer(x).dropout(self.dropout))
