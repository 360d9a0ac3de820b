"""`uopc tuning fit`: adjusts the heuristics' costs to this machine."""

import argparse
import statistics
from collections.abc import Iterator

from uopc import tuning
from uopc.costs import write_costs
from uopc.engine.autotune import location
from uopc.engine.autotune.client import WorkerMeasurer, stop_worker
from uopc.engine.autotune.fit import fit_costs
from uopc.ir.kernel import Kernel
from uopc.opt.scheduler import Scheduler
from uopc.target import Target, costs_path, forget_costs
from uopc.tensor import Tensor

_MATMULS = (512, 512, 512), (128, 784, 512), (1024, 256, 1024), (16, 1024, 1024), (4096, 48, 100)
# Images, channels in and out, their side, taps and the stride.
_CONVOLUTIONS = (
    (4, 64, 64, 28, 3, 1),
    (2, 3, 48, 97, 7, 2),
    (32, 16, 16, 24, 5, 1),
    (4, 96, 192, 14, 1, 1),
)
_LEAST_WORK = 1 << 18


def _typical_results() -> Iterator[Tensor]:
    for rows, depth, columns in _MATMULS:
        x, weight = _learned(rows, depth), _learned(columns, depth)
        yield from _with_gradients(x @ weight.T, x, weight)
    for batch, inputs, outputs, side, taps, stride in _CONVOLUTIONS:
        x, weight = _learned(batch, inputs, side, side), _learned(outputs, inputs, taps, taps)
        yield from _with_gradients(x.conv2d(weight, stride=stride, padding=taps // 2), x, weight)
    x = Tensor.empty(8, 256, 64)
    yield x.scaled_dot_product_attention(x, x)
    yield from (x.sum(axis) for axis in range(3))
    yield Tensor.empty(8, 32, 56, 56).max_pool2d(3, 2)


def _learned(*shape: int) -> Tensor:
    return Tensor.empty(*shape, requires_grad=True)


def _with_gradients(y: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [y, *y.gradient(*inputs, gradient=Tensor.empty(*y.shape))]


def _compare(first: Scheduler, second: Scheduler) -> float:
    return WorkerMeasurer(first.ast.unscheduled, second.target).compare(first, second)


def run(arguments: argparse.Namespace) -> None:
    target, path = Target.cpu(), costs_path()
    if target.arch not in path.name:
        raise ValueError("fit: it needs this machine's own CPU, so UOPC_ISA must not be set")
    if not arguments.seconds > 0:
        raise ValueError(f"fit: --seconds must be positive, got {arguments.seconds}")
    kernels: list[Kernel] = [tuning.load_kernel(file).unscheduled for file in arguments.files]
    if not kernels:
        found = {x.ast: x for result in _typical_results() for x in result.kernels(target)}
        kernels = [kernel for kernel in found.values() if kernel.flops >= _LEAST_WORK]
    print(f"Fitting to {len(kernels)} kernels, for up to {arguments.seconds:g} s.", flush=True)
    changes = 0
    for name, costs, ratios in fit_costs(kernels, target, _compare, arguments.seconds):
        write_costs(path, costs)  # At once, so that Ctrl-C loses nothing.
        forget_costs()
        location.generation += 1
        changes, gain = changes + 1, 1 / statistics.geometric_mean(ratios)
        print(
            f"{name} = {getattr(costs, name):.3g} cycles: {gain:.2f}x on {len(ratios)} of them",
            flush=True,
        )
    stop_worker()
    print(f"The costs are in {path}." if changes else "No other costs chose faster schedules.")
