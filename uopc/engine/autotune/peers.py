"""Processes that search together: they divide a plan's kernels, and share what they find."""

from collections.abc import Mapping
from typing import Any, Protocol


class SearchPeers(Protocol):
    rank: int

    def meet(self) -> bool:
        """Whether every peer is about to search a plan."""

    def gather(self, value: Any) -> list[Any]:
        """Each peer's value, which must suit JSON."""


current: SearchPeers | None = None


def share_of(peers: SearchPeers, machine: str, seconds: Mapping[str, float]) -> set[str]:
    """The kernels that this process is to search, of those for which it has a budget in `seconds`.

    Among peers on like machines, each kernel, longest first, goes to the least loaded that has it.
    """
    everyone = enumerate(peers.gather([machine, seconds]))
    budgets = {rank: theirs for rank, (other, theirs) in everyone if other == machine}
    longest: dict[str, float] = {}
    for theirs in budgets.values():
        longest |= {kernel: max(time, longest.get(kernel, 0)) for kernel, time in theirs.items()}
    loads, mine = dict.fromkeys(budgets, 0.0), set()
    for kernel in sorted(longest, key=lambda kernel: (-longest[kernel], kernel)):
        rank = min((rank for rank in budgets if kernel in budgets[rank]), key=loads.__getitem__)
        loads[rank] += longest[kernel]
        if rank == peers.rank:
            mine.add(kernel)
    return mine
