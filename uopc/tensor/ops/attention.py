"""Scaled dot-product attention.

It is two contractions around an unnormalised softmax, in a form that the compiler can fuse into
one kernel. Rows are divided by their sums last, which takes one division per output rather than
per score. For long sequences the backward pass recomputes the scores, as FlashAttention does.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Self

from uopc.dtype import dtypes
from uopc.errors import ArgumentError, ShapeError
from uopc.ir import dag
from uopc.ir.ops import Ops
from uopc.ir.symbolic import typical
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.settings import current
from uopc.tensor.arguments import fixed, try_broadcast
from uopc.tensor.autograd.tape import mode
from uopc.tensor.ops.base import T, TensorBase, require_tensors
from uopc.tensor.ops.contraction import KEY, QUERY, Labels, batch_labels, causal_mask, contract
from uopc.tensor.ops.promotion import accumulator, common_type, float_type
from uopc.tensor.size_proxy import unwrapped
from uopc.tensor.sizes import lower, same_shape, same_size

_OP = "scaled_dot_product_attention"
_Q, _K, _V = (QUERY, "depth"), (KEY, "depth"), (KEY, "width")
_SCORES, _OUT = (QUERY, KEY), (QUERY, "width")
_MAX_STORED_LENGTH = 256  # With more queries and keys, the backward pass stores no scores.


def _batched(shape: Shape, last: Labels) -> Labels:
    return batch_labels(len(shape) - 2) + last


class _AttentionCall(NamedTuple):
    """The options of one call, and its forward and backward passes."""

    scores_shape: Shape
    scale: float
    causal: bool
    earlier: Dim  # The number of cached keys before the first query.

    def matmul(self, a: T, left: Labels, b: T, right: Labels, out: Labels, shape: Shape) -> T:
        """Applies the causal mask, except to scores: whatever reads those masks them itself."""
        causal = self.causal and out != _SCORES
        left, right, out = _batched(a.shape, left), _batched(b.shape, right), _batched(shape, out)
        return contract(a, left, b, right, out, shape, causal, self.earlier)

    def visible(self) -> UOp:
        return causal_mask(_batched(self.scores_shape, _SCORES), self.scores_shape, self.earlier)

    def reduce_keys(self, x: UOp, op: Ops) -> UOp:
        if self.causal:
            x = self.visible().where(x, dag.identity(op, x.dtype))
        return dag.reduce(x, op, [len(x.shape) - 1])

    def scores(self, q: T, k: T, mask: T | None) -> T:
        scores = self.matmul(q, _Q, k, _K, _SCORES, self.scores_shape) * self.scale
        if mask is None:
            return scores
        return mask.where(scores, -math.inf) if mask.dtype is dtypes.bool else scores + mask

    def exponentials(self, scores: T, shift: T) -> T:
        if self.causal and mode.recording:  # A masked weight may overflow, and 0 * inf is NaN.
            scores = scores._wrap(self.visible()).where(scores, -math.inf)
        return (scores - shift).exp()

    def weights(self, q: T, k: T, mask: T | None = None) -> tuple[T, T, T]:
        """The softmax's numerators `exp(score - row_max)`, their row sums, and `row_max`."""
        scores = self.scores(q, k, mask)
        row_max = q._wrap(self.reduce_keys(scores.uop, Ops.MAX))
        may_see_nothing = mask is not None or lower(self.scores_shape[-1]) == 0
        if may_see_nothing:
            row_max = row_max.eq(-math.inf).where(0, row_max)
        weights = self.exponentials(scores, row_max)
        row_sums = weights._apply(
            lambda p: self.reduce_keys(p, Ops.ADD), lambda g, _, p: [g.expand(p.shape)]
        )
        return weights, row_sums.eq(0).where(1, row_sums) if may_see_nothing else row_sums, row_max

    def weighted_values(self, weights: T, row_sums: T, v: T) -> T:
        shape = (*self.scores_shape[:-1], v.shape[-1])
        return self.matmul(weights, _SCORES, v, _V, _OUT, shape) / row_sums

    def forward(self, q: T, k: T, v: T, mask: T | None = None) -> T:
        weights, row_sums, _ = self.weights(q, k, mask)
        return self.weighted_values(weights, row_sums, v)

    def backward(self, grad: T, out: T, q: T, k: T, v: T, mask: T | None = None) -> list[T | None]:
        is_long = min(map(typical, self.scores_shape[-2:])) > _MAX_STORED_LENGTH

        def unshared(x: T, user: str) -> T:
            """A copy for one `user`, whose scores are then recomputed rather than shared."""
            return x._apply(lambda x: dag.distinct(x, user), lambda g, *_: [g]) if is_long else x

        _, row_sums, row_max = self.weights(unshared(q, "sums"), k, mask)
        grad = grad / (row_sums._stored() if is_long else row_sums)
        along_out = (grad * out).sum(-1, keepdim=True)

        def weights(user: str) -> T:
            return self.exponentials(self.scores(unshared(q, user), k, mask), row_max)

        def grad_scores(user: str) -> T:
            by_weight = self.matmul(unshared(grad, user), _OUT, v, _V, _SCORES, self.scores_shape)
            return weights(user) * (by_weight - along_out)

        parts: list[T | None] = [
            self.matmul(grad_scores("query"), _SCORES, k, _K, _Q, q.shape) * self.scale,
            self.matmul(grad_scores("key"), _SCORES, q, _Q, _K, k.shape) * self.scale,
            self.matmul(weights("value"), _SCORES, grad, _OUT, _V, v.shape),
        ]
        if mask is None or mask.dtype is dtypes.bool:
            return parts if mask is None else [*parts, None]
        # Contracting with 1 sums the unmasked scores over the axes that the mask broadcasts.
        operands = grad_scores("mask"), _batched(self.scores_shape, _SCORES), grad._const(1), ()
        labels = _batched(mask.shape, _SCORES)
        return [*parts, contract(*operands, labels, mask.shape, self.causal, self.earlier)]


