"""ONNX's element types, which are numbers, and the dtypes that hold them."""

import re
from typing import Any

import numpy as np

from uopc.dtype import DType, dtypes, to_dtype
from uopc.onnx.native import TensorProto, TypeProto

# A narrow type, such as int4 or float8, is held exactly in a wider dtype: its carrier.
_CARRIERS = {"int": dtypes.int8, "uint": dtypes.uint8, "float": dtypes.float32}
_UNSUPPORTED = frozenset({TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128})
# Those that are not narrow.
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
FP16_OR_BF16 = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
_NAMES: dict[int, str] = {number: name.lower() for name, number in TensorProto.DataType.items()}
_NUMPY_TYPES = {  # Those that need no other package.
    element: np.dtype("float32" if name == "float" else name)
    for element, name in _NAMES.items()
    if re.fullmatch(r"float|double|float16|bool|u?int(8|16|32|64)", name)
}
_ELEMENTS = {kind.name: element for element, kind in _NUMPY_TYPES.items()}


def name_of(element: int) -> str:
    """As ONNX spells it in `tensor(float)`."""
    return _NAMES.get(element, f"type {element}")


def is_supported(element: int) -> bool:
    return element in _NAMES and element != TensorProto.UNDEFINED and element not in _UNSUPPORTED


def numpy_type(element: int) -> np.dtype[Any]:
    """The type of the arrays that users pass and get."""
    if not is_supported(element):
        raise ValueError(f"the element type {name_of(element)} is not supported")
    if element in _NUMPY_TYPES:
        return _NUMPY_TYPES[element]
    from onnx import helper  # It is slow to import.

    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def is_narrow(element: int) -> bool:
    """Whether uopc has no such dtype, so that it needs a carrier."""
    return not hasattr(dtypes, numpy_type(element).name)


def dtype_of(element: int) -> DType:
    """The dtype of the same name, or else the carrier."""
    if not is_narrow(element):
        return to_dtype(numpy_type(element))
    return next(dtype for kind, dtype in _CARRIERS.items() if name_of(element).startswith(kind))


def dtype_or(element: int, default: DType) -> DType:
    """For an attribute in which 0 means that no type is given."""
    return dtype_of(element) if element else default


def element_for(dtype: DType | np.dtype[Any]) -> int:
    if dtype.name in _ELEMENTS:
        return _ELEMENTS[dtype.name]
    from onnx import helper

    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype.name)))


def widened(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """An array of any supported type, in the dtype that holds it."""
    return array.astype(dtype_of(element_for(array.dtype)).name, copy=False)


def element_of(kind: TypeProto | None) -> int:
    """The element type of a tensor, a sequence or an optional. 0 if it is unknown."""
    while kind is not None and (case := kind.WhichOneof("value")):
        if case in ("tensor_type", "sparse_tensor_type"):
            return int(getattr(kind, case).elem_type)
        kind = getattr(getattr(kind, case), "elem_type", None)
    return TensorProto.UNDEFINED
