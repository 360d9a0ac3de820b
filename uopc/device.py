"""The devices that tensors can be on."""

from uopc import settings
from uopc.engine.realize import realize
from uopc.engine.transfer import wait_for


class _Device:
    def __init__(self, name: str) -> None:
        self._name = name

    def synchronize(self) -> None:
        """Runs this thread's pending writes, and waits until the device has done its work."""
        realize(())
        wait_for(self._name)


class _Devices:
    """`Device.DEFAULT` names the device of new tensors, and `Device[name]` is that device."""

    def __init__(self) -> None:
        self._by_name = {name: _Device(name) for name in ("CPU", "CUDA")}

    @property
    def DEFAULT(self) -> str:
        return settings.current().dev

    def __getitem__(self, name: str) -> _Device:
        return self._by_name[settings.device_name(name)]


Device = _Devices()
