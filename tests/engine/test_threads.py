"""Threads, forks and Ctrl-C."""

import collections
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from uopc import Context, GlobalCounters, Tensor, custom_gradient, jit, no_grad
from uopc.util.scoped import Scoped


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_threads_that_build_equal_expressions_keep_their_own_writes(pool):
    w = Tensor(np.ones((128, 128), np.float32))

    @no_grad
    def work(_):
        y = w @ w
        (y * 2).sum().item()
        time.sleep(0.0002)
        y += 1
        return y.numpy()[0, 0]

    assert collections.Counter(pool.map(work, range(900))) == {129: 900}


def test_threads_add_their_gradients_through_a_shared_record(pool):
    w, data = Tensor([1.0, 2.0], requires_grad=True), Tensor([1.0, 1.0])

    def work(prepared):
        (w * prepared).sum().backward()

    for _ in range(60):
        list(pool.map(work, [(data + 1).exp().log() / 2] * 3))
    np.testing.assert_allclose(w.grad.numpy(), [180, 180], 1e-4)


FORKING = """
import os, threading, time
from uopc import Tensor
(Tensor([1.0]) + 1).item()
def compile_on():
    for n in range(2, 9999):
        (Tensor.ones(n, 2).contiguous() ** n).sum().item()
threading.Thread(target=compile_on, daemon=True).start()
for _ in range(8):
    time.sleep(0.02)
    if not (child := os.fork()):
        os._exit((Tensor([2]) + 1).item())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
os._exit(0)
"""


def test_a_fork_while_another_thread_compiles():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING], check=True, timeout=120)


@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
def test_ctrl_c_stops_a_long_plan_before_it_writes(decorate):
    x, state = Tensor(np.eye(640, dtype=np.float32)), Tensor([0.0])

    @decorate
    def step(x):
        for _ in range(150):
            x = (x @ x).contiguous()
        state.assign(state + x[0, 0]).realize()

    def interrupt_once_running(*_):
        if GlobalCounters.kernel_count > launched:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with Context(THREADS=1), no_grad():
        step(x)
        before, launched = state.uop, GlobalCounters.kernel_count
        handler = signal.signal(signal.SIGALRM, interrupt_once_running)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        try:
            with pytest.raises(KeyboardInterrupt):
                step(x)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
        assert np.asarray(before.arg.memory).view(np.float32)[0] == 1
        # Without jit the line has been written, so it is still owed. A jitted call never happened.
        assert state.item() == (1 if decorate is jit else 2)


def _interrupted_at_the_nth_call(count, action):
    """Whether it was. Python delivers signals as functions are entered."""

    def profile(frame, event, _):
        nonlocal count
        is_ours = event == "call" and "uopc" in frame.f_code.co_filename
        if is_ours and frame.f_code.co_name not in ("__del__", "_forget", "<lambda>"):
            count -= 1
            if count < 0:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_anywhere_leaves_the_settings_as_they_were():
    w = Tensor([1.0], requires_grad=True)

    def action():
        with Context(TRAINING=1), no_grad():
            w.clamp(0)

    count = 0
    while _interrupted_at_the_nth_call(count, action):
        assert (w * 2).requires_grad, count
        assert not Tensor.training, count
        count += 1
    assert count > 30


def test_one_scope_serves_nested_blocks_and_threads(pool):
    scope = Context(TRAINING=1)
    assert isinstance(scope, Scoped)

    def work(_):
        with scope:
            with scope:
                pass
            inside = Tensor.training
        return inside, Tensor.training

    assert set(pool.map(work, range(200))) == {(True, False)}


def test_a_custom_rule_may_wait_for_a_thread_that_computes(pool):
    def rule(grad, result, x):
        return grad * pool.submit(lambda: (Tensor([2.0]) + 1).item()).result(timeout=30)

    x = Tensor([1.0], requires_grad=True)
    custom_gradient(rule)(lambda x: x * 1)(x).sum().backward()
    assert x.grad.tolist() == [3.0]


def test_a_gradient_that_arrives_during_a_trace_is_kept(pool):
    w = Tensor([1.0], requires_grad=True)

    @jit
    def step():
        w.sum().backward()
        pool.submit(lambda: (w * 100).sum().backward()).result()

    step()
    assert w.grad.tolist() == [101]
