"""Symbolic sizes."""

import operator

from uopc.ir.symbolic import variable
from uopc.ir.uop import UOp


def Variable(name: str, min_val: int, max_val: int) -> UOp:
    """A size or an index within inclusive bounds. `.bind(n)` gives it a value.

    One plan serves every value, in and out of `jit`.
    """
    low, high = operator.index(min_val), operator.index(max_val)
    if not isinstance(name, str) or not name:
        raise TypeError(f"Variable: expected a name, got {name!r}")
    if not 0 <= low <= high < 1 << 62:
        raise ValueError(f"Variable: expected 0 <= min_val <= max_val, got {low} and {high}")
    return variable(name, low, high)
