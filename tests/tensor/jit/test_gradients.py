"""Gradients inside jitted functions, and through them."""

import pytest

from tests.support.jitting import agree, floats, network, ramp, unchanged_by_jit
from uopc import Context, Tensor, jit, nn, no_grad
from uopc.errors import GradientError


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


@unchanged_by_jit(plainly="the work that made it")
def test_backward_inside_flows_into_earlier_work(decorate):
    weight = ramp(3, requires_grad=True)
    finish = decorate(lambda hidden: hidden.square().sum().backward())
    for make in (lambda: weight * 2, lambda: weight, lambda: weight.flip(0), lambda: weight * 3):
        yield from (finish(make()), weight.grad)


@unchanged_by_jit(plainly="the work that made it")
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
