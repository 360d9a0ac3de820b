"""Writes, views and identity: a program acts as if each line ran at once."""

import operator
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from uopc import Context, Device, Tensor, dtypes

GRID = np.arange(36, dtype=np.float32).reshape(6, 6)


@pytest.fixture(params=["stored", "pending"])
def grid(request):
    return Tensor(GRID) if request.param == "stored" else Tensor(GRID - 1) + 1


def test_a_read_before_a_write_keeps_its_value(grid):
    before = grid * 10
    grid.assign(grid + 5).realize()
    assert_array_equal(before, GRID * 10)
    assert_array_equal(grid, GRID + 5)


def test_assigning_its_own_transpose(grid):
    assert_array_equal(grid.assign(grid.T), GRID.T)


def test_overlapping_source_and_target(grid):
    grid[1:] = grid[:-1]
    assert_array_equal(grid, GRID[[0, 0, 1, 2, 3, 4]])


def test_swapping_rows_through_copies(grid):
    grid[0], grid[1] = grid[1].clone(), grid[0].clone()
    assert_array_equal(grid, GRID[[1, 0, 2, 3, 4, 5]])


def test_equal_tensors_are_distinct():
    a, b = Tensor.zeros(3) + 1, Tensor.zeros(3) + 1
    a += 1
    assert (a.tolist(), b.tolist()) == ([2, 2, 2], [1, 1, 1])


def test_chained_item_assignment():
    x = Tensor.zeros(2, 3)
    x[1][2] += 4
    assert x.tolist() == [[0, 0, 0], [0, 0, 4]]


VIEWS = {
    "index": lambda x: x[1, ::-2],
    "reshape": lambda x: x.reshape(4, 9)[2],
    "strided reshape": lambda x: x[:, :4].reshape(6, 2, 2),
    "transpose": lambda x: x.T[2:4],
    "split": lambda x: x.split(4, 1)[1],
    "unfold": lambda x: x.unfold(0, 2, 3),
    "diagonal": lambda x: x.diagonal(1).unsqueeze(0),
    "detach": lambda x: x.detach()[0],
    "contiguous": lambda x: x[2:].contiguous(),
    "iteration": lambda x: list(x)[3],
    "same type": lambda x: x.float().to(x.device),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_share_elements_both_ways(grid, name):
    view = VIEWS[name](grid)
    indices = VIEWS[name](Tensor(GRID)).numpy()
    grid += 100
    assert_array_equal(view, indices + 100)
    view.assign(-1)
    assert_array_equal(grid, np.where(np.isin(GRID, indices), -1, GRID + 100))


COPIES = {
    "clone": Tensor.clone,
    "constructor": Tensor,
    "reshape": lambda x: x.T.reshape(36),
    "contiguous": lambda x: x.T.contiguous(),
    "advanced": lambda x: x[[0, 1]],
    "flip": lambda x: x.flip(()),
    "pad": lambda x: x.pad((0, 0)),
    "cat": lambda x: x.cat(),
    "sum": lambda x: x.sum(()),
    "power": lambda x: x**1,
    "repeat": lambda x: x.repeat(1, 1),
}


@pytest.mark.parametrize("name", COPIES)
def test_copies_share_nothing(grid, name):
    COPIES[name](grid).assign(-1).realize()
    assert_array_equal(grid, GRID)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_operators_in_place(name):
    function, expected = getattr(operator, f"i{name}"), np.array([7, -5, 3], np.int16)
    x = Tensor(expected)
    view = x[:2]
    assert function(view, Tensor([2, 3])) is view
    function(expected[:2], np.array([2, 3], np.int16))
    assert_array_equal(x.numpy(), expected, strict=True)


def test_replace_takes_the_new_type():
    x = Tensor([1, 2], dtype=dtypes.int8)
    before, view = x + 1, x[1:]
    x.replace(Tensor([0.5, 1.5], dtype=dtypes.double)).realize()
    assert (x.dtype, x.tolist()) == (dtypes.double, [0.5, 1.5])
    assert (before.tolist(), view.tolist()) == ([2, 3], [1.5])


def test_contiguous_is_a_boundary_between_kernels():
    x = Tensor(GRID) + 1
    assert len((x * 2).kernels()) == 1
    assert x.contiguous() is x
    assert len((x * 2).kernels()) == 2


def test_a_write_with_a_bad_index_changes_nothing(grid):
    grid[Tensor([0, 6])] = -1
    with pytest.raises(IndexError):
        grid.realize()
    assert_array_equal(grid, GRID)


def test_threads_compute_independently():
    def work(number):
        x = Tensor.zeros(64, 64)
        for _ in range(20):
            x[::2] += number
            total = x.sum().item()
        return total

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [n * 20 * 2048 for n in range(8)]


def test_training_mode_is_local_to_its_thread():
    with Tensor.train(), ThreadPoolExecutor(1) as pool:
        assert Tensor.training
        assert not pool.submit(lambda: Tensor.training).result()


@pytest.mark.skipif(not hasattr(os, "fork") or Device.DEFAULT != "CPU", reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_computes_with_its_own_state():
    x = Tensor(np.ones(1 << 20, np.float32))
    assert (x + 1).sum().item() == 2 << 20  # Large enough to start the threads.
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            x += 2
            os._exit(int(x.sum().item() != 3 << 20))
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert x.sum().item() == 1 << 20


def interrupted(function, calls):
    """Runs `function` with Ctrl-C pressed at its nth Python call. False if it ended before that."""
    left = iter(range(calls - 1, -1, -1))

    def count(frame, event, _):
        # Python drops an exception in a finaliser, which includes closing a generator.
        finalising = frame.f_code.co_name in ("__del__", "_forget", "<lambda>", "<genexpr>")
        if event == "call" and not finalising and next(left, None) == 0:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(count)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return False


def test_an_interrupt_anywhere_in_a_realize_loses_nothing():
    def program():
        x = Tensor(GRID)
        before = x * 2
        x.assign(x.T + 1)
        x[0] += 1
        return x, before

    program()[0].realize()  # Compiled once, each later realize takes the same steps.
    expected, calls = GRID.T + 1 + (np.arange(6) == 0)[:, None], 1
    while True:
        x, before = program()
        was_interrupted = interrupted(x.realize, calls)
        assert_array_equal(x, expected)
        assert_array_equal(before, GRID * 2)
        if not was_interrupted:
            break
        calls += 1
    assert calls > 10


@pytest.mark.parametrize("calls", [300, 1000, 3000])
def test_an_interrupt_while_compiling_loses_nothing(calls):
    x = Tensor(np.ones((calls, 3), np.float32))
    x += x.softmax(0).sum(0)
    with Context(DYNAMIC=0):
        assert interrupted(x.realize, calls)
    np.testing.assert_allclose(x, np.full((calls, 3), 2), 1e-5)
