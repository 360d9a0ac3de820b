"""The heuristics' view of a Scheduler, in which axes are named by id.

An opt names an axis by its position in `Kernel.rngs`, which shifts as other axes are split or
swapped. Its id, `rng.arg.id`, does not: after a split, what is left of the axis keeps it.

An axis that is down to one iteration disappears. The methods ignore such an id, and None, so that
a heuristic needs no special cases for small sizes.
"""

import math
from collections.abc import Iterable

from uopc.ir.kernel import Kernel, own_ranges, size_of, unused_id
from uopc.ir.ops import AxisType
from uopc.ir.opts import Opt, OptOps
from uopc.ir.uop import UOp
from uopc.opt.queries import ceil_div
from uopc.opt.scheduler import Scheduler, axes_counted_by
from uopc.params.cpu import CPU


def ids(ranges: Iterable[UOp]) -> list[int]:
    return [rng.arg.id for rng in ranges]


def opt_by_id(scheduler: Scheduler, op: OptOps, axis: int, arg: int | None) -> Opt:
    """The opt on the axis with this id. A SWAP's `arg` is an id too. ValueError if none fits."""
    counted = [scheduler.ast.rngs[position].arg.id for position in axes_counted_by(scheduler, op)]
    return Opt(op, counted.index(axis), counted.index(arg) if op is OptOps.SWAP else arg)


class ScheduleBuilder:
    def __init__(self, scheduler: Scheduler, max_unroll: int | None = None) -> None:
        """`max_unroll` caps each axis that is unrolled or vectorised, to keep the code small."""
        self.scheduler, self.target, self._max_unroll = scheduler, scheduler.target, max_unroll

    @property
    def kernel(self) -> Kernel:
        return self.scheduler.ast

    def find(self, axis: int | None) -> UOp | None:
        return next((rng for rng in self.kernel.order if rng.arg.id == axis), None)

    def size(self, axis: int | None) -> int:
        return 1 if (rng := self.find(axis)) is None else size_of(rng)

    def volume(self, axes: Iterable[int]) -> int:
        return math.prod(map(self.size, axes))

    def certain_volume(self, axes: Iterable[int]) -> int:
        """Without the symbolic axes, which may have a single iteration at run time."""
        return self.volume(axis for axis in axes if not self.is_symbolic(axis))

    def live(self, axes: Iterable[int | None]) -> list[int]:
        """Leaves out the axes that have disappeared."""
        return [axis for axis in axes if axis is not None and self.size(axis) > 1]

    def is_symbolic(self, axis: int) -> bool:
        return (rng := self.find(axis)) is not None and self.kernel.extent(rng) is None

    def position(self, axis: int) -> int:
        return ids(self.kernel.rngs).index(axis)

    def loops_of(self, block: UOp) -> list[UOp]:
        """A block's own axes that are not unrolled, outermost first."""
        loops = self.kernel.loops_among(own_ranges(block))
        return sorted(loops, key=self.kernel.ranks.__getitem__)

    def apply(self, op: OptOps, axis: int, arg: int | None = None) -> int:
        """Returns the id of the first axis that the opt makes, if it makes any."""
        first_new = unused_id(self.kernel.order)
        self.scheduler.apply_opt(opt_by_id(self.scheduler, op, axis, arg))
        return first_new

    def split(self, op: OptOps, axis: int | None, amount: int) -> int | None:
        """Returns the id of the new axis, if there was anything to split."""
        if axis is None or amount < 2 or self.size(axis) < 2:
            return None
        if self._max_unroll and op in (OptOps.UPCAST, OptOps.UNROLL, OptOps.LANES):
            amount = min(amount, self._max_unroll)
        return self.apply(op, axis, amount)

    def tile(self, axis: int | None, amount: int) -> tuple[int | None, int | None]:
        """Returns the outer and the inner loop, or None for one that has a single iteration."""
        if (rng := self.find(axis)) is None or (amount > rng.high and not rng.src):
            return None, axis if self.size(axis) > 1 else None
        return axis, self.split(OptOps.TILE, axis, amount)

    def reorder(self, axes: Iterable[int | None]) -> None:
        """Permutes these loops into this order. Other loops stay where they are."""
        wanted = self.live(axes)
        for position, axis in enumerate(wanted):
            present = [other for other in ids(self.kernel.order) if other in wanted]
            if present[position] != axis:
                self.apply(OptOps.SWAP, present[position], axis)

    def prefetch(self, block: UOp, distance: int) -> None:
        """Prefetches in the innermost loop of a block, unless that loop is over tasks."""
        if (loops := self.loops_of(block)) and loops[-1].arg.type is not AxisType.THREAD:
            self.apply(OptOps.PREFETCH, loops[-1].arg.id, distance)

    def stage(self, load: UOp, level: int) -> UOp | None:
        """Returns the STAGE that copies what `load` reads from the loop `level` inwards."""
        rng = self.find(self.apply(OptOps.STAGE, level, self.scheduler.bufs.index(load)))
        return None if rng is None else self.kernel.owners[rng]

    def thread(self, axes: Iterable[int | None], tasks: int) -> None:
        """Splits `axes`, outermost first, into about that many tasks: equal ones if it can."""
        for axis in self.live(axes):
            if tasks < 2:
                return
            size, threads = self.size(axis), self.target.threads
            divisors = (n for n in range(tasks, 2 * tasks + 1) if size % n == 0)
            count = size if size < 2 * tasks else next(divisors, tasks)
            if self.is_symbolic(axis):
                # A short one may have one iteration at run time, so the next axis is split too.
                count = min(tasks, threads) if size <= CPU.short_symbolic_axis else tasks
                tasks = ceil_div(tasks, count) if size > CPU.short_symbolic_axis else tasks
            else:
                tasks = ceil_div(tasks, count) if count < max(tasks // 2, threads) else 1
            self.split(OptOps.THREAD, axis, count)
