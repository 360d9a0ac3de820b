"""onnxruntime's own ops, against onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from uopc import onnx
from uopc.errors import GraphError

random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape).astype("f")


def packed(*shape):
    return random.integers(0, 256, shape, np.uint8)


def ints(*values):
    return np.array(values, np.int32)


def levels(scale, zero):
    return np.array(scale, "f"), np.array(zero, "B")


def one_node(op, inputs, outputs=1, **attributes):
    """`outputs` is a count, or has a flag for each."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    flags = [1] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{n}" * flag for n, flag in enumerate(flags)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    feeds = {name: x for name, x in zip(names, inputs, strict=True) if name}
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "only", domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results[:3] if name]
        + [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results[3:]],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def case(op, *inputs, outputs=1, **attributes):
    return pytest.param(op, inputs, outputs, attributes, id="-".join([op, *attributes]))


def grouped(tokens, stored, lengths, *more, total=None, is_packed=False, **attributes):
    qkv = [normal(2, tokens, width) for width in (64, 32, 32)]
    qkv = [np.concatenate(qkv, 2), None, None] if is_packed else qkv
    past = [None if stored is None else normal(2, 2, stored, 16) for _ in "kv"]
    sizes = ints(*lengths) - 1, np.array(total or max(lengths), np.int32)
    attributes = {"outputs": 3, **attributes, "num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *qkv, *past, *sizes, *more, **attributes)


def multi(*inputs, **attributes):
    return case("MultiHeadAttention", *inputs, **attributes, num_heads=2)


def n_bits(bits, k, zeros=None, *more):
    blocks = -(-k // 32)
    zero_points = {
        None: None,
        "packed": packed(5, -(-blocks * bits // 8)),
        "float": normal(5, blocks),
    }
    inputs = normal(2, 3, k), packed(5, blocks, 4 * bits), normal(5, blocks) / 2**bits
    return case(
        "MatMulNBits", *inputs, zero_points[zeros], *more, K=k, N=5, bits=bits, block_size=32
    )


X, ROW, ANGLES = normal(2, 3, 16), normal(16), (normal(12, 8), normal(12, 8))
QKV, PAST = (X, normal(2, 3, 16), normal(2, 3, 16)), (normal(2, 2, 2, 8), normal(2, 2, 2, 8))
PLACES = np.array([[3, 1, 4], [0, 5, 2]])
CASES = [
    grouped(3, None, (3, 3)),
    grouped(3, 0, (3, 3), *ANGLES, is_packed=True, do_rotary=1),
    grouped(1, 4, (5, 3), *ANGLES, do_rotary=1, rotary_interleaved=1, scale=0.3),
    grouped(1, 8, (5, 2), softcap=1.5),
    grouped(1, 4, (5, 5), *ANGLES, PLACES[:, :1], normal(1, 4, 1, 5), do_rotary=1),
    grouped(3, 0, (3, 3), *ANGLES, PLACES, do_rotary=1),
    grouped(4, 0, (4, 4), local_window_size=2, smooth_softmax=1),
    grouped(1, 6, (5, 4), None, None, None, normal(2, 1, 1, 5), normal(4), local_window_size=3),
    grouped(3, 0, (3, 3), causal=0),
    grouped(3, 0, (3, 3), outputs=4, qk_output=1),
    grouped(1, 4, (5, 5), outputs=4, qk_output=2),
    multi(*QKV, normal(48), ints(3, 2)),
    multi(*QKV, None, ints([1, 0, 1, 1, 1], [0, 1, 1, 1, 1]), normal(1, 2, 3, 5), *PAST, outputs=3),
    multi(*QKV, None, None, None, *PAST, outputs=3, unidirectional=1, scale=0.7),
    multi(*QKV, None, None, normal(2, 1, 3, 3), *[x[:, :, :0] for x in PAST], outputs=4),
    multi(X, *PAST, normal(48)),
    case("Attention", X, normal(16, 40) / 4, normal(40), ints(3, 2, 1, 0), num_heads=2,
         qkv_hidden_sizes=[8, 8, 24]),
    case("Attention", X, normal(16, 48) / 4, normal(48), ints([1, 0, 1, 1, 1], [1, 1, 0, 1, 1]),
         np.stack(PAST), outputs=2, num_heads=2, unidirectional=1),
    case("RotaryEmbedding", X, PLACES, *ANGLES),
    case("RotaryEmbedding", normal(2, 2, 3, 16), np.array([2]), *ANGLES, interleaved=1, scale=2.0),
    case("RotaryEmbedding", normal(2, 3, 48), PLACES, *ANGLES, num_heads=2,
         rotary_embedding_dim=16),
    n_bits(4, 64),
    n_bits(4, 83, "packed", None, normal(5)),
    n_bits(4, 96, "float"),
    n_bits(4, 64, "float", random.integers(0, 2, 64, np.int32)),
    n_bits(8, 64, "packed"),
    n_bits(2, 160, "packed"),
    case("GatherBlockQuantized", packed(5, 24), PLACES - 1, normal(5, 3), block_size=16),
    case("GatherBlockQuantized", packed(5, 24), PLACES, normal(5, 3), packed(5, 2), block_size=16),
    case("SimplifiedLayerNormalization", X, ROW, outputs=2, epsilon=0.1),
    case("SimplifiedLayerNormalization", X.astype("e"), normal(3, 16).astype("e"), axis=1),
    case("SkipLayerNormalization", X, QKV[1][:1], ROW, -ROW, ROW**2, outputs=[1, 0, 0, 1]),
    case("SkipSimplifiedLayerNormalization", X, QKV[1], ROW, outputs=[1, 0, 0, 1], epsilon=0.1),
    case("EmbedLayerNormalization", ints(*PLACES), ints(*PLACES % 2), normal(6, 16), normal(4, 16),
         normal(2, 16), ROW, -ROW, ints([1, 1, 0], [1, 0, 0]), outputs=3),
    case("Gelu", X),
    case("BiasGelu", X, ROW),
    case("FastGelu", X, ROW),
    case("QuickGelu", X, alpha=1.3),
    case("FusedMatMul", X, normal(5, 2, 16), alpha=0.5, transB=1, transBatchB=1),
    case("FusedGemm", X[0], normal(16, 5), normal(5), activation="LeakyRelu", activation_alpha=0.2),
    case("FusedGemm", X[0], normal(5, 16), transB=1, activation="Selu", activation_alpha=1.5,
         activation_gamma=2.0),
    case("FusedConv", PAST[0], normal(3, 2, 1, 3), activation="Clip", activation_params=[-1., 0.5]),
    case("QLinearWhere", X > 0, packed(16), *levels(0.1, 100), packed(3, 1), *levels(0.3, 7),
         *levels(0.37, 50)),
    case("QAttention", packed(2, 3, 16), (packed(16, 48) % 128 - 64).astype("b"), normal(48),
         *np.array([0.01, 0.005], "f")[:, None], ints(3, 2), np.array(120, "B"), np.array(3, "b"),
         num_heads=2),
    case("QEmbedLayerNormalization", ints(*PLACES), ints(*PLACES % 2), packed(6, 16), packed(4, 16),
         packed(2, 16), packed(16), packed(16), ints([1, 1, 0], [1, 0, 0]),
         *(np.array(n / 100, "f") for n in range(1, 6)), *(np.array(n, "B") for n in range(90, 95)),
         outputs=2),
]  # fmt: skip


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_matches_onnxruntime(op, inputs, outputs, attributes):
    model, feeds = one_node(op, inputs, outputs, **attributes)
    wanted = onnxruntime.InferenceSession(model).run(None, feeds)
    for got, want in zip(onnx.InferenceSession(model).run(None, feeds), wanted, strict=True):
        tolerance = 2e-3 if want.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def test_what_is_not_supported_is_refused_at_load():
    op, inputs, outputs, attributes = grouped(1, 4, (5, 5), k_quant_type="PER_TENSOR").values
    with pytest.raises(GraphError, match="a quantised cache is not supported: node 'only'"):
        onnx.InferenceSession(one_node(op, inputs, outputs, **attributes)[0])


def test_a_fused_activation_needs_its_parameters():
    model, feeds = one_node("FusedGemm", [X[0], normal(16, 5)], activation="LeakyRelu")
    with pytest.raises(ValueError, match="'LeakyRelu' takes 1 parameters, and has 0"):
        onnx.InferenceSession(model).run(None, feeds)


def test_a_quantised_mean():
    """onnxruntime has its schema, but no kernel."""
    inputs = packed(2, 3, 5), *levels(0.1, 100), *levels(0.07, 120)
    model, feeds = one_node("QLinearReduceMean", inputs, axes=[-1], keepdims=0)
    expected = np.round((inputs[0] - 100.0).mean(-1) * 0.1 / 0.07 + 120).clip(0, 255)
    (got,) = onnx.InferenceSession(model).run(None, feeds)
    np.testing.assert_array_equal(got, expected.astype("B"), strict=True)
