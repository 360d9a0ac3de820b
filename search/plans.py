"""A strategy over a plan's choices. `python -m search.plans` runs it on a small convnet."""

import argparse
import tempfile

from uopc import Context, Tensor, jit, tuning
from uopc.tuning import PlanSearch

MOST_CHANGES = 3


def random_changes(search: PlanSearch) -> None:
    """Makes a few changes at once, so it can find those that pay only together."""
    while decisions := search.best.decisions:
        count = search.random.randint(1, MOST_CHANGES)
        picked = search.random.choices(decisions, [d.stake + 1e-12 for d in decisions], k=count)
        changes = [search.random.choice(decision.alternatives) for decision in picked]
        search.measure([*search.best.choices, *changes])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m search.plans", description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="BEAM_SECONDS, for each strategy")
    parser.add_argument("--side", type=int, default=56, help="of the images")
    options = parser.parse_args(arguments)
    first, second = Tensor.randn(64, 3, 7, 7).realize(), Tensor.randn(64, 64, 3, 3).realize()
    images = Tensor.randn(4, 3, options.side, options.side).realize()
    for name, strategy in ("greedy", None), ("random changes", random_changes):
        print(name, flush=True)
        network = jit(lambda x: x.conv2d(first, padding=3).relu().conv2d(second).mean((2, 3)))
        with (
            tempfile.TemporaryDirectory() as folder,
            Context(BEAM=1, BEAM_SECONDS=options.seconds, UOPC_TUNING=folder),
            tuning.using(plan_strategy=strategy),
        ):
            network(images)


if __name__ == "__main__":
    main()
