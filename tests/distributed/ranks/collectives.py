"""Checks each collective on every rank, at once and inside jit."""

import os
import subprocess
import sys

import numpy as np
import pytest

from uopc import Context, Tensor, distributed, jit, profile
from uopc.errors import JitError
from uopc.opt import Target

rank, size = distributed.rank(), distributed.size()
every = np.arange(size * 6).reshape(size, 2, 3) % 5 - 2


def all_of_them(x):
    reduced = [distributed.all_reduce(x, op) for op in ("sum", "mean", "max", "min")]
    return *reduced, distributed.all_gather(x.T, 1), distributed.broadcast(x, size - 1)


for dtype in "float32", "bfloat16", "int8":
    expected = (
        every.sum(0),
        every.mean(0),
        every.max(0),
        every.min(0),
        np.hstack(every.mT),
        every[-1],
    )
    for function in all_of_them, jit(all_of_them):
        for got, wanted in zip(function(Tensor(every[rank], dtype=dtype)), expected, strict=True):
            np.testing.assert_allclose(got.numpy(), wanted, 1e-2)
assert np.isnan(distributed.all_reduce(Tensor([1.0, np.nan][rank > 0 or size == 1]), "max").item())


@jit
def chained(x, state, table):
    """Rank 0 alone uses one result, an index comes from another, and a third follows a write."""
    unused = distributed.all_reduce(x)
    state.assign(state + distributed.all_reduce(x * 2) - x)
    row = table[distributed.broadcast(x.int())]
    return distributed.all_gather(state), row, unused if rank == 0 else None


state, total = Tensor([0.0]), size * (size + 1)
with profile(), Context(FIND_NAN=1):
    for turn in 1, 2:
        states, row, _ = chained(Tensor([rank + 1.0]), state, Tensor([5, 6]))
        assert states.tolist() == [turn * (total - other - 1) for other in range(size)]
        assert row.tolist() == [6]


def loss_of(w):
    parts = distributed.all_reduce(w * w), distributed.all_gather(w), distributed.broadcast(w)
    return sum(part.sum() for part in parts) * (rank + 1)


for function in loss_of, jit(loss_of):
    function(w := Tensor([rank + 2.0], requires_grad=True)).backward()
    assert w.grad.tolist() == [total / 2 * (2 * (rank + 2) + 1 + (rank == 0))]

if size > 1:
    kept = []
    with pytest.raises(JitError, match="cannot store away"):
        jit(lambda x: kept.append(distributed.all_reduce(x)))(Tensor([1.0]))
    cores = distributed.all_reduce(Tensor([Target.cpu().threads])).item()
    assert cores <= max(os.cpu_count(), size)

parts = distributed.shard(list(range(7)))
assert distributed.all_reduce(Tensor([sum(parts), len(parts)])).tolist() == [21, 7]
child = [sys.executable, "-c", "from uopc import distributed; print(distributed.size())"]
assert subprocess.run(child, capture_output=True, check=True).stdout == b"1\n"
distributed.barrier()
print("ok", end="")
