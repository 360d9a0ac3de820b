"""Questions about sizes that may be symbolic.

A size's bounds answer a question for every value of its variables. Where they cannot, the values
that the variables have now answer it. Under `jit` that answer becomes a *size guard*: a replay
checks it, and the function is traced again if it has changed (`size_guards.py`).
"""

import contextlib
from typing import Any

from uopc.errors import ShapeError
from uopc.ir import symbolic
from uopc.ir.symbolic import as_dim, equal, evaluate, less
from uopc.ir.uop import Dim, Shape, UOp, upper
from uopc.tensor.autograd.tape import mode
from uopc.tensor.pytree import map_leaves
from uopc.tensor.size_guards import value_of


def lower(size: Dim) -> int:
    """The lower bound of a size."""
    return size if isinstance(size, int) else size.low


def value_now(size: Dim) -> int:
    """The value of a size, or of a comparison of sizes. Under `jit` it is guarded."""
    if isinstance(size := as_dim(size), int):
        return size
    return value_of(size, None) if mode.sizes is None else int(mode.sizes.answer(size))


def at_most(small: Dim, large: Dim) -> bool:
    """Whether `small <= large` now. Under `jit` it is guarded."""
    if isinstance(small, int) and isinstance(large, int):
        return small <= large
    return not value_now(less(as_dim(large), as_dim(small)))


def is_automatic(*sizes: Dim) -> bool:
    """Whether one of them is symbolic by `jit`'s choice, and so must act just like its number."""
    guards = mode.sizes
    return guards is not None and any(type(n) is UOp and guards.is_automatic(n) for n in sizes)


def same_size(first: Dim, second: Dim) -> bool:
    """Whether they are one expression, or else automatic and equal now.

    In that case one has to be relabelled, as by `dag.relabel` or `dag.expand`.
    """
    if first == second or not is_automatic(first, second):
        return first == second
    mode.sizes.expect(first, second)
    mode.sizes.expect(second, first)
    return bool(value_now(equal(first, second)))


def same_shape(first: Shape, second: Shape) -> bool:
    return first == second or (len(first) == len(second) and all(map(same_size, first, second)))


def is_within_limit(size: Dim, limit: int) -> bool:
    """Whether `size <= limit`, for every value of a user's Variable, or now if it is automatic."""
    return upper(size) <= limit or (is_automatic(size) and at_most(size, limit))


def bits_to_count(size: Dim) -> int:
    """The bits in `size - 1`, at the bound of a Variable. An automatic size gets a few to spare."""
    bits = max(upper(size) - 1, 0).bit_length()
    return next(
        (n for n in range(8, bits, 2) if is_automatic(size) and at_most(size, 1 << n)), bits
    )


def smaller(first: Dim, second: Dim) -> Dim:
    """The minimum. Of automatic sizes it is one of the two, which keeps the expressions simple."""
    if not is_automatic(first, second) or _depends_on_data(first, second):
        return symbolic.minimum(first, second)
    return as_dim(first if at_most(first, second) else second)


def larger(first: Dim, second: Dim) -> Dim:
    if not is_automatic(first, second) or _depends_on_data(first, second):
        return symbolic.maximum(first, second)
    return as_dim(first if at_most(second, first) else second)


def _depends_on_data(*sizes: Dim) -> bool:
    return not mode.sizes.from_data.keys().isdisjoint(symbolic.variables_in(sizes))


def fix_automatic(reason: str, *sizes: Dim) -> None:
    """If any of them is automatic, abandons the trace for one in which it is a number."""
    if is_automatic(*sizes):
        mode.sizes.abandon(sizes, reason)


def is_zero_now(size: Dim) -> bool:
    """Whether a size is 0. Under `jit`, a user's Variable has no value, so it never is."""
    if is_automatic(size):
        return at_most(size, 0)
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
