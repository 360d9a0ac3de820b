"""`jit` changes only the speed: most tests run one program with and without it."""

import copy
import dataclasses
import gc
import inspect
import pickle
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from uopc import Context, GlobalCounters, Tensor, Variable, dtypes, jit, nn, no_grad
from uopc.errors import GradientError, JitError


def floats(values, **options):
    return Tensor(np.array(values, np.float32), **options)


def ramp(*shape, **options):
    return floats(np.sin(np.arange(np.prod(shape)) + 1.0).reshape(shape), **options)


class Counted:
    """A `jit` that counts how often the Python runs."""

    def __init__(self):
        self.traces = 0

    def __call__(self, function):
        def counted(*args, **kwargs):
            self.traces += 1
            return function(*args, **kwargs)

        return jit(counted)


def agree(program, traces=None):
    """`program(decorator)` yields the same values with `jit` as without."""

    def values(decorator):
        Tensor.manual_seed(1)
        return [x.detach().numpy() if isinstance(x, Tensor) else x for x in program(decorator)]

    counted = Counted()
    expected, actual = values(lambda function: function), values(counted)
    assert len(expected) == len(actual) > 0
    for place, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(wanted, np.ndarray):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=f"value {place}")
        else:
            assert got == wanted, f"value {place}"
    assert traces is None or counted.traces == traces


def unchanged_by_jit(traces=None):
    """Makes a test of a program."""

    def decorate(program):
        def test():
            agree(program, traces)

        return test

    return decorate


# Arguments and results.

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    data: Tensor
    scale: int


@unchanged_by_jit(traces=1)
def test_nested_containers(decorate):
    @decorate
    def mix(tree, *, batch):
        pair = tree["pair"]
        total = pair.left + pair.right[0] * batch.data * batch.scale
        return {"sum": [total, None], "pair": Pair(pair.left * 2, 7), "batch": Batch(-total, 1)}

    for i in range(3):
        out = mix({"pair": Pair(ramp(3) + i, [ramp(3) * i])}, batch=Batch(ramp(3) - i, 2))
        yield from (*out["sum"], *out["pair"], out["batch"].data, type(out["pair"]))


@unchanged_by_jit(traces=4)
def test_keyword_arguments(decorate):
    subtract = decorate(lambda a, b=None, scale=1: (a - (0 if b is None else b)) * scale)
    x, y = ramp(3), ramp(3) * 3
    for _ in range(2):
        yield from (subtract(a=x, b=y), subtract(b=x, a=y), subtract(x), subtract(x, y, scale=3))


@unchanged_by_jit(traces=5)
def test_equal_numbers_of_other_types_or_signs_differ(decorate):
    divide = decorate(lambda x, by: (x * by, 1 / (x * by)))
    for by in (1, 1.0, True, 0.0, -0.0) * 2:
        product, inverse = divide(Tensor([1, 2]), by)
        yield from (product.dtype, inverse)


@unchanged_by_jit(traces=3)
def test_changing_shapes_and_types(decorate):
    total = decorate(lambda x: x.sum(0))
    for rows, dtype in [(4, "float32"), (3, "float32"), (4, "float64")] * 2:
        yield total(ramp(rows, 2).cast(dtype))


@unchanged_by_jit(traces=2)
def test_arrays_are_compared_by_value(decorate):
    shift, amounts = decorate(lambda x, by: x + by), np.ones(3, np.float32)
    for value in (1, 2, 1):
        amounts[:] = value
        yield shift(ramp(3), amounts)


@unchanged_by_jit(traces=1)
def test_any_view_is_an_argument(decorate):
    data, double = ramp(4, 4), decorate(lambda x: x * 2)
    for view in (data[0], data[3], data[:, 1], data[2, ::-1], data[0, :1].expand(4), data[1] + 1):
        yield double(view)


@unchanged_by_jit(traces=1)
def test_results_belong_to_the_caller(decorate):
    both = decorate(lambda x: (x + 1, x + 1, x.clone(), Tensor.zeros(3), floats([1, 2, 3])))
    x = ramp(3)
    results = [result for _ in range(3) for result in both(x)]
    for number, result in enumerate(results):
        result += number
        result.realize()
    yield from (x, *results, *both(x))


