"""Each op of a Program against NumPy, or against the layer of uopc.nn that PyTorch's tests hold."""

import numpy as np
import pytest

from uopc import Context, GlobalCounters, Tensor, nn
from uopc.graph import Executor, Program, RuntimeConfig, registry

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 2, 3, 4), np.float32)
W, B = RNG.standard_normal((4, 5), np.float32), RNG.standard_normal(5, np.float32)
POSITIVE, WHOLE, OTHER = np.abs(X) + 0.1, np.round(X), np.round(Y)
IDS = np.array([[3, 0, 1], [2, 2, 0]])


def executor_of(op, inputs, attributes, training=False):
    program = Program(dims={"Six": 6, "Two": 2})
    g = program.graph("f")
    values = [g.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(inputs)]
    made = g.op(op, *values, name="n", **attributes)
    for number, value in enumerate(made if isinstance(made, tuple) else [made]):
        g.output(f"y{number}", value)
    return Executor(program, RuntimeConfig(training=training))


def outputs_of(executor, inputs):
    result = executor.run("f", {f"x{n}": x for n, x in enumerate(inputs)})
    return [result[name].numpy() for name in result]


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


ROWS = [
    ("identity", [X], {}, X),
    ("neg", [X], {}, -X),
    ("relu", [X], {}, np.maximum(X, 0)),
    ("gelu", [X], {}, X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3)))),
    ("silu", [X], {}, X / (1 + np.exp(-X))),
    ("sigmoid", [X], {}, 1 / (1 + np.exp(-X))),
    ("tanh", [X], {}, np.tanh(X)),
    ("exp", [X], {}, np.exp(X)),
    ("log", [POSITIVE], {}, np.log(POSITIVE)),
    ("sqrt", [POSITIVE], {}, np.sqrt(POSITIVE)),
    ("transpose", [X], {}, X.swapaxes(-1, -2)),
    ("add", [X, Y[0]], {}, X + Y[0]),
    ("sub", [X, Y], {}, X - Y),
    ("mul", [X, Y], {}, X * Y),
    ("div", [X, POSITIVE], {}, X / POSITIVE),
    ("mod", [X * 5, POSITIVE], {}, X * 5 % POSITIVE),
    ("mod", [IDS - 2, np.array(3)], {}, (IDS - 2) % 3),
    ("pow", [POSITIVE, Y], {}, POSITIVE**Y),
    ("matmul", [X, W], {}, X @ W),
    ("sum", [X], {"dims": []}, X.sum()),
    ("sum", [X], {"dims": [2, 0], "keepdim": True}, X.sum((0, 2), keepdims=True)),
    ("mean", [X], {"dims": [-1, 1]}, X.mean((1, 2))),
    ("max", [X], {"dims": [0, 2]}, X.max((0, 2))),
    ("min", [X], {"dims": 1}, X.min(1)),
    ("var", [X], {"dims": [0, 1]}, X.var((0, 1), ddof=1)),
    ("var", [X], {"correction": 0}, X.var()),
    ("softmax", [X], {"dim": 1}, softmax(X, 1)),
    ("cast", [X], {"dtype": "int32"}, X.astype(np.int32)),
    ("reshape", [X], {"shape": ["Six", -1]}, X.reshape(6, 4)),
    ("view", [X], {"shape": ["Two*Six", "Two"]}, X.reshape(12, 2)),
    ("permute", [X], {"dims": [2, 0, 1]}, X.transpose(2, 0, 1)),
    ("expand", [B], {"shape": ["Two", 5]}, np.stack([B, B])),
    ("concat", [X, Y, X], {"dim": 1}, np.concatenate([X, Y, X], 1)),
    ("split", [X], {"dim": -1, "chunks": 2}, np.split(X, 2, -1)),
    ("split", [B], {"chunks": 3}, [B[:2], B[2:4], B[4:]]),
    ("embedding", [IDS, W], {}, W[IDS]),
    ("linear", [X, W], {}, X @ W),
    ("linear", [X, W, B], {}, X @ W + B),
    ("layer_norm", [X], {}, normalised(X, -1)),
    ("layer_norm", [X, Y[0], Y[1]], {}, normalised(X, (1, 2)) * Y[0] + Y[1]),
    ("batch_norm", [X], {}, X / np.sqrt(np.float32(1 + 1e-5))),
    ("dropout", [X], {"p": 0.5}, X),
    (
        "cross_entropy",
        [X, IDS],
        {},
        -np.log(np.take_along_axis(softmax(X), IDS[..., None], 2)).mean(),
    ),
    ("cross_entropy", [X, softmax(Y)], {}, -(np.log(softmax(X)) * softmax(Y)).sum(2).mean()),
    ("mse_loss", [X, Y], {}, ((X - Y) ** 2).mean()),
    ("eq", [WHOLE, OTHER], {}, WHOLE == OTHER),
    ("ne", [WHOLE, OTHER], {}, WHOLE != OTHER),
    ("lt", [WHOLE, OTHER], {}, WHOLE < OTHER),
    ("le", [WHOLE, OTHER], {}, WHOLE <= OTHER),
    ("gt", [WHOLE, OTHER], {}, WHOLE > OTHER),
    ("ge", [WHOLE, OTHER], {}, WHOLE >= OTHER),
    ("and", [WHOLE, OTHER], {}, np.logical_and(WHOLE, OTHER)),
    ("or", [WHOLE, OTHER > 0], {}, np.logical_or(WHOLE, OTHER > 0)),
    ("not", [IDS], {}, IDS == 0),
    ("constant", [], {"value": [[1.5, -np.inf]]}, np.float32([[1.5, -np.inf]])),
    ("constant", [], {"value": IDS}, IDS),
    ("constant", [], {"value": "Six", "dtype": "uint8", "shape": ["Two"]}, np.uint8([6, 6])),
    ("range", [], {"start": 1, "stop": "Six", "step": 2}, np.arange(1, 6, 2)),
    ("repeat", [X, Y], {"op": "mul", "n": "Two"}, X * Y * Y),
    ("repeat", [X], {"op": "softmax", "dim": 0, "n": 2}, softmax(softmax(X, 0), 0)),
    ("fused_matmul_add", [X, W, B], {}, X @ W + B),
    ("fused_add_relu", [X, Y], {}, np.maximum(X + Y, 0)),
    ("fused_sub_relu", [X, Y], {}, np.maximum(X - Y, 0)),
    ("fused_matmul_relu", [X, W], {}, np.maximum(X @ W, 0)),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "expected"), ROWS, ids=[r[0] for r in ROWS])
