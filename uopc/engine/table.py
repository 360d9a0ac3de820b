"""The state of one run of a plan."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from uopc.runtime.devices import AnyMemory

HostFunction = Callable[[Any, Any], None]  # Reads one array of bytes, and fills another.


class Table(list[int]):
    """The words that a run's steps take as arguments: addresses and scalars."""

    reads: Collection[AnyMemory] = ()  # The memory of tensors, which other threads may need.
    writes: Collection[AnyMemory] = ()
    arena: AnyMemory | None = None  # Of the temporaries whose sizes are fixed.
    allocated: Mapping[int, AnyMemory] = {}  # By slot, the memory whose size is symbolic.
    after_reading_a_size: Callable[[int, int], None] | None = None  # Takes its number and value.
    run_timed: Callable[..., int] | None = None  # If launches are timed, replaces `Executable.run`.
