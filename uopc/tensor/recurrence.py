"""The first-order linear recurrence, in work that is linear in its length."""

from __future__ import annotations

from uopc.ir import graph
from uopc.ir.uop import UOp, upper
from uopc.tensor.arguments import resized

_BLOCK = 8  # Steps that are written out. Each level of blocks is a kernel or two.


def recur(terms: UOp, factors: UOp, axis: int) -> UOp:
    """`y[i] = terms[i] + factors[i] * y[i - 1]`, from `y[0] = terms[0]`.

    A block of steps is itself one such step, so the ends of the blocks are a shorter recurrence.
    """
    shape, size = terms.shape, upper(terms.shape[axis])
    if not isinstance(shape[axis], int):  # Steps past the end do not affect those before it.
        longest = graph.expand(terms.const_like(0), resized(shape, axis, size))
        used = graph.slice_(graph.hole(longest.shape, terms.dtype), [0] * len(shape), shape)
        terms, factors = (graph.update(longest, x, used) for x in (terms, factors))
        return graph.apply_view(used, recur(terms, factors, axis))
    if size <= 1:
        return terms
    width = min(size, _BLOCK)
    count = -(-size // width)
    padded, blocks = resized(shape, axis, count * width), resized(shape, axis, count, width)
    origin = [0] * len(shape)
    # An infinity in the first factor, which nothing precedes, must not spread as NaN.
    factors = _one_later(_part(factors, axis, 1, size - 1), axis)
    terms, factors = (
        graph.reshape(graph.pad(graph.contiguous(x), origin, padded), blocks)
        for x in (terms, factors)
    )
    steps = [[_part(x, axis + 1, step, 1) for x in (terms, factors)] for step in range(width)]
    carried = terms.const_like(0)
    if count > 1:
        end, gain = steps[0]
        for term, factor in steps[1:]:
            end, gain = term + factor * end, factor * gain
        ends = graph.contiguous(recur(end, gain, axis))
        carried = graph.expand(_one_later(_part(ends, axis, 0, count - 1), axis), blocks)
    along = resized((1,) * len(blocks), axis + 1, width)
    place = graph.expand(graph.reshape(graph.iota(width), along), blocks)
    for step, (term, factor) in enumerate(steps):
        advanced = graph.expand(term, blocks) + graph.expand(factor, blocks) * carried
        carried = (place < step).where(carried, advanced)
    return _part(graph.reshape(graph.contiguous(carried), padded), axis, 0, size)


def _part(x: UOp, axis: int, start: int, size: int) -> UOp:
    return graph.slice_(x, resized((0,) * len(x.shape), axis, start), resized(x.shape, axis, size))


def _one_later(x: UOp, axis: int) -> UOp:
    """With a 0 put first."""
    before = [int(other == axis) for other in range(len(x.shape))]
    return graph.pad(x, before, resized(x.shape, axis, upper(x.shape[axis]) + 1))
