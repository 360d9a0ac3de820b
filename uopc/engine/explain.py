"""The kernels that a `realize` would run, found without running or compiling any."""

import copy
from collections import defaultdict
from collections.abc import Iterator

from uopc.engine.autotune.select import opts_for, opts_from
from uopc.engine.backend import target_of
from uopc.engine.compile import opts_text, scheduled
from uopc.engine.layout import lay_out
from uopc.engine.observe.attribution import PlanAtCallSite, PlanInfo
from uopc.engine.observe.format import counted, kernel_details, size
from uopc.engine.observe.kernel_names import NAMES, KernelNames
from uopc.engine.observe.records import Edge, ExplanationData, KernelRecord
from uopc.engine.observe.scheduled_kernel import ScheduledKernel
from uopc.engine.signature import reachable, signature_of
from uopc.engine.storage import Storage, buffer, memo, pending_writes
from uopc.engine.transfer import unfinished_copies
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp


class Explanation(ExplanationData):
    """`kernels` in the order in which they would run, and the `edges` between them."""

    def __repr__(self) -> str:
        if not self.kernels:
            return "No kernels: nothing is left to compute."
        parts = [counted(len(self.kernels), "kernel")]
        launches: dict[object, list[int]] = defaultdict(list)  # Of one kernel for the same lines.
        for number, kernel in enumerate(self.kernels):
            launches[kernel.name, *[line[:3] for line in kernel.lines]].append(number)
        for number, *later in launches.values():
            kernel = self.kernels[number]
            earlier = [str(edge.producer + 1) for edge in self.edges if edge.consumer == number]
            reads = f", reads {', '.join(earlier)}" if earlier else ""
            again = (
                f", and {counted(len(later), 'more launch')} up to {later[-1] + 1}" if later else ""
            )
            head = f"{kernel.name}: {kernel.flops:,} FLOP, {size(kernel.bytes)}{reads}{again}"
            parts.append(f"{f'{number + 1}.':<3} {head}\n{kernel_details(kernel)}")
        return "\n\n".join(parts)


def explain(storage: Storage) -> Explanation:
    kernels: list[KernelRecord] = []
    edges: list[Edge] = []
    copied: list[UOp] = []
    pending = [s for s in dict.fromkeys((storage, *pending_writes())) if s.is_pending]
    names = copy.deepcopy(NAMES)  # Explaining a kernel must not use up a name.
    try:
        for device in dict.fromkeys([s.device for s in pending]):
            targets = [s for s in pending if s.device == device]
            for plan in _plans(targets, device, names, copied):
                first = len(kernels)
                edges += [Edge(first + a, first + b, nbytes) for a, b, nbytes in plan.edges]
                kernels += map(plan.record, range(len(plan.kernels)))
    finally:
        for node in copied:
            memo(node).known = None
    return Explanation(tuple(kernels), tuple(edges))


def _plans(
    targets: list[Storage], device: str, names: KernelNames, copied: list[UOp]
) -> Iterator[PlanAtCallSite]:
    """Copies from other devices are marked as known, and listed in `copied` to be unmarked."""
    for node in unfinished_copies(reachable([storage.value for storage in targets])):
        if node.source.op is not Ops.BUFFER:
            other = node.arg.source
            yield from _plans([Storage(node.source, other)], other, names, copied)
        copied.append(node)
        memo(node).known = buffer(None, node.shape, node.dtype)
    if not (targets := [storage for storage in targets if storage.value not in copied]):
        return
    signature = signature_of(targets, reachable([s.value for s in targets]), device)
    layout = lay_out(signature, target := target_of(device))
    schedules = {}
    for kernel in layout.kernels():
        scheduler = scheduled(kernel, target, opts := opts_for(kernel, target))
        name = names.give(str(scheduler), kernel.ast.key.hex(), device, opts_text(scheduler))
        chosen_by = opts_from(kernel, target, opts)
        schedules[kernel.ast] = ScheduledKernel(name, kernel, target, opts, chosen_by)
    yield PlanInfo(layout, schedules).at_call_site(signature)
