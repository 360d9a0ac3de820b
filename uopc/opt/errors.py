"""Why a step of a schedule was refused."""

from uopc.errors import UopcError


class OptError(UopcError, ValueError):
    """An illegal step. The Scheduler is as it was before."""


class AxisMissing(OptError):
    """The opt needs an axis and has none."""


class AxisOutOfBounds(OptError):
    """The kernel has no such axis or access."""


class WrongAxisType(OptError):
    """The opt does not apply to an axis of this kind."""


class BadAmount(OptError):
    """The amount is missing or negative, or an exact split does not divide."""


class OverLimit(OptError):
    """The target does not have that, or not that much of it."""
