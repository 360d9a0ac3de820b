"""FIND_NAN blames the line that made a NaN, and no other."""

import inspect
import math
import re

import numpy as np
import pytest

import uopc
from uopc import Context, Tensor, Variable, jit
from uopc.errors import NanError


@pytest.fixture(autouse=True)
def finding():
    with Context(FIND_NAN=1):
        yield


def here():
    return inspect.currentframe().f_back.f_lineno


def blamed(what, line):
    return pytest.raises(NanError, match=rf"^{what}.* made a NaN at \S*test_find_nan.py:{line}, ")


def test_the_line_is_found_within_a_fused_kernel():
    x = Tensor([1.0, 2.0, 3.0]) - 2
    root, line = x.sqrt(), here()
    total = (root * 2).exp().sum()
    (kernel,) = total.explain().kernels
    with blamed("sqrt", line) as caught:
        total.item()
    assert f"kernel {kernel.name}:\n    root, line = x.sqrt()" in str(caught.value)
    with Context(FIND_NAN=0):
        assert math.isnan(total.item())


def test_the_first_of_several_is_blamed():
    x = Tensor([[-1.0, 0.0], [4.0, 1.0]])
    first, line = x.log().contiguous(), here()
    with blamed("log", line):
        (first @ (x / x)).realize()


@pytest.mark.parametrize(
    ("name", "build", "values"),
    [
        ("sum", lambda x: x.sum(), [math.inf, -math.inf]),
        ("cumsum", lambda x: x.cumsum(0), [math.inf, -math.inf]),
        ("softmax", lambda x: x.softmax(), [-math.inf, -math.inf]),
        ("acosh", lambda x: x.acosh(), [0.5, 2.0]),
        ("div", lambda x: (x.half() / 0).pad((1, 1)).flip(0), [0.0, 1.0]),
        ("log", lambda x: x.cast("bfloat16").log()[Tensor([1, 0])], [-1.0, 1.0]),
        ("log", lambda x: x.scatter(0, Tensor([1]), x[:1].log()), [-1.0, 1.0]),
    ],
)
def test_kinds_of_operation(name, build, values):
    with pytest.raises(NanError, match=f"^{name} "):
        build(Tensor(values)).realize()


def test_a_gradient_names_its_forward_line():
    x = Tensor([0.0, 1.0], requires_grad=True)
    root, line = x.sqrt(), here()
    (root * Tensor([0.0, 1.0])).sum().backward()
    with blamed("the gradient of sqrt", line):
        x.grad.numpy()


def test_nan_that_was_given_or_is_discarded_is_not_blamed():
    x = Tensor([math.nan, -1.0, 4.0])
    np.testing.assert_equal((x * 2).cumsum(0).exp().numpy(), [math.nan] * 3)
    np.testing.assert_equal((x < 0).where(0, x.sqrt()).numpy(), [math.nan, 0, 2])
    assert x.sqrt().contiguous()[2:].sum().item() == 2
    assert math.isnan(Tensor([1.0]).masked_fill(Tensor([True]), math.nan).item())
    made, line = x.sqrt(), here()
    with blamed("sqrt", line):
        made.realize()


def test_memory_that_nothing_wrote_is_not_blamed():
    def leave_nan_in_free_memory():
        return [Tensor(np.full(300, np.nan, np.float32)) for _ in range(8)] and None

    x = Tensor(np.ones(300, np.float32))
    leave_nan_in_free_memory()
    partly = Tensor.empty(300)
    partly[:2] = 1
    assert (partly * 2).numpy()[:2].tolist() == [2, 2]
    leave_nan_in_free_memory()
    assert x[: Variable("n", 1, 300).bind(3)].exp2().tolist() == [2, 2, 2]


def test_a_jitted_step_stops_before_it_writes_and_otherwise_writes_once():
    weights, traces = Tensor([4.0, 9.0]).realize(), []

    @jit
    def step(x):
        traces.append(here() + 1)
        weights[:1] += (x * weights[:1]).sqrt()

    with Context(FIND_NAN=0):
        step(Tensor([0.0]))
    with uopc.profile() as p:
        step(Tensor([1.0]))
    assert {kernel.calls for kernel in p.kernels} == {1}
    with blamed("sqrt", traces[0]):
        step(Tensor([-1.0]))
    assert weights.tolist() == [6, 9]
    assert len(traces) == 1


def test_a_bad_index_is_still_an_index_error():
    with pytest.raises(IndexError, match=re.escape(__file__)):
        Tensor([-1.0]).log()[Tensor([5])].realize()
