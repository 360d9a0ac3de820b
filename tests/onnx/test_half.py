"""Models in 16-bit floats: float32 between the nodes, and 16 bits in memory and at the outputs."""

import numpy as np
import pytest

from tests.onnx.models import model_of, normal, session_of
from uopc import GlobalCounters, Tensor, dtypes, onnx

X = np.float16([[300, -2000, 1.001]])  # The squares of two overflow, and the third's is rounded.
BRANCHES = "then_branch = t () => (p) { s = Mul(x, x) p = Sqrt(s) }, else_branch = e () => (x) { }"
FUNCTION = """<domain: "local", opset_import: ["": 21]> Square (a) => (b) { b = Mul(a, a) }"""
MAGNITUDES = {
    "in a chain": "s = Mul(x, x) y = Sqrt(s)",
    "moved about": "s = Mul(x, x) t = Transpose(s) u = Reshape(t, shape) y = Sqrt(u)",
    "beside a stored value": """
        s = Mul(x, x) both = Concat<axis = 0>(x, s) t = Gather(both, second) y = Sqrt(t)
    """,
    "beside a stored scalar": "s = Mul(x, x) t = Where(yes, s, one) y = Sqrt(t)",
    "in a product": "t = Transpose(x) s = MatMul(t, x) d = Einsum<equation = \"ii->i\">(s) "
    "r = Sqrt(d) y = Reshape(r, shape)",
    "cast to their own type": "s = Mul(x, x) t = Cast<to = 10>(s) u = CastLike(t, x) y = Sqrt(u)",
    "cast to float32": "s = Mul(x, x) t = Cast<to = 1>(s) r = Sqrt(t) y = Cast<to = 10>(r)",
    "cast from float32": "w = Cast<to = 1>(x) s = Mul(w, w) t = Cast<to = 10>(s) y = Sqrt(t)",
    "folded on the host": "s = Mul(small, small) y = Sqrt(s)",
    "folded at load": "s = Mul(large, large) r = Sqrt(s) y = Gather(r, second)",
    "in a sequence": "s = Mul(x, x) l = SequenceConstruct(x, s) t = ConcatFromSequence<axis = 0>(l)"
    " u = Gather(t, second) y = Sqrt(u)",
    "in a branch": f"y = If(yes) <{BRANCHES}>",
    "from a function": "s = local.Square(x) y = Sqrt(s)",
}


@pytest.mark.parametrize("name", MAGNITUDES)
def test_squares_neither_overflow_nor_round(name):
    constants = {"small": X, "large": X.repeat(40, 0), "one": np.float16(1), "yes": np.array(True)}
    constants |= {"shape": np.int64([1, 3]), "second": np.int64([1])}
    text = f"g (float16[1, 3] x) => (y) {{ {MAGNITUDES[name]} }} {FUNCTION}"
    (y,) = session_of(text, **constants).run(None, {"x": X})
    np.testing.assert_array_equal(y, abs(X), strict=True)


def test_bfloat16_keeps_float32_too():
    text = "g (bfloat16[2] x, bfloat16[2] z) => (y) { s = Add(x, z) y = Sub(s, x) }"
    x, z = np.array([[512, 4096], [1, 0.5]]).astype("bfloat16")
    np.testing.assert_array_equal(session_of(text).run(None, {"x": x, "z": z})[0], z, strict=True)


def test_outputs_are_rounded_and_their_readers_do_not_see_that():
    text = """g (float16[1, 3] x) => (s, y, seq(float16) both, bits) {
        s = Mul(x, x)  y = Sqrt(s)  both = SequenceConstruct(x, s)  bits = BitCast<to = 4>(s)
    }"""
    s, y, both, bits = session_of(text, 26).run(None, {"x": X})
    squares = np.float16([[np.inf, np.inf, X[0, 2] ** 2]])
    for got, wanted in (s, squares), (y, abs(X)), (both[1], squares), (bits, squares.view("u2")):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_casts_round_where_no_arithmetic_reads_them_and_on_constants():
    text = """g (float[2] x) => (back, flags, weighed) {
        h = Cast<to = 10>(x)  back = Cast<to = 1>(h)  flags = IsInf(h)
        rounded = Cast<to = 10>(w)  same = Abs(rounded)  weighed = Cast<to = 1>(same)
    }"""
    x, rounded = np.float32([1e5, 1.0001]), [np.inf, 1]
    results = session_of(text, w=x).run(None, {"x": x})
    assert [result.tolist() for result in results] == [rounded, [True, False], rounded]


def test_a_loop_carries_its_state_in_16_bits():
    text = """g (int64 n, float16[2] x) => (y) {
        y = Loop (n, "", x) <body = b (int64 i, bool c, float16[2] s) => (c, t) { t = Add(s, d) }>
    }"""
    session = session_of(text, d=np.float16(0.25))
    for turns in 8, 40:  # Unrolled, and not.
        (y,) = session.run(None, {"n": np.int64(turns), "x": np.float16([2048, 0])})
        assert y.tolist() == [2048, turns / 4]


@pytest.mark.parametrize(
    "node",
    [
        "t = Transpose(w) y = MatMul(x, t)",
        "y = Gemm<transB = 1>(x, w)",
        "k = Reshape(w, taps) i = Reshape(x, image) y = Conv(i, k)",
        "y = GatherND(w, row)",
    ],
)
def test_weights_are_never_held_in_float32(node):
    w, x = normal(1024, 512).astype("e"), normal(1, 512).astype("e")
    shapes = {"taps": np.int64([1024, 512, 1]), "image": np.int64([1, 512, 1])}
    before = GlobalCounters.mem_used
    text = f"g (float16[1, 512] x, int64[1, 1] row) => (y) {{ {node} }}"
    session = session_of(text, w=w, **shapes)
    (y,) = session.run(None, {"x": x, "row": [[7]]})
    wanted = w[7] if "row" in node else w.astype("f") @ x[0].astype("f")
    np.testing.assert_allclose(y.ravel(), wanted, 1e-3, 1e-4)
    assert {x.dtype for x in session._executor.all_params()} == {dtypes.float16}
    assert GlobalCounters.mem_used - before < 1.5 * w.nbytes


def test_gradients_pass_through_values_that_16_bits_cannot_hold():
    text = "g (float16[1, 3] x) => (y) { s = Mul(x, w) t = Mul(s, s) y = Sqrt(t) }"
    executor = onnx.load(model_of(text, w=np.float16([1, 1, 1])))
    y = executor.run("forward", {"x": Tensor(X)}).output()
    y.sum().backward()
    assert y.dtype is dtypes.float16
    np.testing.assert_allclose(executor.all_params()[0].grad.numpy(), abs(X[0]), 1e-3)
