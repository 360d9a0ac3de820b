"""Runs every collective over an MPI whose counts hold only a few hundred bytes."""

import tempfile
from pathlib import Path

import numpy as np

from uopc import Tensor, distributed, jit
from uopc.distributed import world

LONGEST = world._CHUNK_BYTES = 320  # Enough for the intents of three ranks.


class ShortCounts:
    def __init__(self, communicator):
        self.communicator = communicator

    def __getattr__(self, name):
        def call(*arguments):
            assert max(getattr(argument, "nbytes", 0) for argument in arguments) <= LONGEST, name
            return getattr(self.communicator, name)(*arguments)

        return call


world.WORLD._comm = ShortCounts(world.WORLD._comm)
rank, size = distributed.rank(), distributed.size()


def all_of_them(x):
    return distributed.all_reduce(x), distributed.all_gather(x), distributed.broadcast(x, 1)


for length, function in (0, all_of_them), (20, all_of_them), (101, jit(all_of_them)):
    every = np.arange(size * length).reshape(size, length)
    expected = every.sum(0), every.flatten(), every[1]
    for got, wanted in zip(function(Tensor(every[rank])), expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted)

assert world.WORLD.gather("note" * 99 * rank) == ["note" * 99 * other for other in range(size)]
with tempfile.TemporaryDirectory() as folder:
    distributed.safe_save({"x": Tensor(every + rank)}, Path(folder) / "x.safetensors")
    assert distributed.safe_load(Path(folder) / "x.safetensors")["x"].tolist() == every.tolist()
print("ok", end="")
