"""Brings a kernel's loops to a normal form: no division in an index, and as few loops as may be."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from uopc.ir import symbolic as sym
from uopc.ir.kernel import (
    Kernel,
    blocks_of,
    length_of,
    make_range,
    own_guards,
    own_ranges,
    replace_ranges,
    size_of,
    with_loops,
)
from uopc.ir.ops import AxisType, Ops, Slot
from uopc.ir.rewrite import substitute
from uopc.ir.uop import UOp, toposort
from uopc.rangeify.guards import masks_to_guards


def tidy(ast: UOp) -> tuple[Kernel, list[UOp]]:
    """The kernel, numbered so that equal ones are identical, and the arguments of `ast`."""
    while (split := _split_a_divided_range(ast)) is not None:
        ast = split
    ast = masks_to_guards(ast)
    for number in range(len(blocks_of(ast))):
        ast = _order_loops(ast, blocks_of(ast)[number])
    while (merged := _merge_two_ranges(ast)) is not None:
        ast = merged
    return _renumber(ast)


def memory_order(ranges: Sequence[UOp], values: Sequence[UOp]) -> list[UOp]:
    """`ranges` from the longest stride to the shortest, in the largest buffer that has them all."""
    accesses = [
        node
        for node in toposort(values)
        if node.op is Ops.LOAD and node.src[1].counters >= set(ranges)
    ]
    if not accesses:
        return list(ranges)
    return _by_stride(ranges, max(accesses, key=lambda node: length_of(node.src[0])).src[1])


def _by_stride(ranges: Sequence[UOp], index: UOp) -> list[UOp]:
    weights = sym.terms(index)[0]

    def reach(rng: UOp) -> int:
        return max((abs(w) for term, w in weights.items() if rng in term.counters), default=0)

    return sorted(ranges, key=lambda rng: -reach(rng))


def _order_loops(ast: UOp, block: UOp) -> UOp:
    ranges = own_ranges(block)
    if len(ranges) < 2 or block.op is Ops.STAGE:
        return ast
    if block.op is Ops.FOLD:
        ordered = memory_order(ranges, block.src[1:])
    else:
        ordered = _by_stride(ranges, block.src[1].src[1])
        # Whatever a nested block reads comes first, so that it is not computed twice.
        nested = [other.ranges for other in blocks_of(ast)[:-1]]
        ordered.sort(key=lambda rng: (not rng.arg.ordered, -sum(rng in read for read in nested)))
        in_order = iter(rng for rng in ranges if rng.arg.ordered)
        ordered = [next(in_order) if rng.arg.ordered else rng for rng in ordered]
    if tuple(ordered) == ranges:
        return ast
    return substitute([ast], {block: with_loops(block, ordered, own_guards(block))})[0]


def _next_id(nodes: Collection[UOp]) -> int:
    return 1 + max(int(node.arg.id) for node in nodes if node.op is Ops.RANGE)


def _split_a_divided_range(ast: UOp) -> UOp | None:
    nodes = toposort([ast])
    for node in nodes:
        if node.op not in (Ops.IDIV, Ops.MOD) or node.dtype is not sym.ZERO.dtype:
            continue
        if node.src[1].op is not Ops.CONST or (divisor := node.src[1].arg) < 2:
            continue
        for rng, weight in sym.terms(node.src[0])[0].items():
            if rng.op is not Ops.RANGE or divisor % weight:
                continue
            is_scan = rng.arg.ordered and rng.arg.type is AxisType.REDUCE
            inner_size = divisor // abs(weight)
            if is_scan or not 1 < inner_size < size_of(rng) or size_of(rng) % inner_size:
                continue
            outer = make_range(rng.arg._replace(size=size_of(rng) // inner_size))
            inner = make_range(rng.arg._replace(id=_next_id(nodes), size=inner_size))
            value = sym.add(sym.mul(outer, inner_size), inner)
            return replace_ranges(ast, {rng: value}, {rng: (outer, inner)})
    return None


def _merge_two_ranges(ast: UOp) -> UOp | None:
    nodes = toposort([ast])
    # Each way in which the kernel reads a counter, as a weighted sum.
    sums = [sym.terms(node)[0] for node in nodes if node.op is Ops.AFFINE]
    for node in nodes:
        if node.op is not Ops.AFFINE:
            read = node.src[node.arg :] if node.op is Ops.LOOPS else node.src
            sums += [{source: 1} for source in read if source.op is Ops.RANGE]
    for block in blocks_of(ast):
        ranges = own_ranges(block)
        for outer, inner in itertools.pairwise(ranges):
            if outer.arg.type is inner.arg.type and all(
                weights.get(outer, 0) == weights.get(inner, 0) * size_of(inner) for weights in sums
            ):
                both = make_range(inner.arg._replace(size=size_of(outer) * size_of(inner)))
                values = {outer: sym.ZERO, inner: both}
                return replace_ranges(ast, values, {outer: (), inner: (both,)})
    return None


def _renumber(ast: UOp) -> tuple[Kernel, list[UOp]]:
    nodes = toposort([ast])
    ranges = [rng for block in reversed(blocks_of(ast)) for rng in own_ranges(block)]
    renamed = {rng: make_range(rng.arg._replace(id=number)) for number, rng in enumerate(ranges)}
    order = tuple(renamed.values())
    arguments = [node for op in (Ops.PARAM, Ops.VAR) for node in nodes if node.op is op]
    for number, node in enumerate(arguments):
        arg = Slot(number) if node.op is Ops.PARAM else node.arg._replace(name=str(number))
        renamed[node] = UOp(node.op, node.dtype, (), arg, node.shape)
    return Kernel(substitute([ast], renamed, sym.SIMPLIFY)[0], order), arguments
