"""Runs ONNX models. `from uopc import onnx` can stand in for `import onnxruntime`.

`loading/` translates a model into a `uopc.graph.Program`, which `session.py` runs on an Executor.
Each version of an operator is a function of tensors in `ops/`, which `registry.py` registers as an
op of Programs. Shapes and other small values stay in NumPy (`values.py`), so that arithmetic on
them compiles nothing (`shape_fold.py`). `decoder/` keeps a language model's KV cache between runs.
"""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError(
        "ONNX models need the package onnx: run pip install '.[onnx]' in a clone of uopc"
    )

from uopc.onnx import backend
from uopc.onnx.decoder import Decoder
from uopc.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
)
from uopc.onnx.session import InferenceSession, load

__all__ = [
    "Decoder",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "load",
]
