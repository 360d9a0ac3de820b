"""DEBUG=1 says why each trace and each plan was needed."""

import numpy as np
import pytest

from uopc import Context, Tensor, Variable, jit, no_grad


def lines(capsys, kind):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith(kind)]


def ones(*shape, dtype="float32"):
    return Tensor(np.ones(shape, dtype))


class Scaler:
    factor = 2


def test_why_a_function_is_traced(capsys):
    @jit
    def step(x, scaler, shift=0.5):
        return x * scaler.factor + shift

    scaler = Scaler()
    with Context(DEBUG=1):
        step(ones(4, 3), scaler)
        step(ones(4, 3), scaler)
        step(ones(5, 3), scaler)
        step(ones(5, 3, dtype="int32"), scaler)
        step(ones(4, 3), scaler, shift=1.5)
        step(ones(4, 3), scaler, shift=2.5)
        scaler.factor = 3
        step(ones(4, 3), scaler, shift=2.5)
        with no_grad():
            step(ones(4, 3), scaler, shift=2.5)
            with Tensor.train():
                step(ones(4, 3), scaler, shift=2.5)
    assert [line.partition("step, because ")[2] for line in lines(capsys, "trace:")] == [
        "it is the first call",
        "argument 0 has the shape (5, 3), not (4, 3). Symbolic: axis 0 of argument 0",
        "argument 0 has the dtype dtypes.int32, not dtypes.float32",
        "argument 0 has the shape (4, 3), not (5, 3)",
        "argument shift is 2.5, not 1.5",
        ".factor has changed",
        "no_grad is on",
        "TRAINING is True, not False",
    ]


def test_a_tensor_in_a_container_is_named(capsys):
    double = jit(lambda batch: batch["images"][1] * 2)
    with Context(DEBUG=1):
        for size in 2, 3:
            double({"images": [ones(1), ones(size)]})
    assert "at ['images'] at [1] has the shape (3,), not (2,)" in lines(capsys, "trace:")[1]


def test_a_size_guard_is_named(capsys):
    pieces, count = jit(lambda x, n: x[:n].split(2)), Variable("count", 1, 8)
    with Context(DEBUG=1):
        assert [len(pieces(ones(8), count.bind(n))) for n in (3, 4, 5)] == [2, 2, 3]
    _, again = lines(capsys, "trace:")
    assert again.endswith("is no longer 1")
    assert "count" in again


@pytest.mark.parametrize("debug", [0, 1])
def test_why_a_plan_is_made(capsys, debug):
    def run(x, addend=3.5):
        (x.cos().tanh().sin() + addend).max(debug).realize()

    with Context(DEBUG=debug):
        run(ones(7, 3 + debug))
        run(ones(7, 3 + debug), 4.5)
        run(ones(9, 3 + debug))
        with Context(NOOPT=1):
            run(ones(9, 3 + debug))
    reasons = [line.partition(", for ")[2] for line in lines(capsys, "plan:")]
    assert len(reasons) == 3 * debug
    assert reasons[1:] == debug * [
        "a known graph with the shape (9, 4), not (7, 4). The sizes that changed are now symbolic",
        "a known graph with other settings",
    ]
