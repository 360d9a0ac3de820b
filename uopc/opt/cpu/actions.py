"""The opts that a search may try next on a CPU."""

from collections.abc import Iterator

from uopc.ir.kernel import is_unrolled, size_of
from uopc.ir.ops import Ops
from uopc.ir.opts import Opt, OptOps
from uopc.opt.builder import opt_by_id
from uopc.opt.queries import iteration_space, unrolled_volume
from uopc.opt.scheduler import Scheduler
from uopc.opt.transforms.dot_products import dot_for
from uopc.params.cpu import CPU


def proposals(scheduler: Scheduler) -> Iterator[Opt]:
    kernel, threads = scheduler.ast, scheduler.target.threads
    loops = {axis: rng for axis, rng in enumerate(kernel.rngs) if not is_unrolled(rng)}
    loads = [n for n, access in enumerate(scheduler.bufs) if access.op is Ops.LOAD]
    if any(dot_for(block, scheduler.target) for block in kernel.blocks):
        yield Opt.tc()
    for axis, rng in loops.items():
        size, unrolled = size_of(rng), unrolled_volume(iteration_space(kernel.owners[rng]))
        widest = min(CPU.search_max_unrolled // unrolled, 2 * size - 1)
        widths = [n for n in CPU.search_unroll_amounts if n <= widest]
        if axis in scheduler.upcastable_dims:
            yield from (Opt.upcast(axis, n) for n in widths)
        if axis in scheduler.unrollable_dims:
            yield from (
                opt_by_id(scheduler, OptOps.UNROLL, rng.arg.id, n) for n in widths if n <= 8
            )
            yield from (Opt.lanes(axis, n) for n in widths if n.bit_count() == 1)
        yield from (Opt.tile(axis, n) for n in CPU.search_tile_amounts if n < size)
        if threads > 1:
            yield from (Opt.thread(axis, n) for n in (threads, 4 * threads) if n <= size)
        yield from (Opt.swap(axis, other) for other in loops if other > axis)
        yield from (Opt.stage(axis, load) for load in loads)
        yield Opt.merge(axis)
        yield Opt.prefetch(axis, 2048)
