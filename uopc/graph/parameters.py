"""The tensors that hold a Program's parameters, and their initial values, as in PyTorch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from uopc.dtype import DType, dtypes, promote
from uopc.engine.locks import LOCK
from uopc.errors import GraphError, UopcError
from uopc.graph.records import Param
from uopc.tensor import Tensor, no_grad
from uopc.tensor.autograd.tape import outside_the_trace

Shape = tuple[int, ...]


def _fans(shape: Shape) -> tuple[int, int]:
    """The fan-in and the fan-out. For a vector, both are its length."""
    if len(shape) < 2:
        return (max(math.prod(shape), 1),) * 2
    receptive_field = math.prod(shape[2:])
    return max(shape[1] * receptive_field, 1), max(shape[0] * receptive_field, 1)


def _uniform(shape: Shape, dtype: DType, variance: float) -> Tensor:
    bound = math.sqrt(3 * variance)
    return Tensor.uniform(shape, low=-bound, high=bound, dtype=dtype)


def _normal(shape: Shape, dtype: DType, variance: float) -> Tensor:
    return Tensor.normal(shape, std=math.sqrt(variance), dtype=dtype)


INITS: dict[str, Callable[[Shape, DType], Tensor]] = {
    "zeros": lambda shape, dtype: Tensor.zeros(shape, dtype=dtype),
    "ones": lambda shape, dtype: Tensor.ones(shape, dtype=dtype),
    "normal": lambda shape, dtype: Tensor.randn(shape, dtype=dtype),
    "uniform": lambda shape, dtype: Tensor.rand(shape, dtype=dtype),
    "xavier_uniform": lambda shape, dtype: _uniform(shape, dtype, 2 / sum(_fans(shape))),
    "xavier_normal": lambda shape, dtype: _normal(shape, dtype, 2 / sum(_fans(shape))),
    "kaiming_uniform": lambda shape, dtype: _uniform(shape, dtype, 2 / _fans(shape)[0]),
    "kaiming_normal": lambda shape, dtype: _normal(shape, dtype, 2 / _fans(shape)[0]),
}


def _initial_value(init: str, shape: Shape, dtype: DType, scale: float) -> Tensor:
    if not dtype.is_float and (init not in ("zeros", "ones") or scale != 1):
        raise ValueError(f"a parameter of {dtype.name} can start only as zeros or ones")
    if scale == 1:
        return INITS[init](shape, dtype).detach().clone()
    return (INITS[init](shape, promote(dtype, dtypes.float32)) * scale).cast(dtype).detach().clone()


class Parameters:
    def __init__(self, given: Mapping[str, Tensor]) -> None:
        for key, tensor in given.items():
            if not isinstance(tensor, Tensor):
                got = type(tensor).__name__
                raise GraphError(f"parameter {key!r}: expected a Tensor, got {got}")
        self.tensors: dict[str, Tensor] = {}
        self.unclaimed = dict(given)  # Given or loaded, but not yet asked for by a graph.
        self.file: object = None  # If set, every parameter still to be made must come from this.

    def make(self, specs: Mapping[str, Param]) -> None:
        """Makes or adopts the missing parameters, in the order of their keys."""
        new = {}
        with LOCK, outside_the_trace():
            for key in sorted(specs.keys() - self.tensors.keys()):
                spec = specs[key]
                assert spec.dtype is not None
                if (tensor := self.unclaimed.get(key)) is not None:
                    _require_match(key, tensor, spec)
                elif self.file is not None:
                    raise GraphError(f"{self.file} lacks the parameter {key!r}")
                else:
                    try:
                        shape = tuple([int(size or 0) for size in spec.shape])
                        tensor = _initial_value(spec.init, shape, spec.dtype, spec.scale)
                    except ValueError as error:
                        raise GraphError(f"parameter {key!r}: {error}") from None
                new[key] = tensor.realize()
            for key, tensor in new.items():
                self.unclaimed.pop(key, None)
                set_frozen(tensor, specs[key].frozen)
            if new:
                self.tensors = dict(sorted((self.tensors | new).items()))

    def find(self, key: str, spec: Param) -> Tensor:
        if key not in self.tensors:
            self.make({key: spec})
        _require_match(key, self.tensors[key], spec)
        return self.tensors[key]

    def named(self, key: str) -> Tensor:
        if key not in self.tensors:
            known = ", ".join(map(repr, list(self.tensors)[:8])) + " ..." * (len(self.tensors) > 8)
            raise GraphError(f"there is no parameter {key!r}: the keys are {known or 'none'}")
        return self.tensors[key]

    def update(self, values: Mapping[str, Any]) -> None:
        """Assigns new values. All are checked and read before any is written."""
        with no_grad():
            pairs = [(self.named(k), _converted(k, v, self.named(k))) for k, v in values.items()]
            written = [tensor.assign(value) for tensor, value in pairs]
        del pairs
        if written:
            Tensor.realize(*written)


def set_frozen(tensor: Tensor, frozen: bool) -> None:
    tensor.requires_grad = tensor.dtype.is_float and not frozen
    if frozen:
        tensor.grad = None


def _require_match(key: str, tensor: Tensor, spec: Param) -> None:
    if (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
        assert spec.dtype is not None
        old, new = f"{tensor.dtype.name}{[*tensor.shape]}", f"{spec.dtype.name}{[*spec.shape]}"
        raise GraphError(f"the parameter {key!r} is {old}, and cannot change to {new}")


def _converted(key: str, value: Any, like: Tensor) -> Tensor:
    is_python = isinstance(value, list | tuple | int | float)
    dtype = like.dtype if is_python and like.dtype.is_float else None
    try:
        tensor = Tensor(value, like.device, dtype)
    except UopcError as error:
        raise GraphError(f"parameter {key!r}: {error}") from None
    if tensor.shape != like.shape:
        raise GraphError(f"parameter {key!r}: expected the shape {like.shape}, got {tensor.shape}")
    converted = tensor.cast(like.dtype)
    if tensor.dtype is not like.dtype:
        back, given = converted.cast(tensor.dtype).numpy(), tensor.numpy()
        if not np.array_equal(back, given, equal_nan=tensor.dtype.is_float):
            why = f"{like.dtype.name} cannot hold these values of {tensor.dtype.name} exactly"
            raise GraphError(f"parameter {key!r}: {why}: convert them first")
    return converted
