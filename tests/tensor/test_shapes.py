"""Creation, movement and indexing, against NumPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from uopc import Tensor, Variable, dtypes, jit
from uopc.errors import ShapeError

CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
S = np.s_


def same(tensor, expected):
    assert_array_equal(tensor.numpy(), expected)
    assert tensor.numpy().shape == np.shape(expected)


@pytest.mark.parametrize("ends", [(4,), (0,), (5, 0), (9, -4, -3), (0, 1, 0.3), (2**40, 2**40 + 2)])
def test_arange(ends):
    assert_allclose(Tensor.arange(*ends).numpy(), np.arange(*ends), 1e-7)


def test_constructors():
    same(Tensor.linspace(-1, 0.3, 7, dtype="float64")[::6], [-1, 0.3])
    same(Tensor.eye(2, 3), np.eye(2, 3))
    same(Tensor.full((2,), 2**40), [2**40] * 2)
    assert Tensor.full((), True).dtype is dtypes.bool
    assert Tensor.arange(3).full_like(1.5).tolist() == [1, 1, 1]
    assert Tensor.empty(2, 3, dtype="int8").empty_like().numpy().dtype == np.int8


MOVES = {
    "reshape": (lambda x: x.T.reshape(None, -1), lambda x: x.swapaxes(0, 1).reshape(4, -1)),
    "permute": (lambda x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1)),
    "expand": (lambda x: x[:, :1].expand(-1, 2, None), lambda x: x[:, [0, 0]]),
    "flip": (lambda x: x.flip(0, 2), lambda x: x[::-1, :, ::-1]),
    "roll": (lambda x: x.roll((1, -7), (0, 2)), lambda x: np.roll(x, (1, -7), (0, 2))),
    "repeat": (lambda x: x.repeat(2, 1, 2, 1), lambda x: np.tile(x, (2, 1, 2, 1))),
    "interleave": (lambda x: x.repeat_interleave(2, axis=1), lambda x: x.repeat(2, 1)),
    "cat": (lambda x: x.cat(x[:, :1], x, dim=1), lambda x: np.concatenate([x, x[:, :1], x], 1)),
    "stack": (lambda x: Tensor.stack([x, -x], dim=-1), lambda x: np.stack([x, -x], -1)),
    "chunk": (lambda x: x.chunk(2, -1)[1], lambda x: x[..., 3:]),
    "diagonal": (lambda x: x.diagonal(1, 2, 1), lambda x: x.diagonal(1, 2, 1)),
    "tril": (lambda x: x.tril(2) + x.triu(-1), lambda x: np.tril(x, 2) + np.triu(x, -1)),
    "crop": (lambda x: x.pad((-1, 0, 0, -2)), lambda x: x[:, :2, 1:]),
    "unfold": (
        lambda x: x.unfold(2, 3, 2),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 2)[:, :, ::2],
    ),
    "rearrange": (
        lambda x: x.rearrange("a (b c) d -> c (d a) b", b=2),
        lambda x: x.reshape(3, 2, 2, 5).transpose(2, 3, 0, 1).reshape(2, 15, 2),
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_movements(name):
    ours, theirs = MOVES[name]
    same(ours(Tensor(CUBE)), theirs(CUBE))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad(mode):
    amounts = ((0, 0), (3, 1), (2, 4))
    expected = np.pad(CUBE, amounts, {"replicate": "edge", "circular": "wrap"}.get(mode, mode))
    same(Tensor(CUBE).pad(amounts, mode), expected)


KEYS = [
    *[-1, S[1, 2, 3], S[..., None, 1:4:2], S[::-1, 3:0:-2], S[5:], S[:, np.int64(2)], ()],
    *[[2, 0], S[:, [[0], [3]], [1, -1]], S[[0, 2], :, [4, 1]], S[:, []], True],
    *[CUBE % 7 == 0, S[:, CUBE[0] > 12], S[np.array([True, False, True]), ::-1]],
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_reading_and_writing_by_key(key):
    x, expected = Tensor(CUBE), CUBE.copy()
    same(x[key], expected[key])
    for target in x, expected:
        target[key] = -CUBE[key]
        target[key] += 1
    same(x, expected)
    x[key] = expected[key] = 0.5
    same(x, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_indices_of_any_integer_type(dtype):
    same(Tensor.arange(300)[Tensor([100, 0], dtype=dtype)], [100, 0])


def test_a_negative_narrow_index_counts_from_the_end():
    same(Tensor.arange(300)[Tensor([-1], dtype="int8")], [299])


def test_gather_ignores_other_rows():
    same(Tensor([[math.inf, math.nan], [1, 2]])[Tensor([1, -1])], [[1, 2], [1, 2]])


def test_the_last_write_to_a_place_stays():
    x = Tensor.zeros(3)
    x[Tensor([1, 1, 0])] = Tensor([5.0, 6, 7])
    same(x, [7, 6, 0])


def test_scatter():
    x, indices, source = Tensor([1.0, 2, 3]), Tensor([0, 0, 2]), Tensor([4.0, 6, 1])
    same(x.scatter(0, indices, 2, reduce="multiply"), [4, 2, 6])
    same(x.scatter_reduce(0, indices, source, "sum"), [11, 2, 4])
    same(x.scatter_reduce(0, indices, source, "mean", include_self=False), [5, 2, 1])
    same(x.scatter_reduce(0, indices, source, "amin", include_self=False), [4, 2, 1])
    same(x, [1, 2, 3])


def test_shapes_that_depend_on_data():
    x = Tensor([[3.0, -1], [0, 4]])
    same(x[x > 0], [3, 4])
    same(x.masked_select(Tensor([False, True])), [-1, 4])
    same(x.nonzero(), [[0, 0], [0, 1], [1, 1]])
    same(Tensor([2, 0]).one_hot(), [[0, 0, 1], [1, 0, 0]])


def test_masks_work_under_jit_when_the_size_is_known():
    @jit
    def positives(x):
        x = x.clone()
        x[x < 0] = 0
        return x.masked_select(x > 0, size=3, fill_value=-1), x.nonzero(size=1)

    for values, expected, first in ([3, -1, 4, 0], [3, 4, -1], 0), ([-1, 2, 2, 2], [2, 2, 2], 1):
        picked, indices = positives(Tensor(values))
        same(picked, expected)
        same(indices, [[first]])


@pytest.mark.parametrize("length", [1, 3, 4])
def test_symbolic_sizes(length):
    n = Variable("n", 1, 4).bind(length)
    x, expected = Tensor(CUBE)[:, :n], CUBE[:, :length]
    same(x, expected)
    same(x.permute(1, 0, 2).reshape(-1) * n, expected.swapaxes(0, 1).ravel() * length)
    same(x.reshape(3, n, -1, 1).expand(-1, -1, -1, 2).sum((1, 3)), 2 * expected.sum(1))
    same(x[:, -1], expected[:, -1])
    same(x[:, 1:].sum(1), expected[:, 1:].sum(1))
    same(x.argmax(1), expected.argmax(1))
    assert_allclose(x.mean(1), expected.mean(1), 1e-6)
    assert_allclose(x.softmax(1).sum(1), np.ones((3, 5)), 1e-6)
    same(Tensor.ones(n, 4).tril(n - 2), np.tril(np.ones((length, 4)), length - 2))
    same(Tensor.arange(n, n + 2).sum() + Tensor.arange(n), 2 * length + 1 + np.arange(length))


def test_symbolic_starts_read_and_write_under_jit():
    cache, expected = Tensor.zeros(6, 2), np.zeros((6, 2))

    @jit
    def append(row, at):
        cache[at : at + 1] = row
        return cache.shrink(((0, at + 1), None)).sum(0) + cache[at]

    for index in range(6):
        expected[index] = index, 1
        result = append(Tensor([float(index), 1]), Variable("at", 0, 5).bind(index))
        same(result, expected.sum(0) + expected[index])
    same(cache, expected)


def test_the_gradient_of_a_symbolic_slice():
    x = Tensor([1.0, 2, 3, 4], requires_grad=True)
    x[: Variable("n", 1, 4).bind(2)].square().mean().backward()
    same(x.grad, [1, 2, 0, 0])
    same(x[: Variable("n", 1, 4).bind(3)].prod().gradient(x)[0], [6, 3, 2, 0])


def test_operations_without_symbolic_sizes_say_so():
    n = Variable("n", 1, 4).bind(2)
    x = Tensor.ones(n)
    for attempt in (Tensor.ones(n, n).qr, lambda: len(x)):
        with pytest.raises(ShapeError, match="Variable"):
            attempt()
    with pytest.raises(IndexError, match="n = 2 is out of range"):
        Tensor.ones(2)[n]
