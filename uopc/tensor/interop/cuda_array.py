"""The CUDA Array Interface, version 3, by which PyTorch, CuPy and Numba name GPU memory."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from uopc.dtype import dtypes, to_dtype
from uopc.engine.locks import LOCK
from uopc.engine.realize import compute, prepare_to_overwrite
from uopc.engine.transfer import buffer_of_foreign, wait_for
from uopc.errors import ArgumentError, DTypeError
from uopc.ir import dag
from uopc.ir.symbolic import evaluate
from uopc.ir.uop import UOp, const
from uopc.tensor import layout
from uopc.tensor.along_axis import positions
from uopc.tensor.arguments import fixed
from uopc.tensor.core import Core

_BFLOAT16 = "<V2"  # NumPy has no such type. This is PyTorch's name for it.

# The memory that each tensor has handed out, by its id. A consumer keeps only the tensor alive.
_exported: dict[int, set[object]] = {}


def is_exported(memory: object) -> bool:
    """Whether another library may write to it, unnoticed."""
    return any(memory in memories for memories in list(_exported.values()))


def exported(tensor: Core) -> dict[str, Any]:
    """Describes the tensor's own memory, or a copy if it has negative strides, or none."""
    shape, dtype = fixed("__cuda_array_interface__", tensor.shape), tensor.dtype
    with LOCK:
        tensor.detach()._realized_value()  # Computing the tensor itself could drop its tape.
        view = tensor._base_and_view()[1]
        view = layout.with_sizes(view, evaluate)
        found = layout.strides_of(view)
        strides = None if found is None else fixed("__cuda_array_interface__", found)
        if strides is None or min(strides, default=0) < 0:
            memory, offset, strides = compute(tensor.uop, tensor.device), 0, None
        else:
            # Earlier reads must not see the consumer's writes.
            prepare_to_overwrite([tensor._storage])
            memory, offset = tensor._storage.memory, layout.offset_of(view)
            strides = None if layout.is_dense(view) else strides
        if id(tensor) not in _exported:
            weakref.finalize(tensor, _exported.pop, id(tensor)).atexit = False
        _exported.setdefault(id(tensor), set()).add(memory)
    wait_for(tensor.device)  # Not every consumer heeds "stream".
    return {
        "version": 3,
        "shape": tuple(shape),
        "typestr": _BFLOAT16 if dtype is dtypes.bfloat16 else np.dtype(dtype.name).str,
        "data": (memory.address + offset if math.prod(shape) else 0, False),
        "strides": None if strides is None else tuple(n * dtype.itemsize for n in strides),
        "stream": None,
    }


def imported(interface: Mapping[str, Any]) -> UOp:
    """A copy, on the GPU, of the array that `interface` describes."""
    if interface.get("mask") is not None:
        raise ArgumentError("Tensor: an array with a mask cannot be copied")
    shape, name = tuple(map(int, interface["shape"])), interface["typestr"]
    if name != _BFLOAT16 and (np.dtype(name).kind not in "biuf" or not np.dtype(name).isnative):
        raise DTypeError(f"Tensor: expected bools, integers or floats, got {np.dtype(name)}")
    dtype = dtypes.bfloat16 if name == _BFLOAT16 else to_dtype(np.dtype(name))
    address, count, in_bytes = interface["data"][0], math.prod(shape), interface.get("strides")
    if any(stride % dtype.itemsize for stride in in_bytes or ()):
        raise ArgumentError(f"Tensor: the strides {in_bytes} are no whole numbers of {dtype}")
    strides = [stride // dtype.itemsize for stride in in_bytes or ()]
    if not strides or not count or tuple(strides) == layout.row_major(shape):
        return dag.reshape(buffer_of_foreign(address, count, dtype), shape)
    reaches = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    lowest = sum(min(reach, 0) for reach in reaches)
    span = buffer_of_foreign(address + lowest * dtype.itemsize, sum(map(abs, reaches)) + 1, dtype)
    offsets = const(-lowest, dtypes.int64)
    for axis, stride in enumerate(strides):
        offsets = positions(shape, axis).cast(dtypes.int64) * stride + offsets
    return dag.reshape(dag.gather(span, dag.reshape(offsets, (count,)), 0), shape)
