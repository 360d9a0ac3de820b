"""Unrolls the output axes that only select among formulas, so that those share their loads.

A Winograd transform has such axes, and so have sibling reductions that were merged.
"""

from uopc.ir.kernel import Kernel, body_of, is_rare, own_ranges, size_of, stride, written_index
from uopc.ir.ops import AxisType, Ops
from uopc.ir.opts import OptOps
from uopc.ir.uop import UOp, toposort
from uopc.opt.builder import ScheduleBuilder, ids
from uopc.opt.cpu.threads import growth
from uopc.opt.queries import ceil_div, iterations
from uopc.params.cpu import CPU


def selecting_axes(kernel: Kernel) -> list[UOp]:
    selections: dict[UOp, list[UOp]] = {}
    for node in kernel.nodes:
        test = node.src[0] if node.op is Ops.WHERE else node
        if test is not node and test.op is Ops.CMPEQ and test.rhs.op is Ops.CONST:
            selections.setdefault(test.lhs, []).append(node)
    found = []
    for rng in own_ranges(kernel.ast):
        is_short = (
            rng.arg.type is AxisType.LOOP and not rng.src and size_of(rng) <= CPU.max_selected
        )
        loads = [x for x in toposort(selections.get(rng, ())) if x.op is Ops.LOAD]
        if is_short and loads and not any(rng in load.ranges for load in loads):
            found.append(rng)
    return found


def is_a_transform(kernel: Kernel) -> bool:
    is_elementwise = all(map(is_rare, kernel.blocks[:-1]))
    loads = sum(node.op is Ops.LOAD for node in body_of(kernel.ast))
    is_large = len(kernel.blocks) > 1 or loads >= CPU.min_transform_loads
    return is_elementwise and is_large and bool(selecting_axes(kernel))


def schedule_transform(builder: ScheduleBuilder) -> None:
    """One vector of each result at a time already fills the registers."""
    kernel, target = builder.kernel, builder.target
    sink, selecting = kernel.ast, selecting_axes(kernel)
    loops = [rng for rng in own_ranges(sink) if rng not in selecting and not rng.arg.ordered]
    indices = [written_index(sink), *(x.index for x in body_of(sink) if x.op is Ops.LOAD)]
    if loops:
        lane = max(loops, key=lambda rng: sum(stride(index, rng) == 1 for index in indices))
        lanes = max(target.vector_bytes // sink.stores[0].buffer.dtype.itemsize, CPU.max_selected)
        builder.split(OptOps.UPCAST, lane.arg.id, lanes)
        builder.reorder(ids(sorted(loops, key=lambda rng: rng is lane)))
    for rng in selecting:
        builder.split(OptOps.UPCAST, rng.arg.id, size_of(rng))
    work = iterations(sink) * CPU.transform_work * growth(kernel)
    if target.threads > 1 and work > 2 * CPU.task_work:
        tasks = min(CPU.tasks_per_thread * target.threads, ceil_div(int(work), CPU.task_work))
        builder.thread(ids(builder.loops_of(builder.kernel.ast)), tasks)
