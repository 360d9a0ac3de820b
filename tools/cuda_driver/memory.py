"""The card's memory. Its addresses are not mapped on the host, and are never given out twice."""

import bisect
import ctypes

import numpy as np

from .status import Status, require

ALIGNMENT = 256


def host_bytes(address, size):
    require(address or not size, Status.INVALID_VALUE, "a null host pointer")
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Allocations:
    """Arrays of bytes by their first address."""

    def __init__(self):
        self.arrays, self._starts = {}, []

    def add(self, address, array):
        self.arrays[address] = array
        bisect.insort(self._starts, address)

    def remove(self, address):
        require(address in self.arrays, Status.INVALID_VALUE, f"{address:#x} is not allocated")
        self._starts.remove(address)
        return self.arrays.pop(address)

    def find(self, address):
        """The array that holds the address and the offset in it, or None."""
        if index := bisect.bisect(self._starts, address):
            start = self._starts[index - 1]
            if address - start < len(self.arrays[start]):
                return self.arrays[start], address - start
        return None


class DeviceMemory(Allocations):
    _FIRST = 0x2D17_A3B0_0100

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.used, self._next = capacity, 0, self._FIRST

    def allocate(self, size):
        require(size, Status.INVALID_VALUE, "an allocation of no bytes")
        require(self.used + size <= self.capacity, Status.OUT_OF_MEMORY)
        address = self._next
        self.add(address, np.full(size, 0xFF, np.uint8))  # NaN, for whoever reads it unwritten.
        self._next += (size // (2 * ALIGNMENT) + 2) * 2 * ALIGNMENT
        self.used += size
        return address

    def free(self, address):
        self.used -= len(self.remove(address))

    def is_stale(self, address):
        return self._FIRST <= address < self._next and self.find(address) is None

    def view(self, address, size):
        if not size:
            return np.empty(0, np.uint8)
        require(found := self.find(address), Status.INVALID_VALUE, f"{address:#x} is not allocated")
        array, offset = found
        room = len(array) - offset
        require(size <= room, Status.INVALID_VALUE, f"{size} bytes where {room} are allocated")
        return array[offset : offset + size]
