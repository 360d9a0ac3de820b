"""Translates symbolic sizes into the formulas that a run evaluates."""

from collections.abc import Callable, Sequence

from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, UOp, toposort
from uopc.runtime.formulas import Evaluator, Formula, evaluator


def formula_of(size: Dim, slot_of: Callable[[UOp], int] = lambda var: var.arg.slot) -> Formula:
    if isinstance(size, int):
        return size
    done: dict[UOp, Formula] = {}
    for node in toposort([size]):
        operands = [done[source] for source in node.src]
        if node.op is Ops.VAR:
            done[node] = "slot", slot_of(node)
        elif node.op is Ops.AFFINE:
            pairs = zip(operands, node.arg.weights, strict=True)
            terms = [term if weight == 1 else ("MUL", term, weight) for term, weight in pairs]
            done[node] = "SUM", *terms, node.arg.offset
        else:
            done[node] = node.arg if node.op is Ops.CONST else (node.op.name, *operands)
    return done[size]


def size_evaluator(sizes: Sequence[Dim], variables: Sequence[UOp] | None = None) -> Evaluator:
    """It takes the values of `variables`, or else a plan's table."""
    if variables is None:
        return evaluator([formula_of(size) for size in sizes])
    return evaluator([formula_of(size, variables.index) for size in sizes])
