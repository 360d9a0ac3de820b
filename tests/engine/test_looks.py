"""Reading a value early changes no later result, though sums round differently in each kernel."""

import numpy as np
import pytest

from uopc import Tensor

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.standard_normal(shape, np.float32) for shape in ((32, 256), (6, 256)))

SELECTIONS = {
    "clamp": lambda y: y.clamp(-100, 100),
    "max": lambda y: y.max(1, keepdim=True),
    "min": lambda y: y.min(0, keepdim=True),
    "cummax": lambda y: y.cummax(1)[0],
    "maximum": lambda y: y.maximum(y.max(1, keepdim=True)),
    "scatter": lambda y: Tensor.zeros(4, 6).scatter_reduce(
        0, Tensor(np.arange(192).reshape(32, 6) % 4), y, "amax"
    ),
    "pool": lambda y: y[None].max_pool2d(),
    "norm": lambda y: y.normalize(float("inf")),
}


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_a_gradient_is_the_same_after_a_look(select):
    def gradient(looks):
        w = Tensor(B, requires_grad=True)
        y = select(Tensor(A) @ w.T)
        if looks:
            y.numpy()
        y.square().sum().backward()
        return w.grad.numpy()

    np.testing.assert_allclose(gradient(True), gradient(False), 1e-3, 1e-2)


@pytest.mark.parametrize(
    "threshold", [lambda y: y.max(1, keepdim=True), lambda y: y.topk(2)[0][:, 1:] * 1]
)
def test_a_live_tensor_matches_a_part_of_it_that_was_read(threshold):
    y = Tensor(A) @ Tensor(B).T
    (edge := threshold(y)).numpy()
    assert (y == edge).sum(1).tolist() == [1] * 32


def test_a_pending_comparison_survives_a_look_at_one_side():
    def maxima_and_matches():
        y = Tensor(A) @ Tensor(B).T
        return (maxima := y.max(1, keepdim=True)), (y == maxima).sum(0), y.argmax(1)

    maxima, matches, places = maxima_and_matches()
    maxima.numpy()
    assert matches.numpy().sum() == 32
    assert places.tolist() == (A @ B.T).argmax(1).tolist()