def test_op(op, inputs, attributes, expected):
    got = outputs_of(executor_of(op, inputs, attributes), inputs)
    for part, wanted in zip(
        got, expected if isinstance(expected, list) else [expected], strict=True
    ):
        np.testing.assert_allclose(part, wanted, 2e-5, 2e-6, strict=True)


def test_every_built_in_op_is_tested():
    modules = ("uopc.graph.ops", "uopc.graph.calls", "uopc.graph.layers")
    built_in = {name for name, op in registry._ops.items() if op.function.__module__ in modules}
    elsewhere = {"call", "multi_head_attention", "transformer_block"}
    assert built_in == {row[0] for row in ROWS} | elsewhere


def load_into(layer, executor):
    for tensor in executor.all_params():  # Biases start as zeros, which would hide a fault.
        tensor.detach().assign(Tensor.randn(tensor.shape) / 2)
    state = {key.removeprefix("f/n."): tensor for key, tensor in executor.named_params().items()}
    assert state.keys() == nn.state.get_state_dict(layer).keys()
    nn.state.load_state_dict(layer, state)
    return layer


@pytest.mark.parametrize("causal", [{}, {"causal": False}])
@pytest.mark.parametrize(
    ("op", "layer"),
    [("multi_head_attention", nn.MultiHeadAttention), ("transformer_block", nn.TransformerBlock)],
)
def test_attention_and_blocks_equal_the_layers(op, layer, causal):
    executor = executor_of(op, [X], {"n_heads": 2, **causal})
    expected = load_into(layer(4, 2), executor)(Tensor(X), is_causal=not causal).numpy()
    np.testing.assert_allclose(outputs_of(executor, [X])[0], expected, 1e-4, 1e-5)


def test_training_turns_on_batch_statistics_and_dropout():
    scale, shift = B[:3], B[2:]
    executor = executor_of("batch_norm", [X, scale, shift], {"momentum": 0.5}, training=True)
    expected = normalised(X, (0, 2)) * scale[:, None] + shift[:, None]
    np.testing.assert_allclose(outputs_of(executor, [X, scale, shift])[0], expected, 1e-4, 1e-5)
    mean = executor.named_params()["f/n.running_mean"]
    np.testing.assert_allclose(mean.numpy(), X.mean((0, 2)) / 2, 1e-5)
    assert not mean.is_param

    ones = np.ones(400, np.float32)
    executor = executor_of("dropout", [ones], {"p": 0.75}, training=True)
    first, second = (outputs_of(executor, [ones])[0] for _ in range(2))
    assert set(first) == {0, 4}
    assert (first != second).any()
    executor.config.training = False
    with Context(TRAINING=1):
        assert set(outputs_of(executor, [ones])[0]) == {1}


@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("var", ["ABC"], {"dims": [0, 2]}),
        ("layer_norm", ["ABC", "BC"], {}),
        ("dropout", ["ABC"], {}),
        ("reshape", ["ABC"], {"shape": ["C", -1]}),
        ("concat", ["AC", "BC"], {}),
        ("cross_entropy", ["ABC", "ABC"], {}),
        ("batch_norm", [["A", 3, "B"]], {}),
        ("multi_head_attention", [["A", "B", 4], ["A", "C", 4]], {"n_heads": 2}),
        ("range", ["AB"], {"start": "A", "stop": "A*B", "step": 2}),
        ("constant", ["AB"], {"value": "A*100000000", "shape": ["B"]}),  # Its bound needs int64.
    ],
)
def test_a_size_that_varies_counts_by_its_value_and_not_its_bound(op, shapes, attributes):
    g = (program := Program()).graph("f")
    values = [g.input(f"x{n}", list(shape)) for n, shape in enumerate(shapes)]
    g.output("y", g.op(op, *values * (op not in ("range", "constant")), **attributes))

    def results(executor, **dims):
        Tensor.manual_seed(0)
        rng, sizes = np.random.default_rng(0), [[dims.get(n, n) for n in s] for s in shapes]
        outputs = outputs_of(executor, [rng.random(shape, np.float32) for shape in sizes])
        return outputs + [param.numpy() for param in executor.all_params()]

    varying = Executor(program, RuntimeConfig(training=True))
    results(varying, A=2, B=3, C=4)
    params = {key: Tensor(param.numpy()) for key, param in varying.named_params().items()}
    fixed = Executor(program, varying.config, params=params)
    for got, wanted in zip(*(results(e, A=3, B=5, C=2) for e in (varying, fixed)), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5, strict=True)
    compiled = GlobalCounters.compile_count
    results(varying, A=4, B=7, C=3)
    assert GlobalCounters.compile_count == compiled
