"""The random generator, and the distributions made from it."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from uopc import Context, Device, Tensor, dtypes, jit
from uopc.tensor.ops.random import threefry

COUNT = 100_000


@pytest.fixture(autouse=True)
def seeded():
    Tensor.manual_seed(7)


def test_threefry_gives_the_published_test_vectors():
    keys = [[0, 0xFFFFFFFF, 0x13198A2E], [0, 0xFFFFFFFF, 0x03707344]]
    counters = [[0, 0xFFFFFFFF, 0x243F6A88], [0, 0xFFFFFFFF, 0x85A308D3]]
    words = [Tensor(np.array(row, np.uint32)).uop for row in keys + counters]
    results = [Tensor._on(Device.DEFAULT, word).tolist() for word in threefry(words[:2], words[2:])]
    assert results == [[0x6B200159, 0x1CB996FC, 0xC4923A9C], [0x99BA4EFE, 0xBB002BE7, 0x483DF7A0]]


def test_the_stream_follows_the_order_of_lines_and_not_of_computing():
    whole = Tensor.rand(16).numpy()
    Tensor.manual_seed(7)
    first, second = Tensor.rand(8), Tensor.rand(8)
    Tensor.manual_seed(8)
    np.testing.assert_array_equal(second.numpy(), whole[8:])
    np.testing.assert_array_equal(first.numpy(), whole[:8])
    assert not np.isin(Tensor.rand(16).numpy(), whole).any()


def test_jit_draws_what_plain_calls_do():
    def draw():
        return Tensor.rand(4) + Tensor.randn(1)

    expected = [draw().numpy() for _ in range(4)]
    Tensor.manual_seed(7)
    jitted = jit(draw)
    np.testing.assert_allclose(
        [f().numpy() for f in (jitted, jitted, draw, jitted)], expected, 1e-6
    )


def test_threads_never_share_a_draw():
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: Tensor.rand(4).numpy().tobytes(), range(200)))
    assert len(set(draws)) == 200


@pytest.mark.parametrize("dtype", dtypes.floats)
def test_rand_stays_below_one(dtype):
    values = Tensor.rand(COUNT, dtype=dtype)
    assert values.dtype is dtype
    values = values.double().numpy()
    assert 0 <= values.min() < 0.001
    assert 0.99 < values.max() < 1


@pytest.mark.parametrize(
    ("make", "mean", "deviation"),
    [
        (lambda: Tensor.randn(COUNT), 0, 1),
        (lambda: Tensor.randn(COUNT, dtype=dtypes.float64), 0, 1),
        (lambda: Tensor.normal(COUNT, mean=3, std=2), 3, 2),
        (lambda: Tensor.uniform(COUNT, low=-1, high=5), 2, math.sqrt(3)),
        (lambda: Tensor.scaled_uniform(400, 250), 0, math.sqrt(1 / 3 / COUNT)),
        (lambda: Tensor.glorot_uniform(400, 250), 0, math.sqrt(2 / 650)),
        (lambda: Tensor.kaiming_uniform(400, 250, a=1), 0, math.sqrt(1 / 250)),
        (lambda: Tensor.kaiming_normal(400, 50, 5), 0, math.sqrt(2 / 250)),
    ],
)
def test_moments(make, mean, deviation):
    values = make().numpy()
    assert values.mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert values.std() == pytest.approx(deviation, rel=0.02)


def test_randint_covers_its_range_evenly():
    values = Tensor.randint(COUNT, low=-2, high=3).numpy()
    np.testing.assert_allclose(np.bincount(values + 2) / COUNT, [0.2] * 5, atol=0.01)
    assert Tensor.randint(64, high=2**64, dtype=dtypes.uint64).numpy().max() > 2**63


def test_randperm_is_a_shuffle():
    order = Tensor.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))


def test_multinomial_follows_the_weights():
    weights = Tensor([0.0, 1, 0, 3, 4, 0])
    for draws in weights.multinomial(COUNT, True), weights.expand(COUNT, 6).multinomial():
        shares = np.bincount(draws.numpy().ravel(), minlength=6) / COUNT
        np.testing.assert_allclose(shares, weights.numpy() / 8, rtol=0.05)
    assert sorted(weights.multinomial(3).tolist()) == [1, 3, 4]


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, math.nan]])
def test_multinomial_refuses_weights_that_are_no_distribution(weights):
    with pytest.raises(IndexError, match="weights must be"):
        Tensor(weights).multinomial().item()


def test_dropout_uses_one_mask_forward_and_backward():
    x = Tensor.ones(COUNT, requires_grad=True)
    assert x.dropout(0.75) is x
    with Context(TRAINING=1):
        y = x.dropout(0.75)
    y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), y.numpy())
    assert set(y.numpy()) == {0, 4}
    assert y.numpy().mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Tensor.rand(2, dtype=dtypes.int32), TypeError),
        (lambda: Tensor.rand(-1), ValueError),
        (lambda: Tensor.randint(2, low=3, high=3), ValueError),
        (lambda: Tensor.randint(2, high=300, dtype=dtypes.uint8), ValueError),
        (lambda: Tensor.ones(2).multinomial(3), RuntimeError),
        (lambda: Tensor.ones(2).dropout(1.5), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call()


def test_like_forms_take_the_shape_and_type():
    x = Tensor.zeros(2, 3, dtype=dtypes.half)
    for drawn in x.rand_like(), x.randn_like(requires_grad=True):
        assert (drawn.shape, drawn.dtype) == (x.shape, x.dtype)
