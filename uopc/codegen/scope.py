"""Where lowering stands: which loops are open, and what is known of the guards there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from uopc.codegen.program import Region, Value
from uopc.ir.uop import UOp

ALL_LANES = -1
# The step of each unrolled axis that is being evaluated. At most one has ALL_LANES.
Steps = dict[UOp, int]


class Fact(NamedTuple):
    """What a piece of a loop knows about a guard."""

    region: Region
    looped_part: int | None = None  # None: it always holds. Else its value at the first steps.


@dataclass(eq=False, slots=True)
class Scope:
    region: Region
    parent: Scope | None = None
    loop: UOp | None = None
    counters: dict[UOp, Value] = field(default_factory=dict)
    facts: dict[UOp, Fact] = field(default_factory=dict)
    values: dict[Any, Value] = field(default_factory=dict)
    blocks: dict[UOp, Any] = field(default_factory=dict)  # The results of those that sit here.

    def enter(
        self, loop: UOp, counter: Value, region: Region, facts: dict[UOp, int | None]
    ) -> Scope:
        known = self.facts | {guard: Fact(region, part) for guard, part in facts.items()}
        return Scope(region, self, loop, self.counters | {loop: counter}, known)

    def around(self, loop: UOp | None) -> Scope:
        """The enclosing scope that `loop` opened, or the outermost one for None."""
        scope = self
        while scope.loop is not loop:
            assert scope.parent is not None
            scope = scope.parent
        return scope


def lane_of(steps: Steps) -> UOp | None:
    for rng, step in steps.items():
        if step == ALL_LANES:
            return rng
    return None


def holds(guard: UOp, scope: Scope) -> bool:
    return guard in scope.facts and scope.facts[guard].looped_part is None
