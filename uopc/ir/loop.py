"""Loops in a graph, whose size does not grow with their number of iterations.

A loop's body is part of the graph itself: it is whatever depends on the loop's ITERATION, by way
of a CARRY or a ROW. All else that it reads is invariant, and is computed once, before the loop.
The LOOP holds only the recurrence. Each result is a node of its own (FINAL, STACKED or FOLDED), so
a gradient can ask for more of them later, and those that nothing reads cost nothing.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from uopc.dtype import VOID
from uopc.ir.ops import Combine, Loop, Member, Ops
from uopc.ir.symbolic import as_dim, as_uop
from uopc.ir.uop import Dim, UOp, toposort

LOOP_RESULTS = frozenset({Ops.FINAL, Ops.STACKED, Ops.FOLDED})


class _Tag:
    def __repr__(self) -> str:
        return "Tag()"


class LoopParts(NamedTuple):
    iteration: UOp
    trips: Dim
    initial: Sequence[UOp]
    following: Sequence[UOp]  # What each iteration passes on.


def new_iteration() -> UOp:
    return UOp(Ops.ITERATION, VOID, arg=_Tag())


def carry(iteration: UOp, position: int, like: UOp) -> UOp:
    return UOp(Ops.CARRY, like.dtype, (iteration,), Member(position), like.shape)


def row(iteration: UOp, array: UOp) -> UOp:
    return UOp(Ops.ROW, array.dtype, (iteration, array), None, array.shape[1:])


def make_loop(parts: LoopParts, kind: Loop) -> UOp:
    iteration, count, initial, following = parts
    return UOp(Ops.LOOP, VOID, (iteration, as_uop(count), *initial, *following), kind)


def parts_of(loop: UOp) -> LoopParts:
    iteration, count, *values = loop.src
    half = len(values) // 2
    return LoopParts(iteration, as_dim(count), values[:half], values[half:])


def final(loop: UOp, position: int) -> UOp:
    like = parts_of(loop).initial[position]
    return UOp(Ops.FINAL, like.dtype, (loop,), Member(position), like.shape)


def stacked(loop: UOp, value: UOp) -> UOp:
    return UOp(Ops.STACKED, value.dtype, (loop, value), None, (parts_of(loop).trips, *value.shape))


def folded(loop: UOp, value: UOp, op: Ops = Ops.ADD) -> UOp:
    return UOp(Ops.FOLDED, value.dtype, (loop, value), Combine(op), value.shape)


_iterations_read: weakref.WeakKeyDictionary[UOp, frozenset[object]] = weakref.WeakKeyDictionary()


def iterations_read(root: UOp) -> frozenset[object]:
    """The tags of the loops in whose bodies a node lies."""
    known = _iterations_read
    for node in toposort([root], lambda node: () if node in known else node.src):
        if node in known:
            continue
        tags = frozenset[object]().union(*[known[source] for source in node.src])
        if node.op is Ops.ITERATION:
            tags = frozenset([node.arg])
        elif node.op is Ops.LOOP or node.op in LOOP_RESULTS:
            tags -= {(node if node.op is Ops.LOOP else node.source).source.arg}
        known[node] = tags
    return known[root]


def varies_in(loop: UOp, value: UOp) -> bool:
    return loop.source.arg in iterations_read(value)
