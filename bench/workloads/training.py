"""Whole training steps: the loss, its gradients and Adam's update."""

from typing import Any, NamedTuple

import numpy as np

from bench.workloads.base import Function, Shape, Workload, named, normal, random_weight

CLASSES = 10
LEARNING_RATE = 1e-4


class Operations(NamedTuple):
    convolve: Function
    pool: Function
    normalise: Function
    attend: Function


def training(name: str, batch: Shape, shapes: list[Shape], model: Function) -> Workload:
    """`model` takes the library's `Operations`, the weights and a batch, and returns logits."""

    def inputs(rng: np.random.Generator) -> list[np.ndarray]:
        return [*normal(batch)(rng), rng.integers(CLASSES, size=batch[0], dtype=np.int32)]

    def initial_weights(load: Function) -> list[Any]:
        rng = np.random.default_rng(2)
        return [load(random_weight(rng, shape)) for shape in shapes]

    def in_uopc(uopc: Any) -> Function:
        tensor = uopc.Tensor
        ops = Operations(
            tensor.conv2d, tensor.max_pool2d, tensor.layernorm, tensor.scaled_dot_product_attention
        )
        weights = initial_weights(lambda array: tensor(array).realize())
        optimizer = uopc.nn.optim.Adam(weights, lr=LEARNING_RATE)

        def step(x: Any, labels: Any) -> Any:
            with uopc.Context(TRAINING=1):
                optimizer.zero_grad()
                loss = model(ops, weights, x).sparse_categorical_crossentropy(labels)
                loss.backward()
                return loss.realize(*optimizer.schedule_step())

        return step

    def in_torch(torch: Any) -> Function:
        functional = torch.nn.functional
        ops = Operations(
            functional.conv2d,
            functional.max_pool2d,
            lambda x: functional.layer_norm(x, x.shape[-1:]),
            functional.scaled_dot_product_attention,
        )
        weights = initial_weights(lambda array: torch.tensor(array, requires_grad=True))
        optimizer = torch.optim.Adam(weights, lr=LEARNING_RATE, fused=True)

        def step(x: Any, labels: Any) -> Any:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(ops, weights, x), labels.long())
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    return Workload(name, inputs, {"uopc": in_uopc, "torch": in_torch}, stateful=True)


def mlp(batch: int, width: int) -> Workload:
    def model(_: Operations, weights: list[Any], x: Any) -> Any:
        for weight in weights[:-1]:
            x = (x @ weight.T).relu()
        return x @ weights[-1].T

    shapes: list[Shape] = [(width, 784), (width, width), (CLASSES, width)]
    return training(named("train_mlp", batch, width), (batch, 784), shapes, model)


def convnet(batch: int, width: int) -> Workload:
    def model(ops: Operations, weights: list[Any], x: Any) -> Any:
        for depth, weight in enumerate(weights[:-1]):
            x = ops.convolve(x, weight).relu()
            if depth % 2:
                x = ops.pool(x, 2)
        return x.flatten(1) @ weights[-1].T

    wide = 2 * width
    shapes: list[Shape] = [(width, 1, 5, 5), (width, width, 5, 5), (wide, width, 3, 3)]
    shapes += [(wide, wide, 3, 3), (CLASSES, wide * 3 * 3)]
    return training(named("train_convnet", batch, width), (batch, 1, 28, 28), shapes, model)


def transformer(batch: int, tokens: int, width: int, heads: int, layers: int) -> Workload:
    block: list[Shape] = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)]

    def by_head(x: Any) -> Any:
        return x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)

    def model(ops: Operations, weights: list[Any], x: Any) -> Any:
        for start in range(0, layers * len(block), len(block)):
            *projections, merge, widen, narrow = weights[start : start + len(block)]
            normalised = ops.normalise(x)
            q, k, v = (by_head(normalised @ weight.T) for weight in projections)
            mixed = ops.attend(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape)
            x = x + mixed @ merge.T
            x = x + (ops.normalise(x) @ widen.T).relu() @ narrow.T
        return ops.normalise(x).mean(1) @ weights[-1].T

    sizes, shapes = (batch, tokens, width), [*block * layers, (CLASSES, width)]
    return training(named("train_transformer", *sizes), sizes, shapes, model)


WORKLOADS = [mlp(128, 512), convnet(64, 32), transformer(8, 128, 256, heads=4, layers=2)]
