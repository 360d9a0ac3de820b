"""Convolutions, their gradients, and pooling. Their names end in the input's NCHW shape."""

from dataclasses import dataclass
from typing import Any

from bench.workloads.base import Shape, Workload, named, workload


@dataclass(frozen=True)
class Convolution:
    kind: str
    image: Shape
    filters: int
    window: int
    stride: int = 1
    groups: int = 1

    @property
    def padding(self) -> int:
        return self.window // 2

    @property
    def weight(self) -> Shape:
        return self.filters, self.image[1] // self.groups, self.window, self.window

    @property
    def output(self) -> Shape:
        return self.image[0], self.filters, *(-(-side // self.stride) for side in self.image[2:])

    def in_uopc(self, x: Any, weight: Any) -> Any:
        return x.conv2d(weight, stride=self.stride, padding=self.padding, groups=self.groups)

    def in_torch(self, torch: Any, x: Any, weight: Any) -> Any:
        return torch.conv2d(x, weight, None, self.stride, self.padding, 1, self.groups)

    def in_jax(self, jax: Any, x: Any, weight: Any) -> Any:
        strides, padding = [self.stride] * 2, [(self.padding, self.padding)] * 2
        return jax.lax.conv_general_dilated(
            x, weight, strides, padding, feature_group_count=self.groups
        )


def forward(conv: Convolution) -> Workload:
    """The convolution and a ReLU."""
    return workload(
        named(f"conv_{conv.kind}", *conv.image),
        [conv.image, conv.weight],
        uopc=lambda _, x, weight: conv.in_uopc(x, weight).relu(),
        torch=lambda torch, x, weight: conv.in_torch(torch, x, weight).relu_(),
        jax=lambda jax, x, weight: jax.nn.relu(conv.in_jax(jax, x, weight)),
    )


def gradients(conv: Convolution) -> Workload:
    """The gradients of the input and of the weight. No library computes the output."""

    def in_uopc(_: Any, x: Any, weight: Any, grad: Any) -> Any:
        return conv.in_uopc(x, weight).gradient(x, weight, gradient=grad)

    def in_torch(torch: Any, x: Any, weight: Any, grad: Any) -> Any:
        return torch.ops.aten.convolution_backward(
            grad, x, weight, None, [conv.stride] * 2, [conv.padding] * 2, [1, 1],
            False, [0, 0], conv.groups, [True, True, False],
        )[:2]  # fmt: skip

    def in_jax(jax: Any, x: Any, weight: Any, grad: Any) -> Any:
        _, pull_back = jax.vjp(lambda *operands: conv.in_jax(jax, *operands), x, weight)
        return pull_back(grad)

    name, shapes = named(f"convgrad_{conv.kind}", *conv.image), [conv.image, conv.weight]
    return workload(name, [*shapes, conv.output], uopc=in_uopc, torch=in_torch, jax=in_jax)


def jax_max_pool(jax: Any, x: Any) -> Any:
    """ResNet's: a 3x3 window, stride 2 and padding 1."""
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    return jax.lax.reduce_window(x, -float("inf"), jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)


def max_pool(*image: int) -> Workload:
    return workload(
        named("maxpool_3x3s2", *image),
        [image],
        uopc=lambda _, x: x.max_pool2d(3, stride=2, padding=1),
        torch=lambda torch, x: torch.nn.functional.max_pool2d(x, 3, 2, 1),
        jax=jax_max_pool,
    )


def average_pool(*image: int) -> Workload:
    window = (1, 1, 2, 2)
    return workload(
        named("avgpool_2x2s2", *image),
        [image],
        uopc=lambda _, x: x.avg_pool2d(2),
        torch=lambda torch, x: torch.nn.functional.avg_pool2d(x, 2),
        jax=lambda jax, x: jax.lax.reduce_window(x, 0.0, jax.lax.add, window, window, "VALID") / 4,
    )


CONVOLUTIONS = [
    Convolution("3x3", (8, 64, 56, 56), filters=64, window=3),
    Convolution("1x1", (8, 256, 28, 28), filters=128, window=1),
    Convolution("7x7s2", (4, 3, 224, 224), filters=64, window=7, stride=2),
    Convolution("3x3s2", (8, 64, 56, 56), filters=128, window=3, stride=2),
    Convolution("depthwise", (8, 96, 28, 28), filters=96, window=3, groups=96),
]

WORKLOADS = [
    *map(forward, CONVOLUTIONS),
    *map(gradients, CONVOLUTIONS),
    max_pool(8, 64, 112, 112),
    average_pool(8, 128, 56, 56),
]
