"""Rewrites a graph's reductions into other algorithms with the same results, up to rounding.

This comes before work on frozen tensors is hoisted, so that a weight is transformed, stacked or
packed only once. Each rewrite is a choice (`ir/choices.py`):

- ALGORITHM: a convolution is `direct`, reads its image with `channels_last`, reads a copy of its
  windows (`im2col`), or uses `winograd` with tiles of some size.
- PACK: a matmul reads its `left` or `right` operand from panels of some width.
- MERGE: sibling reductions stay `apart`, or run `together`.
"""

from collections.abc import Callable, Container, Sequence

from uopc.algorithms import siblings
from uopc.algorithms.convolution import convolution_in
from uopc.algorithms.convolution_forms import algorithms_for, usual_algorithm, with_algorithm
from uopc.algorithms.packing import packings, with_packing
from uopc.ir import symbolic as sym
from uopc.ir.choices import Chooser
from uopc.ir.contraction import matmul_in_graph
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, is_empty, toposort
from uopc.params.choices import CHOICES
from uopc.target import Target


def choose_algorithms(
    nodes: Sequence[UOp], inputs_of: Callable[[UOp], Sequence[UOp]], frozen: Container[UOp],
    target: Target, chooser: Chooser,
) -> dict[UOp, UOp]:  # fmt: skip
    """The new form of each of `nodes`, or {} if none is rewritten.

    A node whose `inputs_of` are not its own inputs is a leaf.
    """
    sums = [x for x in nodes if x.op is Ops.REDUCE and x not in frozen and inputs_of(x) is x.inputs]
    sums = [node for node in sums if not is_empty(node.source.shape) and not target.is_gpu]
    groups = siblings.find_siblings(nodes, set(sums)) if chooser.minds("MERGE") else []
    group_of = {node: group for group in groups if _merges(group, chooser) for node in group}
    rewrites = {x: _rewrite_for(x, frozen, target, chooser) for x in sums if x not in group_of}
    if not group_of and not any(rewrites.values()):
        return {}

    def needed_first(node: UOp) -> Sequence[UOp]:
        return [x for member in group_of.get(node, [node]) for x in inputs_of(member)]

    new: dict[UOp, UOp] = {}

    def rebuilt(node: UOp) -> UOp:
        if inputs_of(node) is not node.inputs:
            return node
        return node.with_inputs(tuple([new.get(source, source) for source in node.inputs]))

    for node in toposort(nodes, needed_first):
        if node in new:
            continue
        members = group_of.get(node, [node])
        olds, rewrite = [*map(rebuilt, members)], rewrites.get(node)
        results = siblings.merged(olds) if node in group_of else [*map(rewrite or _same, olds)]
        if results != olds:
            _stamp(results, [source for old in olds for source in old.src], node)
        new.update(zip(members, results, strict=True))
    return new


def _same(node: UOp) -> UOp:
    return node


def _stamp(results: Sequence[UOp], sources: Sequence[UOp], replaced: UOp) -> None:
    """What was added belongs to the user's line that asked for the reduction."""
    for node in toposort(results, lambda x: () if x in sources or x.origin else x.src):
        node.origin = node.origin or replaced.origin


def _merges(group: Sequence[UOp], chooser: Chooser) -> bool:
    terms = sym.elements(group[0].source.shape) * len(group)
    is_matmul = matmul_in_graph(group[0]) is not None
    stake = CHOICES.merge_gain * CHOICES.seconds(terms) if is_matmul else CHOICES.seconds(0, terms)
    return chooser.pick("MERGE", group[0], "apart", lambda: ["together"], stake) == "together"


def _rewrite_for(
    node: UOp, frozen: Container[UOp], target: Target, chooser: Chooser
) -> Callable[[UOp], UOp] | None:
    """It is decided on the graph as given, and applied once the node's inputs are rewritten."""
    if node.source.op is not Ops.MUL or (matmul := matmul_in_graph(node)) is None:
        return None
    if not node.dtype.is_float:  # Integers are laid out for dot instructions.
        return None
    seconds = CHOICES.seconds(sym.elements(node.source.shape))
    algorithm = "direct"
    if matmul.is_convolution and (conv := convolution_in(node, matmul)) is not None:
        usual = usual_algorithm(conv, conv.terms.src[1 - conv.side] in frozen, target)
        stake = CHOICES.algorithm_gain * seconds
        algorithm = chooser.pick(
            "ALGORITHM", node, usual, lambda: algorithms_for(conv, target), stake
        )
    packing = "usual"
    if not algorithm.startswith("winograd"):
        stake = CHOICES.pack_gain * seconds
        packing = chooser.pick("PACK", node, packing, lambda: packings(matmul, target), stake)
    if (algorithm, packing) == ("direct", "usual"):
        return None
    return lambda new: with_packing(with_algorithm(new, algorithm), packing)
