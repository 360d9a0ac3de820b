"""Rewrites that take work out of a graph's loops."""

import functools

from uopc.ir import dag
from uopc.ir import symbolic as sym
from uopc.ir.contraction import matmul_in_graph
from uopc.ir.loop import LOOP_RESULTS, folded, iterations_read, parts_of, row, stacked, varies_in
from uopc.ir.ops import Ops
from uopc.ir.panels import packed_operand, unbroadcast
from uopc.ir.rewrite import Pattern, Rules, any_
from uopc.ir.uop import UOp, is_empty
from uopc.params.cpu import CPU

_LOOPS = Rules("loops")
rule = _LOOPS.rule


@rule(Pattern({*LOOP_RESULTS, Ops.CARRY, Ops.ROW}, name="x"))
def drop_an_empty_value(x: UOp) -> UOp | None:
    return dag.empty(x.shape, x.dtype) if is_empty(x.shape) else None


@rule(Pattern({Ops.FINAL, Ops.FOLDED}, name="x"))
def skip_a_loop_that_never_runs(x: UOp) -> UOp | None:
    if x.source.arg.conditional or (parts := parts_of(x.source)).trips != 0:
        return None
    if x.op is Ops.FINAL:
        return parts.initial[int(x.arg.position)]
    return dag.expand(dag.identity(x.arg.op, x.dtype), x.shape)


@rule(Pattern(Ops.ROW, any_("iteration"), Pattern(Ops.EXPAND, any_("x")), name="taken"))
def take_a_row_before_broadcasting(taken: UOp, iteration: UOp, x: UOp) -> UOp:
    each = dag.reshape(x, x.shape[1:]) if x.shape[0] == 1 else row(iteration, x)
    return dag.expand(each, taken.shape)


@rule(Pattern(Ops.STACKED, any_("loop"), any_("x"), name="stack"))
def stack_before_moving(stack: UOp, loop: UOp, x: UOp) -> UOp | None:
    """So that one stack serves every view of a value, and a broadcast is never stored."""
    if not varies_in(loop, x):
        return dag.expand(x, stack.shape)
    if x.op is Ops.ROW and x.source is loop.source:
        return dag.relabel(x.src[1], stack.shape)
    if x.op not in (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND):
        return None
    inner = stacked(loop, x.source)
    if x.op is Ops.PERMUTE:
        return dag.permute(inner, [0, *(axis + 1 for axis in x.arg.order)])
    return (dag.reshape if x.op is Ops.RESHAPE else dag.expand)(inner, stack.shape)


@rule(Pattern(Ops.FOLDED, any_("loop"), any_("x"), name="total"))
def sum_products_after_the_loop(total: UOp, loop: UOp, x: UOp) -> UOp | None:
    """A weight's gradient is then one large matmul, and not a thin one in each iteration."""
    if total.arg.op is not Ops.ADD:
        return None
    if x.op in (Ops.RESHAPE, Ops.PERMUTE):
        return dag.move_like(x, folded(loop, x.source))
    if x.op is Ops.ADD and x.lhs.shape == x.rhs.shape:
        return folded(loop, x.lhs) + folded(loop, x.rhs)
    is_a_sum = x.op is Ops.REDUCE and x.arg.op is Ops.ADD
    terms, axes = (x.source, x.arg.axes) if is_a_sum else (x, ())
    if terms.op is not Ops.MUL or any(factor.op is not Ops.EXPAND for factor in terms.src):
        return None
    products = stacked(loop, terms.lhs) * stacked(loop, terms.rhs)
    return dag.reshape(dag.reduce(products, Ops.ADD, [0, *(n + 1 for n in axes)]), total.shape)


@functools.cache
def rules_for_loops(vector_bytes: int | None) -> Rules:
    """`vector_bytes` is that of a CPU. A GPU packs nothing beforehand."""
    rules = Rules("loops", _LOOPS)

    @rules.rule(Pattern(Ops.REDUCE, Pattern(Ops.MUL, name="terms"), name="reduction"))
    def pack_an_invariant_operand(reduction: UOp, terms: UOp) -> UOp | None:
        if not vector_bytes or not (matmul := matmul_in_graph(reduction)) or matmul.is_convolution:
            return None
        for side, rows in enumerate(matmul.free_axes[::-1]):
            weight, other = terms.src[side], terms.src[1 - side]
            if not iterations_read(weight) < iterations_read(other):
                continue
            if sym.elements(unbroadcast(weight).shape) < CPU.min_prepacked_elements:
                continue
            height = sym.elements(tuple([terms.shape[n] for n in rows]))
            width = CPU.panel_vectors(height) * vector_bytes // reduction.dtype.itemsize
            if (packed := packed_operand(matmul, side, width)) is not None:
                factors = (other, packed) if side else (packed, other)
                return reduction.with_inputs((factors[0] * factors[1], *reduction.inputs[1:]))
        return None

    return rules