@unchanged_by_jit(traces=1)
def test_results_alias_as_they_would_without_jit(decorate):
    @decorate
    def parts(x):
        y = x * 2
        return x, x[1:], y, y, y[:2], y.detach()

    for _ in range(2):
        same, tail, y, again, head, cut = parts(x := ramp(3))
        tail += 1
        head -= 5
        yield from (same is x, again is y, x, y, cut, cut.requires_grad)


@unchanged_by_jit(traces=1)
def test_a_view_of_a_view_argument_passes_writes_to_the_record(decorate):
    weight = ramp(2, 2, requires_grad=True)
    hidden = weight * weight
    decorate(lambda x: x.T)(hidden.T)[0] = 0
    yield from (hidden, hidden.sum().gradient(weight)[0])


@unchanged_by_jit()
def test_tensors_inside_other_objects_are_not_stale(decorate):
    boxed = decorate(lambda x: SimpleNamespace(value=x * 2))
    yield from [boxed(ramp(3) + i).value for i in range(4)]


@unchanged_by_jit()
def test_a_change_to_a_container_reaches_the_caller(decorate):
    @decorate
    def advance(state, history):
        state["h"] = state["h"] * 2
        history.append(history[-1] + 1)

    state = {"h": ramp(3)}
    for _ in range(3):
        advance(state, history=(history := [ramp(2)]))
        yield from (state["h"], *history)


@dataclasses.dataclass
class Model:
    size: int

    def __post_init__(self):
        self.weight = Tensor.rand(self.size)

    @jit
    def __call__(self, x):
        return x * self.weight


@unchanged_by_jit(traces=1)
def test_a_dataclass_with_tensors_outside_its_fields(decorate):
    apply, models = decorate(lambda model, x: model(x)), [Model(3), Model(3)]
    yield from [apply(model, ramp(3)) for model in models * 2]


@unchanged_by_jit(traces=1)
def test_a_result_is_the_next_argument(decorate):
    advance, x = decorate(lambda x: x.flip(0) + floats([1, 0, 0])), ramp(3)
    for _ in range(4):
        yield (x := advance(x))


@unchanged_by_jit(traces=3)
def test_nested_calls(decorate):
    count = floats([0])

    @decorate
    def inner(x):
        count.assign(count + 1)
        return x * count

    outer = decorate(lambda x: inner(x) + 1)
    for _ in range(3):
        yield from (outer(ramp(2)), inner(ramp(2)))


class Scaler:
    def __init__(self, factor):
        self.factor, self.traces = floats([factor]), 0
        self.own = jit(self.plain)

    def plain(self, x):
        return x * self.factor

    @jit
    def __call__(self, x):
        self.traces += 1
        return x * self.factor

    up = jit(lambda self, x: x + self.factor)
    down = jit(lambda self, x: x - self.factor)


@jit
def halve(x):
    return x / 2


