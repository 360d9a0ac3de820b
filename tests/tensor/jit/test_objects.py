"""What a jitted function reads from Python objects, and what it rebinds in them."""

import argparse
import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import enum
import functools
import gc
import random
import types
import warnings
import weakref

import numpy as np
import pytest

from tests.support.jitting import Counted, agree, floats, ramp, unchanged_by_jit
from uopc import Context, Tensor, Variable, jit, nn


class Plain:
    gain = 1.0


class Slotted:
    __slots__ = ("gain", "h")


class Computed:
    @property
    def gain(self):
        return self._gain * 1

    @gain.setter
    def gain(self, gain):
        self._gain = gain


class Forwarding:
    def __init__(self):
        vars(self)["values"] = {}

    def __getattr__(self, name):
        return self.values[name]

    def __setattr__(self, name, value):
        self.values[name] = value


class WithAttributes(dict):
    pass


HOLDERS = [
    Plain, Slotted, Computed, Forwarding, WithAttributes, argparse.Namespace, types.SimpleNamespace,
    lambda: type("Config", (), {}), lambda: types.ModuleType("config"), lambda: floats([0]),
]  # fmt: skip


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.mark.parametrize("make", HOLDERS)
@pytest.mark.parametrize("wrap", [float, lambda gain: floats([gain])], ids=["number", "tensor"])
def test_an_attribute_of_an_argument(make, wrap):
    def program(decorate):
        scale, holder = decorate(lambda x, holder: x * holder.gain), make()
        for gain in 2, 3, 4, 2, 5:
            holder.gain = wrap(gain)
            yield scale(floats([1]), holder)
            yield scale(floats([2]), holder)

    agree(program)


@pytest.mark.parametrize(
    "make", [collections.UserDict, collections.ChainMap, lambda: collections.UserList([0]),
             lambda: collections.deque([0]), lambda: np.zeros(1, np.float32)],
)  # fmt: skip
def test_an_item_of_an_argument(make):
    def program(decorate):
        items, holder = make(), Plain()
        holder.inner = [{"items": items}]
        direct = decorate(lambda x, items: x + items[0])
        nested = decorate(lambda x, holder: x + holder.inner[0]["items"][0])
        for step in range(4):
            items[0] = step if isinstance(items, np.ndarray) else floats([step])
            yield direct(floats([1]), items)
            yield nested(floats([1]), holder)

    agree(program)


def _in_a_worker(read):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()


def _with(holder, inner):
    holder.inner = inner
    return holder


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda inner: {inner}, lambda held: next(iter(held)).gain),
        (lambda inner: frozenset([inner]), lambda held: next(iter(held)).gain),
        (lambda inner: {inner: 0}, lambda held: next(iter(held)).gain),
        (lambda inner: np.array([inner]), lambda held: held[0].gain),
        (weakref.ref, lambda held: held().gain),
        (lambda inner: vars(inner).get, lambda held: held("gain")),
        (lambda inner: _with(lambda: None, inner), lambda held: held.inner.gain),
        (lambda inner: jit(functools.partial(getattr, inner)), lambda held: held("gain")),
        (lambda inner: inner, lambda held: copy.deepcopy(held).gain),
        (lambda inner: _with(enum.Enum("Kind", "a").a, inner), lambda held: held.inner.gain),
        (lambda inner: _with(type("Rate", (float,), {})(), inner), lambda held: held.inner.gain),
        (lambda inner: inner, lambda held: _in_a_worker(lambda: held.gain)),
    ],
)
def test_state_that_is_reached_indirectly(hold, read):
    def program(decorate):
        inner, outer = Plain(), Plain()
        inner.gain = 1
        outer.held = hold(inner)
        direct = decorate(lambda x, held: x * read(held))
        nested = decorate(lambda x, outer: x * read(outer.held))
        for inner.gain in 2, 3, 2:
            yield direct(floats([1]), outer.held)
            yield nested(floats([1]), outer)

    agree(program)


@pytest.mark.parametrize("decorate_class", [lambda kind: kind, dataclasses.dataclass])
@pytest.mark.parametrize(
    "read", [lambda o: type(o)._gain, lambda o: o.__class__._gain, lambda o: o.of_the_class()]
)
def test_the_state_of_an_arguments_class(decorate_class, read):
    def program(decorate):
        class Base:
            @classmethod
            def of_the_class(cls):
                return cls._gain

        holder = decorate_class(type("Derived", (Base,), {}))()
        scale = decorate(lambda x, holder: x * read(holder))
        for Base._gain in 2, 3, 2:
            yield scale(floats([1]), holder)

    agree(program, traces=2)


