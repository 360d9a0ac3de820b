"""What is recorded, for how long, and the gradients that come of it."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

from uopc import Tensor, custom_gradient, jit, no_grad
from uopc.errors import DTypeError, GradientError, ShapeError


def marked(*values):
    return Tensor([float(value) for value in values], requires_grad=True)


@pytest.mark.parametrize(("flag", "expected"), [(True, [3, 4]), (None, [3, 4]), (False, None)])
def test_backward_fills_the_leaves_that_do_not_refuse(flag, expected):
    x, y = Tensor([1.0, 2], requires_grad=flag), marked(3, 4)
    (x * y).sum().backward()
    assert x.requires_grad is flag
    assert (None if x.grad is None else x.grad.tolist()) == expected
    assert y.grad.tolist() == [1, 2]


def test_requires_grad_of_results():
    x = marked(1)
    assert (x * 2).requires_grad is x[0].requires_grad is True
    assert x.detach().requires_grad is (x > 0).requires_grad is False
    assert (Tensor([1.0]) * 2).requires_grad is None
    assert Tensor.ones(2).requires_grad_().requires_grad
    with pytest.raises(GradientError, match="not a leaf"):
        (x * 2).requires_grad_(False)
    with pytest.raises(DTypeError):
        Tensor([1], requires_grad=True)


@pytest.mark.parametrize("flag", [None, True])
def test_prepared_data_can_be_a_leaf(flag):
    x = Tensor.arange(4).float().reshape(2, 2)
    if flag:
        x.requires_grad_()
    (x * x).sum().backward()
    assert x.grad.tolist() == [[0, 2], [4, 6]]


def test_gradients_accumulate_until_they_are_cleared():
    x = marked(1, 2)
    for _ in range(3):
        (x * x).sum().backward()
    assert x.grad.tolist() == [6, 12]
    x.grad = None
    x.backward(Tensor([5.0, 7]))
    assert x.grad.tolist() == [5, 7]


def test_gradients_of_two_leaves_are_distinct():
    x, y = marked(1), marked(2)
    (x + y).sum().backward()
    x.grad *= 5
    assert (x.grad.item(), y.grad.item()) == (5, 1)


def test_realize_and_print_keep_the_record_of_a_marked_leaf():
    x = marked(1, 2)
    hidden = (x * 3).realize()
    assert "3." in repr(hidden)
    loss = (hidden * x).sum()
    assert loss.item() == 15
    loss.backward()
    assert x.grad.tolist() == [6, 12]


def test_print_keeps_the_record_of_an_unmarked_leaf():
    x = Tensor([1.0, 2])
    loss = (x * x).sum()
    assert f"{loss:.1f} {loss!r}" == "5.0 Tensor(5., dtype=float32)"
    loss.backward()
    assert x.grad.tolist() == [2, 4]


def test_a_dropped_record_is_an_error_not_a_wrong_number():
    x = Tensor([1.0, 2])
    loss = ((x * 3).realize() * x).sum()
    with pytest.raises(GradientError, match="dropped"):
        loss.gradient(x)
    with pytest.raises(GradientError, match="dropped"):
        loss.backward()


def test_a_dropped_record_spoils_only_what_lies_behind_it():
    data, weight = Tensor([1.0, 2]), marked(1, 1)
    ((data * 3).realize() * weight).sum().backward()
    assert weight.grad.tolist() == [3, 6]
    with pytest.raises(GradientError, match="dropped"):
        data.grad  # noqa: B018


def test_an_inference_loop_lets_go_of_old_values():
    x = (Tensor([1.0]) + 1).realize()
    first = weakref.ref(x.uop)
    for _ in range(3):
        x = (x * x).realize()
    gc.collect()
    assert first() is None


def test_backward_frees_the_record_unless_it_is_retained():
    x = marked(3)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.item() == 12
    with pytest.raises(GradientError, match="retain_graph"):
        loss.backward()


def test_no_grad_records_nothing():
    x = marked(3)
    with no_grad():
        constant, view = x * x, x[0]
    with pytest.raises(GradientError, match="no tape"):
        constant.backward()
    (constant * view * x).sum().backward()
    assert x.grad.item() == 27


def test_the_gradient_uses_the_values_that_were_read():
    x = marked(1, 2)
    loss = (x * x).sum()
    with no_grad():
        x += 10
    x.realize()
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (5, [2, 4])


def test_an_update_leaves_a_leaf_a_leaf():
    x = marked(4)
    for _ in range(3):
        x.grad = None
        (x * x).sum().backward()
        x -= 0.25 * x.grad
    assert x.item() == 0.5


def test_gradients_flow_through_writes():
    x, y = marked(1, 2, 3), marked(5)
    result = x * 2
    tail = result[1:]
    result[0] = y[0] * y[0]
    tail *= x[1:]
    result.sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([0, 8, 12], [10])


def test_a_write_to_a_detached_tensor_starts_a_record_of_its_own():
    x, y = marked(1, 2), marked(5)
    detached = (x * 2).detach()
    detached[:1] = y
    (detached * x).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([5, 4], [1])


def test_gradients_flow_into_a_buffer_that_is_filled():
    x, rows = marked(1, 2), Tensor.zeros(3, 2)
    for power in range(3):
        rows[power] = x**power
    rows.sum().backward()
    assert x.grad.tolist() == [3, 5]


def test_gradient_leaves_grad_alone_and_gives_zeros_for_the_unused():
    x, unused = marked(2), marked(1, 1)
    hidden = x * x
    found = (hidden * 3).sum().gradient(x, hidden, unused)
    assert [part.tolist() for part in found] == [[12], [3], [0, 0]]
    assert x.grad is None


def test_higher_orders():
    x = marked(2)
    result = x**4
    for expected in 32, 48, 48, 24, 0:
        (result,) = result.sum().gradient(x)
        assert result.item() == expected
    (x**3).sum().backward(create_graph=True)
    assert x.grad.sum().gradient(x)[0].item() == 12


def test_bad_seeds():
    with pytest.raises(GradientError, match="not a scalar"):
        marked(1, 2).backward()
    with pytest.raises(ShapeError):
        marked(1, 2).backward(Tensor([1.0]))
    with pytest.raises(DTypeError):
        Tensor([1]).backward()


FUNCTIONS = {
    "broadcast": lambda x: x / x[0].exp() * x.sum(),
    "activations": lambda x: x.gelu() + x.mish() * x.elu() + x.asinh(),
    "softmax": lambda x: x.softmax(0) * x.log_softmax(1) + x.logsumexp(),
    "statistics": lambda x: x.std(0) * x.max(1, True) + x.normalize(3),
    "scans": lambda x: x.cumsum(0) * x.cummax(1)[0] + x.logcumsumexp(1),
    "windows": lambda x: x.unfold(1, 2, 1).sum(1) * x.unfold(1, 1, 3)[..., 0],
    "slices": lambda x: x[::-1, 1::2].cat(x.pad((1, 1), "reflect"), x.roll(1, 1), dim=1),
    "gather": lambda x: x[[0, 2, 0]] * x.sort()[0],
    "scatter": lambda x: x.scatter_reduce(1, Tensor([[0, 0, 3]]), x, "prod"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_orders_against_finite_differences(name):
    point, direction = np.random.default_rng(0).standard_normal((2, 3, 4))

    def orders(step):
        x = Tensor(point + step * direction, requires_grad=True)
        found = [FUNCTIONS[name](x).sin().sum()]
        for _ in range(2):
            found.append((found[-1].gradient(x)[0] * Tensor(direction)).sum())
        return Tensor.stack(found).numpy()

    assert_allclose(orders(0)[1:], (orders(1e-6) - orders(-1e-6))[:2] / 2e-6, 1e-5)


def test_products_with_zeros():
    x = marked(2, 0, 3)
    for result, first, second in (
        (x.prod(), [0, 6, 0], [3, 5, 2]),
        (x.cumprod(0), [1, 8, 0], [4, 6, 2]),
    ):
        (slope,) = result.sum().gradient(x)
        assert slope.tolist() == first
        assert slope.sum().gradient(x)[0].tolist() == second


def test_the_gradient_of_an_embedding_adds_up_repeats_in_float32():
    table = Tensor.zeros(2, 1, dtype="float16", requires_grad=True)
    table[Tensor.ones(4096, dtype="int32")].sum().backward()
    assert table.grad.tolist() == [[0], [4096]]


def test_a_rule_may_differentiate_to_any_order():
    def rule(grad, _, x):
        return (x * x * x).gradient(x, gradient=grad)

    cube, w = custom_gradient(rule)(lambda x: x * x * x), Tensor([2.0], requires_grad=True)
    cube(w * 1).sum().backward()
    (slope,) = cube(w * 1).sum().gradient(w)
    assert (w.grad.item(), slope.item(), slope.sum().gradient(w)[0].item()) == (12, 12, 12)


@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
def test_a_rule_with_several_results_is_called_once_with_all_their_gradients(decorate):
    calls = []

    def rule(grads, results, x):
        calls.append(1)
        return grads[0] * results[1] - grads[1] * results[0]

    @custom_gradient(rule)
    def circle(x):
        return x.sin(), x.cos(), x > 0

    w = Tensor([0.5], requires_grad=True)
    (slope,) = decorate(lambda x: (both := circle(x))[0] * 2 + both[1] * 3)(w).sum().gradient(w)
    assert len(calls) == 1
    assert slope.item() == pytest.approx(2 * np.cos(0.5) - 3 * np.sin(0.5))
    assert slope.sum().gradient(w)[0].item() == pytest.approx(-2 * np.sin(0.5) - 3 * np.cos(0.5))
    assert circle(w)[1].sum().gradient(w)[0].item() == pytest.approx(-np.sin(0.5))


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 2, 3)])
def test_the_gradient_of_svd(shape):
    values, weights = np.random.default_rng(0).standard_normal((2, *shape))
    x = Tensor(values, requires_grad=True)
    u, singular, vt = x.svd(full_matrices=False)
    rebuilt = (u * singular.unsqueeze(-2)) @ vt
    (slope,) = ((rebuilt * Tensor(weights)).sum() + singular.sum()).gradient(x)
    left, _, right = np.linalg.svd(values, full_matrices=False)
    np.testing.assert_allclose(slope.numpy(), weights + left @ right, atol=1e-9)


def test_the_vectors_that_only_complete_a_basis_have_no_gradient():
    x = Tensor([[1.0], [2.0]], requires_grad=True)
    with pytest.raises(IndexError, match="singular vectors"):
        x.svd()[0].sum().gradient(x)[0].numpy()


def test_a_learnt_scale_of_attention_gets_its_gradient():
    x, scale = Tensor([[1.0, 2.0], [0.5, -1.0]]), Tensor(0.7, requires_grad=True)
    fused = x.scaled_dot_product_attention(x, x, scale=scale)
    spelled = (x @ x.T * scale).softmax() @ x
    got, expected = (y.square().sum().gradient(scale)[0].item() for y in (fused, spelled))
    assert got == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, a: x.leaky_relu(a), lambda x, a: x.elu(a), lambda x, a: x.softplus(a),
        lambda x, a: Tensor.full((2,), a), lambda x, a: Tensor.normal(2, mean=a),
        lambda x, a: custom_gradient(lambda g, *_: g)(lambda x, more: x * more[0])(x, [a]),
    ],
)  # fmt: skip
def test_an_argument_that_can_get_no_gradient_says_so(use):
    with pytest.warns(UserWarning, match="gets no gradient"):
        use(Tensor([1.0, -1.0]), Tensor(0.5, requires_grad=True))