def _group_heads(x: T, groups: int) -> T:
    """Splits the heads into (groups, heads in a group), so that a key's head broadcasts."""
    if x.ndim < 3:
        return x
    (heads,) = fixed(_OP, x.shape[-3:-2])
    split = (1, 1) if heads == 1 else (groups, heads // groups)
    return x._reshape((*x.shape[:-3], *split, *x.shape[-2:]))


def _scores_shape(q: Shape, k: Shape, v: Shape, mask: Shape | None, grouped: bool) -> Shape:
    shapes = f"{_OP}: query {q}, key {k}, value {v}"
    if min(map(len, (q, k, v))) < 2 + grouped:
        raise ShapeError(f"{shapes}: each needs at least {2 + grouped} axes")
    if not (same_size(q[-1], k[-1]) and same_size(k[-2], v[-2])):
        raise ShapeError(f"{shapes}: expected (..., T, D), (..., S, D) and (..., S, E)")
    leads = [q[:-2], k[:-2], v[:-2]]
    if grouped:
        if k[-3] != q[-3]:
            fixed(f"{_OP} with enable_gqa", [q[-3], k[-3]])
        if k[-3] != v[-3] or k[-3] == 0 or upper(q[-3]) % upper(k[-3]):
            raise ShapeError(f"{shapes}: key and value need one count of heads, dividing query's")
        leads[1:] = [(*k[:-3], 1), (*v[:-3], 1)]
    if (batch := try_broadcast(*leads)) is None:
        raise ShapeError(f"{shapes}: the leading axes do not broadcast")
    scores = (*batch, q[-2], k[-2])
    if mask is not None and not same_shape(try_broadcast(scores, mask) or (), scores):
        raise ShapeError(f"{shapes}: attn_mask {mask} does not broadcast to {scores}")
    return scores


class AttentionOps(TensorBase):
    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
        scale: float | None = None,
    ) -> Self:
        """`softmax(self @ key.T * scale) @ value` over the last two axes.

        A bool `attn_mask` is true where a query may attend, and any other is added to the scores.
        A fully masked query gives 0. With `enable_gqa`, neighbouring heads of the query
        share one head of the key and value. `scale` is 1 / sqrt(depth) by default.
        """
        return self._attend(key, value, attn_mask, dropout_p, is_causal, enable_gqa, scale)

    def _attend(
        self, key: Self, value: Self, attn_mask: Self | None, dropout_p: float, is_causal: bool,
        enable_gqa: bool, scale: float | None, earlier: Dim = 0,
    ) -> Self:  # fmt: skip
        """Under `is_causal`, every query also sees the `earlier` keys that a cache holds."""
        require_tensors(_OP, key=key, value=value)
        if not 0 <= dropout_p <= 1:
            raise ArgumentError(f"{_OP}: dropout_p {dropout_p} is not in [0, 1]")
        mask_shape = None if attn_mask is None else attn_mask.shape
        scores = _scores_shape(self.shape, key.shape, value.shape, mask_shape, enable_gqa)
        shape = (*scores[:-1], value.shape[-1])
        work = accumulator(dtype := float_type(common_type([self, key, value])))
        inputs = [x.cast(work) for x in (self, key, value)]
        if attn_mask is not None:
            mask = attn_mask if attn_mask.dtype is dtypes.bool else attn_mask.cast(work)
            mask = mask._reshape((1,) * (2 - mask.ndim) + mask.shape)
            pairs = zip(mask.shape, scores[-mask.ndim :], strict=True)
            inputs.append(mask._relabelled(tuple([n if n == 1 else size for n, size in pairs])))
        if enable_gqa and key.shape[-3] != self.shape[-3]:
            groups = upper(key.shape[-3])
            inputs = [_group_heads(x, groups) for x in inputs]
            scores = (*scores[:-3], *inputs[0].shape[-4:-2], *scores[-2:])
        q, k, v, *masks = inputs
        if scale is None and isinstance(depth := self.shape[-1], int):
            scale = 1 / math.sqrt(depth or 1)
        elif scale is None or isinstance(scale, TensorBase):  # Known only at run time.
            factor = q._count([-1]).maximum(1).rsqrt() if scale is None else scale
            q, scale = q * factor.cast(work), 1.0
        call = _AttentionCall(scores, unwrapped(scale), is_causal, earlier)
        if dropout_p and current().training:
            weights, row_sums, _ = call.weights(q, k, *masks)
            result = call.weighted_values(weights.dropout(dropout_p), row_sums, v)
        else:
            result = q._composite(call.forward, call.backward, k, v, *masks)
        return result._reshape(shape).cast(dtype)
