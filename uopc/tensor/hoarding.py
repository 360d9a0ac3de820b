"""Keeps lazy results from holding on to memory that nothing else needs.

A running total over batches is a graph that reads every batch. So whenever memory has grown by a
good deal, small pending tensors are computed if they alone keep many buffers alive. The trigger
counts bytes, so it fires at the same lines in every run.
"""

import gc
from collections.abc import Sequence

from uopc.engine.storage import SMALL_FRACTION, may_realize_early, memory_in_use, nbytes_of
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, is_fixed, toposort
from uopc.tensor.autograd.tape import live_leaves, mode
from uopc.tensor.core import Core

MIN_GROWTH = 64 << 20  # Or a quarter of what is in use, since looking takes milliseconds.
_MIN_BUFFERS = 4  # Fewer are only the inputs of the computation at hand.
_least_in_use = 0  # Since the last look.


def release_hoarded_memory() -> None:
    """Called where a large value becomes a small one."""
    global _least_in_use
    _least_in_use = min(_least_in_use, in_use := memory_in_use())
    has_grown = in_use - _least_in_use >= max(MIN_GROWTH, _least_in_use // 4)
    if has_grown and mode.trace is None and may_realize_early():
        _least_in_use = in_use
        tensors: list[Core] = [x for x in gc.get_objects() if issubclass(type(x), Core)]
        built = [x for x in tensors if hasattr(x, "_detached")]  # Another thread may be making one.
        if hoarders := _hoarders(built):
            Core.realize(*hoarders)
        _least_in_use = memory_in_use()


def _hoarders(tensors: Sequence[Core]) -> list[Core]:
    pending = [x for x in tensors if x._storage.is_pending and x._parent is None]
    owned = {x._storage.buffer for x in tensors}
    # For each node that can be computed, the bytes of the largest ownerless buffer behind it.
    largest: dict[UOp, int] = {}
    for node in toposort([x._storage.value for x in pending]):
        if _has_a_value(node) and all(source in largest for source in node.inputs):
            own = node.arg.memory.nbytes if node.op is Ops.BUFFER and node not in owned else 0
            largest[node] = max([own, *(largest[source] for source in node.inputs)])

    def is_worth_it(x: Core) -> bool:
        value = x._storage.value
        if (
            x._trace is not None
            or value.checked
            or x._storage.undo_log
            or not is_fixed(value.shape)
        ):
            return False
        # Computing it drops its tape, so no gradient may have anywhere to go.
        has_tape = x._node is not None and not x._node.is_leaf and bool(live_leaves([x._node]))
        return nbytes_of(value) * SMALL_FRACTION < largest.get(value, 0) and not has_tape

    found = [x for x in pending if is_worth_it(x)]
    chosen = {x._storage for x in found}
    needed_anyway = set(toposort([x._storage.value for x in pending if x._storage not in chosen]))
    freed = [
        largest[node]
        for node in toposort([x._storage.value for x in found])
        if node.op is Ops.BUFFER and largest[node] and node not in needed_anyway
    ]
    return found if len(freed) >= _MIN_BUFFERS and sum(freed) >= MIN_GROWTH // 2 else []


def _has_a_value(node: UOp) -> bool:
    if node.op is Ops.BUFFER:
        return node.arg.memory is not None
    return node.op is not Ops.VAR or node.arg.bits is not None
