"""A kernel while it is being cut out: its loops, and the points at which it needs each value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from uopc.dtype import INDEX
from uopc.ir import symbolic as sym
from uopc.ir.kernel import make_loops, make_range, size_of
from uopc.ir.ops import Axis, AxisType, Ops, Var
from uopc.ir.uop import Dim, UOp, upper
from uopc.rangeify.indexing import Point

Need = tuple[UOp, Point]
_MOST_WORK, _MOST_GATHERS, _LONGEST_EPILOGUE = 700, 16, 32


class Computed(NamedTuple):
    """A value that the kernel computes at a point, from `sources`."""

    node: UOp
    point: Point
    sources: Sequence[Need | None]  # None where a source is never reached.
    detail: UOp | None = None  # The LOOPS of a reduction, or the condition of a pad.


class Staged(NamedTuple):
    """A value that the kernel computes into scratch memory, along `axes`."""

    node: UOp
    point: Point
    axes: tuple[int, ...]
    loops: UOp
    scan: Ops | None = None


@dataclass(eq=False)
class Draft:
    root: UOp
    position: int  # Of the root in the graph. Kernels can run in this order.
    loops: UOp = sym.ZERO
    writes: list[tuple[UOp, Point, Need]] = field(default_factory=list)  # Buffer, place, value.
    items: list[Computed | Staged] = field(default_factory=list)  # Readers come first.
    gathered: dict[UOp, tuple[Need, int]] = field(default_factory=dict)
    paths: dict[UOp, tuple[UOp, ...]] = field(default_factory=dict)  # A range, and those around it.
    reductions: list[UOp] = field(default_factory=list)
    products: list[UOp] = field(default_factory=list)
    product_loops: set[UOp] = field(default_factory=set)
    work: float = 0
    operations: int = 0  # Elementwise ones, on data.

    @property
    def outgrows_a_tile(self) -> bool:
        """Beside a product, they are compiled for every row of its tile and for every tail."""
        return self.operations > _LONGEST_EPILOGUE

    @property
    def is_full(self) -> bool:
        """Compile time grows faster than a kernel's size."""
        if self.products and self.outgrows_a_tile:
            return True
        return self.work > _MOST_WORK or len(self.gathered) > _MOST_GATHERS

    @property
    def ranges(self) -> tuple[UOp, ...]:
        return self.loops.src[: self.loops.arg]

    def path_to(self, point: Point) -> tuple[UOp, ...]:
        """The loops that are open where `point` is evaluated."""
        return max((self.paths[rng] for rng in point.ranges), key=len, default=())

    def open(
        self, sizes: Sequence[Dim], types: Sequence[AxisType], path: tuple[UOp, ...] = (),
        ordered: bool = False,
    ) -> tuple[UOp, list[UOp]]:  # fmt: skip
        """New loops inside `path`, and the index that each size has in them."""
        index, ranges, guards = [], [], []
        for size, kind in zip(sizes, types, strict=True):
            if size == 1:
                index.append(sym.ZERO)
                continue
            in_order = ordered or kind is AxisType.OUTER
            # A range of one step would fold to 0, and with it the guard of a symbolic size.
            rng = make_range(Axis(len(self.paths), max(upper(size), 2), kind, in_order))
            path = self.paths[rng] = (*path, rng)
            index.append(rng)
            ranges.append(rng)
            guards.append(sym.sub(rng, size))
        return make_loops(ranges, guards), index

    def index_from_data(self, need: Need, size: Dim) -> UOp:
        """Stands for the value of `need`, kept within `size`, until that has been built."""
        ranges = tuple(sorted(need[1].ranges, key=lambda rng: rng.arg.id))
        name = f"index{len(self.gathered)}"
        stand_in = UOp(Ops.VAR, INDEX, ranges, Var(name, 0, max(upper(size) - 1, 0)))
        self.gathered[stand_in] = need, stand_in.high
        return stand_in

    def visits_once(self, node: UOp, point: Point) -> bool:
        """Whether the kernel's own loops reach each element of `node` exactly once."""
        axes = [(i, size) for i, size in zip(point.at, node.shape, strict=True) if size != 1]
        if point.gate is not sym.TRUE or len(axes) != len(self.ranges):
            return False
        guards = {sym.sub(i, size) for i, size in axes if isinstance(size, UOp)}
        return (
            {i for i, _ in axes} == set(self.ranges)
            and all(size_of(i) == upper(size) for i, size in axes)
            and guards == set(self.loops.src[self.loops.arg :])
        )
