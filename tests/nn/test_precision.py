"""`autocast`, layers of other types, and 8-bit floats in files."""

import json

import numpy as np
import pytest

from uopc import Tensor, autocast, dtypes, jit, nn, scan
from uopc.errors import DTypeError

BF16, F32 = dtypes.bfloat16, dtypes.float32


def test_products_are_narrow_and_sums_are_wide():
    x, w, image = Tensor.ones(4, 8), Tensor.ones(8, 8), Tensor.ones(1, 2, 5, 5)
    with autocast(dtypes.float16):
        products = [
            x @ w, x.linear(w, w[0]), Tensor.einsum("ij,jk", x, w), nn.Conv2d(2, 3, 3)(image),
            nn.ConvTranspose2d(2, 3, 3)(image), x.scaled_dot_product_attention(x, x),
        ]  # fmt: skip
        y, labels = products[0], Tensor([0, 1, 2, 3])
        sums = [y.sum(), y.mean(), y.softmax(), y.layernorm(), y.cross_entropy(labels), x.qr()[0]]
        assert (x.double() @ w.double()).dtype is dtypes.float64
        assert (x.int() @ w.int()).dtype is dtypes.int32
        with autocast(enabled=False):
            assert (x @ w).dtype is F32
    assert {y.dtype for y in products} == {dtypes.float16}
    assert {y.dtype for y in sums} == {F32}
    with pytest.raises(DTypeError, match="bfloat16 or float16"):
        autocast(dtypes.int8)


def test_jit_follows_it_and_operands_are_rounded_but_not_their_sum():
    product, x = jit(lambda x: x @ x.ones_like()), Tensor([1.001] * 512)
    assert product(x).item() == pytest.approx(512.512, abs=0.01)
    with autocast():
        assert (product(x).dtype, product(x).item()) == (BF16, 512)


@pytest.mark.parametrize(
    "layer", [lambda: nn.TransformerBlock(8, 2), lambda: nn.LSTM(8, 6, proj_size=4)]
)
def test_gradients_are_float32_and_close(layer):
    Tensor.manual_seed(0)
    model, x, grads = layer(), Tensor.randn(3, 2, 8), []
    weight = nn.state.get_parameters(model)[0]
    for enabled in False, True:
        with autocast(enabled=enabled):
            y = model(x)
            loss = (y[0] if isinstance(y, tuple) else y).square().sum()
            grads += loss.gradient(weight)
    assert grads[1].dtype is F32
    assert 0 < (grads[1] - grads[0]).abs().max().item() < 0.05 * grads[0].abs().max().item()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (nn.Linear, (4, 4)), (nn.Conv1d, (4, 4, 1)), (nn.BatchNorm, (4,)), (nn.LayerNorm, (4,)),
        (nn.RMSNorm, (4,)), (nn.GroupNorm, (2, 4)), (nn.TransformerBlock, (4, 2)),
    ],
)  # fmt: skip
def test_layers_take_a_dtype(kind, sizes):
    layer, plain = kind(*sizes, dtype=BF16), nn.state.get_state_dict(kind(*sizes))
    for name, x in nn.state.get_state_dict(layer).items():
        like = plain[name]
        assert x.dtype is (BF16 if like.dtype.is_float else like.dtype)
        assert (x.is_param, x.requires_grad) == (like.is_param, like.requires_grad)
    (y := layer(Tensor.ones(2, 4, 4, dtype=BF16))).sum().backward()
    assert y.dtype is nn.state.get_parameters(layer)[0].grad.dtype is BF16


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("F8_E4M3", "float8_e4m3fn"), ("F8_E5M2", "float8_e5m2"), ("F8_E8M0", "float8_e8m0fnu"),
        ("F8_E4M3FNUZ", "float8_e4m3fnuz"), ("F8_E5M2FNUZ", "float8_e5m2fnuz"),
    ],
)  # fmt: skip
def test_every_code_of_an_eight_bit_float(tmp_path, kind, name):
    import ml_dtypes

    header = json.dumps({"w": {"dtype": kind, "shape": [256], "data_offsets": [0, 256]}}).encode()
    path = tmp_path / "w.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)))
    expected = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
    np.testing.assert_array_equal(nn.state.safe_load(path)["w"].float().numpy(), expected)


def test_a_loops_state_keeps_its_type_under_autocast():
    weight = Tensor.eye(4) / 2
    with autocast():
        last, _ = scan(lambda state, x: (state @ weight, x), Tensor.ones(1, 4), Tensor.ones(3))
    assert (last.dtype, last.tolist()) == (dtypes.float32, [[0.125] * 4])


def test_a_recurrent_state_goes_on_growing_under_autocast():
    layer, x = nn.LSTM(1, 1, bias=False), Tensor.ones(1000, 1, 1)
    layer.weight_ih_l0.assign(Tensor([[0.0], [12.0], [0.5], [0.0]]))
    layer.weight_hh_l0.assign(Tensor.zeros(4, 1))
    with autocast():
        _, (_, cell) = layer(x)
    assert cell.item() == pytest.approx(layer(x)[1][1].item(), rel=0.01)  # In bfloat16 it stalls.


def test_a_loop_packs_a_16_bit_weight_once():
    weight, rows = (Tensor.eye(64) / 2).half().realize(), Tensor.ones(3, 64, 64, dtype="float16")
    last, _ = scan(lambda state, row: (state @ weight + row, state), rows[0], rows)
    assert last.float().mean().item() == 1.875
