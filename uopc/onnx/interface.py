"""What a model takes and gives, as plain data, and the checks of a run's feeds against that."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from uopc.errors import GraphError


class NodeArg(NamedTuple):
    """An input or an output. A size is a number, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class ValueInfo(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]
    dtype: str  # NumPy's name for its elements, or "" if they are unknown.
    sizes: list[int | str]  # As the Program names them.

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape))

    def numpy_type(self) -> np.dtype[Any]:
        if self.dtype not in np.sctypeDict:
            importlib.import_module("ml_dtypes")  # It adds the narrow types to NumPy.
        return np.dtype(self.dtype)


class Interface(NamedTuple):
    inputs: list[ValueInfo]
    overridable: list[ValueInfo]  # The initializers that a run may feed.
    outputs: list[ValueInfo]
    metadata: ModelMetadata

    @staticmethod
    def from_json(document: list[Any]) -> Interface:
        inputs, overridable, outputs = ([*map(ValueInfo._make, x)] for x in document[:-1])
        return Interface(inputs, overridable, outputs, ModelMetadata._make(document[-1]))

    def checked_feeds(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """In the model's order. Each is an array of the right type, a list of such, or None."""
        known = {info.name: info for info in (*self.inputs, *self.overridable)}
        optional = [info.name for info in self.inputs if info.type.startswith("optional")]
        feeds = dict.fromkeys(optional) | dict(given)
        errors = [f"the input {x.name!r} is missing" for x in self.inputs if x.name not in feeds]
        errors += [f"the model has no input {name!r}" for name in feeds if name not in known]
        if errors:
            raise GraphError(", and ".join(errors))
        return {n: _checked(x, x.type, feeds[n]) for n, x in known.items() if n in feeds}


def _checked(info: ValueInfo, kind: str, value: Any) -> Any:
    container, _, inner = kind[:-1].partition("(")
    if container == "optional":
        return None if value is None else _checked(info, inner, value)
    if container == "seq":
        if not isinstance(value, list | tuple):
            raise GraphError(f"input {info.name!r}: expected a list, got {type(value).__name__}")
        return [_checked(info, inner, item) for item in value]
    if not info.dtype:
        raise GraphError(f"input {info.name!r}: the model does not give its type")
    wanted = info.numpy_type()
    try:
        array = np.asarray(value, wanted if isinstance(value, list | tuple) else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise GraphError(f"input {info.name!r}: {error}") from None
    if array.dtype != wanted and array.dtype.name != wanted.name:
        raise GraphError(f"input {info.name!r}: expected {kind}, got {array.dtype.name}")
    return array