def test_each_instance_and_method_has_its_own_plans():
    two, three, x = Scaler(2), Scaler(3), floats([1])
    for _ in range(3):
        assert [f(x).item() for f in (two, three, two.up, two.down)] == [2, 3, 3, -1]
    assert (two.traces, three.traces) == (1, 1)
    assert list(nn.state.get_state_dict(two)) == ["factor"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_use_their_own_tensors(clone):
    original, x = Scaler(2), floats([1])
    assert original(x).item() == original.own(x).item() == 2 * halve(x).item() + 1
    twin = clone(original)
    twin.factor.assign(5)
    assert [f(x).item() for f in (twin, twin.own, original, original.own)] == [5, 5, 2, 2]
    assert clone(halve) is halve


def test_a_shallow_copy_has_its_own_plans():
    original, x = Scaler(2), floats([1])
    original(x)
    twin = copy.copy(original)
    twin.factor, twin.traces = floats([5]), 0
    assert [f(x).item() for f in (twin, original) * 2] == [5, 2, 5, 2]
    assert (original.traces, twin.traces) == (1, 1)


def test_reset_traces_again():
    double = (counted := Counted())(lambda x: x * 2)
    double(ramp(2))
    double.reset()
    double(ramp(2))
    assert counted.traces == 2


def test_a_changing_float_compiles_nothing():
    scale, x = jit(lambda x, by: (x * by).exp()), floats([1])
    scale(x, 0.3)
    GlobalCounters.reset()
    for by in np.linspace(0.1, 0.9, 80).tolist():
        assert scale(x, by).item() == pytest.approx(np.exp(by))
    assert GlobalCounters.compile_count == 0


# State.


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


@unchanged_by_jit()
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


@unchanged_by_jit()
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


# Gradients.


def network():
    model = [nn.Linear(3, 4), Tensor.tanh, nn.Linear(4, 2)]
    return model, nn.state.get_parameters(model)


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_training_step_and_its_gradients(clears_first):
    def program(decorate):
        model, params = network()
        adam, data, labels = nn.optim.Adam(params, lr=0.1), ramp(8, 3), Tensor([0, 1] * 4)

        @decorate
        def step(x, y):
            if clears_first:
                adam.zero_grad()
            loss = x.sequential(model).cross_entropy(y).backward()
            adam.step()
            if not clears_first:
                adam.zero_grad()
            return loss

        kept = []
        for i in range(4):
            kept += [step(data[i : i + 4], labels[i : i + 4]), params[0].grad]
            adam.lr = 0.1 / (i + 1)
        yield from (*kept, *params)

    agree(program, traces=1)


@unchanged_by_jit(traces=2)
def test_accumulating_with_the_optimiser_outside(decorate):
    model, params = network()
    sgd = nn.optim.SGD(params, lr=0.1)
    accumulate = decorate(lambda x: x.sequential(model).square().sum().backward())
    for _ in range(3):
        for i in range(3):
            yield from (accumulate(ramp(2, 3) * i), params[0].grad)
        sgd.step()
        sgd.zero_grad()
    yield from params


@unchanged_by_jit(traces=1)
def test_the_optimiser_inside_and_backward_outside(decorate):
    model, params = network()
    sgd = nn.optim.SGD(params, lr=0.1, momentum=0.9)
    update = decorate(sgd.step)
    for i in range(3):
        sgd.zero_grad()
        loss = (ramp(2, 3) * i).sequential(model).square().sum().backward()
        yield from (update(), loss, params[0])


@unchanged_by_jit(traces=1)
def test_descent_by_hand_on_unmarked_weights(decorate):
    weight, data = ramp(3), ramp(4, 3)

    @decorate
    def step(x):
        weight.grad = None
        (x * weight).square().sum().backward()
        weight.assign(weight.detach() - 0.1 * weight.grad).realize()

    for i in range(4):
        yield from (step(data[i]), weight.grad, weight)


@unchanged_by_jit(traces=1)
def test_the_gradient_of_an_argument(decorate):
    weight = ramp(3, requires_grad=True)

    @decorate
    def saliency(marked, unmarked):
        weight.grad, marked.requires_grad = None, True
        (marked * unmarked * weight).square().sum().backward()
        return unmarked.grad

    for i in range(3):
        x = floats([i, 1, 2])
        yield from (saliency(x, ramp(3)), x.grad, x.requires_grad, weight.grad)


def test_the_gradient_of_unmarked_data_is_refused_rather_than_wrong():
    weight, x = ramp(3, requires_grad=True), ramp(3)
    jit(lambda x: (x * weight).sum().backward())(x)
    with pytest.raises(GradientError, match="requires_grad=True"):
        x.grad.numpy()
    with pytest.raises(GradientError, match="requires_grad=True"):
        jit(lambda x: x * x)(x).sum().gradient(x)


@unchanged_by_jit(traces=2)
def test_gradients_through_a_call(decorate):
    model, params = network()
    nn.optim.SGD(params)
    forward = decorate(lambda x: x.sequential(model).dropout(0.3))
    x = ramp(3, 3, requires_grad=True)
    for argument in (lambda: x, lambda: x.T, lambda: x * x, lambda: x.flip(0), lambda: x):
        with Context(TRAINING=1):
            loss = (forward(argument()) * forward(argument())).sum()
        loss.backward()
        yield from (x.grad, *[param.grad for param in params])


@unchanged_by_jit(traces=2)
def test_higher_gradients_through_calls(decorate):
    weight = ramp(3, requires_grad=True)
    forward = decorate(lambda x: ((x * weight).sin() * Tensor.rand(3), (x * x).sum()))
    for i in range(2):
        x = floats([i, 1, 2], requires_grad=True)
        hidden, size = forward(x)
        total = forward(hidden)[0].sum() * size
        for _ in range(3):
            by_x, by_weight = total.gradient(x, weight)
            total = (by_x * by_weight).sum()
            yield from (by_x, by_weight)


@unchanged_by_jit(traces=1)
def test_a_gradient_uses_the_values_that_the_call_read(decorate):
    weight, scale = ramp(3, requires_grad=True), ramp(3, requires_grad=False)

    @decorate
    def forward():
        result = weight * weight * scale
        scale.assign(scale + 1)
        return result

    first, second = forward(), forward()
    with no_grad():
        weight.assign(weight * 3).realize()
    (first + 2 * second).sum().backward()
    yield weight.grad


@unchanged_by_jit()
def test_backward_inside_flows_into_earlier_work(decorate):
    weight = ramp(3, requires_grad=True)
    finish = decorate(lambda hidden: hidden.square().sum().backward())
    for make in (lambda: weight * 2, lambda: weight, lambda: weight.flip(0), lambda: weight * 3):
        yield from (finish(make()), weight.grad)


@unchanged_by_jit()
def test_gradient_inside_sees_how_the_arguments_are_related(decorate):
    weight = ramp(3, requires_grad=True)
    slope = decorate(lambda x: (x * weight).sum().gradient(weight)[0])
    for x in (ramp(3, requires_grad=True), weight, weight * 2, ramp(3)) * 2:
        yield slope(x)


@unchanged_by_jit()
def test_writes_inside_are_recorded(decorate):
    weight = ramp(3, requires_grad=True)

    @decorate
    def fill(hidden, store):
        hidden[0] = 0
        store[1:] = (hidden * weight)[1:]
        return hidden * 2

    for _ in range(2):
        hidden, store = weight * weight, Tensor.zeros(3)
        (fill(hidden, store) + hidden + store).sum().backward()
        yield weight.grad


@unchanged_by_jit(traces=2)
def test_a_parameter_made_on_the_first_call_gets_its_gradient(decorate):
    made = []

    @decorate
    def forward(x):
        if not made:
            made.append(Tensor.rand(3, requires_grad=True))
        return x * made[0] * made[0]

    for i in range(3):
        forward(ramp(3) + i).sum().backward()
        yield made[0].grad


@unchanged_by_jit(traces=2)
def test_a_parameter_that_is_a_view(decorate):
    weight = ramp(4).reshape(2, 2)
    sgd = nn.optim.SGD([weight], lr=0.1)
    forward, update = decorate(lambda x: (x @ weight).square().sum()), decorate(sgd.step)
    for _ in range(3):
        sgd.zero_grad()
        forward(ramp(2)).backward()
        yield from (weight.grad, update(), weight)


@unchanged_by_jit(traces=3)
def test_no_grad_and_freezing(decorate):
    weight = ramp(3, requires_grad=True)
    forward, x = decorate(lambda x: x * weight), ramp(3)
    for wanted in (True, False, True):
        weight.requires_grad = wanted
        yield bool(forward(x).requires_grad)
    with no_grad():
        yield bool(forward(x).requires_grad)


def test_a_freed_record_stays_freed():
    weight = ramp(3, requires_grad=True)
    loss = jit(lambda: weight.square().sum().backward())()
    with pytest.raises(GradientError, match="freed"):
        (loss + weight.sum()).backward()


# Errors.


def test_an_exception_leaves_nothing_behind():
    state, failing = floats([0]), [True]

    @jit
    def step(x):
        state.assign(state + x[Tensor([5 * failing[0]])])
        if failing[0]:
            raise KeyError("oops")

    with pytest.raises(KeyError, match="oops") as caught:
        step(floats([1]))
    assert (floats([1]) + state).item() == 1
    del caught
    failing[0] = False
    step(floats([1]))
    step(floats([2]))
    assert state.item() == 3


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, bool, float, lambda x: x[x > 0]])
def test_reading_a_value_names_the_line(read):
    with pytest.raises(JitError, match=r"test_jit\.py:\d+"):
        jit(lambda x: read(x + 1))(floats([1]))


