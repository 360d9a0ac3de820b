"""Loops and recurrent operators run inside a plan, whose kernels serve every length."""

import numpy as np

from tests.onnx.models import normal, session_of
from uopc import GlobalCounters, profile


def run_in_one_plan(session, feed, is_warm):
    GlobalCounters.reset()
    with profile() as profiled:
        results = session.run(None, feed)
    assert not is_warm or (len(profiled.data.plans), GlobalCounters.compile_count) == (1, 0)
    return results


def test_a_loop_that_its_data_ends():
    session = session_of("""
        g (float[2] x) => (float[2] last) <bool start = {1}, float limit = {100}> {
            last = Loop ("", start, x) <body = b (int64 i, bool c, float[2] s) => (on, next) {
                next = Add (s, s)
                top = ReduceMax <keepdims = 0> (next)
                on = Less (top, limit)
            }>
        }""")
    for first, expected in (1, 128), (60, 120), (2**-40, 128):
        (last,) = run_in_one_plan(session, {"x": np.float32([first, 0])}, first != 1)
        assert last.tolist() == [expected, 0]


def test_a_scan_of_any_length():
    session = session_of("""
        g (float[2] zero, float[T, 2] x) => (float[2] total, float[T, 2] sums) {
            total, sums = Scan <
                num_scan_inputs = 1, scan_input_directions = [1],
                body = b (float[2] s, float[2] row) => (next, next) { next = Add (s, row) }
            > (zero, x)
        }""")
    for length in 9, 40, 300:
        feed = {"zero": np.zeros(2, np.float32), "x": (x := normal(length, 2))}
        total, sums = run_in_one_plan(session, feed, length > 40)
        np.testing.assert_allclose(sums, x[::-1].cumsum(0), 1e-5, 1e-5)
        np.testing.assert_array_equal(total, sums[-1])


def test_a_recurrent_operator_of_any_length():
    w, r = normal(1, 4, 3), normal(1, 4, 4) / 4
    text = "g (float[T, 1, 3] x) => (y) { y = RNN <hidden_size = 4> (x, w, r) }"
    session = session_of(text, w=w, r=r)
    for length in 9, 40, 300:
        (y,) = run_in_one_plan(session, {"x": (x := normal(length, 1, 3))}, length > 40)
        hidden = np.zeros(4)
        for row, got in zip(x, y, strict=True):
            hidden = np.tanh(w[0] @ row[0] + r[0] @ hidden)
            np.testing.assert_allclose(got[0, 0], hidden, 1e-4, 1e-5)
