"""The launch list, which every device implements, and the parts of it that devices share.

A launch list is a sequence of steps, each a kernel launch or a check of a flag. It holds no
addresses of buffers: each run brings a *table* of 64-bit words (addresses and scalars), and a
step's arguments name slots of that table. So one list serves every run of a plan.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from uopc.runtime.formulas import Formula


class Argument(NamedTuple):
    """The word `table[slot] + offset`."""

    slot: int
    offset: int = 0


class StopIfSet(NamedTuple):
    """A step that ends the run if the byte at the address `flag` is not zero."""

    flag: Argument


class EntryPoint(NamedTuple):
    """A kernel's function in its machine code, and the shape of its launch, given its arguments."""

    symbol: str
    grid: tuple[Formula, ...]  # Thread blocks on a GPU. On a CPU, one number: the tasks.
    block: tuple[int, ...] = ()
    shared_bytes: int = 0
    scratch_bytes: Formula = 0  # For the whole grid on a GPU, and for each thread on a CPU.
    most_threads: Formula = 1  # That its work is worth, on a CPU.


class Compiled(NamedTuple):
    """The machine code of one source in a batch."""

    number: int
    code: bytes
    seconds: float


class LaunchList(Protocol):
    def run(self, table: Sequence[int], start: int = 0, stop: int | None = None) -> int:
        """Runs or queues `steps[start:stop]`. Returns the index of a check that fired, or -1."""

    def time(self, table: Sequence[int], start: int, stop: int) -> float:
        """Runs `steps[start:stop]`, which are all launches, and returns the seconds they took."""
