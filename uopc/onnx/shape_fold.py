"""Arithmetic on host arrays, so that a model's work on shapes compiles nothing.

Only operations that NumPy and the kernels round alike are here.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from uopc.ir import symbolic
from uopc.ir.ops import Ops
from uopc.ir.uop import Dim, UOp
from uopc.onnx.values import MAX_HOST_ELEMENTS, AnyValue, Host, is_symbolic, sizes_array
from uopc.tensor.sizes import is_automatic, value_now


class _CannotFold(Exception):
    """The op is left to a kernel, as when the answer depends on the value of a symbolic size."""


def _decided(condition: UOp) -> bool:
    if condition.op is not Ops.CONST and not is_automatic(condition):
        raise _CannotFold
    return bool(value_now(condition))


def _less(a: Dim, b: Dim) -> bool:
    return _decided(symbolic.less(a, b))


def _for_naturals(function: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """ONNX truncates and symbolic division floors, so they agree only on natural numbers."""

    def apply(a: Dim, b: Dim) -> Dim:
        if _less(a, 0) or _less(b, 1):
            raise _CannotFold
        return function(a, b)

    return apply


def _divide(a: Host, b: Host) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise _CannotFold
    return (a - np.fmod(a, b)) // b


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "And": np.logical_and, "Ceil": np.ceil, "Div": _divide,
    "Equal": np.equal, "Floor": np.floor, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "Less": np.less, "LessOrEqual": np.less_equal, "Max": np.maximum, "Min": np.minimum,
    "Mod": np.mod, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "Or": np.logical_or, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt, "Sub": np.subtract,
    "Where": np.where, "Xor": np.logical_xor,
}  # fmt: skip
_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "Add": symbolic.add,
    "Div": _for_naturals(symbolic.floordiv),
    "Max": symbolic.maximum,
    "Min": symbolic.minimum,
    "Mod": _for_naturals(symbolic.mod),
    "Mul": symbolic.mul,
    "Neg": lambda a: symbolic.sub(0, a),
    "Sub": symbolic.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS: dict[str, Callable[[Dim, Dim], bool]] = {
    "Equal": lambda a, b: _decided(symbolic.equal(a, b)),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
    "Less": _less,
    "LessOrEqual": lambda a, b: not _less(b, a),
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_IMPLICIT = frozenset({"opset", "input_types", "output_types", "output_count"})


def fold_on_host(
    op_type: str, inputs: Sequence[AnyValue], attributes: Mapping[str, Any]
) -> Host | None:
    """The result, if all inputs are host arrays and NumPy can compute it. Otherwise None."""
    if not inputs or not all(isinstance(value, np.ndarray) for value in inputs):
        return None
    if any(value.dtype.kind not in "biufO" for value in inputs):
        return None
    inputs = [x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs]  # Like ops.
    own = {key: value for key, value in attributes.items() if key not in _IMPLICIT and value != 0}
    try:
        if op_type in _REDUCTIONS:
            return _reduced(_REDUCTIONS[op_type], inputs[0], inputs[1:], attributes)
        return _elementwise(op_type, inputs) if op_type in _ON_NUMBERS and not own else None
    except _CannotFold:
        return None


def _elementwise(op_type: str, inputs: Sequence[Host]) -> Host:
    if op_type in ("Max", "Min") and len(inputs) != 2:
        return functools.reduce(lambda a, b: _elementwise(op_type, [a, b]), inputs)
    shape = np.broadcast_shapes(*[value.shape for value in inputs])
    if math.prod(shape) > MAX_HOST_ELEMENTS or (op_type == "Mod" and not _are_divisors(inputs[1])):
        raise _CannotFold
    if not any(map(is_symbolic, inputs)):
        with np.errstate(all="ignore"):
            return np.asarray(_ON_NUMBERS[op_type](*inputs))
    columns = [np.broadcast_to(value, shape).ravel().tolist() for value in inputs]
    if op_type in _COMPARISONS:
        return np.array([*map(_COMPARISONS[op_type], *columns)], bool).reshape(shape)
    if op_type not in _ON_SIZES:
        raise _CannotFold
    return sizes_array([*map(_ON_SIZES[op_type], *columns)], shape)


def _are_divisors(array: Host) -> bool:
    return is_symbolic(array) or (array.dtype.kind != "f" and bool(array.all()))


def _reduced(op_type: str, x: Host, axes: Sequence[Host], attributes: Mapping[str, Any]) -> Host:
    """Folds only the reduction of an integer vector along its one axis."""
    listed = [*attributes.get("axes", ()), *[axis for array in axes for axis in array.flat]]
    is_plain = listed in ([], [0], [-1]) and not attributes.get("noop_with_empty_axes")
    if x.ndim != 1 or not x.size or x.dtype.kind not in "iO" or not is_plain:
        raise _CannotFold
    result = functools.reduce(lambda a, b: _elementwise(op_type, [a, b]), x.reshape(-1, 1))
    result = sizes_array(result) if is_symbolic(result) else result
    return result if attributes.get("keepdims", 1) else result.reshape(())
