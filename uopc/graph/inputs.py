"""Checks what a caller passes to a graph, and converts it to tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from uopc.dtype import DType
from uopc.errors import GraphError, UopcError
from uopc.graph.check import CheckedGraph
from uopc.graph.records import Input
from uopc.tensor import Tensor


class Unchecked(NamedTuple):
    """Wraps an input that reaches the ops as it is, such as a list of tensors or None."""

    value: Any


def input_tensors(graph: CheckedGraph, given: Mapping[str, Any], default: DType) -> list[Tensor]:
    names = [spec.name for spec in graph.inputs]
    if not isinstance(given, Mapping):
        raise GraphError(f"graph {graph.name!r}: expected a dict of the inputs {names}")
    errors = [f"the input {name!r} is missing" for name in names if name not in given]
    if len(given) > len(names) - len(errors):
        errors += [f"it has no input {name!r}" for name in given if name not in names]
    if errors:
        raise GraphError(f"graph {graph.name!r}: {', and '.join(errors)}")
    return [_converted(graph.name, i, given[i.name], default) for i in graph.inputs]


def _converted(graph: str, spec: Input, value: Any, default: DType) -> Any:
    if isinstance(value, Unchecked):
        return value.value
    try:
        tensor = value if isinstance(value, Tensor) else Tensor(value)
        if type(value) in (list, tuple, int, float):  # Python numbers have no width of their own.
            wanted = spec.dtype or default
            if wanted.is_float and (spec.dtype or tensor.dtype).is_float:
                tensor = Tensor(value, dtype=wanted)
            elif wanted.is_int and np.array_equal(tensor.cast(wanted).numpy(), value):
                tensor = tensor.cast(wanted)
    except (UopcError, OverflowError) as error:
        raise GraphError(f"graph {graph!r}, input {spec.name!r}: {error}") from None
    require_dtype(graph, spec, tensor.dtype, default)
    return tensor


def require_dtype(graph: str, spec: Input, dtype: DType, default: DType) -> None:
    wanted = spec.dtype or (default if dtype.is_float else dtype)
    if dtype is not wanted:
        why = f"expected {wanted.name}, got {dtype.name}: convert it first, or declare that dtype"
        raise GraphError(f"graph {graph!r}, input {spec.name!r}: {why}")