@unchanged_by_jit(traces=3)
def test_a_class_attribute_that_is_missing_or_shadowed(decorate):
    class Base:
        gain = 1

    class Derived(Base):
        gain = 0

        def scale(self, x, config):
            return x * super().gain + getattr(config, "shift", 0)

    model, config, scale = Derived(), type("Config", (), {}), decorate(Derived.scale)
    for owner, name in (Derived, "unused"), (Base, "gain"), (config, "shift"):
        setattr(owner, name, 5)
        yield scale(model, floats([1]), config)


def test_a_write_that_changed_nothing_at_first_is_not_dropped():
    def program(decorate):
        state, reset = Plain(), decorate(lambda x, state: setattr(state, "cache", None) or x * 2)
        for state.cache in None, None, 7, None:
            yield reset(floats([1]), state)
            yield state.cache is None

    agree(program)


@pytest.mark.parametrize("inner", [Context(TRAINING=1), jit])
def test_a_decorated_method_replays(inner):
    traced = []

    class Model:
        @jit
        @inner
        def __call__(self, x):
            traced.append(1)
            return x * float(self.arrays.sum([1, 1]))

    model = Model()
    model.arrays = np
    assert [model(floats([n])).item() for n in range(3)] == [0, 2, 4]
    assert len(traced) == 1


def test_numpy_scalars_with_the_same_bits_are_told_apart():
    scale = jit(lambda x, time: x * float(time / np.timedelta64(1, "s")))
    assert [scale(floats([1]), np.timedelta64(1, unit)).item() for unit in "sm"] == [1, 60]


def test_state_that_keeps_changing_runs_plainly_until_it_settles():
    traced, holder = [], Plain()

    @jit
    def scale(x, holder):
        traced.append(1)
        return x * holder.gain

    def results(gains):
        return [scale(floats([1]), holder).item() for holder.gain in gains]

    with pytest.warns(UserWarning, match="different on every call"):
        assert results(range(12)) == list(range(12))
    assert results([50] * 30) == [50] * 30
    assert len(traced) == 16


@unchanged_by_jit(traces=2)
def test_a_new_tensor_in_the_same_place_replays(decorate):
    batch, read = collections.UserDict(), decorate(lambda batch: batch["x"] * 2)
    for step in range(6):
        batch["x"] = floats([step])
        yield read(batch)


def test_self_is_guarded_by_what_was_read():
    traced = []

    class Model:
        def __init__(self):
            self.layers, self.training, self.epoch = [nn.Linear(2, 2)], False, 0

        def activate(self, x):
            return x.relu()

        def plain(self, x):
            return self.activate(x.sequential(self.layers)) * (3 if self.training else 1)

        @jit
        def __call__(self, x):
            traced.append(1)
            return self.plain(x)

    model, x = Model(), ramp(3, 2)
    changes = [
        lambda: setattr(model, "training", True),
        lambda: model.layers.append(nn.Linear(2, 2, bias=False)),
        lambda: setattr(model.layers[1], "bias", floats([5, 6])),
        lambda: setattr(model, "activate", Tensor.tanh),
    ]
    model(x)
    for count, change in enumerate(changes, 2):
        change()
        for model.epoch in range(3):
            np.testing.assert_allclose(model(x).numpy(), model.plain(x).numpy(), 1e-5)
        assert len(traced) == count
    assert "__getattribute__" not in vars(Model)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.__call__, functools.partial])
def test_a_jitted_object_is_guarded(wrap):
    class Scale:
        def __call__(self, x):
            return x * self.gain

    scale = Scale()
    jitted = jit(wrap(scale))
    for scale.gain in 1.0, 2.0:
        assert jitted(floats([1])).item() == scale.gain


@unchanged_by_jit(traces=3)
def test_a_replaced_weight_of_a_closed_over_model(decorate):
    model, kept = nn.Linear(2, 2, bias=False), []
    forward = decorate(lambda x: model(x))
    for step in range(5):
        kept.append(model.weight)
        yield forward(ramp(1, 2))
        model.weight = ramp(2, 2) * step
    model.bias = floats([1, 2])
    yield forward(ramp(1, 2))


@unchanged_by_jit(traces=2)
def test_a_stored_result_is_renewed_by_each_replay(decorate):
    model, seen = Plain(), []

    @decorate
    def forward(x):
        model.features = x * 2
        return model.features + 1

    for step in range(5):
        yield forward(floats([step]))
        seen.append(model.features)
    yield from seen


