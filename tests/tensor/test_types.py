"""Default types, the widths of sums, and views of another type."""

import numpy as np
import pytest

from tests.support.jitting import agree, floats
from uopc import Tensor, dtypes, jit, nn


@pytest.mark.parametrize("default", [dtypes.bfloat16, dtypes.float64])
def test_default_float(monkeypatch, default):
    scaled = jit(lambda x: x * 0.5)
    assert scaled(Tensor([1])).dtype is dtypes.float32
    monkeypatch.setattr(dtypes, "default_float", default)
    made = [
        Tensor(1.5), Tensor([1.5]), Tensor.zeros(1), Tensor.empty(1), Tensor.full((1,), 2.0),
        Tensor.rand(1), Tensor.randn(1), Tensor.uniform(1), Tensor.eye(1), Tensor.arange(2.0),
        Tensor.linspace(0, 1, 2), Tensor([1]) / 2, Tensor([1]).exp(), scaled(Tensor([1])),
        nn.Linear(1, 1).weight, nn.LayerNorm(2).bias,
    ]  # fmt: skip
    assert {x.dtype for x in made} == {default}
    assert Tensor(np.float32([1])).dtype is Tensor([1.0]).float().dtype is dtypes.float32


def test_default_int(monkeypatch):
    monkeypatch.setattr(dtypes, "default_int", dtypes.int64)
    assert {x.dtype for x in (Tensor(1), Tensor([1]), Tensor.arange(2))} == {dtypes.int64}
    assert (Tensor([1], dtype="uint8") + 300).dtype is dtypes.uint8
    with pytest.warns(UserWarning, match="default_int stays"):
        dtypes.default_int = dtypes.int8
    assert dtypes.default_int is dtypes.int64


@pytest.mark.parametrize(
    "total",
    [
        lambda x: x.sum(),
        lambda x: x.cumsum(0)[-1],
        lambda x: Tensor.einsum("i->", x),
        lambda x: x[None, None].conv2d(x.ones_like()[None, None]),
    ],
)
def test_a_sum_of_narrow_integers_widens_when_it_could_overflow(total):
    assert total(Tensor(np.full(70_000, -32_000, np.int16))).item() == -32_000 * 70_000
    assert total(Tensor(np.ones(100, np.int8))).dtype is dtypes.int32


WRITES = {
    "whole": lambda x, view: view(x, "int32").__iand__(0x7FFFFFFF),
    "part": lambda x, view: view(x.T, "int32")[1].__iand__(0x7FFFFFFF),
    "narrower": lambda x, view: view(x, "uint8")[1, 3::4].__iand__(0x7F),
    "wider": lambda x, view: view(x[1:], "int64").__ixor__(1 << 31),
    "twice": lambda x, view: view(view(x, "int16")[:, 2:], "float32").__imul__(2),
}


@pytest.mark.parametrize("decorate", [lambda f: f, jit], ids=["plain", "jit"])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_through_a_bitcast_reaches_its_base(write, decorate):
    expected = np.float32([[1, -2], [-3, -4]])
    x = Tensor(expected)
    before, bits = x + 0, x.bitcast("int32")
    decorate(lambda x: write(x, Tensor.bitcast))(x)
    write(expected, np.ndarray.view)
    assert x.tolist() == expected.tolist()
    assert bits.tolist() == expected.view(np.int32).tolist()
    assert before.tolist() == [[1, -2], [-3, -4]]


def test_a_bitcast_is_an_argument_like_any_view():
    def program(decorate):
        x, bump = floats([1, 2, 3, 4]), decorate(lambda bits: bits.__iadd__(1) * 1)
        for view in x.bitcast("int32"), x.bitcast("uint8")[6:], x[2:].bitcast("int64"):
            yield from (decorate(lambda bits: bits + 0)(view), bump(view), x.bitcast("int32"))

    agree(program)
