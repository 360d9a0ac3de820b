"""Finds a `backward` or `gradient` in a subgraph that would have to go on beyond its placeholders.

It would stop at their leaves, and so leave out terms. That is an error, since the tape on the other
side, or of an earlier iteration, is not there to be walked.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from uopc.tensor.autograd.tape import GradNode, ancestry


class Backpropagation(NamedTuple):
    leaves: set[GradNode]  # Those that it reached.
    targets: (
        set[GradNode] | None
    )  # The leaves that `gradient` was asked about. None for `backward`.


def leaves_behind(roots: Iterable[GradNode | None]) -> set[GradNode]:
    return {node for node in ancestry(roots) if not node.parents}


def is_cut_short(
    walk: Backpropagation, captured: Mapping[GradNode, GradNode],
    sources: Mapping[GradNode, list[GradNode | None]],
) -> bool:  # fmt: skip
    """`captured` has the real node for the leaf of each tensor from outside.

    `sources` has the nodes of a row's array, of a carry's first value, and of the next value of a
    carry or a written tensor, which leads back to placeholders.
    """
    behind = dict(sources)
    behind |= {leaf: [*real.parents, *sources.get(leaf, ())] for leaf, real in captured.items()}
    earlier: set[GradNode] = set()
    frontier = walk.leaves
    while found := set(ancestry(x for leaf in frontier for x in behind.get(leaf, ()))) - earlier:
        earlier |= found
        frontier = found
    reals = {
        captured.get(node, node) for node in earlier if node in captured or node not in sources
    }
    if walk.targets is None:
        return any(node.tracked and not node.parents for node in reals)
    return any(captured.get(target) in reals for target in walk.targets)
