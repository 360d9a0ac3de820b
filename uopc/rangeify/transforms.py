"""Spells out a TRANSFORM in scalar arithmetic.

Each result is a selection, by its index, among the formulas of all results. Once a schedule has
unrolled that index the selections fold away, and the results share their partial sums.
"""

import itertools
from collections.abc import Sequence

from uopc.ir import symbolic as sym
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.rangeify.indexing import Point

Row = Sequence[float]


def points_read(node: UOp, point: Point) -> list[Point]:
    """Of its source, in row-major order."""
    axes, matrix = node.arg
    each = itertools.product(map(sym.as_uop, range(len(matrix[0]))), repeat=len(axes))
    return [point.with_axes(axes, indices) for indices in each]


def transformed(node: UOp, point: Point, values: Sequence[UOp]) -> UOp:
    """`values` are those at `points_read`."""
    axes, matrix = node.arg
    for axis in reversed(axes):
        lines = [values[n : n + len(matrix[0])] for n in range(0, len(values), len(matrix[0]))]
        values = [_selected(point.at[axis], _products(matrix, line)) for line in lines]
    return values[0]


def _selected(index: UOp, values: Sequence[UOp]) -> UOp:
    result = values[-1]
    for number in reversed(range(len(values) - 1)):
        result = sym.SIMPLIFY.step(sym.equal(index, number).where(values[number], result))
    return result


def _products(matrix: Sequence[Row], values: Sequence[UOp]) -> list[UOp]:
    """Interpolation at the points p and -p gives pairs of columns, or of rows, that share work."""
    columns = [[abs(row[n]) for row in matrix] for n in range(len(values))]
    pairs = [n for n in range(1, len(values) - 1, 2) if columns[n] == columns[n + 1]]
    results = []
    for row in matrix:
        terms = list(zip(row, values, strict=True))
        if not pairs:
            results.append(_even_plus_odd(terms))
            continue
        for n in pairs:
            both = values[n].alu(Ops.ADD if row[n] == row[n + 1] else Ops.SUB, values[n + 1])
            terms[n : n + 2] = (row[n], both), (0, both)
        results.append(_weighted_sum(terms))
    return results


def _even_plus_odd(terms: Sequence[tuple[float, UOp]]) -> UOp:
    halves = []
    for half in terms[::2], terms[1::2]:
        if weights := [weight for weight, _ in half if weight]:
            scale = weights[-1]
            halves.append((scale, _weighted_sum([(weight / scale, x) for weight, x in half])))
    return _weighted_sum(halves)


def _weighted_sum(terms: Sequence[tuple[float, UOp]]) -> UOp:
    (weight, total), *others = sorted((term for term in terms if term[0]), key=lambda x: x[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, x in others:
        if abs(weight) == 1:
            total = total + x if weight > 0 else total - x
        else:
            total = x.alu(Ops.FMA, weight, total)
    return total
