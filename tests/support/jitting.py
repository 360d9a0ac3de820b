"""Runs a program with and without jit, and compares what it yields."""

import contextlib

import numpy as np
import pytest

from uopc import Tensor, jit, nn


def floats(values, **options):
    return Tensor(np.array(values, np.float32), **options)


def ramp(*shape, **options):
    return floats(np.sin(np.arange(np.prod(shape)) + 1.0).reshape(shape), **options)


class Counted:
    """A `jit` that counts how often the Python runs."""

    def __init__(self):
        self.traces = 0

    def __call__(self, function):
        def counted(*args, **kwargs):
            self.traces += 1
            return function(*args, **kwargs)

        return jit(counted)


def agree(program, traces=None):
    """`program(decorator)` yields the same values with `jit` as without."""

    def values(decorator):
        Tensor.manual_seed(1)
        return [x.detach().numpy() if isinstance(x, Tensor) else x for x in program(decorator)]

    counted = Counted()
    expected, actual = values(lambda function: function), values(counted)
    assert len(expected) == len(actual) > 0
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(wanted, np.ndarray):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=f"value {place}")
        else:
            assert got == wanted, f"value {place}"
    assert traces in (None, counted.traces), f"{counted.traces} traces"


def unchanged_by_jit(traces=None, plainly=None):
    """Makes a test of a program. `plainly` is the reason why some of its calls cannot replay."""

    def decorate(program):
        def test():
            with pytest.warns(UserWarning, match=plainly) if plainly else contextlib.nullcontext():
                agree(program, traces)

        return test

    return decorate


TRACED = []  # A counter in the instance would be state, which changes on every call.


class Scaler:
    def __init__(self, factor):
        self.factor = floats([factor])
        self.own = jit(self.plain)

    def plain(self, x):
        return x * self.factor

    @jit
    def __call__(self, x):
        TRACED.append(id(self))
        return x * self.factor

    @property
    def traces(self):
        return TRACED.count(id(self))

    up = jit(lambda self, x: x + self.factor)
    down = jit(lambda self, x: x - self.factor)


@jit
def halve(x):
    return x / 2


def network():
    model = [nn.Linear(3, 4), Tensor.tanh, nn.Linear(4, 2)]
    return model, nn.state.get_parameters(model)
