"""The values that flow between nodes, the conversions between their kinds, and checks of shapes.

A value is a Tensor; a small array on the host; a list, for a sequence; or None, for an empty
optional. A host array of dtype object stands for int64, with some elements symbolic sizes.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from uopc.dtype import DType, dtypes, to_dtype
from uopc.ir.ops import Ops
from uopc.ir.symbolic import as_dim
from uopc.ir.uop import Dim, UOp, toposort
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import mode, outside_the_trace

# As the annotation of an operator's input, each selects a conversion (see `registry.py`).
Host: TypeAlias = np.ndarray[Any, Any]
HostDims: TypeAlias = Host  # Its elements may be symbolic.
Ints: TypeAlias = list[int]
Dims: TypeAlias = "list[int | UOp]"
AnyValue: TypeAlias = Any  # Any kind of value, unconverted.
Unwidened: TypeAlias = Tensor  # Unlike with `Tensor`, fp16 and bf16 are not widened to float32.

MAX_HOST_ELEMENTS = 64  # Enough for any shape, or list of axes or pads.


def is_symbolic(value: AnyValue) -> bool:
    """Whether a tensor has a symbolic shape, or a host array has symbolic elements."""
    if isinstance(value, list):
        return any(map(is_symbolic, value))
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "O")
    return isinstance(value, Tensor) and any(isinstance(size, UOp) for size in value.shape)


def sizes_array(sizes: Sequence[Dim] | Host, shape: Sequence[int] | None = None) -> Host:
    """A host array of int64, or of objects if a size is symbolic."""
    items = [as_dim(size) for size in (sizes.flat if isinstance(sizes, np.ndarray) else sizes)]
    array = np.empty(len(items), object if UOp in map(type, items) else np.int64)
    array[:] = items
    return array.reshape(getattr(sizes, "shape", len(items)) if shape is None else shape)


def type_of(value: Tensor | Host) -> DType:
    if isinstance(value, Tensor):
        return value.dtype
    return dtypes.int64 if value.dtype.kind == "O" else to_dtype(value.dtype)


def as_tensor(value: AnyValue) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        got = "an empty optional" if value is None else "a sequence"
        raise TypeError(f"expected a tensor, got {got}")
    if value.size == 1:  # A scalar constant needs no buffer.
        return Tensor(value.item(), dtype=type_of(value)).reshape(value.shape).detach()
    if value.dtype.kind == "O":
        parts = [Tensor(size, dtype=dtypes.int64) for size in value.flat]
        return Tensor.stack(*parts).reshape(value.shape)
    return Tensor(value).detach()


def as_float(x: Tensor) -> Tensor:
    """Floats in at least float32, and integers in float64."""
    return x._widened() if x.dtype.is_float else x.double()


def as_host(value: AnyValue) -> Host:
    """Reads a tensor, which splits the plan if it depends on the plan's inputs."""
    if isinstance(value, np.ndarray):
        return value
    x = as_tensor(value)
    if mode.trace is not None and not any(map(_is_trace_input, toposort([x.uop]))):
        with outside_the_trace():
            return as_host(Tensor._on(x.device, x.uop))
    return x.numpy().astype(x.dtype.name, copy=False)


def _is_trace_input(node: UOp) -> bool:
    if node.op is Ops.BUFFER:
        return node.arg.memory is None
    return node.op is Ops.VAR and node.arg.bits is None


def as_numbers(value: AnyValue) -> Host:
    """`as_host`, but symbolic elements are an error."""
    if is_symbolic(array := as_host(value)):
        raise ValueError(f"expected numbers, got the symbolic {array.tolist()}")
    return array


def as_dims(value: AnyValue) -> Dims:
    if (array := as_host(value)).dtype.kind not in "iuO":
        raise TypeError(f"expected integers, got {array.dtype}")
    return array.ravel().tolist()


def as_ints(value: AnyValue) -> Ints:
    return as_dims(as_numbers(value))  # type: ignore[return-value]


def only_item(value: AnyValue) -> Any:
    if (array := as_numbers(value)).size != 1:
        raise ValueError(f"expected one number, got the shape {array.shape}")
    return array.item()


def known_number(value: AnyValue) -> Any:
    """The one number in `value` if the host has it, and otherwise None."""
    is_known = isinstance(value, np.ndarray) and value.size == 1 and not is_symbolic(value)
    return value.item() if is_known else None


def require_rank(x: Tensor, least: int, most: int | None = None) -> None:
    if x.ndim < least or (most is not None and x.ndim > most):
        wanted = least if least == most else f"{least} to {most}" if most else f"{least} or more"
        raise ValueError(f"expected {wanted} axes, got the shape {x.shape}")


def require_shape(name: str, x: Tensor, *shape: Any) -> None:
    if x.shape != shape:
        raise ValueError(f"expected {name} of shape {shape}, got {x.shape}")
