"""A Variable gives the result of the number that it is bound to, whatever its bounds."""

import numpy as np
import pytest

from tests.support.jitting import ramp
from uopc import Tensor, Variable, jit
from uopc.errors import ShapeError


def _seeded(draw):
    def function(x):
        Tensor.manual_seed(3)
        return draw(x)

    return function


FORMULAS = {
    "attention": lambda x: x.scaled_dot_product_attention(x / 3, x),
    "smoothing": lambda x: x.cross_entropy(x.softmax(1), label_smoothing=0.2),
    "smoothed labels": lambda x: x.cross_entropy(Tensor([0, 0, 0]), label_smoothing=0.2),
    "variance": lambda x: x.var(1, correction=0) + x.layernorm().sum(1),
    "argmax": lambda x: x.argmax(1),
    "flatten": lambda x: x.flatten().cumsum(0),
    "multinomial": _seeded(lambda x: x.abs().multinomial(20, replacement=True)),
}


@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_formulas(formula, decorate):
    x, run = ramp(3, 6), decorate(formula)
    for n in 2, 6, 1:
        got = run(x[:, : Variable("n", 1, 6).bind(n)]).numpy()
        np.testing.assert_allclose(got, formula(x[:, :n]).numpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["scaled_uniform", "glorot_uniform", "kaiming_normal"])
def test_initialisers(name):
    draw = _seeded(lambda size: getattr(Tensor, name)(3, size))
    np.testing.assert_allclose(draw(Variable("n", 1, 99).bind(4)).numpy(), draw(4).numpy(), 1e-6)


VIEWS = {
    "columns": lambda x, n: x[:, :n].flatten(),
    "rows": lambda x, n: x[:n].flatten(),
    "the rest": lambda x, n: x[n:],
    "copied": lambda x, n: (x[:, :n] * 1).flatten(),
    "turned": lambda x, n: (x[:, :n] * 1).T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_as_arguments(view):
    x, same = ramp(4, 4), jit(lambda v: v + 0)
    for n in 2, 4, 1:
        assert same(view(x, Variable("n", 1, 4).bind(n))).tolist() == view(x, n).tolist()


def test_a_symbolic_start_reads_nothing_past_its_buffer():
    x, w = Tensor(np.ones((48, 1 << 16), np.float32)), Tensor.ones(1 << 16, 32).contiguous()
    product = jit(lambda v: v @ w)
    for row in 0, 47:
        result = product(x[Variable("start", 0, 47).bind(row) :]).numpy()
        np.testing.assert_array_equal(result, np.full((48 - row, 32), 1 << 16))


def test_an_axis_that_is_empty_now_has_no_maximum():
    with pytest.raises(ShapeError, match="size 0"):
        ramp(3)[: Variable("n", 0, 3).bind(0)].argmax()


def test_messages_print_the_expression():
    n = Variable("n", 1, 8)
    assert [repr(size) for size in (n - 1, (n + 1) // 2, -n % 3, n < 4)] == [
        "n - 1", "(n + 1) // 2", "-n % 3", "n < 4",
    ]  # fmt: skip
    with pytest.raises(ShapeError, match=r"\(n - 1,\) with \(2 \* n,\)"):
        Tensor.ones(n - 1) + Tensor.ones(n + n)


@pytest.mark.parametrize("name", ["scaled_uniform", "glorot_uniform", "kaiming_normal"])
def test_an_initialiser_takes_its_scale_from_the_value_under_jit(name):
    draw = jit(lambda n: getattr(Tensor, name)(2000, n).square().mean())
    for n in 2, 30:
        expected = getattr(Tensor, name)(2000, n).square().mean().item()
        assert draw(Variable("n", 1, 64).bind(n)).item() == pytest.approx(expected, rel=0.15)


def test_the_max_of_an_axis_that_turns_out_empty_is_an_error_under_jit():
    largest, n = jit(lambda x, n: x[:n].max()), Variable("n", 0, 4)
    assert largest(ramp(4), n.bind(2)).item() == ramp(4)[:2].max().item()
    with pytest.raises(IndexError, match="size 0"):
        largest(ramp(4), n.bind(0)).item()


@pytest.mark.parametrize(
    "formula",
    [
        lambda n: n * 0.5, lambda n: 1 / n, lambda n: n / 2 + n, lambda n: n**-0.5,
        lambda n: n // 1.5, lambda n: 7.5 % n, lambda n: abs(n - 4), lambda n: 7 // n,
        lambda n: n**2, lambda n: n > 4,
    ],
)  # fmt: skip
@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
def test_arithmetic_on_a_variable_is_pythons(formula, decorate):
    scale, x = decorate(lambda x, n: x * formula(n)), ramp(3)
    for n in 3, 5:
        got = scale(x, Variable("n", 1, 6).bind(n))
        assert got.dtype is x.dtype
        np.testing.assert_allclose(got.numpy(), (x * formula(n)).numpy(), 1e-6)
