"""Gradients of random programs of views and writes, against PyTorch's."""

import random

import numpy as np
import pytest
import torch

from uopc import Tensor

STEPS = [
    lambda x, y: x.T,
    lambda x, y: x[None][0],
    lambda x, y: x.flatten().reshape(3, 3),
    lambda x, y: x.detach(),
    lambda x, y: x.contiguous(),
    lambda x, y: x[[2, 0, 1]],
    lambda x, y: x.flip(0) + y.tril(),
    lambda x, y: x.cumsum(1),
    # PyTorch refuses a write to what it has saved for a gradient, so it is given copies.
    lambda x, y: x.clone() * y.clone(),
    lambda x, y: x.softmax(0).clone(),
]
REGIONS = [0, np.s_[:, 1], np.s_[1:], ..., [0, 2], np.s_[::2, 1:], (1, 2)]


def gradients(seed, leaf, compute):
    choose = random.Random(seed)
    a, b = map(leaf, np.random.default_rng(seed).standard_normal((2, 3, 3)))
    live = [a * 1, b * 1, a * 0]
    for _ in range(7):
        x, y, region = choose.choice(live), choose.choice(live), choose.choice(REGIONS)
        action = choose.choice(["new", "new", "new", "write", "add", "compute"])
        if action == "new":
            live.append(choose.choice(STEPS)(x, y))
        elif action == "write":
            x[region] = y[region].clone()
        elif action == "add":
            x[region] += y[region].clone()
        else:
            compute(x)
    loss = (a + b).sum() + sum(x.sin().sum() for x in choose.sample(live, 2))
    loss.backward()
    return [np.array(result.tolist()) for result in (loss, a.grad, b.grad)]


@pytest.mark.parametrize("seed", range(120))
def test_gradients_flow_through_views_and_writes(seed):
    ours = gradients(seed, lambda array: Tensor(array, requires_grad=True), Tensor.realize)
    theirs = gradients(seed, lambda array: torch.tensor(array, requires_grad=True), id)
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, 1e-9, 1e-9)
