"""A scheduled kernel in each of its printed forms."""

import weakref
from dataclasses import dataclass
from functools import cached_property

from uopc.codegen.cpu import decompose
from uopc.engine.compile import scheduled, source_of
from uopc.engine.observe.records import KernelRecord
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.ir.printer import listing
from uopc.opt.scheduler import Scheduler
from uopc.target import Target, converts_float16


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    name: str
    unscheduled: Kernel
    target: Target
    opts: tuple[Opt, ...] | None  # None stands for the heuristics.
    opts_from: str

    @cached_property
    def scheduler(self) -> Scheduler:
        return scheduled(self.unscheduled, self.target, self.opts)

    @cached_property
    def nest(self) -> str:
        return self.scheduler.nest()

    @cached_property
    def source(self) -> str:
        return source_of(self.scheduler, self.name)

    def passes(self) -> dict[str, str]:
        """The UOps after each pass."""
        after = self.scheduler.ast
        decomposed = decompose(after, converts_float16(self.target))
        stages = {"rangeify": self.unscheduled, "opts": after, "decompose": decomposed}
        return {name: listing([stage.ast]) for name, stage in stages.items()}


# A record is plain data, which can be pickled. In this process its id also leads to its kernel.
BY_RECORD: dict[int, ScheduledKernel] = {}


def link(record: KernelRecord, kernel: ScheduledKernel) -> None:
    BY_RECORD[id(record)] = kernel
    weakref.finalize(record, BY_RECORD.pop, id(record))
