"""Random graphs, cut and scheduled as the compiler sees fit, against NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uopc import Context, Tensor

SIZES = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 17, 33])


def _fresh(draw, shape):
    """Small whole numbers, on which float32 arithmetic is exact in any order."""
    values = (
        np.random.default_rng(draw(st.integers(0, 99))).integers(-3, 4, shape).astype(np.float32)
    )
    return Tensor(values), values


def _axis(draw, array):
    return draw(st.integers(0, array.ndim - 1))


def elementwise(draw, x, a, pool):
    fitting = [pair for pair in pool if pair[1].shape == a.shape]
    shape = [size if draw(st.booleans()) else 1 for size in a.shape]
    y, b = draw(st.sampled_from(fitting)) if draw(st.booleans()) else _fresh(draw, shape)
    choices = [(x + y, a + b), (x * y, a * b), (x.maximum(y), np.maximum(a, b))]
    return draw(st.sampled_from([*choices, ((x < y).where(x, -y), np.where(a < b, a, -b))]))


def reduce(draw, x, a, _):
    axes = tuple(draw(st.sets(st.integers(0, a.ndim - 1), min_size=1)))
    name = draw(st.sampled_from(["sum", "max", "min"]))
    y, b = getattr(x, name)(axes, keepdim=True), getattr(a, name)(axes, keepdims=True)
    return (x - y, a - b) if draw(st.booleans()) else (y, b)


def permute(draw, x, a, _):
    order = draw(st.permutations(range(a.ndim)))
    return x.permute(order), a.transpose(order)


def reshape(draw, x, a, _):
    shape, left = [], a.size
    for _ in range(draw(st.integers(0, 3))):
        shape.append(
            draw(st.sampled_from([n for n in range(1, min(left, 40) + 1) if left % n == 0]))
        )
        left //= shape[-1]
    return x.reshape(*shape, left), a.reshape(*shape, left)


def slice_(draw, x, a, _):
    axis = _axis(draw, a)
    part = slice(
        draw(st.integers(0, a.shape[axis] - 1)), None, draw(st.sampled_from([1, 2, 3, -1, -2]))
    )
    index = (*[slice(None)] * axis, part)
    return x[index], a[index]


def pad(draw, x, a, _):
    widths = tuple((draw(st.integers(0, 2)), draw(st.integers(0, 2))) for _ in a.shape)
    fill = draw(st.sampled_from([0.0, 2.0]))
    return x.pad(widths, value=fill), np.pad(a, widths, constant_values=fill)


def window(draw, x, a, _):
    axis = _axis(draw, a)
    taps, step = draw(st.integers(1, min(a.shape[axis], 4))), draw(st.integers(1, 3))
    windows = np.lib.stride_tricks.sliding_window_view(a, taps, axis)
    return x.unfold(axis, taps, step).sum(-1), windows[
        (*[slice(None)] * axis, slice(None, None, step))
    ].sum(-1)


def matmul(draw, x, a, _):
    w, b = _fresh(draw, (draw(SIZES), a.shape[-1]))
    return (x @ w.T, a @ b.T) if draw(st.booleans()) else (x @ Tensor(b.T), a @ b.T)


def gram(_draw, x, a, _):
    fits = a.ndim > 1 and a.size * a.shape[-2] < 50_000 * a.shape[-1]
    return ((x @ x.transpose(-1, -2)).tril(), np.tril(a @ a.swapaxes(-1, -2))) if fits else (x, a)


def gather(draw, x, a, _):
    axis = _axis(draw, a)
    places = np.array(draw(st.lists(st.integers(-a.shape[axis], a.shape[axis] - 1), min_size=1)))
    return x[(*[slice(None)] * axis, Tensor(places))], a.take(places, axis)


def scan(draw, x, a, _):
    axis = _axis(draw, a)
    return x.cumsum(axis), a.cumsum(axis)


def join(draw, x, a, _):
    axis = _axis(draw, a)
    return x.cat(-x, dim=axis), np.concatenate([a, -a], axis)


STEPS = [elementwise, elementwise, reduce, reduce, permute, reshape, slice_, pad, window, matmul]
STEPS += [gram, gather, scan, join]


@given(st.data(), st.sampled_from([False, False, False, True]))
def test_random_graphs_agree_with_numpy(data, noopt):
    draw = data.draw
    pool = [_fresh(draw, draw(st.lists(SIZES, min_size=1, max_size=3)))]
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=8)):
        x, a = step(draw, *pool[-1], pool)
        if a.size < 200_000 and np.abs(a).sum() < 1e7 and np.abs(a).max() < 300:
            pool.append((x, a))
    wanted = [pool[-1], *draw(st.lists(st.sampled_from(pool), max_size=2))]
    del pool
    with Context(NOOPT=noopt):
        Tensor.realize(*[x for x, _ in wanted])
        for x, a in wanted:
            np.testing.assert_array_equal(x.numpy(), a)
