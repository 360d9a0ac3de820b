"""A lazy tensor library and optimising compiler."""

import sys

if sys.platform == "win32":
    raise ImportError("uopc needs POSIX threads, as on Linux and macOS: on Windows, use WSL 2")
if sys.maxsize < 1 << 32 or sys.byteorder != "little":
    raise ImportError("uopc needs a 64-bit Python on a little-endian machine")

from uopc import moved_modules, nn  # noqa: F401
from uopc.device import Device
from uopc.dtype import DType, dtypes
from uopc.engine.counters import GlobalCounters
from uopc.profiling import profile
from uopc.settings import Context
from uopc.tensor import Tensor, custom_gradient, no_grad
from uopc.tensor.jit import jit
from uopc.tensor.subgraphs import checkpoint, scan, while_loop
from uopc.tensor.variable import Variable
from uopc.viz import register_drawings as _register_drawings

TinyJit = jit
_register_drawings()

__all__ = [
    "Context",
    "DType",
    "Device",
    "GlobalCounters",
    "Tensor",
    "TinyJit",
    "Variable",
    "checkpoint",
    "custom_gradient",
    "dtypes",
    "jit",
    "nn",
    "no_grad",
    "profile",
    "scan",
    "while_loop",
]
