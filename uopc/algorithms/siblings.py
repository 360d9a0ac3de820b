"""Merges sibling reductions, which read one array, into one kernel that reads it once.

Their terms are stacked along a new axis, and each sibling becomes a slice of the result. Matmuls,
such as those for queries, keys and values, keep their shared operand and stack only the other.
"""

from collections.abc import Collection, Sequence

from uopc.ir import dag
from uopc.ir.combiner import reduces_tuples
from uopc.ir.contraction import matmul_in_graph
from uopc.ir.loop import iterations_read
from uopc.ir.ops import ELEMENTWISE, Ops
from uopc.ir.panels import unbroadcast
from uopc.ir.uop import UOp

_MAX_SIBLINGS, _MAX_DEPTH = 4, 2  # Plain reductions share an array within so many operations.


def find_siblings(nodes: Sequence[UOp], among: Collection[UOp]) -> list[list[UOp]]:
    """A group's members have equally many reductions behind them, so merging makes no cycle."""
    readers: dict[object, list[UOp]] = {}
    depths: dict[UOp, int] = {}
    for node in nodes:
        depths[node] = max([depths.get(x, 0) for x in node.inputs], default=0) + (node in among)
        if node in among and not reduces_tuples(node) and not iterations_read(node):
            for shared in _arrays_read(node):
                readers.setdefault((shared, node.arg, node.dtype, depths[node]), []).append(node)
    groups, taken = [], set[UOp]()
    for candidates in readers.values():
        if len(group := [node for node in candidates if node not in taken][:_MAX_SIBLINGS]) > 1:
            groups.append(group)
            taken.update(group)
    return groups


def _arrays_read(node: UOp) -> list[object]:
    terms = node.source
    if (matmul := matmul_in_graph(node)) is not None:
        if terms.op is not Ops.MUL or matmul.is_convolution:
            return []
        sides = [side for side in (0, 1) if terms.src[1 - side].op is Ops.EXPAND]
        return [(n, terms.src[n], unbroadcast(terms.src[1 - n]).shape) for n in sides]
    found = [terms]
    for _ in range(_MAX_DEPTH):
        found += [x for y in found if y.op in ELEMENTWISE for x in y.src if x.shape]
    return [x for x in dict.fromkeys(found) if x.op is not Ops.EXPAND]


def merged(group: Sequence[UOp]) -> list[UOp]:
    """The value of each."""
    first, count = group[0], len(group)
    shape = (count, *first.source.shape)
    if matmul_in_graph(first) is None:
        terms = _stacked([node.source for node in group])
    else:
        factors = []
        for each in zip(*[node.source.src for node in group], strict=True):
            parts = [*map(unbroadcast, each)]
            factors.append(parts[0] if len(set(each)) == 1 else dag.contiguous(_stacked(parts)))
        terms = dag.expand(factors[0], shape) * dag.expand(factors[1], shape)
    total = dag.contiguous(dag.reduce(terms, first.arg.op, [axis + 1 for axis in first.arg.axes]))
    parts = [
        dag.slice_(total, [n, *[0] * len(first.shape)], (1, *first.shape)) for n in range(count)
    ]
    return [dag.reshape(part, first.shape) for part in parts]


def _stacked(parts: Sequence[UOp]) -> UOp:
    shape = (len(parts), *parts[0].shape)
    number = dag.expand(
        dag.reshape(dag.iota(len(parts)), (len(parts), *[1] * len(shape[1:]))), shape
    )
    result = dag.expand(parts[-1], shape)
    for n in reversed(range(len(parts) - 1)):
        result = number.eq(n).where(dag.expand(parts[n], shape), result)
    return result
