"""`uopc run`: runs a saved Program or an ONNX model on arrays in files."""

import argparse
from pathlib import Path

from uopc.cli.arrays import check_output, read_inputs, write_outputs
from uopc.graph import Executor, Program, RuntimeConfig
from uopc.tensor import Tensor, no_grad


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs = "NAME=FILE, a .npz or .safetensors file of named arrays, or a .npy for the next input"
    output = "a .npy, .npz or .safetensors file (default: print the outputs)"
    add("model", type=Path, help="a .onnx file, or what Program.save wrote")
    add("inputs", nargs="*", metavar="INPUT", help=inputs)
    add("-o", "--output", type=Path, metavar="FILE", help=output)
    add("--graph", help="needed if there are several and none is 'forward'")
    add("--params", type=Path, metavar="FILE", help="what save_params wrote")
    add("--dim", action="append", default=[], type=dimension, metavar="NAME=SIZE")
    add("--seed", type=int, default=0, help="for parameters that are not loaded")


def dimension(word: str) -> tuple[str, int]:
    name, _, size = word.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, got {word!r}")
    return name, int(size)


def run(arguments: argparse.Namespace) -> None:
    is_onnx = arguments.model.suffix.lower() == ".onnx"
    outputs = _run_onnx(arguments) if is_onnx else _run_program(arguments)
    if arguments.output:
        write_outputs(arguments.output, outputs)
        return
    for output, tensor in outputs.items():
        print(f"{output}: {tensor.dtype.name}{list(tensor.shape)}\n{tensor.numpy()}")


def _run_onnx(arguments: argparse.Namespace) -> dict[str, Tensor]:
    from uopc.onnx import InferenceSession  # It needs an optional package.
    from uopc.onnx.elements import widened

    if arguments.graph or arguments.params or arguments.dim:
        raise ValueError("--graph, --params and --dim are for Programs, not for ONNX models")
    session = InferenceSession(arguments.model)
    names = [info.name for info in session.get_outputs()]
    if others := [info for info in session.get_outputs() if not info.type.startswith("tensor")]:
        raise ValueError(f"the output {others[0].name!r} is a {others[0].type}, not a tensor")
    if arguments.output:
        check_output(arguments.output, names)
    inputs = read_inputs(arguments.inputs, [info.name for info in session.get_inputs()])
    Tensor.manual_seed(arguments.seed)
    results = zip(names, session.run(None, inputs), strict=True)
    return {name: Tensor(widened(array)) for name, array in results}


def _run_program(arguments: argparse.Namespace) -> dict[str, Tensor]:
    program = Program.load(arguments.model)
    names = list(program.graphs)
    name = arguments.graph or (names[0] if len(names) == 1 else "forward")
    if name not in names:
        raise ValueError(f"{arguments.model} has the graphs {names}: pick one with --graph")
    if arguments.output:
        check_output(arguments.output, list(program.graphs[name].outputs))
    inputs = read_inputs(arguments.inputs, list(program.graphs[name].inputs))
    Tensor.manual_seed(arguments.seed)
    executor = Executor(program, RuntimeConfig(dict(arguments.dim)))
    with no_grad():
        if arguments.params:
            executor._prepare(name, inputs)  # The inputs may decide the parameters' sizes.
            executor.load_params(arguments.params)
        return executor.run(name, inputs).outputs
