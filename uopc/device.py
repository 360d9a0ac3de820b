"""The devices that tensors can be on."""

from __future__ import annotations

from uopc import settings
from uopc.engine.realize import realize
from uopc.errors import DeviceError


class _Cpu:
    def synchronize(self) -> None:
        """Waits for the device's work. On the CPU, that is only the pending writes."""
        realize(())


class _Devices:
    """`Device.DEFAULT` names the device of new tensors, and `Device[name]` is that device."""

    _cpu = _Cpu()

    @property
    def DEFAULT(self) -> str:
        return settings.current().dev

    def __getitem__(self, name: str) -> _Cpu:
        if str(name).upper() not in ("CPU", "CPU:0"):
            raise DeviceError(f"no device {name!r}: only CPU is available")
        return self._cpu


Device = _Devices()
