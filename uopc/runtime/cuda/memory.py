"""Pooled memory on the GPU, and copies to, from and within it.

All work goes through one stream, so a block can be reused as soon as its owner dies: whatever is
queued on it runs first. As on the host, each step on the pool is atomic under the GIL.
"""

import contextlib
import gc
from typing import Any, NamedTuple, NoReturn

import numpy as np

from uopc.runtime.cpu.memory import size_class
from uopc.runtime.cuda.driver import Gpu, gpu

ALIGNMENT = 256  # What cuMemAlloc guarantees, and what kernels rely on.
_IDLE_SHARE = 4  # Freed blocks are released before allocating more, once they fill 1/4 of the GPU.


class _Block(NamedTuple):
    address: int
    size: int
    identity: int  # Of the allocation, which the Gpu owns.


_idle: dict[int, list[_Block]] = {}
_used_bytes = 0


class DeviceMemory:
    """`nbytes` of uninitialised GPU memory at `address`, for as long as this object lives."""

    __slots__ = ("__weakref__", "_block", "address", "nbytes")
    device = "CUDA"

    def __init__(self, nbytes: int) -> None:
        global _used_bytes
        size = size_class(nbytes)
        try:
            block = _idle[size].pop()
        except LookupError:
            block = _new_block(size)
            _idle.setdefault(size, [])
        self.address, self.nbytes, self._block = block.address, nbytes, block
        _used_bytes += nbytes

    def __del__(self) -> None:
        global _used_bytes
        try:
            _used_bytes -= self.nbytes
            _idle[self._block.size].append(self._block)
        except (AttributeError, TypeError):  # Allocation failed, or the interpreter is closing.
            pass

    def __reduce__(self) -> NoReturn:
        raise TypeError("GPU memory cannot be copied or pickled: two objects would own one block")


def bytes_in_use() -> int:
    return _used_bytes


def release_idle() -> None:
    """Gives the freed blocks back to the driver."""
    card = gpu()
    for blocks in _idle.copy().values():
        with contextlib.suppress(IndexError):  # Testing for emptiness first would be a race.
            while True:
                card.retire(blocks.pop().identity)
    card.discard()


def _new_block(size: int) -> _Block:
    card = gpu()
    idle_bytes = sum(each * len(blocks) for each, blocks in _idle.copy().items())
    if idle_bytes > card.total_bytes // _IDLE_SHARE:
        release_idle()
    if size < 1 << 63:
        with contextlib.suppress(MemoryError):
            return _from_driver(card, size)
        gc.collect()
        release_idle()
        with contextlib.suppress(MemoryError):
            return _from_driver(card, size)
    raise MemoryError(
        f"cannot allocate {size:,} bytes on the {card.name}: {card.free_bytes():,} of its "
        f"{card.total_bytes:,} are free, and uopc holds {_used_bytes:,}. Use a smaller batch or "
        "model, drop tensors that are no longer needed, or stop other programs (see nvidia-smi)"
    )


def _from_driver(card: Gpu, size: int) -> _Block:
    with card as cuda:
        allocation = card.own(cuda.mem_alloc(size))
        return _Block(int(allocation), size, id(allocation))


def write(address: int, source: np.ndarray[Any, Any]) -> None:
    """Copies a contiguous array, in order with the stream.

    Only the synchronous call promises to have read pageable memory by the time it returns.
    """
    if source.size:
        with gpu() as cuda:
            cuda.memcpy_htod(address, source)


def read(destination: np.ndarray[Any, Any], address: int) -> None:
    """Waits for the queued work, and fills a contiguous array."""
    with (card := gpu()) as cuda:
        if destination.size:
            cuda.memcpy_dtoh_async(destination, address, card.stream)
        card.stream.synchronize()


def copy(destination: int, source: int, nbytes: int) -> None:
    if nbytes:
        with (card := gpu()) as cuda:
            cuda.memcpy_dtod_async(destination, source, nbytes, card.stream)


def copy_of_foreign(address: int, nbytes: int) -> DeviceMemory:
    """Copies from another library, which may have written on any stream and may free next."""
    memory = DeviceMemory(nbytes)
    with (card := gpu()) as cuda:
        cuda.Context.synchronize()
        copy(memory.address, address, nbytes)
        card.stream.synchronize()
    return memory
