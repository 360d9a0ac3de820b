"""Functions that have a gradient rule of their own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from uopc.errors import GradientError, ShapeError
from uopc.tensor.basic import Basic

T = TypeVar("T", bound=Basic)
P = ParamSpec("P")


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a function that returns a tensor, so that `rule` gives its gradient.

    `rule(grad, result, *args, **kwargs)` gets the gradient of the result, the result and the
    function's arguments. It returns a gradient or None for each argument that is a tensor, in
    order. Tensors that the function closes over get no gradient.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        name = getattr(function, "__name__", "custom_gradient")

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            given: list[Any] = [*args, *kwargs.values()]
            count, keywords = len(args), list(kwargs)
            places = [place for place, value in enumerate(given) if isinstance(value, Basic)]
            if not places:
                raise TypeError(f"{name}: a function with a gradient rule needs a tensor argument")
            fixed = [None if isinstance(value, Basic) else value for value in given]

            def invoke(
                target: Callable[..., Any], leading: Sequence[T], inputs: Sequence[T]
            ) -> Any:
                values = list(fixed)
                for place, tensor in zip(places, inputs, strict=True):
                    values[place] = tensor
                named = dict(zip(keywords, values[count:], strict=True))
                return target(*leading, *values[:count], **named)

            def forward(*inputs: T) -> Any:
                if not isinstance(result := invoke(function, (), inputs), Basic):
                    raise TypeError(f"{name}: expected one tensor, got {type(result).__name__}")
                return result

            def backward(grad: T, result: T, *inputs: T) -> list[T | None]:
                return _checked(name, invoke(rule, (grad, result), inputs), inputs)

            first, *others = [given[place] for place in places]
            result: T = first._composite(forward, backward, *others)
            return result

        return call

    return decorate


def _checked(name: str, returned: Any, inputs: Sequence[T]) -> list[T | None]:
    parts = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(parts) != len(inputs):
        raise GradientError(
            f"{name}: the rule gave {len(parts)} gradients for {len(inputs)} tensor arguments"
        )
    for place, (part, x) in enumerate(zip(parts, inputs, strict=True)):
        if part is None:
            continue
        if not isinstance(part, Basic):
            raise GradientError(f"{name}: a gradient is a tensor or None, got {part!r}")
        if part.shape != x.shape:
            raise ShapeError(
                f"{name}: the rule gave shape {part.shape} for tensor argument {place}, "
                f"whose shape is {x.shape}"
            )
        parts[place] = part.cast(x.dtype) if x.dtype.is_float else None
    return parts
