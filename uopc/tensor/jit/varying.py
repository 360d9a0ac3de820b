"""Finds the axes that a user has declared as varying, among the sizes of a call."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from uopc.errors import ArgumentError
from uopc.tensor.jit.cache_key import SizeArgument
from uopc.tensor.pytree import leaves_of, named_leaves
from uopc.tensor.tensor import Tensor

Varying: TypeAlias = Mapping[str, Mapping[int, str]]  # By parameter, a name for each such axis.


def check_varying(function: Callable[..., Any], varying: Varying) -> None:
    example = 'as in {"x": {0: "batch"}}'
    if not isinstance(varying, Mapping) or not all(
        isinstance(x, Mapping) for x in varying.values()
    ):
        raise TypeError(f"jit: `varying` names the axes of each parameter, {example}")
    for parameter, axes in varying.items():
        if parameter not in inspect.signature(function).parameters:
            raise ArgumentError(f"jit: `varying` names {parameter!r}, which is no parameter")
        if not all(
            type(axis) is int and isinstance(name, str) and name for axis, name in axes.items()
        ):
            raise TypeError(f"jit: `varying` needs a name for each axis, {example}, got {axes}")


def _sized_leaves(args: Any, kwargs: Any) -> Iterator[tuple[str, Tensor | SizeArgument]]:
    """In the order of `FlatArguments.sizes`, each with a description."""
    for name, argument in [*enumerate(args), *kwargs.items()]:
        for path, leaf in named_leaves(f"argument {name}", argument):
            if isinstance(leaf, Tensor | SizeArgument):
                yield path, leaf


def _rank(leaf: Tensor | SizeArgument) -> int:
    return leaf.ndim if isinstance(leaf, Tensor) else 1


def describe_axes(args: Any, kwargs: Any) -> list[str]:
    leaves = _sized_leaves(args, kwargs)
    return [f"axis {axis} of {name}" for name, leaf in leaves for axis in range(_rank(leaf))]


def positions_of(names: Mapping[tuple[int, int], str], args: Any, kwargs: Any) -> dict[int, str]:
    """By position, the `names` that are given by the id of a leaf and an axis."""
    axes = [(id(leaf), n) for _, leaf in _sized_leaves(args, kwargs) for n in range(_rank(leaf))]
    return {position: names[axis] for position, axis in enumerate(axes) if axis in names}


def declared_axes(
    function: Callable[..., Any], varying: Varying, args: Any, kwargs: Any
) -> dict[tuple[int, int], str]:
    """An argument may be a container, and then the axes are those of each tensor in it."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    names = {}
    for parameter, axes in varying.items():
        tensors = [x for x in leaves_of(given.get(parameter)) if isinstance(x, Tensor)]
        if not tensors and given.get(parameter) is not None:
            raise ArgumentError(f"jit: `varying` names {parameter!r}, which holds no tensor")
        for tensor in tensors:
            for axis, name in axes.items():
                names[id(tensor), tensor._axis(f"jit: `varying` of {parameter!r}", axis)] = name
    return names
