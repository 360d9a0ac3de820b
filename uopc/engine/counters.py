"""Counts the work done in this process."""

from uopc.runtime.devices import bytes_in_use


class _Counters:
    """`kernel_count`, and those kernels' operations (`global_ops`) and bytes (`global_mem`)."""

    __slots__ = ("compile_count", "global_mem", "global_ops", "kernel_count")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.kernel_count = self.global_ops = self.global_mem = 0
        self.compile_count = 0  # Kernels for which no machine code was cached.

    @property
    def mem_used(self) -> int:
        """The bytes that tensors hold now, on all devices."""
        return bytes_in_use()


GlobalCounters = _Counters()
