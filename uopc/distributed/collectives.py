"""Operations in which every rank takes part. They work inside `jit`, and carry gradients."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from uopc.distributed.world import WORLD, rank, size
from uopc.dtype import dtypes, promote, storage_type
from uopc.engine.signature import HostCall
from uopc.engine.storage import buffer
from uopc.engine.transfer import buffer_of
from uopc.errors import ArgumentError, JitError, ShapeError
from uopc.ir import dag
from uopc.tensor import Tensor, custom_gradient
from uopc.tensor.arguments import axis_of, either_spelling, fixed
from uopc.tensor.autograd.tape import mode
from uopc.tensor.interop.host import Array

_REDUCTIONS = ("sum", "mean", "max", "min")


def barrier() -> None:
    """Returns once every rank has called it."""
    if mode.trace is not None:
        raise JitError("barrier: call it outside the jitted function")
    if WORLD is not None:
        with WORLD.collective("barrier"):
            pass


@dataclass(frozen=True)
class _Collective:
    """A host call on flat arrays of bytes. It compares by value, as it is part of a plan's key."""

    kind: str
    argument: int | str  # The root of a broadcast, or the op of a reduction.
    dtype: str
    shape: tuple[int, ...]

    def __call__(self, sent: Array, received: Array) -> None:
        assert WORLD is not None
        with WORLD.collective(f"{self.kind}({self.argument}) of {self.dtype}{list(self.shape)}"):
            if self.kind == "all_gather":
                WORLD.all_gather(sent, received)
            elif self.kind == "broadcast":
                received[:] = sent
                WORLD.broadcast(received, int(self.argument))
            else:
                op = str(self.argument)
                WORLD.all_reduce(sent.view(self.dtype), received.view(self.dtype), op)


def _run(kind: str, argument: int | str, x: Tensor) -> Tensor:
    """Other ranks wait for it, so it is not lazy: it runs now, or as a step of every replay."""
    collective = _Collective(kind, argument, x.dtype.name, tuple(fixed(kind, x.shape)))
    shape = (size(), *collective.shape) if kind == "all_gather" else collective.shape
    if mode.trace is None:
        sent, reply = x._frozen()._bits(), np.empty(shape, storage_type(x.dtype))
        collective(sent.reshape(-1).view(np.uint8), reply.reshape(-1).view(np.uint8))
        return Tensor._on(x.device, buffer_of(reply, x.dtype, x.device), owns_buffer=True)
    received, calls = buffer(None, shape, x.dtype), mode.trace.host_calls
    # A distinct copy, or the kernel that stores `x` might be one that waits for the reply.
    calls.append(HostCall(dag.distinct(x.uop, f"sent {len(calls)}"), received, collective))
    return Tensor._on(x.device, received)


@custom_gradient(lambda grad, _, x: all_reduce(grad))
def _sum(x: Tensor) -> Tensor:
    return _run("all_reduce", "sum", x)


@custom_gradient(lambda grad, _, x: all_reduce(grad)[rank()])
def _stack(x: Tensor) -> Tensor:
    return _run("all_gather", "", x)


@custom_gradient(lambda grad, _, x, root: all_reduce(grad) * (rank() == root))
def _from_root(x: Tensor, root: int) -> Tensor:
    return _run("broadcast", root, x)


def _checked(name: str, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a Tensor, got {type(x).__name__}")
    return x


def all_reduce(x: Tensor, op: str = "sum") -> Tensor:
    """The "sum", "mean", "max" or "min" over the ranks, element by element."""
    if op not in _REDUCTIONS:
        raise ArgumentError(f"all_reduce: expected one of {', '.join(_REDUCTIONS)}, got {op!r}")
    dtype = _checked("all_reduce", x).dtype
    if op in ("max", "min") and (dtype.is_float or dtype is dtypes.bool):
        stacked = all_gather(x[None])  # MPI does not define the maximum of a NaN.
        return stacked.max(0) if op == "max" else stacked.min(0)
    if op in ("max", "min"):
        return x.clone() if WORLD is None else _run("all_reduce", op, x)
    wide = x.cast(promote(dtype, dtypes.float32) if dtype.is_float else x[None].sum(0).dtype)
    total = wide.clone() if WORLD is None else _sum(wide)
    total = total / size() if op == "mean" else total
    return total.cast(dtype) if dtype.is_float else total


@either_spelling
def all_gather(x: Tensor, dim: int = 0) -> Tensor:
    """Every rank's tensor, all of one shape, joined along `dim` in the order of the ranks."""
    x = x.reshape(1) if not _checked("all_gather", x).shape else x
    axis = axis_of("all_gather", dim, x.shape)
    if WORLD is None:
        return x.clone()
    order = [*range(1, axis + 1), 0, *range(axis + 1, x.ndim + 1)]
    return _stack(x).permute(order).flatten(axis, axis + 1)


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """The tensor of the rank `root`. The others pass one of the same shape and dtype."""
    if not 0 <= operator.index(root) < size():
        raise ArgumentError(f"broadcast: there is no rank {root} among {size()}")
    return _checked("broadcast", x).clone() if WORLD is None else _from_root(x, root)


@either_spelling
def shard(data: Any, dim: int = 0) -> Any:
    """This rank's part of a tensor, an array or a list. The parts differ in length by 1 at most."""
    has_axes = hasattr(data, "shape")
    axis = axis_of("shard", dim, data.shape if has_axes else (len(data),))
    length = fixed("shard", data.shape[axis : axis + 1])[0] if has_axes else len(data)
    if 0 < length < size():
        raise ShapeError(f"shard: {length} items cannot be divided among {size()} ranks")
    part = slice(length * rank() // size(), length * (rank() + 1) // size())
    return data[(slice(None),) * axis + (part,)] if has_axes else data[part]
