"""Finds values that are better computed again than kept until their last readers run.

Dropout's result is one: a gradient reads it long after the forward pass, and by then its input and
its mask are still there, since another gradient reads those.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from uopc.ir.ops import ELEMENTWISE, UNPADDED_MOVEMENT, Ops
from uopc.ir.symbolic import typical_bytes
from uopc.ir.uop import UOp
from uopc.params.fusion import FusionParams
from uopc.rangeify.fusion_cost import is_free, work_of
from uopc.rangeify.kernel_draft import KernelDraft


class Recomputation(NamedTuple):
    readers: list[KernelDraft]  # Those that get a new copy.
    steps: set[UOp]  # What is computed again for it.


class Rematerializer:
    def __init__(self, nodes: Sequence[UOp], params: FusionParams) -> None:
        self._params = params
        self._depths: dict[UOp, int] = {}  # The most reductions on a path to it: roughly its time.
        if (
            sum(typical_bytes(n) for n in nodes if n.op is Ops.REDUCE)
            >= params.min_remat_graph_bytes
        ):
            for node in nodes:
                deepest = max((self._depths[source] for source in node.src), default=0)
                self._depths[node] = deepest + (node.op is Ops.REDUCE)

    def recomputation(
        self, node: UOp, readers: Collection[KernelDraft],
        readers_of: Mapping[UOp, Collection[KernelDraft]],
    ) -> Recomputation | None:  # fmt: skip
        """`readers_of` has the readers of its inputs so far."""
        params = self._params
        if (
            not self._depths
            or node.op not in ELEMENTWISE
            or typical_bytes(node) < params.min_remat_bytes
        ):
            return None
        horizon = self._depths[node] + params.min_remat_gap

        def is_late(draft: KernelDraft) -> bool:
            return self._depths.get(draft.root, horizon) >= horizon

        late, early = [*filter(is_late, readers)], [x for x in readers if not is_late(x)]
        if not late or not early or min(x.position for x in late) < max(x.position for x in early):
            return None
        work, waiting, steps = work_of(node, params), list(node.src), {node}
        while waiting and work <= params.max_remat_work:
            part = waiting.pop()
            is_small = typical_bytes(part) * params.small_slice <= typical_bytes(node)
            is_kept = part.op is Ops.PARAM or any(map(is_late, readers_of.get(part, ())))
            if is_small or is_kept or is_free(part):
                continue
            if part.op not in ELEMENTWISE and part.op not in UNPADDED_MOVEMENT:
                return None
            work += work_of(part, params)
            waiting += part.src
            steps.add(part)
        return Recomputation(late, steps) if work <= params.max_remat_work else None
