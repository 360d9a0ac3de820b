"""Products, convolutions, attention and factorisations against NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from uopc import Context, Tensor, Variable, dtypes
from uopc.errors import ShapeError

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, dtype=np.float32)


def close(tensor, expected, tolerance=1e-4):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=tolerance)


def check_with_gradients(function, reference, *arrays):
    """Compares values, and each gradient with the reference's slope in a random direction."""
    inputs = [Tensor(array, requires_grad=True) for array in arrays]
    exact = [array.astype(np.float64) for array in arrays]
    result = function(*inputs)
    seed = normal(*result.shape)
    result.backward(Tensor(seed))
    result.realize(*[x.grad for x in inputs])
    close(result, reference(*exact))
    for place, x in enumerate(inputs):
        nudge = 1e-6 * normal(*x.shape).astype(np.float64)
        above, below = (
            reference(*exact[:place], exact[place] + sign * nudge, *exact[place + 1 :])
            for sign in (1, -1)
        )
        slope = ((above - below) * seed).sum() / 2
        assert (x.grad.numpy() * nudge).sum() == pytest.approx(slope, rel=1e-3, abs=1e-9)


@pytest.mark.parametrize(
    ("left", "right"),
    [((5,), (5,)), ((3, 5), (5,)), ((5,), (2, 5, 3)), ((2, 1, 3, 4), (5, 4, 1)), ((3, 0), (0, 2))],
)
def test_matmul(left, right):
    check_with_gradients(Tensor.matmul, np.matmul, normal(*left), normal(*right))


def test_half_products_add_up_in_float32():
    ones = Tensor(np.ones(5000, np.float16))
    assert (ones @ ones).dtype is dtypes.half
    assert (ones @ ones).item() == 5000
    assert (ones * 100).dot(ones, dtype=dtypes.float32).item() == 500_000


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("ba,bc", [(3, 2), (3, 4)]),
        ("...ij,...jk->k...i", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij->j", [(3, 3, 2)]),
        ("ij,k->i", [(3, 2), (4,)]),
        ("ab,cd,bc->ad", [(2, 3), (4, 5), (3, 4)]),
    ],
)
def test_einsum(formula, shapes):
    check_with_gradients(
        lambda *xs: Tensor.einsum(formula, *xs),
        lambda *xs: np.einsum(formula, *xs),
        *[normal(*shape) for shape in shapes],
    )


def convolve(x, weight, groups, strides, dilations, sides):
    x = np.pad(x, [(0, 0), (0, 0), *np.maximum(sides, 0)])
    x = x[(..., *[slice(max(-before, 0), min(after, 0) or None) for before, after in sides])]
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
    windows = windows[(..., *[slice(None, None, step) for step in (*strides, *dilations)])]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *pair) for pair in pairs], 1)


def pairs_of(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=25, deadline=None)
@given(
    sizes=pairs_of(3, 8),
    taps=pairs_of(1, 4),
    groups=st.integers(1, 2),
    strides=pairs_of(1, 3),
    dilations=pairs_of(1, 2),
    sides=st.tuples(pairs_of(-1, 3), pairs_of(-1, 3)),
)
def test_convolution(sizes, taps, groups, strides, dilations, sides):
    assume(all(np.add(sizes, np.sum(sides, 1)) > np.subtract(taps, 1) * dilations))
    check_with_gradients(
        lambda x, w: x.conv2d(w, None, groups, strides, dilations, (*sides[1], *sides[0])),
        lambda x, w: convolve(x, w, groups, strides, dilations, sides),
        normal(2, 2 * groups, *sizes),
        normal(3 * groups, 2, *taps),
    )


def test_transposed_convolution():
    def reference(y, weight):
        full = np.zeros((2, 3, 10))
        for place, tap in itertools.product(range(4), range(3)):
            full[..., 2 * place + tap] += y[..., place] @ weight[..., tap]
        return full[..., 1:-1]

    check_with_gradients(
        lambda y, w: y.conv_transpose2d(w, stride=2, padding=1, output_padding=1),
        reference,
        normal(2, 2, 4),
        normal(2, 3, 3),
    )


def attend(q, k, v, bias=0.0, causal=False):
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) + bias)
    weights = np.tril(weights) if causal else weights
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "heads"), [(5, 5, 4), (1, 3, 2), (6, 3, 1), (19, 37, 2)]
)
def test_attention(queries, keys, heads, causal):
    check_with_gradients(
        lambda *xs: Tensor.scaled_dot_product_attention(*xs, is_causal=causal, enable_gqa=True),
        lambda *xs: attend(*xs, causal=causal),
        normal(2, 4, queries, 3),
        normal(2, heads, keys, 3),
        normal(2, heads, keys, 2),
        normal(queries, keys),
    )


def test_causal_attention_ignores_a_later_nan():
    q, k, v = normal(3, 1, 4, 2)
    expected = attend(q, k, v, causal=True)
    k[:, -1] = v[:, -1] = np.nan
    result = Tensor(q).scaled_dot_product_attention(Tensor(k), Tensor(v), is_causal=True)
    close(result[:, :-1], expected[:, :-1])


def test_a_query_that_sees_nothing_gives_zero_and_no_gradient():
    q, kv = Tensor(normal(2, 3), requires_grad=True), Tensor(normal(2, 3))
    result = q.scaled_dot_product_attention(kv, kv, Tensor([[True, True], [False, False]]))
    result.sum().backward()
    close(result[1], np.zeros(3))
    close(q.grad[1], np.zeros(3))


