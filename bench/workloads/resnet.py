"""ResNet-18 inference, with random weights and batch norms that no one has folded away."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.workloads.base import Function, Workload, normal, random_weight
from bench.workloads.windows import jax_max_pool

EPSILON = 1e-5


class Operations(NamedTuple):
    load: Function
    convolve: Function  # (x, weight, stride, padding)
    normalise: Function  # (x, mean, variance, scale, shift)
    relu: Function
    pool: Function


def blocks() -> Iterator[tuple[int, int, int]]:
    """Each block's channels in and out, and its stride."""
    channels = 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        yield channels, width, width // channels
        channels = width


def resnet18(ops: Operations) -> Function:
    rng = np.random.default_rng(0)

    def layer(inputs: int, outputs: int, window: int, stride: int) -> Function:
        weight = ops.load(random_weight(rng, (outputs, inputs, window, window)))
        norm = [
            ops.load(rng.uniform(centre - 0.2, centre + 0.2, outputs).astype(np.float32))
            for centre in (0, 1, 1, 0)
        ]
        return lambda x: ops.normalise(ops.convolve(x, weight, stride, window // 2), *norm)

    def block(inputs: int, outputs: int, stride: int) -> Function:
        first, second = layer(inputs, outputs, 3, stride), layer(outputs, outputs, 3, 1)
        shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else lambda x: x
        return lambda x: ops.relu(shortcut(x) + second(ops.relu(first(x))))

    stem, body = layer(3, 64, 7, 2), [block(*sizes) for sizes in blocks()]
    weight, bias = (ops.load(random_weight(rng, shape)) for shape in ((1000, 512), (1000,)))

    def classify(x: Any) -> Any:
        x = ops.pool(ops.relu(stem(x)))
        for each in body:
            x = each(x)
        return x.mean((2, 3)) @ weight.T + bias

    return classify


def in_uopc(uopc: Any) -> Function:
    def normalise(x: Any, mean: Any, variance: Any, scale: Any, shift: Any) -> Any:
        return x.batchnorm(scale, shift, mean, (variance + EPSILON).rsqrt())

    operations = Operations(
        load=lambda array: uopc.Tensor(array).realize(),
        convolve=lambda x, weight, stride, pad: x.conv2d(weight, stride=stride, padding=pad),
        normalise=normalise,
        relu=uopc.Tensor.relu,
        pool=lambda x: x.max_pool2d(3, stride=2, padding=1),
    )
    return resnet18(operations)


def in_torch(torch: Any) -> Function:
    operations = Operations(
        load=torch.tensor,
        convolve=lambda x, weight, stride, pad: torch.conv2d(x, weight, None, stride, pad),
        normalise=partial(torch.nn.functional.batch_norm, eps=EPSILON),
        relu=torch.relu_,
        pool=lambda x: torch.nn.functional.max_pool2d(x, 3, 2, 1),
    )
    return resnet18(operations)


def in_jax(jax: Any) -> Function:
    def convolve(x: Any, weight: Any, stride: int, pad: int) -> Any:
        return jax.lax.conv_general_dilated(x, weight, [stride] * 2, [(pad, pad)] * 2)

    def normalise(x: Any, *by_channel: Any) -> Any:
        mean, variance, scale, shift = (part[:, None, None] for part in by_channel)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + EPSILON)) + shift

    pool = partial(jax_max_pool, jax)
    return resnet18(Operations(jax.numpy.array, convolve, normalise, jax.nn.relu, pool))


WORKLOADS = [
    Workload(
        f"resnet18_batch{batch}",
        normal((batch, 3, 224, 224)),
        {"uopc": in_uopc, "torch": in_torch, "jax": in_jax},
        stateful=True,
    )
    for batch in (1, 8)
]
