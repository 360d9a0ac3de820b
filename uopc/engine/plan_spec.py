"""A plan as plain data: all that it takes to run one, except the kernels' machine code.

A run works on a *table* of words. The caller brings the inputs' addresses, the scalars, the
outputs' addresses and the sizes of a `SizePattern`. The plan appends its loops' slots, the address
of its arena, and those of its bins.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from uopc.runtime.formulas import Formula, from_json
from uopc.runtime.steps import Argument, Assign, Branch, StopIfSet, Word


class KernelSpec(NamedTuple):
    ast_key: str  # Of the unscheduled kernel, in hex.
    code_key: str
    opts: tuple[str, ...] | None  # None stands for the heuristics.
    tuning_stamp: str  # Of its entry in the tuning database, if it has one.


class Launch(NamedTuple):
    kernel: int
    arguments: tuple[Argument, ...]


class HostStep(NamedTuple):
    """A host call. One that reads a size sends an int64, which goes to the `received_slot`."""

    reads_a_size: bool
    sent_slot: int
    sent_bytes: int
    received_slot: int
    received_bytes: int


Step: TypeAlias = Launch | StopIfSet | Assign | Branch | HostStep
_STEP_KINDS = Launch, StopIfSet, Assign, Branch, HostStep


class Phase(NamedTuple):
    """What can be allocated once some sizes are known: slots of the table, and the bytes of each.

    Phase 0 needs only a run's scalars, and phase n the first n sizes that depend on data.
    """

    outputs: tuple[tuple[int, Formula], ...]
    bins: tuple[tuple[int, Formula], ...]


class PlanSpec(NamedTuple):
    kernels: tuple[KernelSpec, ...]
    steps: tuple[Step, ...]
    first_write: int  # The first step that writes state.
    checks: tuple[int, ...]  # For each StopIfSet in turn, its number in `GraphSignature.checks`.
    loop_slots: int
    arena_bytes: int
    phases: tuple[Phase, ...]
    repeat: tuple[int, ...] | None  # The slots of a `Repeat`.
    work: tuple[Formula, ...]  # A run's launches, arithmetic and bytes.
    typical_temporary_bytes: int
    # For a jitted graph, its key in the tuning database, and the stamp of its entry there.
    choices_stamp: tuple[str, ...] = ()

    @property
    def own_slots(self) -> int:
        return self.loop_slots + 1 + sum(len(phase.bins) for phase in self.phases)

    def check_numbers(self) -> dict[int, int]:
        """By the index of each StopIfSet."""
        stops = [index for index, step in enumerate(self.steps) if isinstance(step, StopIfSet)]
        return dict(zip(stops, self.checks, strict=True))

    def to_json(self) -> list[Any]:
        steps = [(_STEP_KINDS.index(type(step)), *step) for step in self.steps]
        return list(self._replace(steps=steps))  # type: ignore[arg-type]

    @staticmethod
    def from_json(document: list[Any]) -> PlanSpec:
        kernels, steps, *others = document
        spec = PlanSpec._make(((), tuple(map(_step_from_json, steps)), *map(from_json, others)))
        return spec._replace(
            kernels=tuple([KernelSpec._make(map(from_json, kernel)) for kernel in kernels]),
            phases=tuple(map(Phase._make, spec.phases)),
        )


def _step_from_json(row: list[Any]) -> Step:
    kind, fields = _STEP_KINDS[row[0]], row[1:]
    if kind is Launch:
        return Launch(fields[0], tuple(map(Argument._make, fields[1])))
    return kind._make(map(_word_from_json, fields))


def _word_from_json(value: Any) -> Word:
    """A formula begins with the name of its operation, and an Argument with a number."""
    is_argument = isinstance(value, list) and isinstance(value[0], int)
    return Argument._make(value) if is_argument else from_json(value)
