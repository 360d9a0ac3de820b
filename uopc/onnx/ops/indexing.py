"""Gathers and scatters. A negative index counts from the end, and one out of range is an error."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from uopc.dtype import dtypes
from uopc.ir import symbolic
from uopc.ir.uop import Dim
from uopc.onnx.ops.shapes import along_axis, axis_in
from uopc.onnx.registry import op, unless_among
from uopc.onnx.values import require_rank, require_shape
from uopc.tensor import Tensor
from uopc.tensor.arguments import fixed

_COMBINES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_refuses = unless_among(reduction=("none", "mean", *_COMBINES))


def _nonnegative(indices: Tensor, size: Dim) -> Tensor:
    return (indices < 0).where(indices + size, indices)


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction != "mean":
        return x.scatter_reduce(axis, indices, updates, _COMBINES[reduction])
    if x.dtype.is_float:
        return x.scatter_reduce(axis, indices, updates, "mean").cast(x.dtype)
    # Quotients and remainders are summed separately, since the sum itself may not fit.
    wide = dtypes.uint64 if x.dtype is dtypes.uint64 else dtypes.int64
    count = x.ones_like(dtype=wide).scatter_reduce(axis, indices, 1, "sum")
    counts = count.gather(axis, indices)
    quotients = (x // count).scatter_reduce(axis, indices, updates // counts, "sum")
    remainders = (x % count).scatter_reduce(axis, indices, updates % counts, "sum")
    return (quotients + remainders // count).cast(x.dtype)


@op("GatherElements", symbolic=True)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _nonnegative(indices, x.shape[axis_in(axis, x.ndim)]))


@op("Scatter", symbolic=True, refuses=_refuses)
@op("ScatterElements", symbolic=True, refuses=_refuses)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    require_shape("updates", updates, *indices.shape)
    axis = axis_in(axis, x.ndim)
    return _scatter(x, axis, _nonnegative(indices, x.shape[axis]), updates, reduction)


def _as_row_lookup(name: str, x: Tensor, indices: Tensor, batch_dims: int) -> tuple[Tensor, Tensor]:
    """`x` as (batch, row, rest), and for each index tuple its row, as (batch, tuple, rest)."""
    require_rank(indices, batch_dims + 1)
    (depth,) = fixed(name, indices.shape[-1:])
    batch, end = x.shape[:batch_dims], batch_dims + depth
    if batch_dims < 0 or end > x.ndim or indices.shape[:batch_dims] != batch:
        raise ValueError(f"indices of shape {indices.shape} do not fit the shape {x.shape}")
    row = Tensor.zeros(indices.shape[:-1], dtype=dtypes.int64)
    for n, size in enumerate(x.shape[batch_dims:end]):
        row = row * size + indices[..., n]._checked_index(name, size)
    outer, rows, rest = map(symbolic.product, (batch, x.shape[batch_dims:end], x.shape[end:]))
    tuples = symbolic.product(indices.shape[batch_dims:-1])
    return x.reshape(outer, rows, rest), row.reshape(outer, tuples, 1).expand(outer, tuples, rest)


@op("GatherND", symbolic=True)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _as_row_lookup("GatherND", x, indices, batch_dims)
    rest = x.shape[batch_dims:][fixed("GatherND", indices.shape[-1:])[0] :]
    return table._gather(rows, 1).reshape(indices.shape[:-1] + rest)


@op("ScatterND", symbolic=True, refuses=_refuses)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    table, rows = _as_row_lookup("ScatterND", x, indices, 0)
    rest = x.shape[fixed("ScatterND", indices.shape[-1:])[0] :]
    require_shape("updates", updates, *indices.shape[:-1], *rest)
    return _scatter(table, 1, rows, updates.reshape(rows.shape), reduction).reshape(x.shape)


@op("OneHot", symbolic=True)
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    require_shape("values", values, 2)
    if depth < 1:
        raise ValueError(f"expected a depth of 1 or more, got {depth}")
    indices = indices.long().unsqueeze(axis := axis_in(axis, indices.ndim + 1))
    classes = along_axis(Tensor.arange(depth), axis, indices.ndim)
    return (_nonnegative(indices, depth) == classes).where(values[1], values[0])


@op("ReverseSequence", symbolic=True, refuses=unless_among(batch_axis=(0, 1), time_axis=(0, 1)))
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require_rank(x, 2)
    if batch_axis == time_axis:
        raise ValueError(f"the batch and the time are both on axis {time_axis}")
    require_shape("sequence_lens", lengths, x.shape[batch_axis])
    lengths = lengths._checked_index("ReverseSequence", x.shape[time_axis] + 1, negatives=False)
    ends, now = x._across(batch_axis, lengths), x._positions(time_axis)
    return x._gather((now < ends).where(ends - 1 - now, now), time_axis)


@op("TfIdfVectorizer", refuses=unless_among(mode=("TF", "IDF", "TFIDF")))
def tf_idf(
    x: Tensor, *, mode: str, pool_int64s: Sequence[int], ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int], min_gram_length: int, max_gram_length: int, max_skip_count: int,
    weights: Sequence[float] = (),
) -> Tensor:  # fmt: skip
    require_rank(x, 1, 2)
    (size,), counts = fixed("TfIdfVectorizer", x.shape[-1:]), []
    edges = itertools.pairwise([*ngram_counts, len(pool_int64s)])
    for length, (start, end) in enumerate(edges, 1):
        grams = Tensor(pool_int64s[start:end], dtype=dtypes.int64).unflatten(0, (-1, length))
        found = Tensor.zeros(*x.shape[:-1], grams.shape[0])
        for gap in range(1, 2 if length == 1 else min(max_skip_count, size) + 2):
            span = (length - 1) * gap + 1
            if min_gram_length <= length <= max_gram_length and span <= size:
                seen = x.unfold(-1, span, 1)[..., None, ::gap]
                found = found + (seen == grams).all(-1).sum(-2)
        counts.append(found)
    y = Tensor.cat(*counts, dim=-1)
    y = y.minimum(1) if mode == "IDF" else y
    y = y * Tensor(weights) if weights and mode != "TF" else y
    zeros = Tensor.zeros(*x.shape[:-1], max(ngram_indexes) + 1)
    return zeros.scatter_reduce(-1, Tensor(ngram_indexes).expand(y.shape), y, "sum")
