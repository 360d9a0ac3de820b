"""Training on several processes and hosts, through MPI. Without `mpiexec` there is one rank."""

from uopc.distributed.collectives import all_gather, all_reduce, barrier, broadcast, shard
from uopc.distributed.training import BatchNorm, DataParallel, safe_load, safe_save
from uopc.distributed.world import rank, size

__all__ = [
    "BatchNorm",
    "DataParallel",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "rank",
    "safe_load",
    "safe_save",
    "shard",
    "size",
]
