"""Reads models and their tensors, trusting nothing in them."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from uopc.errors import GraphError
from uopc.graph.records import MAX_AXES, require_no_overflow
from uopc.onnx.elements import name_of, numpy_type, widened
from uopc.onnx.values import Host

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | ModelProto"

_MAX_BYTES = (1 << 31) - 1  # Protobuf's own limit.
_MAX_DENSE = 1 << 31  # The elements that a sparse tensor may expand to.


class ModelFile(NamedTuple):
    proto: ModelProto
    path: Path | None  # External data is looked for in the same folder.
    label: str  # For error messages.


def read_model(source: ModelSource) -> ModelFile:
    path, label = None, "the model"
    if isinstance(source, str | os.PathLike):
        if (path := Path(source)).exists() and not path.is_file():
            raise GraphError(f"cannot read {path}: it is not a file")
        if path.stat().st_size > _MAX_BYTES:
            raise GraphError(f"cannot read {path}: a model over 2 GiB needs external data")
        source, label, path = path.read_bytes(), str(path), path.absolute()
    elif not isinstance(source, ModelProto | bytes | bytearray | memoryview):
        raise TypeError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    try:
        proto = source if isinstance(source, ModelProto) else ModelProto.FromString(bytes(source))
    except DecodeError:
        why = "it is truncated, nested too deeply, or not an ONNX model"
        raise GraphError(f"cannot read {label}: {why}") from None
    if not proto.HasField("graph") or not proto.opset_import:
        lacks = "opset" if proto.HasField("graph") else "graph"
        raise GraphError(f"cannot read {label}: it has no {lacks}, and may be truncated")
    if not _is_valid_utf8(proto):
        raise GraphError(f"cannot read {label}: a name in it is not UTF-8")
    return ModelFile(proto, path, label)


def _is_valid_utf8(message: Any) -> bool:
    """Protobuf returns bytes for a string that is not UTF-8, instead of raising."""
    for field in message.DESCRIPTOR.fields:
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            value = getattr(message, field.name)
            is_single = isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR")
            for item in [value] * message.HasField(field.name) if is_single else value:
                if isinstance(item, bytes) or not (isinstance(item, str) or _is_valid_utf8(item)):
                    return False
    return True


def read_tensor(tensor: TensorProto | SparseTensorProto, model: Path | None) -> Host:
    """A tensor's data, in the dtype that holds it. Raises a ValueError if it is malformed."""
    shape = list(tensor.dims)
    if len(shape) > MAX_AXES or min(shape, default=0) < 0:
        raise ValueError(f"it cannot have the shape {tuple(shape[: MAX_AXES + 1])}")
    require_no_overflow(shape, "its data")
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor, model)
    kind = numpy_type(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_data(tensor, model, math.prod(shape) * kind.itemsize)
        if hasattr(np, kind.name) and len(data) == math.prod(shape) * kind.itemsize:
            return data.view(kind).reshape(shape)
        tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes())
    try:
        return widened(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, MemoryError):
        what = f"{name_of(tensor.data_type)}{shape}"
        raise ValueError(f"its data does not have the size of {what}") from None


def _dense(tensor: SparseTensorProto, model: Path | None) -> Host:
    values, indices = read_tensor(tensor.values, model), read_tensor(tensor.indices, model)
    if (size := math.prod(tensor.dims)) > _MAX_DENSE:
        raise ValueError(f"a sparse tensor may stand for {_MAX_DENSE} elements, not {size}")
    if indices.dtype != np.int64 or values.ndim != 1 or indices.shape[:1] != values.shape:
        raise ValueError("its indices do not match its values")
    dense = np.zeros(size, values.dtype)
    shape = [size] if indices.ndim == 1 else tensor.dims
    dense[np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), shape)] = values
    return dense.reshape(tensor.dims)


def _external_data(tensor: TensorProto, model: Path | None, max_bytes: int) -> Host:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    path = _confined_path(model, location := fields.get("location", ""))
    start, length = fields.get("offset") or "0", fields.get("length")
    if not all(number.isascii() and number.isdigit() for number in (start, length or "0")):
        raise ValueError(f"its external data cannot have the offset {start} and length {length}")
    left = path.stat().st_size - int(start)
    count = int(length) if length else min(left, max_bytes)
    if not 0 <= count <= left:
        raise ValueError(f"its external data reaches past the end of {location!r}")
    return np.memmap(path, np.uint8, "r", int(start), count) if count else np.zeros(0, np.uint8)


def _confined_path(model: Path | None, location: str) -> Path:
    """Data must be in the model's folder, or in that of its target: Hugging Face uses symlinks."""
    if model is None:
        raise ValueError(f"its data is in {location!r}: load the model from its path")
    outside = ValueError(f"its external data {location!r} is outside the model's folder")
    if not location or "\0" in location:
        raise ValueError("its external data has no location")
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise outside
    path = Path(os.path.realpath(model.parent / location))
    if not any(map(path.is_relative_to, [model.parent.resolve(), model.resolve().parent])):
        raise outside
    if not path.is_file():
        raise ValueError(f"its external data {location!r} is missing")
    return path
