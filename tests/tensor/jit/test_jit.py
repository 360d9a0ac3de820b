"""What jit takes and returns, its errors, and symbolic sizes."""

import copy
import dataclasses
import inspect
import pickle
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.jitting import TRACED, Counted, Scaler, floats, halve, ramp, unchanged_by_jit
from uopc import GlobalCounters, Tensor, Variable, jit, nn
from uopc.errors import JitError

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
def test_a_view_of_a_view_argument_passes_writes_to_the_tape(decorate):
    weight = ramp(2, 2, requires_grad=True)
    hidden = weight * weight
    decorate(lambda x: x.T)(hidden.T)[0] = 0
    yield from (hidden, hidden.sum().gradient(weight)[0])


@unchanged_by_jit(plainly="keeps a tensor")
def test_tensors_inside_other_objects_are_not_stale(decorate):
    boxed = decorate(lambda x: SimpleNamespace(value=x * 2))
    yield from [boxed(ramp(3) + i).value for i in range(4)]


@unchanged_by_jit(plainly="changes a container")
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


def test_each_instance_and_method_has_its_own_plans():
    TRACED.clear()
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
    TRACED.clear()
    original, x = Scaler(2), floats([1])
    original(x)
    twin = copy.copy(original)
    twin.factor = floats([5])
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


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, bool, float])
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


@pytest.mark.parametrize("jitted", [False, True])
def test_one_plan_appends_to_a_cache_and_attends_over_it(jitted):
    keys, values = (Tensor.zeros(2, 9, 4).contiguous().realize() for _ in range(2))

    def decode(x, index):
        keys[:, index : index + 1] = x
        values[:, index : index + 1] = x * 2
        return x.scaled_dot_product_attention(keys[:, : index + 1], values[:, : index + 1])

    step = (counted := Counted())(decode) if jitted else decode
    tokens = np.random.default_rng(0).standard_normal((2, 9, 4), np.float32)
    for n in range(9):
        actual = step(Tensor(tokens[:, n : n + 1]), Variable("index", 0, 8).bind(n)).numpy()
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


INDICES = [[0, -1], [1, 0]]
SYMBOLIC = {
    "cat": lambda x: x.cat(x[:1] * 2, x),
    "cat_last": lambda x: Tensor.ones(3, 2).cat(x.T, dim=1),
    "pad": lambda x: x.pad(((1, 2), (0, 1)), value=3),
    "pad_to": lambda x: x.pad_to(6, None),
    "index": lambda x: x[Tensor(INDICES)],
    "index_pairs": lambda x: x.T[INDICES[1], INDICES[0]],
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


@unchanged_by_jit(plainly="two values")
def test_one_variable_with_two_values(decorate):
    data, size = ramp(6), Variable("n", 1, 6)
    gap = decorate(lambda a, b: data[:a].sum() - data[:b].sum())
    for a, b in [(2, 2), (2, 5), (6, 1), (3, 3)]:
        yield gap(size.bind(a), size.bind(b))


def test_a_sum_of_variables_is_one_size_whatever_they_are_bound_to():
    traces = []

    @jit
    def total(values, a, b):
        traces.append(values.shape)
        return values + Tensor.arange(a + b)

    for sizes in [(1, 2), (2, 1), (3, 3), (4, 2), (5, 1), (2, 5)]:
        a, b = (Variable(name, 1, 5).bind(n) for name, n in zip("ab", sizes, strict=True))
        result = total(Tensor.arange(10)[: a + b], a, b)
        assert (result - Tensor.arange(a + b)).tolist() == list(range(sum(sizes)))
    assert [str(shape) for shape in traces] in (["(a + b,)"], ["(b + a,)"])
