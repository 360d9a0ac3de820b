"""Kernels from real models: the costliest of each one's forward and backward pass."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from uopc import Context, Tensor, nn
from uopc.opt import Scheduler

Kernel = Any  # Opaque: one of Tensor.kernels().
PER_MODEL = 4


def _with_gradients(output: Tensor, *layers: object) -> list[Tensor]:
    learned = [tensor for tensor in nn.state.get_parameters(layers) if tensor.is_param]
    return output.square().mean().gradient(*learned)


def _mlp() -> list[Tensor]:
    first, second = nn.Linear(784, 512), nn.Linear(512, 512)
    return _with_gradients(second(first(Tensor.empty(128, 784)).relu()).relu(), first, second)


def _mnist() -> list[Tensor]:
    """The first stage of train.py."""
    widen, mix, norm = nn.Conv2d(1, 16, 5), nn.Conv2d(16, 16, 5), nn.BatchNorm(16)
    pooled = norm(mix(widen(Tensor.empty(64, 1, 28, 28)).relu()).relu()).max_pool2d()
    return _with_gradients(pooled, widen, mix, norm)


def _resnet() -> list[Tensor]:
    """A convolution from each depth of ResNet-18."""
    shapes = [(3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (128, 256, 28, 3, 2), (512, 512, 7, 3, 1)]
    return [
        Tensor.empty(1, inputs, side, side)
        .conv2d(Tensor.empty(outputs, inputs, taps, taps), stride=stride, padding=taps // 2)
        .relu()
        for inputs, outputs, side, taps, stride in shapes
    ]


def _mobilenet() -> list[Tensor]:
    """An inverted residual block of MobileNetV2."""
    x = Tensor.empty(4, 32, 28, 28).conv2d(Tensor.empty(192, 32, 1, 1)).relu6().contiguous()
    x = x.conv2d(Tensor.empty(192, 1, 3, 3), groups=192, padding=1).relu6().contiguous()
    return [x.conv2d(Tensor.empty(32, 192, 1, 1))]


def _gpt() -> list[Tensor]:
    block = nn.TransformerBlock(256, 4)
    return _with_gradients(block(Tensor.empty(8, 128, 256), is_causal=True), block)


def _minilm() -> list[Tensor]:
    return [nn.TransformerBlock(384, 12)(Tensor.empty(1, 48, 384), is_causal=False)]


def _decoder() -> list[Tensor]:
    """SmolLM2-135M's projections with 16-bit weights, for a prompt and for one token."""
    weights = [Tensor.empty(*shape, dtype="bfloat16") for shape in [(3072, 576), (576, 1536)]]
    return [Tensor.empty(rows, w.shape[1]) @ w.float().T for rows in (256, 1) for w in weights]


MODELS: dict[str, Callable[[], list[Tensor]]] = {
    "mlp": _mlp,
    "mnist": _mnist,
    "resnet": _resnet,
    "mobilenet": _mobilenet,
    "gpt": _gpt,
    "minilm": _minilm,
    "decoder": _decoder,
}


def corpus(patterns: Sequence[str] = ()) -> Iterator[tuple[str, Kernel]]:
    """The kernels whose names contain one of `patterns`, or all of them."""
    for model, build in MODELS.items():
        with Context(TRAINING=1):
            kernels = {k.name: k for tensor in build() for k in tensor.kernels()}
        for kernel in sorted(kernels.values(), key=_iterations, reverse=True)[:PER_MODEL]:
            name = f"{model}/{kernel.name}"
            if not patterns or any(pattern in name for pattern in patterns):
                yield name, kernel


def parse_arguments(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None
) -> tuple[argparse.Namespace, dict[str, Kernel]]:
    """A script's options, and the kernels that its command line selects."""
    parser.add_argument("kernels", nargs="*", help="parts of names (default: the whole corpus)")
    options = parser.parse_args(arguments)
    if not (kernels := dict(corpus(options.kernels))):
        parser.error(f"no kernel's name contains {' or '.join(options.kernels)}")
    return options, kernels


def _iterations(kernel: Kernel) -> int:
    """The iterations of the outer loops and of the first nest of reductions within them."""
    shape = Scheduler(kernel).colored_shape()
    first_nest = re.match(r"(?:[LO]\d+)*(?:R\d+)*", shape)
    return math.prod(map(int, re.findall(r"\d+", first_nest[0] if first_nest else shape)))
