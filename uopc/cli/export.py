"""`uopc export`: compiles an ONNX model into files for a C program."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uopc import aot, settings
from uopc.aot.variants import CannotVary, Example
from uopc.cli.arrays import read_inputs
from uopc.cli.run import dimension
from uopc.dtype import dtypes
from uopc.errors import ExportError, UopcError
from uopc.graph.inputs import Unchecked
from uopc.graph.segments import own_tensor
from uopc.onnx import InferenceSession
from uopc.onnx.interface import ValueInfo
from uopc.onnx.loading import MAIN
from uopc.tensor import Tensor, no_grad
from uopc.util.warn import suggestion

# For a size that nothing gives, in a sequence and in an image. Audio needs the second try.
_GUESSES = (64, 224), (16_000, 1024)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a .onnx file")
    add("inputs", nargs="*", metavar="INPUT", help="typical inputs, as for `uopc run`")
    add("-o", "--output", type=Path, metavar="FOLDER", required=True)
    add("--dim", action="append", default=[], type=dimension, metavar="NAME=SIZE",
        help="fixes a dimension; the others may vary")  # fmt: skip
    add("--cpu", help="sse2, avx2, avx512 or neon (default: this machine's)")
    add("--name", help="of the files and the C functions (default: the model file's)")


def run(arguments: argparse.Namespace) -> None:
    with settings.Context(DEV="CPU"), no_grad():
        session, fixed = InferenceSession(arguments.model), dict(arguments.dim)
        interface = session._interface
        names = {size for info in interface.inputs for size in info.sizes if isinstance(size, str)}
        for name in fixed.keys() - names:
            raise ExportError(f"no input has the dimension {name!r}{suggestion(name, names)}")
        for info in *interface.inputs, *interface.outputs:
            if not (info.type.startswith("tensor") and hasattr(dtypes, info.dtype or "float32")):
                raise ExportError(f"{info.name!r} is a {info.type}, which C cannot pass")
        if untyped := [info.name for info in interface.inputs if not info.dtype]:
            raise ExportError(f"the input {untyped[0]!r} has no type")
        if arguments.inputs:
            given = read_inputs(arguments.inputs, [info.name for info in interface.inputs])
            arrays = {name: x.numpy() if isinstance(x, Tensor) else x for name, x in given.items()}
            if overridden := [x.name for x in interface.overridable if x.name in arrays]:
                raise ExportError(
                    f"{overridden[0]!r} is an initializer, which is exported as it is"
                )
            _export(session, interface.checked_feeds(arrays), fixed, arguments)
            return
        for spec in session._executor.program.graphs[MAIN].inputs.values():
            if spec.shape is None:
                raise ExportError(f"the input {spec.name!r} has no rank: give typical inputs")
        errors = []
        for guesses in _GUESSES:
            try:
                _export(session, _zeros(interface.inputs, fixed, guesses), fixed, arguments)
                return
            except (UopcError, IndexError) as error:
                errors.append(error)
        hint = ". If it needs certain sizes, give --dim or typical inputs" * bool(names - {*fixed})
        raise ExportError(f"{errors[0]}{hint}")


def _zeros(
    inputs: list[ValueInfo], fixed: Mapping[str, int], guesses: tuple[int, int]
) -> dict[str, Any]:
    """The first of several axes is taken to be a batch."""
    sizes: dict[Any, int] = {**fixed}
    for info in inputs:
        for axis, size in enumerate(info.sizes):
            guess = 1 if axis == 0 and len(info.sizes) > 1 else guesses[len(info.sizes) >= 4]
            sizes.setdefault(size, size if isinstance(size, int) else guess)
    return {x.name: np.zeros([sizes[size] for size in x.sizes], x.numpy_type()) for x in inputs}


def _export(
    session: InferenceSession, feeds: Mapping[str, Any], fixed: Mapping[str, int],
    arguments: argparse.Namespace,
) -> None:  # fmt: skip
    interface, executor = session._interface, session._executor
    for info in interface.inputs:
        for name, size in zip(info.sizes, feeds[info.name].shape, strict=False):
            if isinstance(name, str) and fixed.get(name, size) != size:
                raise ExportError(f"{name!r} is {size} in {info.name!r}, not {fixed[name]}")

    def forward(*tensors: Tensor) -> list[Tensor]:
        result = executor.run(MAIN, dict(zip(feeds, map(Unchecked, tensors), strict=True)))
        outputs = [(own_tensor(result[info.name]), info.dtype) for info in interface.outputs]
        return [tensor.cast(dtype or tensor.dtype) for tensor, dtype in outputs]

    forward.__qualname__ = arguments.model.name
    name = aot.identifier(arguments.model.stem) if arguments.name is None else arguments.name
    tensors, outputs = tuple(map(Tensor, feeds.values())), [x.name for x in interface.outputs]
    executor._prepare(MAIN, dict(zip(feeds, map(Unchecked, tensors), strict=True)))
    pinned = set(fixed)
    while True:
        varying = [
            {axis: x for axis, x in enumerate(info.sizes) if isinstance(x, str) and x not in pinned}
            for info in interface.inputs
        ]
        example = Example(tensors, list(feeds), varying, is_typical=bool(arguments.inputs))
        try:
            aot.write(forward, example, arguments.output, name, arguments.cpu, outputs)
            return
        except CannotVary as error:
            if not arguments.inputs:
                raise
            pinned.update(error.reasons)
            print(f"uopc export: {error}. It keeps the size that it has", file=sys.stderr)
