"""Times a training step of `nn.LSTM` and `nn.GRU` beside PyTorch's, and the compiling of the first.

Speed is PyTorch's time over uopc's. Each case has a process of its own, and an empty cache.
"""

import multiprocessing
import os
import tempfile
from typing import Any

import numpy as np
import torch

import uopc
from bench.symbolic import seconds_each
from uopc import nn

BATCH, INPUTS, HIDDEN = 32, 128, 256
CASES = [("LSTM", 20), ("LSTM", 200), ("LSTM", 2000), ("GRU", 200)]


def train(layer: Any, optimizer: Any, x: Any) -> Any:
    optimizer.zero_grad()
    (loss := layer(x)[0].square().mean()).backward()
    optimizer.step()
    return loss


@uopc.Context(TRAINING=1)
def compare(kind: str, steps: int) -> str:
    ours, theirs = (getattr(library, kind)(INPUTS, HIDDEN) for library in (nn, torch.nn))
    weights = {name: uopc.Tensor(x.numpy()) for name, x in theirs.state_dict().items()}
    nn.state.load_state_dict(ours, weights)
    optimizer = nn.optim.SGD(nn.state.get_parameters(ours), 0.01)
    array = np.random.default_rng(0).standard_normal((steps, BATCH, INPUTS), np.float32)
    x, step = uopc.Tensor(array), uopc.jit(lambda x: train(ours, optimizer, x))
    peer = theirs, torch.optim.SGD(theirs.parameters(), 0.01), torch.tensor(array)
    uopc.Tensor.ones(2).sum().item()  # Loads the compiler.
    with uopc.profile() as first:
        loss = step(x).item()
    np.testing.assert_allclose(loss, train(*peer).item(), 1e-4)
    later, of_peer = seconds_each([lambda: step(x), lambda: train(*peer)])
    compiling = first.data.compile_seconds
    return f"{kind:<6}{steps:6}{compiling:13.2f}{later * 1e3:10.1f}{of_peer / later:7.2f}"


def main() -> None:
    print("layer  steps  compiling s   step ms  speed")
    for case in CASES:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["UOPC_CACHE"] = cache
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(compare, case), flush=True)


if __name__ == "__main__":
    main()