def test_attention_drops_weights_only_in_training():
    q, v = Tensor.zeros(64, 2), Tensor.eye(64)
    close(q.scaled_dot_product_attention(q, v, dropout_p=0.5), np.full((64, 64), 1 / 64))
    with Context(TRAINING=1):
        weights = q.scaled_dot_product_attention(q, v, dropout_p=0.5).numpy()
    assert set(weights.ravel()) == {0, 1 / 32}


def test_attention_over_a_symbolic_number_of_keys():
    q, k, v = normal(2, 1, 4), normal(2, 9, 4), normal(2, 9, 4)
    for count in 1, 4, 9:
        length = Variable("length", 1, 9).bind(count)
        result = Tensor(q).scaled_dot_product_attention(
            Tensor(k)[:, :length], Tensor(v)[:, :length]
        )
        close(result, attend(q, k[:, :count], v[:, :count]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.conv2d(x[..., :2, :2], stride=2, padding=1),
        lambda x: x.conv_transpose2d(x, stride=2),
        lambda x: x.scaled_dot_product_attention(x, x, is_causal=True),
        lambda x: (x @ x).layernorm() * x,
        lambda x: (x * x).max_pool2d(2, 1) + x.avg_pool2d(2, 1),
        lambda x: x.sparse_categorical_crossentropy(Tensor([[[0, 2, 1]]])),
    ],
    ids=["conv", "transposed", "attention", "layernorm", "pools", "loss"],
)
def test_second_derivatives_are_the_slope_of_the_first(function):
    def gradient(x):
        return function(x).square().sum().gradient(x)[0]

    start, nudge = RNG.standard_normal((2, 1, 1, 3, 3))
    x = Tensor(start, requires_grad=True)
    (curvature,) = (gradient(x) * Tensor(nudge)).sum().gradient(x)
    above, below = (gradient(Tensor(start + step * nudge)).numpy() for step in (1e-6, -1e-6))
    close(curvature, (above - below) / 2e-6)


MATRICES = [normal(5, 3), normal(2, 2, 4), np.ones((3, 3), np.float32), normal(3, 1)]


@pytest.mark.parametrize("matrix", MATRICES, ids=lambda matrix: str(matrix.shape))
def test_qr_and_svd(matrix):
    def assert_orthogonal(square):
        identities = np.broadcast_to(np.eye(square.shape[-1]), square.shape)
        np.testing.assert_allclose(square @ square.swapaxes(-1, -2), identities, atol=1e-5)

    q, r = (part.numpy() for part in Tensor(matrix).qr())
    np.testing.assert_allclose(q @ np.triu(r), matrix, atol=1e-5)
    u, values, v = (part.numpy() for part in Tensor(matrix).svd())
    np.testing.assert_allclose(values, np.linalg.svd(matrix, compute_uv=False), atol=1e-5)
    rank = values.shape[-1]
    rebuilt = u[..., :rank] * values[..., None, :] @ v[..., :rank, :]
    np.testing.assert_allclose(rebuilt, matrix, atol=1e-5)
    for square in q, u, v:
        assert_orthogonal(square)


def test_newton_schulz_finds_the_nearest_orthogonal_matrix():
    u, _, v = np.linalg.svd(MATRICES[0], full_matrices=False)
    close(Tensor(MATRICES[0]).newton_schulz(10, (15 / 8, -10 / 8, 3 / 8)), u @ v)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x(32, 784) @ x(128, 10), "the inner sizes 784 and 128 differ"),
        (lambda x: x(2, 3, 3) @ x(4, 3, 3), "leading axes"),
        (lambda x: x(()) @ x(3), "at least one axis"),
        (lambda x: Tensor.einsum("ij,jk", x(2, 3), x(4, 2)), "sizes of j differ"),
        (lambda x: Tensor.einsum("ij->ik", x(2, 3)), "output letter"),
        (lambda x: Tensor.einsum("ijk", x(2, 3)), "does not fit"),
        (lambda x: x(1, 3, 8, 8).conv2d(x(4, 2, 3, 3)), "expected 2 input channels, got 3"),
        (lambda x: x(1, 2, 2, 2).conv2d(x(4, 2, 3, 3)), "larger than"),
        (lambda x: x(1, 2, 4, 4).conv2d(x(4, 2, 3, 3), stride=0), "stride"),
        (lambda x: x(1, 2, 4, 4).conv2d(x(4, 2, 3, 3), x(3)), "bias"),
        (lambda x: x(3, 4).scaled_dot_product_attention(x(5, 4), x(6, 4)), "expected"),
        (lambda x: x(3, 4).scaled_dot_product_attention(x(5, 4), x(5, 4), x(5, 3)), "attn_mask"),
    ],
)
def test_shapes_that_do_not_fit_are_explained(call, message):
    with pytest.raises(ShapeError, match=message):
        call(Tensor.zeros)


def test_forward_products_are_one_kernel_each():
    x, w = Tensor.empty(2, 4, 64, 64), Tensor.empty(8, 4, 3, 3)
    attended = x.scaled_dot_product_attention(x, x, is_causal=True)
    for result in x @ x, x.conv2d(w).relu(), attended:
        assert len(result.kernels()) == 1
