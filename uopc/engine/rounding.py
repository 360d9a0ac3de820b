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
_runs = itertools.count()


def is_float_sum(node: UOp) -> bool:
    combines = node.op is Ops.REDUCE or node.op is Ops.SCAN
    return combines and node.dtype.is_float and node.arg.op not in (Ops.MAX, Ops.MIN)


def _is_known(node: UOp) -> bool:
    return node.memo is not None and node.memo.known is not None


def _is_rounded(node: UOp) -> bool:
    """Whether the node's bits depend on which run computes it, or computed it."""
    return bool(node.memo.roundings) if _is_known(node) else is_float_sum(node)


def _shown_by(results: Sequence[UOp]) -> list[UOp]:
    """The values whose bits can reach `results` unchanged, or by exact arithmetic, in order."""

    def sources(node: UOp) -> tuple[UOp, ...]:
        hides_bits = node.dtype is dtypes.bool or is_float_sum(node)
        return () if hides_bits or _is_known(node) else node.src

    return toposort(results, sources)


def tensors_to_pin(nodes: Sequence[UOp], targets: Sequence[Storage], device: str) -> list[Storage]:
    """Live tensors to store along with `targets`: the first one after each sum that they show."""
    if not any(map(is_float_sum, nodes)):
        return []
    results = dict.fromkeys([storage.value for storage in targets])
    pinned, unstable = [], set[UOp]()
    for node in _shown_by(list(results)):
        if node in results or _is_known(node):
            continue
        if is_float_sum(node) or not unstable.isdisjoint(node.src):
            holder = node.memo and node.memo.holder(node, device)
            if holder and nbytes_of(node) <= _MOST_PINNED_BYTES:
                pinned.append(holder)
            else:
                unstable.add(node)
    return pinned


def note_roundings(nodes: Sequence[UOp], results: Sequence[UOp]) -> None:
    """Before `results` become known, notes on each the run of every sum that it may show."""
    run, roundings, showing = next(_runs), {}, set[UOp]()
    for node in _shown_by(results) if any(map(_is_rounded, nodes)) else ():
        if _is_rounded(node):
            roundings[id(node)] = node.memo.run if _is_known(node) else run
            showing.add(node)
        elif node.dtype is not dtypes.bool and not showing.isdisjoint(node.src):
            showing.add(node)
    for node in showing.intersection(results):
        if not _is_known(node):  # They share one dict, which at worst makes too many of them stale.
            memo(node).run, memo(node).roundings = run, roundings


def stale_results(nodes: Sequence[UOp]) -> list[UOp]:
    """The known values in `nodes` that show a sum from another run than the other nodes do."""
    if not (known := [node for node in nodes if _is_known(node) and node.memo.roundings]):
        return []
    runs = {id(node): node.memo.run if _is_known(node) else None for node in nodes}
    distinct = {id(node.memo.roundings): node.memo.roundings for node in known}
    stale = set()
    for key, roundings in distinct.items():
        if any(runs.setdefault(sum_id, run) != run for sum_id, run in roundings.items()):
            stale.add(key)
    return [node for node in known if id(node.memo.roundings) in stale]
