class EmulationError(Exception):
    """A kernel did something that a GPU forbids or leaves undefined."""


class RaceError(EmulationError):
    pass


class OutOfBoundsError(EmulationError):
    pass


class MisalignedError(EmulationError):
    pass


class UninitialisedError(EmulationError):
    pass


class DivergenceError(EmulationError):
    pass


class LaunchError(EmulationError):
    """The grid, the block or the arguments do not suit the kernel or any GPU."""


class UnsupportedError(EmulationError):
    """The source is invalid, or uses something that the emulator lacks."""
