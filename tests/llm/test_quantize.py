"""Weights in int8 and int4, which products unpack inside their kernels."""

import numpy as np
import pytest

from uopc import Tensor, Variable, dtypes
from uopc.llm.quantize import project, quantize, rows


def matrix(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def restored(weight, outputs):
    return rows(weight, Tensor.arange(outputs)).numpy()


@pytest.mark.parametrize(("kind", "error", "bits"), [("int8", 0.008, 8.4), ("int4", 0.09, 4.5)])
def test_the_error_and_the_size(kind, error, bits):
    values = matrix(70, 96) * np.logspace(-20, 20, 70, dtype=np.float32)[:, None] ** 0.5
    weight = quantize(Tensor(values), kind)
    wrong = (restored(weight, 70) - values) / values.std(1, keepdims=True)
    assert error / 2 < wrong.std() < error
    assert sum(part.numel() * part.dtype.itemsize for part in weight) * 8 <= bits * values.size


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_and_a_width_that_fills_no_group(kind):
    values = matrix(5, 41)
    values[2] = 0
    weight, x = quantize(Tensor(values).cast(dtypes.bfloat16), kind), matrix(2, 3, 41)
    back = restored(weight, 5)
    assert not back[2].any()
    np.testing.assert_allclose(back, values, atol=0.4)
    np.testing.assert_allclose(project(Tensor(x), weight).numpy(), x @ back.T, atol=1e-4)


@pytest.mark.parametrize("count", [1, 3, 50, Variable("count", 1, 64).bind(13)], ids=str)
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_a_product_unpacks_its_weights_in_its_own_kernel(kind, count):
    values, x = Tensor(matrix(320, 416)), Tensor(matrix(64, 416))[:count]
    parts = (values.cast(kind),) if kind == "bfloat16" else quantize(values, kind)
    weight = tuple(part.contiguous().realize() for part in parts)
    product = project(x, weight)
    assert len(product.kernels()) == 1
    np.testing.assert_allclose(product.numpy(), x.numpy() @ restored(weight, 320).T, atol=2e-3)


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="int8, int4"):
        quantize(Tensor.ones(2, 2), "int3")
