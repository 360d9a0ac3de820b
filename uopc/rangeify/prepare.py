"""Rewrites of a graph before it is cut."""

from __future__ import annotations

from uopc.ir import graph
from uopc.ir.ops import MOVEMENT, Ops
from uopc.ir.rewrite import Pattern, Rules, any_, constant
from uopc.ir.uop import UOp, capacity, upper
from uopc.rangeify.costs import product_operands

PREPARE = Rules("prepare")
rule = PREPARE.rule

_MOST_PARTS = 64
_SHORTEST_PART = 512
_MOST_PARTIALS = 1 << 15


def _uniform_value(x: UOp) -> UOp | None:
    while x.op in MOVEMENT and x.op not in (Ops.PAD, Ops.UNWINDOW):
        x = x.src[0]
    return x if x.op is Ops.CONST else None


@rule(Pattern(Ops.MUL, any_("x"), any_("y"), name="product"))
def drop_a_factor_of_one(product: UOp, x: UOp, y: UOp) -> UOp | None:
    for kept, other in (x, y), (y, x):
        if (value := _uniform_value(other)) is not None and value.arg == 1:
            return graph.expand(kept, product.shape)
    return None


@rule(Pattern(Ops.CAST, constant("x"), name="cast"))
def cast_a_constant(cast: UOp, x: UOp) -> UOp | None:
    return None if x.dtype.is_float and not cast.dtype.is_float else cast.const_like(x.arg)


@rule(Pattern({Ops.UPDATE, Ops.SCATTER}, name="write"))
def drop_a_write_of_nothing(write: UOp) -> UOp | None:
    return None if capacity(write.src[1].shape) else write.src[0]


@rule(Pattern(Ops.REDUCE, any_("x"), name="total"))
def split_a_long_reduction(total: UOp, x: UOp) -> UOp | None:
    """With few results there is nothing to share among threads, so reduce in parts first.

    The parts depend on the shape alone, which keeps the bits equal at any number of threads.
    """
    op, axes = total.arg
    results = capacity(total.shape)
    if not results or any(isinstance(size, UOp) for size in x.shape):
        return None
    length, first = capacity(x.shape) // results, axes[0]
    if product_operands(total):  # Its schedule can divide the results, and block the sum itself.
        most_results = min(length // 8, _MOST_PARTIALS // 8)
    else:
        of_rows = all(size == 1 for size in total.shape[first:])
        most_results = 8 if of_rows else min(length, _MOST_PARTIALS // 8)
    if length < 4 * _SHORTEST_PART or length * results < 1 << 16 or results > most_results:
        return None
    size = upper(x.shape[first])
    wanted = min(_MOST_PARTS, length // _SHORTEST_PART, _MOST_PARTIALS // results)
    parts = max(n for n in range(1, wanted + 1) if size % n == 0)
    if 4 * parts < wanted and parts < size:
        parts = size if size <= 4 * wanted else wanted
    chunk = -(-size // parts)
    parts = -(-size // chunk)
    head, tail = x.shape[:first], x.shape[first + 1 :]
    x = graph.pad(x, [0] * len(x.shape), (*head, parts * chunk, *tail), graph.identity(op, x.dtype))
    x = graph.reshape(x, (*head, parts, chunk, *tail))
    order = [first, *range(first), *range(first + 1, len(x.shape))]
    partial = graph.reduce(graph.permute(x, order), op, [axis + 1 for axis in axes])
    return graph.reshape(graph.reduce(graph.contiguous(partial), op, [0]), total.shape)
