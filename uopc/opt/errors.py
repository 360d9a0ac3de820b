"""The reasons why the Scheduler refuses an opt."""

from uopc.errors import UopcError


class OptError(UopcError, ValueError):
    """An opt is illegal. The Scheduler is left unchanged."""


class AxisMissing(OptError):
    """The opt needs an axis and has none."""


class AxisOutOfBounds(OptError):
    """The kernel has no such axis or access."""


class WrongAxisType(OptError):
    """The opt does not apply to an axis of this kind."""


class BadAmount(OptError):
    """The amount is missing or negative, or an exact split does not divide."""


class OverLimit(OptError):
    """The opt needs a feature that the target lacks, or more of a resource than it has."""
