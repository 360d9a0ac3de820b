"""Times ops that need an algorithm of their own beside PyTorch's, at a size and at ten times it.

Each figure is uopc's time over PyTorch's, both warm, so less is better.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import uopc
from bench.symbolic import seconds_each

# uopc's call and PyTorch's.
Pair = tuple[Callable[[], Any], Callable[[], Any]]
generator = np.random.default_rng(0)


def on_array(function: Callable[[Any], Any], array: np.ndarray, trains: bool = False) -> Pair:
    ours, theirs = (
        uopc.Tensor(array, requires_grad=trains),
        torch.tensor(array, requires_grad=trains),
    )
    jitted = uopc.jit(function)
    np.testing.assert_allclose(jitted(ours).numpy(), function(theirs).numpy(), 1e-5, 1e-5)
    return lambda: jitted(ours), lambda: function(theirs)


def unfold_gradient(scale: int) -> Pair:
    def gradient(x: Any) -> Any:
        x.grad, frames = None, x.unfold(1, 400, 160)
        (frames * frames).sum().backward()
        return x.grad

    return on_array(gradient, generator.standard_normal((8, 16_000 * scale), np.float32), True)


def randperm(scale: int) -> Pair:
    return uopc.jit(lambda: uopc.Tensor.randperm(10**6 * scale)), lambda: torch.randperm(
        10**6 * scale
    )


def topk(scale: int) -> Pair:
    rows = generator.standard_normal((1000 * scale, 500), np.float32)
    return on_array(lambda x: x.topk(5)[1], rows)


def argsort(keys: np.ndarray) -> Pair:
    return on_array(lambda x: x.argsort(**({"stable": True} if torch.is_tensor(x) else {})), keys)


CASES: dict[str, Callable[[int], Pair]] = {
    "unfold_gradient": unfold_gradient,
    "randperm": randperm,
    "topk": topk,
    "argsort_int64": lambda scale: argsort(generator.integers(-(2**62), 2**62, 200_000 * scale)),
    "argsort_small_int64": lambda scale: argsort(generator.integers(0, 50_000, 200_000 * scale)),
    "argsort_skewed_int64": lambda scale: argsort(generator.zipf(1.2, 200_000 * scale)),
    "argsort_float32": lambda scale: argsort(
        generator.standard_normal(200_000 * scale, np.float32)
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cliffs", description=__doc__)
    parser.add_argument("prefix", nargs="?", default="", help="of the cases to run")
    prefix = parser.parse_args().prefix
    if not (names := [name for name in CASES if name.startswith(prefix)]):
        parser.error(f"no case starts with {prefix!r}")
    for name in names:
        for scale in 1, 10:
            calls = CASES[name](scale)
            for call in calls * 2:
                call()
            ours, theirs = seconds_each(calls)
            times = f"{ours * 1e3:9.2f} ms{theirs * 1e3:9.2f} ms"
            print(f"{name:<22}x{scale:<3}{times}{ours / theirs:7.2f}", flush=True)


if __name__ == "__main__":
    main()
