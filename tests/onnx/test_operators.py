"""What the node cases leave out: sizes that vary, gradients, narrow types, chance and refusals."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.onnx.models import model_of, normal, session_of
from uopc import Tensor, onnx
from uopc.errors import GraphError

WEIGHTS = {
    "v": normal(4),
    "w": normal(4, 4),
    "k": normal(4, 4, 3),
    "r": normal(1, 16, 4) / 2,
    "zero": np.array(0),
    "one": np.array(1),
    "axes": np.array([0, 1]),
    "twice": np.array([2, 1, 2]),
    "pads": np.array([1, 0, 2, 0, 1, 1]),
    "scales": np.float32([1, 1.5, 2]),
    "grid": normal(2, 5, 1) / 2,
}
# Each makes y from an x of shape (n, m, 4).
SMOOTH = [
    "y = Softmax<axis=1>(x)",
    "y = LogSoftmax<axis=1>(x)",
    "y = ReduceLogSumExp(x, axes)",
    "y = ReduceMean<keepdims=0>(x, axes)",
    "y = LayerNormalization(x, v, v)",
    "y = LpNormalization<axis=1>(x)",
    "y = CumSum<exclusive=1, reverse=1>(x, one)",
    "y = Tile(x, twice)",
    "y = Pad(x, pads)",
    "t = Transpose<perm=[0, 2, 1]>(x) y = Trilu(t, one)",
    "t = Transpose<perm=[0, 2, 1]>(x) y = InstanceNormalization(t, v, v)",
    "t = Transpose<perm=[0, 2, 1]>(x) y = Conv<auto_pad='SAME_LOWER', strides=[2]>(t, k, v)",
    "y = AveragePool<kernel_shape=[3], pads=[1, 1]>(x)",
    "y = LRN<size=3, alpha=1.0>(x)",
    "y = Einsum<equation='nmi,nki->mk'>(x, x)",
    "i = ArgMax<axis=1, select_last_index=1>(x) y = GatherElements<axis=1>(x, i)",
    "i = ArgMin(x) u = GatherElements(x, i) y = ScatterElements<reduction='mul'>(x, i, u)",
    "a, y = Split<axis=2, num_outputs=2>(x)",
    "y = Resize<mode='cubic'>(x, , scales)",
    "y = LSTM<hidden_size=4>(x, r, r)",
]


def graph_of(body):
    return f"g (float[n, m, 4] x) => (float[] y) {{ {body} }}".replace("'", '"')


@pytest.mark.parametrize("body", [*SMOOTH, "y = Hardmax<axis=0>(x)"])
def test_a_plan_for_many_sizes_agrees_with_one_for_each(body):
    session = session_of(graph_of(body), **WEIGHTS)
    results = [session.run(None, {"x": normal(n, m, 4)})[0] for n, m in [(2, 3), (3, 6), (1, 5)]]
    (alone,) = session_of(graph_of(body), **WEIGHTS).run(None, {"x": normal(1, 5, 4)})
    np.testing.assert_allclose(results[-1], alone, 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("body", [*SMOOTH[1::2], "y = GridSample<mode='cubic'>(x, grid)"])
def test_gradients_match_differences(body):
    model = onnx.load(model_of(graph_of(body), **WEIGHTS).SerializeToString())
    start, way = normal(2, 3, 4), np.roll(normal(2, 3, 4), 5)

    def loss(x):
        y = model.run("forward", {"x": x})["y"]
        return (y * Tensor(normal(*y.shape))).sum()

    x = Tensor(start, requires_grad=True)
    slope = (loss(x).gradient(x)[0].numpy() * way).sum()
    ahead, behind = (loss(Tensor(start + step * way)).item() for step in (1e-3, -1e-3))
    assert slope == pytest.approx((ahead - behind) / 2e-3, rel=2e-2, abs=5e-3)


@pytest.mark.parametrize(
    "name", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1"]
)
def test_narrow_floats_round_as_ml_dtypes_does_at_every_half_float(name):
    element = getattr(TensorProto, name)
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)].astype(np.float32)
    body = f"t = Cast<to={element}, saturate=0>(x) y = Cast<to=1>(t)"
    (y,) = session_of(f"g (float[n] x) => (float[n] y) {{ {body} }}", 23).run(None, {"x": x})
    narrow = helper.tensor_dtype_to_np_dtype(element)
    np.testing.assert_array_equal(y, x.astype(narrow).astype(np.float32))


@pytest.mark.parametrize("length", [134, 1000])
def test_long_transforms_match_numpy(length):
    x = normal(2, length, 2)
    (y,) = session_of("g (float[2, n, 2] x) => (float[] y) { y = DFT(x) }").run(None, {"x": x})
    np.testing.assert_allclose(y @ [1, 1j], np.fft.fft(x @ [1, 1j]), atol=1e-5)


def test_a_log_sum_exp_that_is_spelled_out_does_not_overflow():
    body = "e = Exp(x) total = ReduceSum<keepdims=0>(e) y = Log(total)"
    session = session_of(f"g (float[2] x) => (float y, float total) {{ {body} }}")
    y, total = session.run(None, {"x": np.float32([200, 200])})
    assert (y, total) == (pytest.approx(200 + np.log(2)), np.inf)


def test_an_integer_mean_does_not_overflow():
    body = 'y = ScatterElements<reduction="mean">(x, i, u)'
    text, top = f"g (int64[2] x, int64[2] i, int64[2] u) => (int64[2] y) {{ {body} }}", 2**63 - 1
    feeds = {"x": np.array([top, -1]), "i": np.array([0, -1]), "u": np.array([top - 2, -2])}
    assert session_of(text, 29).run(None, feeds)[0].tolist() == [top - 1, -2]


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomUniform<shape=[4000, 2], low=1.0, high=4.0 SEED>()", 2.5, 0.75**0.5),
        ("RandomUniformLike<dtype=1 SEED>(x)", 0.5, 12**-0.5),
        ("RandomNormal<shape=[4000, 2], mean=1.0, scale=2.0 SEED>()", 1, 2),
        ("RandomNormalLike<dtype=1 SEED>(x)", 0, 1),
        ("Bernoulli<dtype=1 SEED>(x)", 0.2, 0.4),
        ("Multinomial<sample_size=8000 SEED>(odds)", 1.4, 0.84**0.5),
    ],
)
@pytest.mark.parametrize("seed", ["", ", seed=0.5"])
def test_random_numbers(node, mean, deviation, seed):
    Tensor.manual_seed(0)
    text = f"g (float[n] x) => (float[] y) {{ t = {node.replace('SEED', seed)} y = Cast<to=1>(t) }}"
    session = session_of(text, odds=np.float32([[np.log(3), -np.inf, np.log(7)]]))
    *_, first, second = (session.run(None, {"x": np.full(8000, 0.2, "f")})[0] for _ in range(3))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)
    assert np.array_equal(first, second) == bool(seed)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Resize<mode='area'>(x, , scales)", "mode is 'area'"),
        ("y = Pad<mode='mirror'>(x, pads)", "mode is 'mirror'"),
        ("y = LSTM<activations=['Tanh', 'Gelu', 'Tanh']>(x, r, r)", "activations is 'gelu'"),
        ("y = Conv<auto_pad='VALID', pads=[1, 1]>(x, k)", "pads and auto_pad"),
        ("y = LpNormalization<p=3>(x)", "p is 3"),
    ],
)
def test_attributes_that_are_not_supported_are_refused_at_load(body, reason):
    with pytest.raises(GraphError, match=reason):
        session_of(graph_of(body), **WEIGHTS)


@pytest.mark.parametrize(
    "body",
    [
        "y = GatherND(x, far)",
        "u = GatherND(x, near) y = ScatterND(x, far, u)",
        "y = ReverseSequence(x, far)",
        "i = Unsqueeze(far, axes) y = GatherElements(x, i)",
    ],
)
def test_an_index_out_of_range_is_an_error(body):
    session = session_of(graph_of(body), far=np.array([0, 3, 0]), near=np.zeros(3, int), **WEIGHTS)
    with pytest.raises((GraphError, IndexError), match="out of range"):
        session.run(None, {"x": normal(2, 3, 4)})


@pytest.mark.parametrize(
    ("name", "header", "body", "values"),
    [
        ("q4_1", [0.5, 1], [0x72] * 16, [2] * 16 + [4.5] * 16),
        ("q5_0", [2], [1, 0, 0, 128] + [0x10] * 16, [0] + [-32] * 15 + [-30] * 15 + [2]),
        ("q8_0", [0.5], [255, 6] * 16, [-0.5, 3] * 16),
        ("q8_1", [0.5, 9], [255, 6] * 16, [-0.5, 3] * 16),
    ],
)
def test_packed_blocks(name, header, body, values):
    node = f'DequantizePacked<format="gguf:{name}", shape=[32]>(x)'
    session = session_of(f"g (uint8[n] x) => (float[32] y) {{ y = {node} }}", 29)
    x = np.concatenate([np.float16(header).view(np.uint8), np.uint8(body)])
    assert session.run(None, {"x": x})[0].tolist() == values
