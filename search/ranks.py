"""Reports how well the cost model orders the schedules of kernels that it has not seen."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Sequence

import numpy as np

from search.corpus import parse_arguments
from uopc import tuning
from uopc.tuning import Search, Trial


def survey(search: Search) -> None:
    """Measures random schedules and mutants of the fastest, without asking the cost model."""
    while True:
        search.measure(search.sample())
        for leader in search.leaders(1):
            search.measure(search.mutate(leader.scheduler))


def spearman(first: Sequence[float], second: Sequence[float]) -> float:
    def ranks(values: Sequence[float]) -> list[float]:
        ordered = np.sort(values)  # Ties share their mean rank.
        return list(np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right"))

    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


def correlation(training: Sequence[Trial], held_out: Sequence[Trial]) -> float:
    model = tuning.LearnedModel()
    for trial in training:
        model.update(trial.scheduler, trial.seconds)
    predicted = model.predict([trial.scheduler for trial in held_out])
    return spearman(predicted, [trial.seconds for trial in held_out])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m search.ranks", description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="schedules of each kernel")
    options, kernels = parse_arguments(parser, arguments)

    trials = {}
    for name, kernel in kernels.items():
        found = tuning.search(kernel, survey, trials=options.trials, seconds=options.trials)
        if found.interrupted:
            raise KeyboardInterrupt
        trials[name] = [trial for trial in found.trials if trial.correct]
    print(f"{'Spearman correlation':52} {'untrained':>12} {'other models':>12}")
    rows = []
    for name, held_out in trials.items():
        model = name.partition("/")[0]
        others = [t for other, ts in trials.items() if not other.startswith(model) for t in ts]
        rows.append((correlation([], held_out), correlation(others, held_out)))
        print(f"{name[:52]:52}", *(f"{value:12.2f}" for value in rows[-1]))
    print(f"{'median':52}", *(f"{statistics.median(c):12.2f}" for c in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
