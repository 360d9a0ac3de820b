"""Compares strategies at an equal budget over several seeds, and plots best-so-far curves."""

from __future__ import annotations

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from search.corpus import parse_arguments
from search.strategies import STRATEGIES
from uopc import tuning

POINTS = 60
Curves = dict[str, dict[str, list[list[float]]]]  # By kernel, then strategy, then seed.


def best_so_far(found: tuning.SearchResult, speed: float, moments: Sequence[float]) -> list[float]:
    """The speed-up at each moment, scaled to end at `speed`, which was measured afterwards."""
    times = [(t.elapsed, max(t.seconds, found.seconds)) for t in found.trials if t.correct]
    return [
        speed * found.seconds / min((s for at, s in times if at <= moment), default=math.inf)
        for moment in (*moments[:-1], math.inf)
    ]


def plot(curves: Curves, moments: Sequence[float], path: Path) -> None:
    from matplotlib.figure import Figure

    columns = min(len(curves), 3)
    rows = math.ceil(len(curves) / columns)
    figure = Figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    for number, (name, by_strategy) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for strategy, runs in by_strategy.items():
            low, middle, high = np.percentile(runs, [0, 50, 100], axis=0)
            (line,) = axes.plot(moments, middle, label=strategy, drawstyle="steps-post")
            axes.fill_between(moments, low, high, color=line.get_color(), alpha=0.12, step="post")
        axes.axhline(1, color="grey", linestyle=":")
        axes.set(xlabel="seconds of search", ylabel="speed over the heuristics'")
        axes.set_title(name, fontsize=9)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m search.compare", description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--seconds", type=float, default=5, help="for each search")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--blind", action="store_true", help="start without the heuristics")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an SVG or PNG of the curves")
    parser.add_argument("--trials", type=Path, metavar="FILE", help="append JSON Lines here")
    options, kernels = parse_arguments(parser, arguments)

    moments = list(np.linspace(0, options.seconds, POINTS))
    curves: Curves = defaultdict(lambda: defaultdict(list))
    print(f"{'median speed over the heuristics':52}", *(f"{s:>12}" for s in options.strategies))
    for name, kernel in kernels.items():
        for seed in range(options.seeds):
            for strategy in options.strategies:
                with tuning.using(log=options.trials):
                    found = tuning.search(
                        kernel, STRATEGIES[strategy], seconds=options.seconds, seed=seed,
                        heuristic=not options.blind,
                    )  # fmt: skip
                if found.interrupted:
                    raise KeyboardInterrupt
                speed = tuning.compare(tuning.heuristic(kernel), found.best)
                curves[name][strategy].append(best_so_far(found, speed, moments))
        print(f"{name[:52]:52}", *(f"{_final(runs):12.2f}" for runs in curves[name].values()))
    means = [
        statistics.geometric_mean(_final(curves[name][strategy]) for name in kernels)
        for strategy in options.strategies
    ]
    print(f"{'geometric mean':52}", *(f"{mean:12.2f}" for mean in means))
    if options.plot:
        plot(curves, moments, options.plot)


def _final(runs: list[list[float]]) -> float:
    return statistics.median(run[-1] for run in runs)


if __name__ == "__main__":
    main()
