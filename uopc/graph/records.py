"""The parts of a graph, as named tuples, and the validation of their fields."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from uopc.dtype import DType, is_whole, to_dtype
from uopc.errors import DTypeError, GraphError
from uopc.ir.uop import Dim
from uopc.tensor import Tensor
from uopc.tensor.arguments import is_addressable

# A number, the name of a dimension, a product such as "Batch*Time", or None for any size.
Size: TypeAlias = int | str | None
MAX_ELEMENTS, MAX_AXES, MAX_NESTING = 1 << 60, 64, 32  # Nesting is that of lists in an attribute.


class Input(NamedTuple):
    """A graph's input. A `shape` or `dtype` of None allows any, but floats must be the default."""

    name: str
    shape: tuple[Size, ...] | None
    dtype: DType | None = None


class Param(NamedTuple):
    """A graph's parameter. Its initial value is `scale` times what the initialiser `init` gives."""

    name: str
    shape: tuple[Size, ...]
    init: str
    dtype: DType | None = None
    frozen: bool = False
    scale: float = 1.0


class Node(NamedTuple):
    """`inputs` and `outputs` name values. None stands for an optional input that is left out."""

    name: str
    op: str
    inputs: tuple[str | None, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


class Parts(NamedTuple):
    """The contents of one graph, as the checker and the file format take them."""

    inputs: list[Input]
    params: list[Param]
    nodes: list[Node]
    outputs: dict[str, str]


def checked_name(name: object, where: str) -> str:
    if not isinstance(name, str) or not name:
        raise GraphError(f"{where}: a name must be a string that is not empty, got {name!r}")
    return str(name)


def checked_dims(dims: Mapping[str, int], where: str) -> dict[str, int]:
    if not isinstance(dims, Mapping):
        raise GraphError(f"{where}: dims must map names to sizes, got {type(dims).__name__}")
    for name, size in dims.items():
        if not is_whole(size) or not 0 <= size <= MAX_ELEMENTS:
            raise GraphError(f"{where}: the dimension {name!r} cannot have the size {size!r}")
    return {checked_name(name, where): int(size) for name, size in dims.items()}


def checked_shape(shape: Any, where: str, allow_none: bool) -> tuple[Size, ...]:
    if not isinstance(shape, list | tuple) or len(shape) > MAX_AXES:
        raise GraphError(f"{where}: a shape is a list of up to {MAX_AXES} sizes, got {shape!r}")
    for size in shape:
        is_name = isinstance(size, str) and size
        if not (is_name or (is_whole(size) and size >= 0) or (size is None and allow_none)):
            raise GraphError(f"{where}: {size!r} is neither a size nor the name of one")
    require_no_overflow([int(size) for size in shape if is_whole(size)], where)
    return tuple([int(size) if is_whole(size) else size for size in shape])


def require_no_overflow(sizes: Sequence[Dim], where: str) -> None:
    if not is_addressable(tuple(sizes), MAX_ELEMENTS):
        raise GraphError(f"{where}: the size of the shape {tuple(sizes)} overflows")


def checked_dtype(dtype: Any, where: str) -> DType | None:
    try:
        return None if dtype is None else to_dtype(dtype)
    except DTypeError as error:
        raise GraphError(f"{where}: {error}") from None


def checked_attribute(value: Any, where: str, depth: int = 0) -> Any:
    """A serialisable copy of an attribute, which the caller's later changes do not affect."""
    if depth > MAX_NESTING:
        raise GraphError(f"{where} is nested more than {MAX_NESTING} deep")
    if isinstance(value, Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "U":
        if value.dtype.name != "bfloat16":
            checked_dtype(value.dtype, where)
        if isinstance(value, np.generic):
            return value.item()
        array = np.array(value, value.dtype.newbyteorder("="), order="C")
        array.flags.writeable = False
        return array
    if isinstance(value, DType):
        return value.name
    if isinstance(value, str):
        return str(value)
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple | range):
        return tuple([checked_attribute(item, where, depth + 1) for item in value])
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: checked_attribute(item, where, depth + 1) for key, item in value.items()}
    raise GraphError(f"{where} is a {type(value).__name__}, which a program cannot hold")