def test_a_bad_index_in_a_replay_writes_nothing():
    table, total, count = floats([1, 2, 3]), floats([0]), floats([0])
    line = inspect.currentframe().f_lineno + 5

    @jit
    def step(index):
        count.assign(count + 1)
        total.assign(total + table[index])

    step(Tensor([0]))
    count += 10
    with pytest.raises(IndexError, match=rf"test_jit\.py:{line}$"):
        step(Tensor([3]))
    assert (total.item(), count.item()) == (1, 11)
    step(Tensor([-1]))
    assert (total.item(), count.item()) == (4, 12)


# Variables.


@pytest.mark.parametrize("jitted", [False, True])
def test_one_plan_appends_to_a_cache_and_attends_over_it(jitted):
    keys, values = (Tensor.zeros(2, 9, 4).contiguous().realize() for _ in range(2))

    def decode(x, place):
        keys[:, place : place + 1] = x
        values[:, place : place + 1] = x * 2
        return x.scaled_dot_product_attention(keys[:, : place + 1], values[:, : place + 1])

    step = (counted := Counted())(decode) if jitted else decode
    tokens = np.random.default_rng(0).standard_normal((2, 9, 4), np.float32)
    for n in range(9):
        actual = step(Tensor(tokens[:, n : n + 1]), Variable("place", 0, 8).bind(n)).numpy()
        seen = tokens[:, : n + 1]
        scores = np.exp(tokens[:, n : n + 1] @ seen.transpose(0, 2, 1) / 2)
        expected = scores / scores.sum(-1, keepdims=True) @ seen * 2
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
        if n == 0:
            GlobalCounters.reset()
    assert GlobalCounters.compile_count == 0
    assert not jitted or counted.traces == 1


