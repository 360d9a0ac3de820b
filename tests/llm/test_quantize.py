"""Weights in int8 and int4, which products unpack inside their kernels."""

import numpy as np
import pytest

from tests.support.decoders import write
from tests.support.paths import FIXTURES
from uopc import Tensor, Variable, dtypes, llm, nn, no_grad, profile
from uopc.errors import ShapeError
from uopc.llm.quantize import project, quantize
from uopc.opt import Target


def matrix(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def restored(weight, inputs):
    return project(Tensor.eye(inputs), weight).numpy().T


@pytest.mark.parametrize(("kind", "error", "bits"), [("int8", 0.008, 8.2), ("int4", 0.078, 4.7)])
def test_the_error_and_the_size(kind, error, bits):
    values = matrix(64, 192) * np.logspace(-30, 30, 64, dtype=np.float32)[:, None]
    weight = quantize(Tensor(values), kind)
    wrong = (restored(weight, 192) - values) / values.astype(float).std(1, keepdims=True)
    assert error / 2 < wrong.std() < error
    assert sum(part.numel() * part.dtype.itemsize for part in weight) * 8 <= bits * values.size


def test_important_inputs_get_less_error():
    values, importance = matrix(64, 192), np.float32([100, 1, 1, 1, 1, 1, 1, 1] * 24)
    wrong = restored(quantize(Tensor(values), "int4", Tensor(importance)), 192) - values
    assert wrong[:, ::8].std() < 0.7 * wrong[:, 1::8].std()


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_and_a_width_that_fills_no_group(kind):
    values = matrix(5, 41)
    values[2] = 0
    weight, x = quantize(Tensor(values).cast(dtypes.bfloat16), kind), matrix(2, 3, 41)
    back = restored(weight, 41)
    assert not back[2].any()
    np.testing.assert_allclose(back, values, atol=0.4)
    np.testing.assert_allclose(project(Tensor(x), weight).numpy(), x @ back.T, atol=1e-4)
    rounded = project(Tensor(x[0]), weight, decodes=True)
    np.testing.assert_allclose(rounded.numpy(), x[0] @ back.T, atol=1e-3)


@pytest.mark.parametrize("count", [1, 3, 50, Variable("count", 1, 64).bind(13)], ids=str)
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_a_product_unpacks_its_weights_in_its_own_kernel(kind, count):
    values, x = Tensor(matrix(320, 416)), Tensor(matrix(64, 416))[:count]
    parts = (values.cast(kind),) if kind == "bfloat16" else quantize(values, kind)
    weight = tuple(part.contiguous().realize() for part in parts)
    product = project(x, weight, decodes=True)
    rounds_inputs = kind == "int4" and isinstance(count, int) and count < 5
    assert len(product.kernels(Target.cpu())) == 1 + 3 * rounds_inputs
    np.testing.assert_allclose(product.numpy(), x.numpy() @ restored(weight, 416).T, atol=2e-3)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="int8, int4"):
        quantize(Tensor.ones(2, 2), "int3")


def test_few_rows_meet_int4_in_integers_but_keep_their_gradient():
    weight, x = quantize(Tensor(matrix(64, 64)), "int4"), Tensor(matrix(1, 64))
    x[0, 3] = 1e4  # Only its own group loses precision.
    with profile() as recorded:
        y = project(x, weight, decodes=True).numpy()
    np.testing.assert_allclose(y, x.numpy() @ restored(weight, 64).T, atol=3)
    if Target.cpu().triple.startswith("x86"):
        assert any("TC" in kernel.opts for kernel in recorded.kernels)
    project(x.requires_grad_(), weight, decodes=True).sum().backward()
    np.testing.assert_allclose(x.grad.numpy()[0], restored(weight, 64).sum(0), atol=1e-4)


@pytest.mark.parametrize("kind", ["int4", "w8a8"])
def test_an_input_that_is_not_finite_spoils_its_row_alone(kind):
    x = matrix(3, 64)
    x[0, 5], x[1, 40] = np.nan, np.inf
    y = project(Tensor(x), quantize(Tensor(matrix(32, 64)), kind), True, True).numpy()
    assert np.isfinite(y).sum(1).tolist() == [0, 0, 32]


IDS = [3, 1, 39, 1, 5, 9]


@no_grad()
def logits_of(model):
    return model(Tensor([IDS])).numpy()


@pytest.mark.parametrize(("kind", "error"), [("int8", 0.03), ("w8a8", 0.05), ("int4", 0.4)])
def test_a_quantised_model_is_near_the_original(tmp_path, kind, error):
    model = llm.load(write(tmp_path), quantize=kind)
    logits, original = logits_of(model), logits_of(llm.load(tmp_path))
    assert error / 10 < (logits - original).std() / original.std() < error
    assert next(model.generate(IDS)) == logits[0, -1].argmax()
    nodes = model.program.graphs["step"].nodes.values()
    rounding = [node.attributes.get("rounds_inputs") for node in nodes]
    assert rounding.count(True) == (8 if kind == "w8a8" else 0)


@pytest.mark.parametrize("load", [nn.state.load_state_dict, lambda m, x: m.weights.update(x)])
def test_released_int4_weights_give_the_logits_that_they_gave(tmp_path, load):
    state = nn.state.safe_load(FIXTURES / "decoder-int4-v1.safetensors")
    model, expected = llm.load(write(tmp_path), quantize="int4"), state.pop("logits").numpy()
    before, own = logits_of(model), {key: x.clone() for key, x in model.weights.items()}
    with pytest.raises(ShapeError):
        nn.state.load_state_dict(model, state | {"model.norm.weight": Tensor.ones(3)})
    np.testing.assert_array_equal(logits_of(model), before)
    load(model, state)
    np.testing.assert_allclose(logits_of(model), expected, atol=1e-4)
    assert model.weights.keys() == state.keys()
    load(model, own)
    np.testing.assert_array_equal(logits_of(model), before)
