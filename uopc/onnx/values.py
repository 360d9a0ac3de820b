"""The values that flow between nodes, the conversions between their kinds, and checks of shapes.

A value is a Tensor; a small array on the host; a list, for a sequence; or None, for an empty
optional. A host array of dtype object stands for int64, with some elements symbolic sizes.
"""

from typing import Any, TypeAlias

import numpy as np

from uopc.dtype import DType, dtypes, to_dtype
from uopc.graph.dims import sizes_array as sizes_array
from uopc.ir.ops import Ops
from uopc.ir.uop import UOp, toposort
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import mode, outside_the_trace
from uopc.tensor.ops.data_dependent import size_from
from uopc.tensor.sizes import fix_automatic, same_shape

# As the annotation of an operator's input, each selects a conversion (see `registry.py`).
Host: TypeAlias = np.ndarray[Any, Any]
HostDims: TypeAlias = Host  # Its elements may be symbolic.
Ints: TypeAlias = list[int]
Dims: TypeAlias = "list[int | UOp]"
AnyValue: TypeAlias = Any  # Any kind of value, unconverted.
Unwidened: TypeAlias = Tensor  # Unlike with `Tensor`, fp16 and bf16 are not widened to float32.

MAX_HOST_ELEMENTS = 64  # Enough for any shape, or list of axes or pads.
_MAX_SIZES_READ, _TYPICAL_SIZE = 4, 256


def symbolic_sizes(value: AnyValue) -> list[UOp]:
    """Those in the shape of a tensor, or among the elements of a host array."""
    if isinstance(value, list):
        return [size for item in value for size in symbolic_sizes(item)]
    if isinstance(value, np.ndarray):
        return [x for x in value.flat if isinstance(x, UOp)] if value.dtype.kind == "O" else []
    return [x for x in value.shape if isinstance(x, UOp)] if isinstance(value, Tensor) else []


def is_symbolic(value: AnyValue) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.dtype.kind == "O")
    return bool(symbolic_sizes(value))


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


def as_host_sizes(value: AnyValue) -> HostDims:
    """`as_host`, but a few integers that depend on the plan's inputs become symbolic sizes."""
    if not (is_traced(value) and value.dtype is dtypes.int64 and mode.trace.may_read_sizes):
        return as_host(value)
    if not isinstance(count := value.numel(), int) or count > _MAX_SIZES_READ:
        return as_host(value)
    flat = value.reshape(count)
    return sizes_array([size_from(flat[n], _TYPICAL_SIZE) for n in range(count)], value.shape)


def as_host(value: AnyValue) -> Host:
    """Reads a tensor, which splits the plan if it depends on the plan's inputs."""
    if isinstance(value, np.ndarray):
        return value
    x = as_tensor(value)
    if mode.trace is not None and not is_traced(x):
        with outside_the_trace():
            return as_host(Tensor._on(x.device, x.uop))
    return x.numpy().astype(x.dtype.name, copy=False)


def is_traced(value: AnyValue) -> bool:
    """Whether it is a tensor whose elements depend on the inputs of the plan being traced."""
    if mode.trace is None or not isinstance(value, Tensor):
        return False
    return any(map(_is_trace_input, toposort([value.uop])))


def _is_trace_input(node: UOp) -> bool:
    if node.op is Ops.BUFFER:
        return node.arg.memory is None
    return node.op is Ops.VAR and node.arg.bits is None


def as_numbers(value: AnyValue) -> Host:
    """`as_host`, but symbolic elements are an error."""
    if is_symbolic(array := as_host(value)):
        fix_automatic("an operator needs it as a number", *array.flat)
        raise ValueError(f"expected numbers, got the symbolic {array.tolist()}")
    return array


def as_dims(value: AnyValue) -> Dims:
    if (array := as_host_sizes(value)).dtype.kind not in "iuO":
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
    if not same_shape(x.shape, shape):
        raise ValueError(f"expected {name} of shape {shape}, got {x.shape}")