@pytest.mark.parametrize("make", [Plain, Slotted, types.SimpleNamespace])
def test_rebound_state_replays_with_its_gradient(make):
    def program(decorate):
        state, w = make(), floats([0.5], requires_grad=True)

        @decorate
        def advance(state, x):
            h, c = state.h
            state.h = (h * w + x, c + h)

        state.h = floats([1], requires_grad=True), floats([0], requires_grad=True)
        for step in range(5):
            advance(state, floats([step]))
        state.h[1].sum().backward()
        yield from (*state.h, w.grad)

    agree(program, traces=2)


@unchanged_by_jit(traces=2)
def test_buffers_that_swap(decorate):
    now, before = Tensor([1]), Tensor([0])

    @decorate
    def advance():
        nonlocal now, before
        before += now
        now, before = before, now

    for _ in range(6):
        advance()
        yield from (now, before)


def _counts(x, state):
    state.gain += 1
    return x * state.gain


def _logs(x, state):
    state.log.append(x * 2)
    return x + len(state.log)


def _fills(x, state):
    state.array += 1
    return x * float(state.array[0])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (_counts, r"changes \.gain"),
        (_logs, r"changes the list \.log"),
        (_fills, "changes an array"),
        (lambda x, state: x * next(state.numbers), "range_iterator"),
        (lambda x, state: x * state.random.random(), "Random"),
    ],
)
def test_what_cannot_be_replayed_runs_plainly_and_says_why_once(function, reason):
    def program(decorate):
        state, run = Plain(), decorate(function)
        state.log, state.array = [], np.zeros(1)
        state.numbers, state.random = iter(range(9)), random.Random(0)
        yield from (run(floats([step]), state) for step in range(6))
        yield from (*state.log, state.gain)

    with pytest.warns(UserWarning, match=reason) as caught:
        agree(program)
    assert [warning.filename for warning in caught] == [__file__]


def test_state_advances_once_when_a_trace_turns_out_to_need_a_plain_run():
    def program(decorate):
        state, x = Plain(), floats([1, 2])
        state.h = floats([0])

        @decorate
        def step(state, a, b):
            state.h = state.h + 1
            a += b

        for _ in range(3):
            step(state, x[:1], x[1:])
            yield from (state.h, x)

    with pytest.warns(UserWarning, match="share their elements"):
        agree(program)


def test_guards_keep_nothing_alive():
    holder, forward = Plain(), jit(lambda x, holder: holder.layer(x))
    holder.layer = nn.Linear(2, 2)
    forward(ramp(1, 2), holder)
    weight = weakref.ref(holder.layer.weight)
    del holder.layer
    gc.collect()
    assert weight() is None


def _bump(copy_or_view):
    def bump(x):
        y = copy_or_view(x)
        y += 1
        return y

    return bump


@pytest.mark.parametrize(
    "function",
    [
        _bump(Tensor.contiguous),
        _bump(Tensor.flatten),
        _bump(lambda x: x.T.contiguous()),
        Tensor.flatten,
    ],
)
def test_the_strides_of_an_argument_decide_between_a_view_and_a_copy(function):
    def program(decorate):
        run = decorate(function)
        for view in [lambda x: x, lambda x: x.T, lambda x: x[::-1]] * 2:
            run(view(base := ramp(2, 2))).assign(7)
            yield base

    agree(program, traces=3)


@pytest.mark.parametrize("copy_or_view", [Tensor.contiguous, Tensor.flatten])
@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
def test_a_variable_decides_between_a_view_and_a_copy_by_its_value(copy_or_view, decorate):
    bump = decorate(lambda x, n: _bump(copy_or_view)(x[:, :n]) * 1)
    for n in 2, 4, 1, 3:
        got, expected = ramp(3, 4), ramp(3, 4)
        with contextlib.ExitStack() as stack:
            if decorate is jit and n == 4:
                stack.enter_context(pytest.warns(UserWarning, match="at these sizes"))
            result = bump(got, Variable("n", 1, 4).bind(n))
        assert result.tolist() == _bump(copy_or_view)(expected[:, :n]).tolist()
        assert got.tolist() == expected.tolist()


def test_a_closed_over_counter_costs_no_trace():
    counted, calls = Counted(), Plain()

    @counted
    def step(x):
        calls.gain += 1
        return x + 1

    assert [step(floats([n])).item() for n in range(4)] == [1, 2, 3, 4]
    assert counted.traces == 1
