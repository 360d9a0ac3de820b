"""Random graphs, cut and scheduled as the compiler sees fit, against NumPy."""

import ast
import contextlib
import pathlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import uopc
from uopc import Context, Tensor, Variable, jit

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


def _thresholds():
    """Every whole number that the source of the cut and of the heuristics spells out."""
    found = []  # Not a set, in which 100.0 would take the place of 100.
    for folder in "rangeify", "opt", "params":
        for path in (pathlib.Path(uopc.__file__).parent / folder).rglob("*.py"):
            tree, names = ast.parse(path.read_text()), {"__builtins__": {}}
            for statement in tree.body:
                with contextlib.suppress(Exception):  # Only constants can be evaluated.
                    if isinstance(statement, ast.Assign):
                        exec(ast.unparse(statement), names)
            for node in ast.walk(tree):
                with contextlib.suppress(Exception):
                    if isinstance(node, ast.Constant | ast.BinOp):
                        found.append(eval(ast.unparse(node), names))
    return sorted({n for n in found if type(n) is int and 8 <= n <= 1 << 22})


# Between them they sum, multiply, stage, scan and transpose along a first axis of any length.
ALONG_A_LONG_AXIS = [
    (lambda x: x.sum(0),) * 2,
    (lambda x: x.T.sum(1).max() + x.sum(),) * 2,
    (lambda x: x.T @ x[:, :5],) * 2,
    (lambda x: x @ x[:7].T,) * 2,
    (lambda x: (x - x.max(0)).min(0),) * 2,
    (lambda x: x.cumsum(0)[::-1],) * 2,
    (lambda x: x.T.contiguous(), np.transpose),
]


@pytest.mark.parametrize("threshold", _thresholds())
def test_sizes_on_both_sides_of_a_threshold(threshold):
    """It may count the steps of an axis, or elements, or bytes."""
    rng = np.random.default_rng(threshold)
    for gap in -1, 0, 3:
        columns = int(rng.choice([5, 33, 64]))
        rows = threshold // (1 if threshold <= 8192 else columns * int(rng.choice([1, 4]))) + gap
        a = rng.integers(-1, 2, (rows, columns)).astype(np.float32)
        for place in [0] * (threshold >= 512) + [rng.integers(1, len(ALONG_A_LONG_AXIS))]:
            ours, theirs = ALONG_A_LONG_AXIS[place]
            np.testing.assert_array_equal(ours(Tensor(a)).numpy(), theirs(a), f"{a.shape} {place}")


def _bumped(view):
    def step(x):
        y = view(x)
        y += 1
        return x + y.sum()

    return step


# Steps that suit any shape, so that one program runs on a Variable and on the equal number.
ON_ANY_SHAPE = st.sampled_from([
    lambda x: x.T, lambda x: x * 2, lambda x: x.flatten()[None], lambda x: x.cumsum(1),
    lambda x: x.flip(1), lambda x: x - x.mean(1, keepdim=True), lambda x: x.softmax(0),
    lambda x: x @ x.T, lambda x: x.scaled_dot_product_attention(x, x), lambda x: x.cat(x, dim=1),
    lambda x: x.layernorm(), lambda x: x + x.argmax(1, keepdim=True), _bumped(Tensor.contiguous),
    _bumped(Tensor.flatten), jit(lambda x: x + 0),
])  # fmt: skip


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(ON_ANY_SHAPE, min_size=1, max_size=3), st.integers(1, 6), st.integers(0, 2))
def test_a_variable_gives_what_the_equal_number_does(steps, size, form):
    def run(n):
        x = Tensor(np.sin(np.arange(18, dtype=np.float32)).reshape(3, 6))
        return [x[:, :n], x[:, 6 - n :], x.T[:n]][form].sequential(steps).numpy(), x.numpy()

    for got, expected in zip(run(Variable("n", 1, 6).bind(size)), run(size), strict=True):
        np.testing.assert_allclose(got, expected, 1e-3, 1e-3)


DIFFERENTIABLE = st.sampled_from([
    lambda x: x.clamp(-1, 1), lambda x: x.clamp(max=50), lambda x: x.max(1, keepdim=True),
    lambda x: x.cummax(0)[0], lambda x: x.relu(), lambda x: x.tanh(), lambda x: x * 2,
    lambda x: x - x.min(0, keepdim=True), lambda x: x.T,
])  # fmt: skip


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.tuples(DIFFERENTIABLE, st.booleans()), min_size=1, max_size=3), st.booleans())
def test_looks_between_forward_and_backward_change_no_gradient(steps, keeps_tensors):
    a, b = (np.random.default_rng(n).standard_normal((n, 256), np.float32) / 4 for n in (32, 6))

    def gradient(may_look):
        w = Tensor(b, requires_grad=True)
        kept = [x := Tensor(a) @ w.T]
        for step, looks in steps:
            kept = [*kept, x := step(x)] if keeps_tensors else [x := step(x)]
            if looks and may_look:
                x.numpy()
        x.square().sum().backward()
        return w.grad.numpy()

    np.testing.assert_allclose(gradient(True), gradient(False), 1e-3, 1e-3)
