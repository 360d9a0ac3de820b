"""Jitted functions that write or close over tensors, and their threads and memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.jitting import Scaler, agree, floats, halve, network, ramp, unchanged_by_jit
from uopc import Context, GlobalCounters, Tensor, dtypes, jit, nn


@unchanged_by_jit(traces=1)
def test_writes_to_arguments_and_their_views(decorate):
    @decorate
    def bump(x):
        before = x.sum()
        x[1:] += 1
        return before

    data = ramp(3, 3)
    for x in (ramp(3), data[0], data[:, 2], data[1, ::-1], data[0]):
        yield from (bump(x), x, data)


@unchanged_by_jit(plainly="share their elements")
def test_aliased_arguments(decorate):
    @decorate
    def bump(a, b):
        a += 1
        return b * 2

    x, y = ramp(4), ramp(3)
    for a, b in [(x[:3], y), (y, y), (x[:3], x[1:]), (y, x[1:]), (y, y.detach())] * 2:
        yield from (bump(a, b), x, y)


@unchanged_by_jit(traces=4)
def test_one_tensor_in_two_places_has_a_plan_of_its_own(decorate):
    state, x, y = ramp(3), ramp(3), ramp(3)

    @decorate
    def step(a, b):
        a += state
        return a is b, a * b + state

    for a, b in [(x, x), (x, y), (y, y), (state, x), (state, state)] * 2:
        yield from (*step(a, b), x, y, state)


@unchanged_by_jit(traces=1)
def test_garbage_cycles_are_not_taken_for_state(decorate):
    @decorate
    def double(x):
        cycle = [x * 2]
        cycle.append(cycle)
        return cycle[0]

    for i in range(3):
        yield double(ramp(3) + i)
        gc.collect()


@unchanged_by_jit(traces=1)
def test_aliases_that_are_only_read_replay(decorate):
    add, x = decorate(lambda a, b: a + b), ramp(4)
    yield from (add(x[:3], x[:3]), add(x[:3], x[1:]), add(x[1:], ramp(3)))


@unchanged_by_jit()
def test_an_argument_that_aliases_captured_state(decorate):
    state = ramp(3)

    @decorate
    def step(x):
        state.assign(state * 2)
        return x + state

    for x in (state, ramp(3), state.flip(0), state, ramp(3)):
        yield from (step(x), state)


@unchanged_by_jit(traces=1)
def test_captured_views(decorate):
    state = ramp(3, 3)
    row, column = state[0], state.detach()[:, 0]

    @decorate
    def step(x):
        row.assign(row + x)
        return column * 2

    for i in range(3):
        yield from (step(ramp(3)), state)
        state[1] = i


@unchanged_by_jit(traces=1)
def test_lazy_readers_keep_what_a_replay_overwrites(decorate):
    state = ramp(3)
    step, readers = decorate(lambda: state.assign(state + 1)), []
    for i in range(4):
        readers += [state * 10, state[1:].clone()]
        yield step() is state
        if i == 2:
            state[0] = 7  # Still pending at the next call.
    yield from readers


@unchanged_by_jit(traces=1)
def test_a_swap(decorate):
    a, b = ramp(3), ramp(3) * 5

    @decorate
    def swap():
        kept = a.clone()
        a.assign(b)
        b.assign(kept)

    for _ in range(3):
        yield from (swap(), a, b)


@pytest.mark.parametrize("keeps_history", [False, True])
def test_rebinding(keeps_history):
    def program(decorate):
        cell, history = SimpleNamespace(h=ramp(3)), []

        @decorate
        def step(x):
            cell.h = (cell.h + x).tanh() * Tensor.rand(3)
            return cell.h * 2

        for i in range(5):
            history += [cell.h] * keeps_history
            yield step(ramp(3) * i)
        yield from (cell.h, *history)

    agree(program)


@unchanged_by_jit(traces=2)
def test_a_captured_tensor_that_is_replaced(decorate):
    layer = SimpleNamespace(weight=ramp(3))
    scale = decorate(lambda x: x * layer.weight)
    for i in range(4):
        yield scale(ramp(3))
        if i == 1:
            layer.weight = ramp(3) + 1


@unchanged_by_jit(plainly="changes .total")
def test_state_made_on_the_first_call_and_after_each_reset(decorate):
    model = SimpleNamespace(total=None)

    @decorate
    def step(x):
        if model.total is None:
            model.total = Tensor.zeros(3).contiguous().realize()
        model.total += x
        return model.total * 2

    for calls in (4, 1, 1, 1, 3):
        model.total = None
        for i in range(calls):
            yield from (step(ramp(3) + i), model.total.clone())


@unchanged_by_jit(traces=2)
def test_a_view_made_on_the_first_call(decorate):
    state, made = ramp(4), []

    @decorate
    def step():
        if not made:
            made.append(state[:2])
        made[0] += 1

    for _ in range(4):
        yield from (step(), state)


@unchanged_by_jit(traces=2)
def test_a_function_that_stores_a_result_still_replays(decorate):
    debug = SimpleNamespace()

    @decorate
    def step(x):
        debug.hidden = x * 2
        return debug.hidden + 1

    yield from [step(ramp(3) * i) for i in range(5)]


@unchanged_by_jit(traces=2)
def test_batch_norm_and_dropout_in_both_modes(decorate):
    norm = nn.BatchNorm(3)
    forward = decorate(lambda x: norm(x).dropout(0.5))
    for i, training in enumerate([1, 1, 0, 1, 0, 0]):
        with Context(TRAINING=training):
            yield from (forward(ramp(4, 3) * (i + 1)), norm.running_mean, norm.running_var)
        yield Tensor.rand(2)


@unchanged_by_jit(traces=1)
def test_a_new_seed_between_calls(decorate):
    draw = decorate(lambda: Tensor.randn(4))
    for seed in (1, 2, 1):
        Tensor.manual_seed(seed)
        yield from (draw(), draw())


def test_threads_share_a_function():
    count = Tensor([0], dtype=dtypes.int64)

    @jit
    def step(x):
        count.assign(count + 1)
        return x * 2

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: step(floats([i])).item(), range(200)))
    assert results == [2 * i for i in range(200)]
    assert count.item() == 200


def test_other_threads_compute_during_a_trace():
    seen = []

    @jit
    def step(x):
        other = threading.Thread(target=lambda: seen.append((floats([1]) + 1).item()), daemon=True)
        other.start()
        other.join(60)
        return x * len(seen)

    assert step(floats([3])).item() == 3
    assert seen == [2]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def stays_flat(step):
    used = []
    for i in range(24):
        step(i)
        used.append(GlobalCounters.mem_used)
    return max(used[16:]) <= max(used[:8])


@pytest.mark.usefixtures("no_collector")
def test_memory_stays_flat():
    model, params = network()
    adam, cell = nn.optim.Adam(params), SimpleNamespace(h=ramp(3))
    forward, advance = jit(lambda x: x.sequential(model)), jit(lambda h, by: (h * by).tanh())
    inside = jit(lambda x: (adam.zero_grad(), forward(x).sum().backward(), adam.step()))
    outside = lambda x: (adam.zero_grad(), forward(x).sum().backward(), adam.step())  # noqa: E731
    total, weight = ramp(3), ramp(3)
    add = jit(lambda x: total.assign(total + x * weight))
    assert stays_flat(lambda _: inside(ramp(2, 3)))
    assert stays_flat(lambda _: outside(ramp(2, 3)))
    assert stays_flat(lambda i: setattr(cell, "h", advance(cell.h, 0.5 + i)))
    assert stays_flat(lambda _: add(ramp(3)))


@pytest.mark.usefixtures("no_collector")
def test_plans_keep_no_tensor_alive():
    before = GlobalCounters.mem_used
    scaler = Scaler(2)
    del scaler.own  # A bound method in its own instance is a cycle, with or without jit.
    for _ in range(2):
        halve(scaler(ramp(1000)))
    del scaler
    assert GlobalCounters.mem_used == before


@unchanged_by_jit()
def test_a_change_to_one_of_many_captured_tensors_is_seen(decorate):
    weights, total = [ramp(3) * n for n in range(6)], ramp(3)

    @decorate
    def step(x):
        total.assign(total + x)
        return sum(weights[1:], weights[0]) * total

    changes = [
        lambda: weights[1].assign(ramp(3) + 5),
        lambda: weights[2][1:].assign(ramp(2)).realize(),
        lambda: weights[3].replace(ramp(3).half()),
        lambda: setattr(weights[4], "requires_grad", True),
        lambda: step(total),
        lambda: total + 1,  # It holds the version that the next call overwrites.
    ]
    for change in changes:
        for _ in range(4):
            yield step(ramp(3))
        changed, result = change(), step(ramp(3))
        yield from (changed, result, result.requires_grad)
