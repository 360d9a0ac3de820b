"""Places the vertices of a directed acyclic graph in layers, so that few edges cross."""

import graphlib
import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from uopc.ir.uop import post_order

Edge: TypeAlias = tuple[int, int]

_SPACE, _SWEEPS = 12, 3
_CENTRING = 0.9  # Without a pull to the middle, a deep graph drifts sideways.


class Point(NamedTuple):
    x: float
    layer: int


class Layout(NamedTuple):
    points: list[Point]  # The middle of each vertex.
    routes: dict[Edge, list[Point]]  # Where an edge passes the layers between its ends.
    width: float
    depth: int


def lay_out(widths: Sequence[float], edges: Sequence[Edge], wide: int, longest: int) -> Layout:
    """An edge over more than `longest` layers gets no route."""
    layers = _layers(len(widths), edges, wide)
    # Each crossing of a layer is a vertex of no width. The edges of one source share theirs.
    crossings: dict[tuple[int, int], int] = {}
    chains: dict[Edge, list[int]] = {}
    for source, reader in edges:
        if layers[reader] - layers[source] <= longest:
            chains[source, reader] = [
                crossings.setdefault((source, layer), len(widths) + len(crossings))
                for layer in range(layers[source] + 1, layers[reader])
            ]
    layers += [layer for _, layer in crossings]
    sizes = [*widths, *[0.0] * len(crossings)]
    links = dict.fromkeys(
        link for (a, b), chain in chains.items() for link in itertools.pairwise([a, *chain, b])
    )
    xs = _positions(sizes, layers, list(links))
    left = min((x - size / 2 for x, size in zip(xs, sizes, strict=True)), default=0) - 2
    right = max((x + size / 2 for x, size in zip(xs, sizes, strict=True)), default=0) + 2
    points = [Point(x - left, layer) for x, layer in zip(xs, layers, strict=True)]
    routes = {edge: [points[vertex] for vertex in chain] for edge, chain in chains.items()}
    return Layout(points[: len(widths)], routes, right - left, max(layers, default=-1) + 1)


def _neighbours(count: int, edges: Sequence[Edge]) -> tuple[list[list[int]], list[list[int]]]:
    above: list[list[int]] = [[] for _ in range(count)]
    below: list[list[int]] = [[] for _ in range(count)]
    for source, reader in edges:
        above[reader].append(source)
        below[source].append(reader)
    return above, below


def _layers(count: int, edges: Sequence[Edge], wide: int) -> list[int]:
    above, below = _neighbours(count, edges)
    graphlib.TopologicalSorter(dict(enumerate(above))).prepare()  # Raises if there is a cycle.
    order = post_order(range(count), above.__getitem__)
    layers, filled = [0] * count, Counter[int]()
    for vertex in order:
        if above[vertex] or not below[vertex]:
            layer = 1 + max((layers[source] for source in above[vertex]), default=-1)
            while filled[layer] >= wide:
                layer += 1
            layers[vertex] = layer
            filled[layer] += 1
    # Inputs, and the chains that start at them, belong just above their first reader.
    for vertex in reversed(order):
        if below[vertex] and len(above[vertex]) <= len(below[vertex]):
            filled[layers[vertex]] -= bool(above[vertex])
            lower = range(min(layers[reader] for reader in below[vertex]) - 1, -count, -1)
            least = layers[vertex] if above[vertex] else -count
            layers[vertex] = next(k for k in lower if filled[k] < wide or k == least)
            filled[layers[vertex]] += 1
    used = {layer: rank for rank, layer in enumerate(sorted(set(layers)))}
    return [used[layer] for layer in layers]


def _positions(sizes: Sequence[float], layers: Sequence[int], links: Sequence[Edge]) -> list[float]:
    """Sweeps down and up, and moves each vertex towards its neighbours in the layer before."""
    above, below = _neighbours(len(sizes), links)
    rows: list[list[int]] = [[] for _ in range(max(layers, default=-1) + 1)]
    for vertex, layer in enumerate(layers):
        rows[layer].append(vertex)
    xs = [0.0] * len(sizes)
    down, up = (rows, above), (rows[::-1], below)
    for sweep, neighbours in [*[down, up] * _SWEEPS, down]:
        for row in sweep:
            for vertex in row:
                if near := neighbours[vertex]:
                    xs[vertex] = _CENTRING * statistics.fmean([xs[other] for other in near])
            row.sort(key=xs.__getitem__)
            spread = _spread([xs[vertex] for vertex in row], [sizes[vertex] for vertex in row])
            for vertex, x in zip(row, spread, strict=True):
                xs[vertex] = x
    return xs


def _spread(wanted: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """The positions nearest to `wanted`, in the same order, at which nothing overlaps."""
    steps = [(a + b) / 2 + _SPACE for a, b in itertools.pairwise(sizes)]
    packed = list(itertools.accumulate(steps, initial=0.0))
    runs: list[tuple[float, int]] = []  # Vertices that touch move as one: their shift and count.
    for x, least in zip(wanted, packed, strict=True):
        shift, count = x - least, 1
        while runs and runs[-1][0] > shift:
            other, more = runs.pop()
            shift, count = (shift * count + other * more) / (count + more), count + more
        runs.append((shift, count))
    shifts = [shift for shift, count in runs for _ in range(count)]
    return [least + shift for least, shift in zip(packed, shifts, strict=True)]
