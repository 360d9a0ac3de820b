"""Questions about sizes that may be symbolic.

A size's bounds answer a question for every value of its Variables. Where they cannot, the values
that the Variables are bound to answer it. Under `jit` that answer becomes a *size guard*: a replay
checks it, and the function is traced again if it has changed.
"""

import contextlib
from typing import Any

from uopc.errors import ShapeError
from uopc.ir.symbolic import as_dim, evaluate, less
from uopc.ir.uop import Dim, UOp
from uopc.tensor.autograd.tape import mode
from uopc.tensor.pytree import map_leaves


def lower(size: Dim) -> int:
    """The lower bound of a size."""
    return size if isinstance(size, int) else size.low


def value_now(size: Dim) -> int:
    """The value of a size, or of a comparison of sizes. Under `jit` it is guarded."""
    if isinstance(size := as_dim(size), int):
        return size
    trace = mode.trace
    try:
        value = evaluate(size, None if trace is None else trace.bindings.numbers())
    except ValueError as error:
        raise ShapeError(f"{size} depends on more than its bounds, but {error}") from None
    if trace is not None:
        trace.size_guards[size] = value
    return value


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` now. Under `jit` it is guarded."""
    if isinstance(small, int) and isinstance(large, int):
        return small <= large
    return not value_now(less(as_dim(large), as_dim(small)))


def is_zero_now(size: Dim) -> bool:
    """Whether a size is 0. Under `jit`, whose Variables have no values, only a fixed one is."""
    with contextlib.suppress(ValueError):
        return lower(size) <= 0 and evaluate(size) == 0
    return False


def with_value(sizes: Any) -> str:
    """For an error message: a size or a pytree of sizes, and its present value if that differs."""
    with contextlib.suppress(ShapeError):
        values = map_leaves(lambda size: value_now(size) if isinstance(size, UOp) else size, sizes)
        if values != sizes:
            return f"{sizes} = {values}"
    return str(sizes)
