"""The state of one run of a plan, and the memory that a plan allocates for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from uopc.engine.size_formulas import size_evaluator
from uopc.ir.uop import Dim
from uopc.runtime.devices import MEMORY, AnyMemory
from uopc.runtime.formulas import Evaluator


class Table(list[int]):
    """The words that a run's steps take as arguments: addresses and scalars."""

    arena: AnyMemory | None = None  # Of the temporaries whose sizes are fixed.
    allocated: Mapping[int, AnyMemory] = {}  # By slot, what the `SymbolicAllocator` added.
    after_reading_a_size: Callable[[int, int], None] | None = None  # Takes its number and value.


class Phase(NamedTuple):
    """What can be allocated once some sizes are known. Each is the bytes for a slot of the table.

    Phase 0 needs only a run's scalars, and phase n the first n sizes that depend on data.
    """

    outputs: dict[int, Dim]
    bins: dict[int, Dim]


class SymbolicAllocator:
    """Allocates the values whose sizes are symbolic, at the sizes that they have in one run."""

    def __init__(self, phases: Sequence[Phase], device: str) -> None:
        self._phases, self._allocate = phases, MEMORY[device]
        self._evaluators: list[Evaluator] = [
            size_evaluator([*phase.outputs.values(), *phase.bins.values()]) for phase in phases
        ]

    def allocate(self, table: Table, number: int) -> None:
        """An output that has an address already is left where it is."""
        (outputs, bins), sizes = self._phases[number], self._evaluators[number](table)
        allocated = table.allocated = dict(table.allocated)
        for slot, nbytes in zip(outputs, sizes, strict=False):
            if not table[slot]:
                allocated[slot] = memory = self._allocate(nbytes)
                table[slot] = memory.address
        if bins:
            allocated[min(bins)] = arena = self._allocate(sum(sizes[len(outputs) :]))
            address = arena.address
            for slot, nbytes in zip(bins, sizes[len(outputs) :], strict=True):
                table[slot] = address
                address += nbytes
