"""Packs a plan's temporaries into one allocation, reusing the space of dead ones."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from uopc.target import CACHE_LINE_BYTES, PAGE_BYTES

Key = TypeVar("Key")


class Lifetime(NamedTuple):
    first_step: int
    last_step: int
    nbytes: int


def pack(lifetimes: Mapping[Key, Lifetime], alignment: int = 1) -> tuple[dict[Key, int], int]:
    """The offset of each temporary, and the arena's size. Each takes the lowest gap that fits."""
    born, dying = defaultdict(list), defaultdict(list)
    for key, life in lifetimes.items():
        born[life.first_step].append(key)
        dying[life.last_step].append(key)
    line = max(alignment, CACHE_LINE_BYTES)
    sizes = {key: _padded(life.nbytes, line) for key, life in lifetimes.items()}
    offsets: dict[Key, int] = {}
    gaps: list[range] = []  # In order of address.
    end = 0
    for step in sorted({*born, *dying}):
        for key in born[step]:
            offsets[key] = end
            for number, gap in enumerate(gaps):
                if gap.stop - gap.start >= sizes[key] or gap.stop == end:  # The last one can grow.
                    offsets[key], rest = gap.start, gap[sizes[key] :]
                    gaps[number : number + 1] = [rest] if rest else []
                    break
            end = max(end, offsets[key] + sizes[key])
        for key in dying[step]:
            gaps = _coalesced([*gaps, range(offsets[key], offsets[key] + sizes[key])])
    return offsets, end


def _padded(nbytes: int, line: int) -> int:
    """Large buffers get five more lines, so that equal indices in them use different cache sets."""
    return nbytes + -nbytes % line + (5 * line if nbytes >= PAGE_BYTES else 0)


def _coalesced(gaps: list[range]) -> list[range]:
    merged: list[range] = []
    for gap in sorted(gaps, key=lambda gap: (gap.start, gap.stop)):
        if merged and merged[-1].stop == gap.start:
            merged[-1] = range(merged[-1].start, gap.stop)
        else:
            merged.append(gap)
    return merged
