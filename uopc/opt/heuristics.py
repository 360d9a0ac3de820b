"""Picks the heuristics for a target. They are in `uopc.opt.cpu` and `uopc.opt.gpu`."""

from collections.abc import Iterable
from typing import Protocol

from uopc.ir.kernel import Kernel
from uopc.ir.opts import Opt
from uopc.opt import cpu, gpu
from uopc.opt.errors import OptError
from uopc.opt.scheduler import Scheduler
from uopc.target import Target


class Heuristics(Protocol):
    def schedule(self, kernel: Kernel, target: Target) -> Scheduler:
        """The best guess."""

    def alternatives(self, kernel: Kernel, target: Target) -> Iterable[Scheduler]:
        """Other starts for a search."""

    def proposals(self, scheduler: Scheduler) -> Iterable[Opt]:
        """Opts to try next. Some may be illegal."""


def heuristics_for(target: Target) -> Heuristics:
    return gpu if target.is_gpu else cpu


def heuristic(kernel: Kernel, target: Target) -> Scheduler:
    """The schedule that a kernel gets without search."""
    return heuristics_for(target).schedule(kernel, target)


def actions(scheduler: Scheduler) -> list[Opt]:
    """The legal next steps, at the usual amounts."""
    legal = []
    for opt in heuristics_for(scheduler.target).proposals(scheduler):
        try:
            scheduler.copy().apply_opt(opt)
        except OptError:
            continue
        legal.append(opt)
    return legal
