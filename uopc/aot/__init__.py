"""Ahead-of-time compilation: a function as an object file, which needs neither Python nor LLVM.

The object holds the kernels, the thread pool, the loop of launch.ll, and in machine code what
`SavedCall` and `Executable` do in Python. docs/export.md describes its interface.

variants.py      Traces and plans the function, once for each range of sizes that needs it.
weights.py       The file of constants and of initial state.
module.py        The LLVM module, from model.ll and the parts below.
run_function.py  One variant's checks, allocations and launches.
builder.py       Writes such a function, and the arithmetic on sizes in it.
cpus.py          The CPUs that can be named, and the code that checks for their instructions.
c_files.py       The header and main.c.
"""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from uopc import settings
from uopc.aot import c_files, cpus
from uopc.aot.module import module_source
from uopc.aot.variants import Example, compile_variants
from uopc.aot.weights import WeightsFile
from uopc.errors import ExportError
from uopc.runtime.cpu.llvm import compile_object
from uopc.tensor import Tensor
from uopc.tensor.autograd.tape import mode
from uopc.tensor.jit import jit
from uopc.tensor.pytree import map_leaves, named_leaves
from uopc.util.files import replacing
from uopc.util.progress import Progress

__all__ = ["export"]


def export(
    function: Callable[..., Any], args: Sequence[Any], folder: str | os.PathLike[str], *,
    name: str | None = None, cpu: str | None = None,
) -> None:  # fmt: skip
    """Writes NAME.o, NAME.h, NAME.weights and main.c, which do `function(*args)` from C.

    The tensors and Variables among `args` are examples of its inputs, and the axes that its `jit`
    declares as `varying` may have other sizes. The tensors that it closes over become weights, or
    state if it writes them. `cpu` is "sse2", "avx2", "avx512" or "neon", or else this machine's.
    """
    if not callable(function) or not isinstance(args, tuple | list):
        raise TypeError("export: expected a function, and a tuple of arguments for it")
    # One tensor may be the example for two inputs, so each gets an object of its own.
    args = tuple(map_leaves(lambda x: x[...] if isinstance(x, Tensor) else x, args))
    name = identifier(getattr(function, "__name__", "")) if name is None else name
    axes = _declared_axes(function, args, {})
    function = function._function if isinstance(function, jit) else function
    arguments = inspect.signature(function).bind(*args).arguments
    leaves = [pair for item in arguments.items() for pair in named_leaves(*item)]
    tensors = {path: leaf for path, leaf in leaves if isinstance(leaf, Tensor)}
    varying = [{n: axis for (of, n), axis in axes.items() if of == id(x)} for x in tensors.values()]
    write(function, Example(args, list(tensors), varying), Path(folder), name, cpu)


def _declared_axes(function: Any, args: Any, kwargs: Any) -> dict[tuple[int, int], str]:
    """Those of the `jit` that a call of `function` comes to, if it comes to one."""
    if isinstance(function, jit):
        return function._declared_axes(args, kwargs)
    if isinstance(function, functools.partial):
        return _declared_axes(function.func, (*function.args, *args), function.keywords | kwargs)
    if inspect.ismethod(function):
        return _declared_axes(function.__func__, (function.__self__, *args), kwargs)
    is_jitted = isinstance(type(function).__call__, jit)
    return _declared_axes(function.__call__, args, kwargs) if is_jitted else {}


def identifier(text: str) -> str:
    return re.sub("^[^A-Za-z]+|_+$", "", re.sub("[^A-Za-z0-9]+", "_", text)) or "model"


def write(
    function: Callable[..., Any], example: Example, folder: Path, name: str, cpu: str | None,
    output_names: Sequence[str] = (),
) -> None:  # fmt: skip
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or name == "uopc":
        raise ExportError(f"the name {name!r} cannot begin the names of C functions")
    if mode.trace is not None:
        raise ExportError("a function cannot be exported while another is being traced")
    target = cpus.target_named(cpu)
    folder.mkdir(parents=True, exist_ok=True)
    with settings.Context(DEV="CPU", DYNAMIC=1):
        model = compile_variants(function, example, target, output_names)
    weights = WeightsFile(model.variants)
    with contextlib.closing(Progress("uopc is generating code", "file")) as progress:
        progress.expect(1)
        code = compile_object(module_source(name, model, weights, target), cpus.baseline(target))
    with replacing(folder / f"{name}.weights") as draft:
        weights.write(draft)
    with replacing(folder / f"{name}.o") as draft:
        draft.write_bytes(code)
    c_files.write(folder, name, model, target)
