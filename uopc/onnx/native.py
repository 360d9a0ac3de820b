"""The two native parts of the package onnx: its protobuf messages, and its operators' schemas.

`import onnx` also imports ml_dtypes, which takes longer than compiling a small model, and which
only narrow types need. So these modules are loaded alone. If the package is imported later, it
gets the same ones.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any


class _Preloaded:
    """A finder and a loader, for modules that have run already."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        """It has nothing left to do."""


def _submodules(*names: str) -> list[Any]:
    if "onnx" in sys.modules:
        return [*map(importlib.import_module, names)]
    package, preloaded = find_spec("onnx"), _Preloaded()
    for name in names:
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        if not spec or spec.loader is None:
            raise ImportError(f"this version of the package onnx has no module {name}")
        spec.loader.exec_module(preloaded.modules.setdefault(name, module_from_spec(spec)))
        sys.modules.pop(name, None)  # Or the package would not get it as an attribute.
    sys.meta_path.insert(0, preloaded)
    return [*preloaded.modules.values()]


_messages, native = _submodules("onnx.onnx_ml_pb2", "onnx.onnx_cpp2py_export")

__all__ = [
    "AttributeProto", "FunctionProto", "GraphProto", "ModelProto", "NodeProto",
    "OperatorSetIdProto", "SparseTensorProto", "TensorProto", "TypeProto", "ValueInfoProto",
]  # fmt: skip

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        TensorProto,
        TypeProto,
        ValueInfoProto,
    )  # fmt: skip
else:
    globals().update({name: getattr(_messages, name) for name in __all__})
