"""Turns masks into guards, so that loops skip what a mask hides."""

from __future__ import annotations

from collections.abc import Collection

from uopc.ir import symbolic as sym
from uopc.ir.graph import identity
from uopc.ir.kernel import blocks_of, load, make_loops, own_guards, own_ranges, with_loops
from uopc.ir.ops import Ops
from uopc.ir.rewrite import Pattern, Rules, any_, rewrite, substitute
from uopc.ir.uop import UOp, toposort

_MASKS = Rules("guards")


def masks_to_guards(ast: UOp) -> UOp:
    return _bound_stages_by_their_readers(rewrite(ast, _MASKS))


@_MASKS.rule(Pattern(Ops.FOLD, any_("loops"), Pattern(Ops.WHERE, name="value"), name="fold"))
def bound_a_masked_reduction(fold: UOp, loops: UOp, value: UOp) -> UOp:
    """A mask that only hides elements from the reduction becomes a bound on its loops."""
    ranges, guards = loops.src[: loops.arg], list(loops.src[loops.arg :])
    while value.op is Ops.WHERE and value.src[2] is identity(fold.arg.op, value.dtype):
        conditions = sym.conjuncts(value.src[0])
        if not (bounds := [c for c in conditions if _is_bound(c, ranges)]):
            break
        guards += [bound.src[0] for bound in bounds]
        inner = _without_gates(value.src[1], bounds)
        rest = sym.conjoin(*[condition for condition in conditions if condition not in bounds])
        value = sym.SIMPLIFY.step(rest.where(inner, value.src[2]))
    return fold.with_inputs((make_loops(ranges, guards), value))


def _is_bound(condition: UOp, ranges: Collection[UOp]) -> bool:
    if condition.op is not Ops.CMPLT or condition.src[1] is not sym.ZERO:
        return False
    terms = sym.terms(condition.src[0])[0]
    is_linear = all(term.op in (Ops.RANGE, Ops.VAR) and not term.src for term in terms)
    return is_linear and any(term in ranges for term in terms)


def _without_gates(value: UOp, bounds: Collection[UOp]) -> UOp:
    """Loads that read every counter of a bound are kept in place by it."""
    ungated = {}
    for node in toposort([value]):
        if node.op is Ops.LOAD and len(node.src) == 3 and node.src[0].op is Ops.PARAM:
            buffer, index, gate = node.src
            read = sym.terms(index)[0].keys()
            kept = [c for c in sym.conjuncts(gate) if c not in bounds or not c.ranges <= read]
            ungated[node] = load(buffer, index, sym.conjoin(*kept))
    return substitute([value], ungated)[0]


def _bound_stages_by_their_readers(ast: UOp) -> UOp:
    """A staged row need not reach further than every reader does, as under a causal mask."""
    for number in reversed(range(len(blocks_of(ast)))):
        stage = blocks_of(ast)[number]
        if stage.op is not Ops.STAGE or stage.arg.scan or len(own_ranges(stage)) != 1:
            continue
        (counter,) = own_ranges(stage)
        owners = {rng: block for block in blocks_of(ast) for rng in own_ranges(block)}
        shared: list[UOp] | None = None
        for node in toposort([ast]):
            if node.op is Ops.LOAD and node.src[0] is stage:
                index = node.src[1]
                guards = own_guards(owners[index]) if index in owners else ()
                mapped = substitute(guards, {index: counter}, sym.SIMPLIFY)
                shared = [guard for guard in mapped if shared is None or guard in shared]
        reach = stage.ranges | {counter}
        if bounds := [g for g in shared or () if counter in g.counters and g.counters <= reach]:
            bounded = with_loops(stage, [counter], [*own_guards(stage), *bounds])
            ast = substitute([ast], {stage: bounded})[0]
    return ast
