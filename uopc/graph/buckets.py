"""Chooses which dimensions of a graph's inputs become symbolic, and their upper bounds."""

from collections.abc import Callable

from uopc.graph.records import MAX_ELEMENTS
from uopc.ir.symbolic import next_power_of_2, variable
from uopc.ir.uop import UOp

Symbols = dict[str, UOp]  # A bound Variable for each symbolic dimension.
_FIRST_BOUND, _GROWTH, _MAX_BUCKETS = 64, 8, 32
_SMALL_VALUE = 1 << 22  # Elements. Up to here, spare capacity costs too little to matter.
_WORK_BEFORE_SPECIALISING, _RUNS_BEFORE_SPECIALISING, _MAX_SPECIALISED = 2e10, 3, 16


def _bound_for(size: int, earlier: int) -> int:
    wanted = earlier if size <= earlier else max(_FIRST_BOUND, _GROWTH * earlier, 2 * size)
    return next_power_of_2(wanted)


class BucketPolicy:
    """A bucket is a bound for each dimension that has varied. One plan serves all sizes in it.

    Kernels for fixed sizes are faster, so the first sizes and those that keep recurring get plans
    of their own. Work is counted, not timed, so that the choices are reproducible.
    """

    def __init__(self) -> None:
        self._first: dict[str, int] | None = None
        self._specialised: list[dict[str, int]] = []
        self._bounds: list[dict[str, int]] = []  # The buckets, the latest first.
        self._varied: set[str] = set()
        self._limits: dict[str, int] = {}  # The greatest bound that the ops accept, by dimension.
        self._last: dict[str, int] = {}
        self._runs = self._work = 0

    def symbols_for(self, sizes: dict[str, int], capacity_for: Callable[[Symbols], int]) -> Symbols:
        """Variables for the sizes to make symbolic. `capacity_for` sizes the largest value."""
        first = self._first = sizes if self._first is None else self._first
        if sizes == first or sizes in self._specialised:
            return {}
        self._varied |= {name for name, size in sizes.items() if size != first.get(name)}
        limits = {name: self._limits.get(name, MAX_ELEMENTS) for name in self._varied}
        sizes = {name: size for name, size in sizes.items() if 0 < size <= limits.get(name, 0)}

        def symbols(bounds: dict[str, int]) -> Symbols:
            return {name: variable(name, 1, bounds[name]).bind(n) for name, n in sizes.items()}

        for bounds in self._bounds if sizes else [{}]:
            if all(size <= bounds.get(name, 0) for name, size in sizes.items()):
                return symbols(bounds)
        latest = self._bounds[0] if self._bounds else {}
        bounds = {name: _bound_for(size, latest.get(name, 0)) for name, size in sizes.items()}
        bounds = {name: min(bound, limits[name]) for name, bound in bounds.items()}
        capacity = capacity_for(symbols(bounds))
        while capacity > _SMALL_VALUE:  # Halve the bound that has the most slack.
            name = max(sizes, key=lambda name: bounds[name] / max(sizes[name], 2))
            if bounds[name] < 2 * max(sizes[name], 2):
                break
            bounds[name], capacity = bounds[name] // 2, capacity // 2
        self._bounds = [bounds, *self._bounds][:_MAX_BUCKETS]
        return symbols(bounds)

    def note_run(self, sizes: dict[str, int], work: int) -> None:
        """Counts a symbolic run, of `work` operations, towards specialising its sizes."""
        if sizes != self._last:
            self._last, self._runs, self._work = sizes, 0, 0
        self._runs, self._work = self._runs + 1, self._work + work
        if self._runs >= _RUNS_BEFORE_SPECIALISING and self._work >= _WORK_BEFORE_SPECIALISING:
            self._specialised = [sizes, *self._specialised][:_MAX_SPECIALISED]

    def limit(self, name: str, bound: int) -> None:
        """Caps a dimension's bound, because an op fails beyond it. 0 means never symbolic."""
        self._limits[name] = bound
        if bound:
            self._bounds = [bounds for bounds in self._bounds if bounds.get(name, 0) <= bound]
