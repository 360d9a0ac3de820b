"""Copies of values between devices, and into BUFFERs from arrays and files."""

import math
from collections.abc import Sequence
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uopc.dtype import DType, storage_type
from uopc.engine.locks import LOCK
from uopc.engine.storage import Storage, buffer, memo, memory_of
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp
from uopc.runtime.cpu.memory import Memory
from uopc.runtime.cuda.driver import gpu
from uopc.runtime.cuda.memory import copy_of_foreign
from uopc.runtime.devices import AnyMemory, copy_to, from_array, on


class DeviceCopy(NamedTuple):
    """The tag of a COPY whose source `realize` computes on another device.

    A jitted call runs on one device, so in its plan such a COPY is only its source.
    """

    source: str
    destination: str


def transferred(value: UOp, source: str, destination: str) -> UOp:
    """`value` on another device. If it is in memory, it is copied now, to a new BUFFER."""
    if value.op is Ops.BUFFER:
        with LOCK:
            if value.arg.memory is not None:
                return buffer(copy_to(destination, memory_of(value)), value.shape, value.dtype)
    root = value
    while root.op in (Ops.EXPAND, Ops.RESHAPE):
        root = root.source
    if root.op in (Ops.CONST, Ops.VAR):  # Any device can make it.
        return value
    return UOp(Ops.COPY, value.dtype, (value,), DeviceCopy(source, destination), value.shape)


def buffer_of(elements: NDArray[Any], dtype: DType, device: str) -> UOp:
    """A BUFFER with a copy of an array, converted to the storage type of `dtype`."""
    return buffer(from_array(device, elements, storage_type(dtype)), elements.shape, dtype)


def buffer_from_file(
    file: BufferedReader, shape: tuple[int, ...], dtype: DType, device: str
) -> UOp:
    """A BUFFER with the file's next bytes, which are read straight into its memory."""
    memory = Memory(size := math.prod(shape) * dtype.itemsize)
    if file.readinto(memory.array(np.dtype(np.uint8), size).data) != size:
        raise OSError(f"{file.name} ends too early")
    return buffer(on(device, memory), shape, dtype)


def buffer_of_mapped(
    memory: Memory, identity: str | None, shape: tuple[int, ...], dtype: DType, device: str
) -> UOp:
    """A BUFFER of a mapped file's bytes, which `identity` names in every process."""
    node = buffer(on(device, memory), shape, dtype)
    node.arg.identity = identity if device == "CPU" else None
    return node


def buffer_of_foreign(address: int, count: int, dtype: DType) -> UOp:
    """A flat BUFFER with a copy of elements that another library has on the GPU."""
    return buffer(copy_of_foreign(address, count * dtype.itemsize), (count,), dtype)


def wait_for(device: str) -> None:
    """Returns when the work that is queued on `device` is done. The CPU queues none."""
    if device == "CUDA":
        gpu().synchronize()


def unfinished_copies(nodes: Sequence[UOp]) -> list[UOp]:
    return [node for node in nodes if type(node.arg) is DeviceCopy and memo(node).known is None]


def finish_copy(copy: UOp, source: AnyMemory) -> None:
    """Makes a `DeviceCopy` known. If a live tensor has it as its value, that gets the memory."""
    device = copy.arg.destination
    holder = memo(copy).holder(copy, device) or Storage(copy, device)
    holder.commit(copy_to(device, source))


def move(storage: Storage, device: str) -> None:
    """Puts a storage on another device. Graphs that read its old memory keep that."""
    if storage.device != device:
        with LOCK:
            value = transferred(storage.value, storage.device, device)
            storage.device, storage.may_be_aliased = device, False
            storage.note_change()
            if value.op is Ops.BUFFER:
                storage.value = storage.buffer = value
                storage.undo_log = ()
            else:
                storage.buffer = None
                storage.write(value)
