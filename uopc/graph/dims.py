"""Named dimensions: binding them to the shapes of inputs, and evaluating sizes that use them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uopc.errors import GraphError
from uopc.graph.records import Input, Size
from uopc.ir.symbolic import as_dim, product
from uopc.ir.uop import Dim, UOp
from uopc.tensor.sizes import same_size


def size_factors(size: Size) -> list[int | str]:
    if not isinstance(size, str):
        return [] if size is None else [size]
    parts = [part.strip() for part in size.split("*")]
    return [int(part) if part.isascii() and part.isdigit() else part for part in parts]


def names_in(shape: Sequence[Size] | None) -> list[str]:
    return [part for size in shape or () for part in size_factors(size) if isinstance(part, str)]


def resolve(size: Any, dims: Mapping[str, Dim]) -> Dim:
    if isinstance(size, UOp) or (isinstance(size, int) and not isinstance(size, bool)):
        return size
    if not isinstance(size, str):
        raise ValueError(f"{size!r} is neither a size nor the name of one")
    if missing := [name for name in names_in([size]) if name not in dims]:
        why = "it is not in the RuntimeConfig, in the shape of an input, or in the Program"
        raise ValueError(f"the dimension {missing[0]!r} has no value: {why}")
    return product([dims[part] if isinstance(part, str) else part for part in size_factors(size)])


def sizes_array(
    sizes: Sequence[Dim] | NDArray[Any], shape: Sequence[Any] | None = None
) -> NDArray[Any]:
    """A host array of int64, or of objects if a size is symbolic."""
    items = [as_dim(size) for size in (sizes.flat if isinstance(sizes, np.ndarray) else sizes)]
    array = np.empty(len(items), object if UOp in map(type, items) else np.int64)
    array[:] = items
    return array.reshape(getattr(sizes, "shape", len(items)) if shape is None else shape)


def bind(
    graph: str, declared: Sequence[Input], shapes: Sequence[Sequence[Dim] | None],
    fixed: Mapping[str, Dim], defaults: Mapping[str, Dim],
) -> tuple[dict[str, Dim], list[str]]:  # fmt: skip
    """Every dimension's value, and the names of those that the inputs decided."""
    dims, sources = dict(fixed), dict.fromkeys(fixed, "the RuntimeConfig")
    products = []

    def mismatch(spec: Input, shape: Sequence[Dim], why: str = "") -> GraphError:
        expected = f"expected the shape {spec.shape}, got {tuple(shape)}"
        return GraphError(f"graph {graph!r}, input {spec.name!r}: {expected}{why}")

    for spec, shape in zip(declared, shapes, strict=True):
        if spec.shape is None or shape is None:
            continue
        if len(spec.shape) != len(shape):
            raise mismatch(spec, shape)
        for size, actual in zip(spec.shape, shape, strict=True):
            if not isinstance(size, str):
                if size is not None and not same_size(size, actual):
                    raise mismatch(spec, shape)
            elif size_factors(size) != [size]:
                products.append((spec, shape, size, actual))
            elif size not in dims:
                dims[size], sources[size] = actual, f"the input {spec.name!r}"
            elif not same_size(dims[size], actual):
                raise mismatch(spec, shape, f": {size!r} is {dims[size]} by {sources[size]}")
    decided = [name for name in dims if name not in fixed]
    dims = {**defaults, **dims}
    for spec, shape, size, actual in products:
        try:
            if not same_size(expected := resolve(size, dims), actual):
                raise ValueError(f"{size!r} is {expected}")
        except ValueError as error:
            raise mismatch(spec, shape, f": {error}") from None
    return dims, decided
