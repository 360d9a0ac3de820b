"""Prints which kernels each rank searched, and how many results it has. Each has its own cache."""

import json
import sys

from uopc import Context, Tensor, distributed, jit, tuning
from uopc.engine.autotune import database, tune

tune._AT_THE_ROOF = 1e9
searched = []


def record(search):
    searched.append(search.kernel.name)


def total(sizes):
    sums = [(Tensor.rand(n, n).contiguous() @ Tensor.rand(n, n)).contiguous() for n in sizes]
    return distributed.all_reduce(sum(x[0, 0] for x in sums))


own = f"{sys.argv[1]}/{distributed.rank()}"
with Context(BEAM=1, BEAM_SECONDS=1e4, UOPC_TUNING=own), tuning.using(record):
    step = jit(total)
    step((100, 104, 108, 112))
    known = sorted(entry.name for entry in database.entries() if entry.width)
    print(json.dumps([searched, known]) + "\n", end="", flush=True)
    step((116,) if distributed.rank() else (100, 104, 108, 112))  # One rank plans alone.
