"""Keeps one value from having two roundings.

The last bits of a float sum depend on the schedule of its kernel. So if a plan computes a sum that
an earlier one fused away, the two may differ, and `x == x.max()` could be false everywhere. Two
rules prevent that. A tensor that the user still holds is stored along with any result that *shows*
it (depends on its exact bits), and a stored result is not reused in a graph that recomputes a sum
which that result shows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from uopc.dtype import dtypes
from uopc.engine.storage import Storage, memo, nbytes_of
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, toposort

# A larger value, such as all pairwise distances, may fit in memory only because it is fused away.
_MOST_PINNED_BYTES = 64 << 20
_COMBINING, _EXACT = frozenset({Ops.REDUCE, Ops.SCAN}), (Ops.MAX, Ops.MIN)
_runs = itertools.count()


def is_float_sum(node: UOp) -> bool:
    return node.op in _COMBINING and node.dtype.is_float and node.arg.op not in _EXACT


def _is_known(node: UOp) -> bool:
    return node.memo is not None and node.memo.known is not None


def _shown_by(results: Sequence[UOp]) -> list[UOp]:
    """The values whose bits can reach `results` unchanged, or by exact arithmetic, in order."""
    boolean = dtypes.bool

    def sources(node: UOp) -> tuple[UOp, ...]:
        if (memo := node.memo) is not None and memo.known is not None:
            return ()
        hides_bits = node.dtype is boolean or (node.op in _COMBINING and is_float_sum(node))
        return () if hides_bits else node.src

    return toposort(results, sources)


def _sums_among(nodes: Sequence[UOp]) -> set[UOp]:
    return {node for node in nodes if node.op in _COMBINING and is_float_sum(node)}


def _known_among(nodes: Sequence[UOp]) -> list[UOp]:
    return [node for node in nodes if (memo := node.memo) is not None and memo.known is not None]


def tensors_to_pin(nodes: Sequence[UOp], targets: Sequence[Storage], device: str) -> list[Storage]:
    """Live tensors to store along with `targets`: the first one after each sum that they show."""
    if not (sums := _sums_among(nodes)):
        return []
    results = dict.fromkeys([storage.value for storage in targets])
    pinned, unstable = [], set[UOp]()
    for node in _shown_by(list(results)):
        is_unstable = node in sums or not unstable.isdisjoint(node.src)
        if is_unstable and node not in results and not _is_known(node):
            holder = node.memo and node.memo.holder(node, device)
            if holder and nbytes_of(node) <= _MOST_PINNED_BYTES:
                pinned.append(holder)
            else:
                unstable.add(node)
    return pinned


def note_roundings(nodes: Sequence[UOp], results: Sequence[UOp]) -> None:
    """Before `results` become known, notes on each the run of every sum that it may show."""
    run, roundings, showing = next(_runs), {}, set[UOp]()
    known = _known_among(nodes)
    # The nodes whose bits depend on which run computes them, or computed them.
    rounded = _sums_among(nodes).difference(known) | {x for x in known if x.memo.roundings}
    for node in _shown_by(results) if rounded else ():
        if node in rounded:
            roundings[id(node)] = node.memo.run if _is_known(node) else run
            showing.add(node)
        elif not showing.isdisjoint(node.src) and node.dtype is not dtypes.bool:
            showing.add(node)
    for node in showing.intersection(results):
        if not _is_known(node):  # They share one dict, which at worst makes too many of them stale.
            memo(node).run, memo(node).roundings = run, roundings


def stale_results(nodes: Sequence[UOp]) -> list[UOp]:
    """The known values in `nodes` that show a sum from another run than the other nodes do."""
    if not (known := [node for node in _known_among(nodes) if node.memo.roundings]):
        return []
    runs = {id(node): node.memo.run if _is_known(node) else None for node in nodes}
    distinct = {id(node.memo.roundings): node.memo.roundings for node in known}
    stale = set()
    for key, roundings in distinct.items():
        if any(runs.setdefault(sum_id, run) != run for sum_id, run in roundings.items()):
            stale.add(key)
    return [node for node in known if id(node.memo.roundings) in stale]
