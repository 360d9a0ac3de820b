"""Unique names for kernels, and a scheduled kernel in each of its printed forms."""

from dataclasses import dataclass
from functools import cached_property

from uopc.codegen.cpu import decompose
from uopc.engine.compile import scheduled, source_of
from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.ir.printer import listing
from uopc.opt.scheduler import Scheduler
from uopc.target import Target, converts_float16


class KernelNames:
    """Tells kernels with the same loop shape apart by n1, n2, ..., in order of first use."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[tuple[bytes, str, str], int]] = {}

    def give(self, shape: str, kernel: Kernel, target: Target, opts: str) -> str:
        numbers = self._numbers.setdefault(shape, {})
        number = numbers.setdefault((kernel.ast.key, target.device, opts), len(numbers))
        return f"{shape}n{number}" if number else shape


NAMES = KernelNames()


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