@unchanged_by_jit(traces=1)
def test_symbolic_shapes_in_arguments_and_results(decorate):
    data = ramp(6, 6, requires_grad=True)
    centre = decorate(lambda x: (x - x.mean(1, keepdim=True).square(), x.shape[1], x[1]))
    for n in (2, 6, 1):
        size = Variable("n", 1, 6).bind(n)
        centred, length, row = centre(data[:, :size])
        yield from (centred, length is size, row, centred.square().sum().gradient(data)[0])


PLACES = [[0, -1], [1, 0]]
SYMBOLIC = {
    "cat": lambda x: x.cat(x[:1] * 2, x),
    "cat_last": lambda x: Tensor.ones(3, 2).cat(x.T, dim=1),
    "pad": lambda x: x.pad(((1, 2), (0, 1)), value=3),
    "pad_to": lambda x: x.pad_to(6, None),
    "index": lambda x: x[Tensor(PLACES)],
    "index_pairs": lambda x: x.T[PLACES[1], PLACES[0]],
    "gather": lambda x: x.gather(0, Tensor([[1, 0, 1]])),
    "scatter": lambda x: x.scatter(0, Tensor([[1, 0, 1]]), 7.0),
    "rearrange": lambda x: x.rearrange("n (a b) -> (a n) b", a=3),
    "scan": lambda x: x.logcumsumexp(0) + x.cumprod(0),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_operations_along_a_symbolic_axis(name):
    data = ramp(7, 3, requires_grad=True)

    def with_gradient(size):
        result = SYMBOLIC[name](data[1 : size + 1])
        return result, result.square().sum().gradient(data)[0]

    jitted = jit(with_gradient)
    for n in (2, 6, 3):
        actual = jitted(Variable("n", 2, 6).bind(n))
        for got, wanted in zip(actual, with_gradient(n), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5, atol=1e-6)


def test_an_index_past_a_symbolic_end_is_an_error():
    with pytest.raises(IndexError):
        ramp(6)[: Variable("n", 1, 6).bind(2)][Tensor([2])].numpy()


@unchanged_by_jit()
def test_one_variable_with_two_values(decorate):
    data, size = ramp(6), Variable("n", 1, 6)
    gap = decorate(lambda a, b: data[:a].sum() - data[:b].sum())
    for a, b in [(2, 2), (2, 5), (6, 1), (3, 3)]:
        yield gap(size.bind(a), size.bind(b))


# Threads and memory.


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
