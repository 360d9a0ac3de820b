"""`autocast`: products in a 16-bit type, and whatever adds many values up in float32.

It is a setting, so `jit` traces again when it changes. Gradient rules run without it: they follow
the casts that the forward pass recorded.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from uopc import settings
from uopc.dtype import DTypeLike, by_name, dtypes, to_dtype
from uopc.errors import DTypeError

Method = TypeVar("Method", bound=Callable[..., Any])


class autocast(settings.Context):
    """In a `with` block or a decorated function, products take their operands in `dtype`.

    Matmuls, convolutions and attention then give that type, though they add up in float32. Sums,
    softmax, losses and all norms but BatchNorm give float32. Weights and their gradients keep
    their type, and float64 is left alone. `enabled=False` turns it off within an outer block.
    """

    def __init__(self, dtype: DTypeLike = dtypes.bfloat16, enabled: bool = True) -> None:
        if (narrow := to_dtype(dtype)) not in (dtypes.bfloat16, dtypes.float16):
            raise DTypeError(f"autocast: expected bfloat16 or float16, got {narrow.name}")
        self._fields = {"autocast": narrow.name if enabled else ""}


def narrowed(*operands: Any) -> tuple[Any, ...]:
    """The operands of a product as `autocast` has them. None stays None."""
    if not (name := settings.local.now.autocast):
        return operands
    if not all(x.dtype.is_float and x.dtype.itemsize <= 4 for x in operands if x is not None):
        return operands
    return tuple([None if x is None else x.cast(by_name(name)) for x in operands])


def in_float32(method: Method) -> Method:
    """Under `autocast`, the method gets its tensor widened."""

    @functools.wraps(method)
    def inner(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self._widened() if settings.local.now.autocast else self, *args, **kwargs)

    return cast(Method, inner)
