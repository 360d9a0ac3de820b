"""Tunes the corpus as BEAM does, then times each winner against the heuristic schedule again."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence

from search.corpus import parse_arguments
from uopc import Context, tuning


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m search.audit", description=__doc__)
    parser.add_argument("--width", type=int, default=2)
    parser.add_argument("--seconds", type=float, help="for each kernel")
    parser.add_argument("--worst", type=float, default=1 / 1.1, help="fail below this speed")
    parser.add_argument("--opts", action="store_true", help="show both schedules")
    options, kernels = parse_arguments(parser, arguments)

    results = {}
    with tempfile.TemporaryDirectory() as folder, Context(UOPC_TUNING=folder):
        for name, kernel in kernels.items():
            results[name] = tuning.beam_search(kernel, options.width, seconds=options.seconds)
            if results[name].interrupted:
                raise KeyboardInterrupt
    speeds = []
    print(f"{'':52} {'trials':>6} {'us':>9} {'speed':>6}")
    for name, found in results.items():
        default = found.trials[0].scheduler
        ratios = (tuning.compare(default, found.best) for _ in range(3))
        speeds.append(1.0 if found.best is default else statistics.median(ratios))
        print(f"{name[:52]:52} {len(found.trials):6} {found.seconds * 1e6:9.1f} {speeds[-1]:6.2f}")
        if options.opts and found.best is not default:
            print(f"    {default!r}\n    {found.best!r}")
    print(f"geometric mean {statistics.geometric_mean(speeds):.2f}, worst {min(speeds):.2f}")
    return int(min(speeds) < options.worst)


if __name__ == "__main__":
    sys.exit(main())
