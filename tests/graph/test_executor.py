"""Dimensions, parameters, sub-graphs and errors of the Executor."""

import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.paths import EXAMPLES
from uopc import GlobalCounters, Tensor, jit, nn
from uopc.errors import GraphError
from uopc.graph import Executor, Program, RuntimeConfig, register_op

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def layer(**dims):
    program = Program(dims={"Hidden": 6, **dims})
    g = program.graph("f")
    g.output("y", g.op("softmax", "hidden"))  # Before what it reads.
    g.op("matmul", g.input("x", ("Batch", "Time", 4)), g.param("w", (4, "Hidden")), name="hidden")
    g.output("mean", g.op("mean", "hidden", dims=[1]))
    return program


def test_a_dimension_that_varies_turns_symbolic():
    executor = Executor(layer())
    w = executor.all_params()[0].numpy()
    for turn, (batch, time) in enumerate([(2, 3), (3, 5), (1, 1), (7, 9), (2, 3), (5, 40)]):
        compiled = GlobalCounters.compile_count
        result = executor.run("f", {"x": (x := normal(batch, time, 4))})
        assert result["y"].shape == (batch, time, 6)
        np.testing.assert_allclose(result["mean"].numpy(), (x @ w).mean(1), 1e-4, 1e-5)
        np.testing.assert_allclose(result["y"].numpy()[-1].sum(), time, 1e-5)
        assert turn < 2 or GlobalCounters.compile_count == compiled
    for batch, time in (200, 3), (0, 2):
        assert executor.run("f", {"x": normal(batch, time, 4)})["mean"].shape == (batch, 6)


def test_gradients_pass_through_symbolic_sizes():
    executor = Executor(layer())
    (w,) = executor.all_params()
    for time in 2, 3, 5:
        x, w.grad = Tensor(normal(2, time, 4), requires_grad=True), None
        executor.run("f", {"x": x})["mean"].square().sum().backward()
        for got, expected in zip(
            (x.grad, w.grad), (x @ w).mean(1).square().sum().gradient(x, w), strict=True
        ):
            np.testing.assert_allclose(got.numpy(), expected.numpy(), 1e-4, 1e-5)


def test_a_dimension_that_cannot_be_symbolic_stays_plain():
    program = Program()
    g = program.graph("f")
    g.output("y", g.op("sub", *g.op("split", g.input("x", ("Batch", "N")), dim=1, chunks=2)))
    executor = Executor(program)
    for shape in (2, 4), (3, 6), (4, 6), (5, 8):
        left, right = np.split(x := normal(*shape), 2, 1)
        np.testing.assert_array_equal(executor.run("f", {"x": x}).output().numpy(), left - right)
    with pytest.raises(GraphError, match="node 'sub_1'"):
        executor.run("f", {"x": normal(2, 5)})
    compiled = GlobalCounters.compile_count
    executor.run("f", {"x": normal(9, 8)})
    assert GlobalCounters.compile_count == compiled


def test_intermediates_are_as_of_their_run_and_cost_nothing_until_asked():
    program = Program()
    g = program.graph("f")
    dropped = g.op("dropout", g.op("mul", g.input("x", (50,)), g.param("w", (50,))), name="dropped")
    g.op("exp", g.op("sum", dropped), name="unused")
    g.output("y", g.op("neg", dropped))
    executor, x = Executor(program, RuntimeConfig(training=True)), Tensor(normal(50))
    executor.run("f", {"x": x})
    GlobalCounters.reset()
    result = executor.run("f", {"x": x})
    assert GlobalCounters.kernel_count <= 3  # The mask, the output and the random counter.
    executor.set_param_by_key("f/w", np.zeros(50, np.float32))
    x.assign(0).realize()
    executor.config.training = False
    Tensor.manual_seed(5)
    np.testing.assert_array_equal(result.values["dropped"].numpy(), -result["y"].numpy())
    drawn = Tensor.rand(3).tolist()
    Tensor.manual_seed(5)
    assert Tensor.rand(3).tolist() == drawn
    assert {"x", "w", "unused", "y"} <= set(result.values)


def test_results_do_not_share_elements_with_parameters():
    program = Program()
    g = program.graph("f")
    g.output("y", g.op("transpose", g.param("w", (2, 2), "ones")))
    executor = Executor(program)
    executor.run("f")["y"].detach().assign(7).realize()
    assert executor.all_params()[0].tolist() == [[1, 1], [1, 1]]


def test_the_config_wins_then_the_inputs_then_the_program():
    program = Program(dims={"N": 2})
    g = program.graph("f")
    g.output("y", g.op("add", g.input("x", ("N",)), g.param("b", ("N",), "ones")))
    assert Executor(program).all_params()[0].shape == (2,)
    executor = Executor(program)
    assert executor.run("f", {"x": [1, 2, 3.0]})["y"].tolist() == [2, 3, 4]
    with pytest.raises(GraphError, match=r"'f/b' is float32\[3\], and cannot change"):
        executor.run("f", {"x": normal(4)})
    executor.config.dims["N"] = 5
    with pytest.raises(GraphError, match="'N' is 5 by the RuntimeConfig"):
        executor.run("f", {"x": normal(3)})
    half = Executor(program, RuntimeConfig(default_dtype="float16"))
    assert half.run("f", {"x": [1.0, 2.0]})["y"].dtype.name == "float16"


def test_a_dimension_that_nothing_names_gets_one_warning(recwarn):
    program = single("reshape", ("N",), shape=["Rows*2", -1])
    executor = Executor(program, RuntimeConfig({"N": 4, "Rows": 1}))
    executor.config.dims["Rwos"] = 2
    for _ in range(2):
        assert executor.run("f", {"a": normal(4)})["y"].shape == (2, 2)
    assert [str(warning.message).split()[-1] for warning in recwarn] == ["'Rwos'"]


@pytest.mark.parametrize(
    ("init", "shape", "mean", "std"),
    [
        ("normal", (60, 200), 0, 1),
        ("uniform", (60, 200), 0.5, 12**-0.5),
        ("xavier_uniform", (60, 200), 0, (2 / 260) ** 0.5),
        ("xavier_normal", (20, 60, 10), 0, (2 / 800) ** 0.5),
        ("kaiming_uniform", (60, 200), 0, 0.1),
        ("kaiming_normal", (20000,), 0, 0.01),
    ],
)
def test_first_values(init, shape, mean, std):
    Tensor.manual_seed(0)
    (program := Program()).graph("f").param("w", shape, init)
    values = Executor(program).all_params()[0].numpy()
    assert (values.mean(), values.std()) == pytest.approx((mean, std), abs=0.03 * std)
    assert (abs(values - mean).max() > 2 * std) == init.endswith("normal")


def stack(shared):
    program = Program(dims={"D": 4})
    g = program.graph("scale")
    g.output("y", g.op("mul", g.input("x", ("N", "D")), g.param("s", ("D",))))
    g = program.graph("block")
    h, c = g.input("h", ("N", "D")), g.input("c", ("N", "D"))
    g.output(
        "h",
        g.op("add", g.op("matmul", g.op("call", h, graph="scale"), g.param("w", ("D", "D"))), c),
    )
    g = program.graph("main")
    x = g.input("x", ("Batch", "D"))
    g.output("y", g.op("repeat", x, x, graph="block", n=2, shared=shared, name="r"))
    return program


@pytest.mark.parametrize(
    ("shared", "keys"),
    [
        (True, [("scale/s", "block/w")] * 2),
        (False, [(f"main/r.{n}.scale/s", f"main/r.{n}.w") for n in (0, 1)]),
    ],
)
def test_repeat_with_shared_or_separate_parameters(shared, keys):
    executor = Executor(stack(shared))
    params = {key: tensor.numpy() for key, tensor in executor.named_params().items()}
    assert list(params) == sorted({key for pair in keys for key in pair})
    h = x = normal(3, 4)
    for s, w in keys:
        h = h * params[s] @ params[w] + x
    np.testing.assert_allclose(executor.run("main", {"x": x})["y"].numpy(), h, 1e-4, 1e-5)
    assert len(executor.graph_params("main")) == 4 * (not shared)


def test_parameters_depend_on_the_seed_alone():
    def values(names):
        Tensor.manual_seed(3)
        program = Program()
        for name in names:
            program.graph("f").param(name, (5,))
        return {key: x.tolist() for key, x in Executor(program).named_params().items()}

    assert values("abc") == values("cab")


def test_freezing_updating_and_saving(tmp_path):
    executor, x = Executor(stack(True)), normal(3, 4)
    executor.freeze("scale/s")
    before = [tensor.tolist() for tensor in executor.all_params()]
    optimizer = nn.optim.SGD(executor.all_params(), lr=0.1)
    executor.save_params(tmp_path / "p.safetensors")
    with Tensor.train():
        executor.run("main", {"x": x})["y"].sum().backward()
        optimizer.step()
    after = [tensor.tolist() for tensor in executor.all_params()]
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True]
    for bad in np.zeros(5, np.float32), np.full(4, 0.1):
        with pytest.raises(GraphError, match="'scale/s'"):
            executor.update_params({"block/w": np.zeros((4, 4), np.float32), "scale/s": bad})
    assert [tensor.tolist() for tensor in executor.all_params()] == after
    executor.load_params(tmp_path / "p.safetensors")
    assert [tensor.tolist() for tensor in executor.all_params()] == before
    twin = Executor(stack(True), params=executor.named_params())
    assert twin.all_params()[0] is executor.all_params()[0]
    with pytest.raises(GraphError, match="no parameter 'nope'"):
        Executor(stack(True), params={"nope": Tensor(0.0)}).named_params()


def test_parameters_that_a_trace_first_needs_are_real():
    program = Program()
    g = program.graph("f")
    g.output("y", g.op("transformer_block", g.input("x", ("T", "D")), n_heads=2))
    executor, x = Executor(program), Tensor(normal(3, 4))
    with pytest.raises(GraphError, match="D"):
        executor.named_params()
    traced = jit(lambda x: executor.run("f", {"x": x})["y"])(x).numpy()
    np.testing.assert_allclose(executor.run("f", {"x": x})["y"].numpy(), traced, 1e-5, 1e-6)


@register_op("positives", outputs=2)
def positives(x, *, above: float = 0.0):
    return x[x > above], x.max()


def test_an_op_that_reads_values_splits_the_plan():
    program = Program()
    g = program.graph("f")
    x = g.op("mul", g.input("x", ("N",)), g.param("w", (), "ones", scale=2))
    kept, highest = g.op("positives", x, above=1)
    g.output("y", g.op("div", kept, highest))
    g.output("x", x)
    executor = Executor(program)
    assert executor.run("f", {"x": [-1, 1, 2.0]})["y"].tolist() == [0.5, 1]
    assert executor.run("f", {"x": [4, 0, 1, 2.0]})["y"].tolist() == [1, 0.25, 0.5]
    with pytest.raises(GraphError, match="'relu' is built in"):
        register_op("relu")(positives)


FAULTS = [
    (lambda g, x: g.op("add", x, g.op("neg", "n"), name="n"), "a cycle"),
    (lambda g, x: g.op("rellu", x, name="n"), "unknown op 'rellu': is it 'relu'"),
    (lambda g, x: g.op("sum", x, dim=0, name="n"), "unknown attribute 'dim'"),
    (lambda g, x: g.op("sum", x, keepdim="no", name="n"), "'keepdim' must be bool"),
    (lambda g, x: g.op("sum", x, dims=[2], name="n"), "out of range"),
    (lambda g, x: g.op("add", x, name="n"), "takes 2 inputs, got 1"),
    (lambda g, x: g.op("neg", "nowhere", name="n"), "nothing defines its input 'nowhere'"),
    (lambda g, x: g.op("split", x, name="n"), "needs the attribute 'chunks'"),
    (lambda g, x: g.op("split", x, chunks=3, name="n")[0], "does not split into 3"),
    (lambda g, x: g.op("matmul", x, x, name="n"), "inner sizes"),
    (lambda g, x: g.op("reshape", x, shape=["Q"], name="n"), "'Q' has no value"),
    (lambda g, x: g.op("expand", x, shape=[1 << 40, 1 << 40, 2, 3], name="n"), "overflow|too"),
    (lambda g, x: g.op("cast", x, dtype="complex64", name="n"), "unsupported dtype"),
    (lambda g, x: g.op("constant", value=0.5, dtype="int32", name="n"), "cannot hold"),
    (lambda g, x: g.op("constant", value=1e9, dtype="float16", name="n"), "cannot hold"),
    (lambda g, x: g.op("embedding", x, x, name="n"), "integer indices"),
    (lambda g, x: g.op("call", x, graph="f", name="n"), "call each other"),
    (lambda g, x: g.op("call", x, graph="g", name="n"), "no graph 'g'"),
    (lambda g, x: g.op("repeat", x, op="neg", n=2, p=1, name="n"), "unknown attribute 'p'"),
    (lambda g, x: g.op("transformer_block", x, n_heads=2, name="n"), "does not divide"),
    (lambda g, x: g.op("neg", 3.0, name="n"), "use the op 'constant'"),
    (lambda g, x: g.op("neg", Program().graph("h").input("x", ()), name="n"), "belongs to"),
]


@pytest.mark.parametrize(("build", "message"), FAULTS)
def test_a_fault_names_its_graph_and_node(build, message):
    def attempt():
        g = (program := Program()).graph("f")
        g.output("y", build(g, g.input("x", (2, 3))))
        Executor(program).run("f", {"x": normal(2, 3)})

    with pytest.raises(GraphError, match=f"graph 'f', node '(n|neg_1)'.*({message})"):
        attempt()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing"),
        ({"x": normal(1, 2, 4), "z": 0}, "no input 'z'"),
        ({"x": normal(2, 4)}, "'x': expected the shape"),
        ({"x": np.zeros((1, 2, 4))}, "'x': expected float32, got float64"),
        ({"x": np.zeros((1, 2, 4), complex)}, "'x': unsupported dtype"),
    ],
)
def test_a_bad_input_is_named(inputs, message):
    with pytest.raises(GraphError, match=f"graph 'f'.*{message}"):
        Executor(layer()).run("f", inputs)


def test_the_xor_example_learns():
    assert np.round(runpy.run_path(str(EXAMPLES / "xor.py"))["main"](), 1).tolist() == [0, 1, 1, 0]


def test_the_gpt_example_learns_as_a_program(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from gpt import trainer
    from gpt_program import ProgramGPT

    Tensor.manual_seed(0)
    step = trainer(ProgramGPT(context=8, width=16, heads=2, layers=2), 60, lr=0.02)
    losses = [step(Tensor([list(b"a program")]).int()).item() for _ in range(60)]
    assert losses[0] > 4 > 0.5 > losses[-1]


@register_op("squeezed")
def squeezed(x):
    return x.squeeze() * (2 if x.shape[0] == 3 else 1)


def single(op, *shapes, **attributes):
    g = (program := Program()).graph("f")
    g.output("y", g.op(op, *map(g.input, "ab", shapes), name="n", **attributes))
    return program


def test_an_op_sees_symbols_only_if_it_says_so():
    executor = Executor(single("squeezed", ("N",)))
    for size, expected in (2, [1, 1]), (3, [2, 2, 2]), (1, 1):
        assert executor.run("f", {"a": [1.0] * size})["y"].tolist() == expected


def test_a_symbolic_batch_of_one_has_no_statistics():
    executor = Executor(single("batch_norm", ("N", 3)), RuntimeConfig(training=True))
    for size in 2, 3:
        executor.run("f", {"a": normal(size, 3)})
    with pytest.raises(GraphError, match="2 or more values"):
        executor.run("f", {"a": normal(1, 3)})


def test_parameters_are_not_sized_by_a_guess():
    executor = Executor(single("batch_norm", (None, None)))
    assert executor.run("f", {"a": normal(2, 3)})["y"].shape == (2, 3)


def test_parameters_are_found_behind_indices_of_no_declared_dtype():
    g = (program := Program()).graph("f")
    tokens = g.op("embedding", g.input("ids", ("Batch", "Time")), g.param("table", (5, 4)))
    g.output("y", g.op("multi_head_attention", tokens, n_heads=2))
    assert len(Executor(program).all_params()) == 9


def test_parameters_load_before_a_run_tells_their_sizes(tmp_path):
    program, inputs = single("batch_norm", ("N", "C")), {"a": normal(2, 3)}
    trained = Executor(program, RuntimeConfig(training=True))
    trained.run("f", inputs)
    trained.config.training = False
    trained.save_params(path := tmp_path / "p.safetensors")
    (fresh := Executor(program)).load_params(path)
    assert fresh.run("f", inputs)["y"].tolist() == trained.run("f", inputs)["y"].tolist()
    nn.state.safe_save({"f/n.running_mean": Tensor.zeros(3)}, path)
    (fresh := Executor(program)).load_params(path)
    with pytest.raises(GraphError, match=r"lacks the parameter 'f/n\.running_var'"):
        fresh.run("f", inputs)


def test_threads_make_each_parameter_once():
    g = (program := Program()).graph("f")
    g.output("y", g.op("mul", g.input("x", ("N",)), g.param("w", ("N",))))
    executor = Executor(program)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda _: executor.run("f", {"x": [1.0] * 7})["y"].tolist(), range(4)))
    assert got == [executor.all_params()[0].tolist()] * 4


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("call", [], {"graph": "f"}, "takes 1 inputs, got 0"),
        ("call", [None], {"graph": "f"}, "left out"),
        ("repeat", ["x"], {"op": "rellu", "n": 0}, "unknown op 'rellu'"),
        ("repeat", ["x"], {"graph": "f", "n": 1, "p": 1}, "unknown attribute 'p'"),
        ("repeat", ["x"], {"n": 1}, "either"),
    ],
)
def test_check_looks_into_calls_and_repeats(op, inputs, attributes, message):
    (g := (program := single("neg", ())).graph("g")).input("x", ())
    g.op(op, *inputs, **attributes)
    with pytest.raises(GraphError, match=message):
        program.check()


def test_room_to_grow_is_limited_by_the_largest_value():
    executor = Executor(single("expand", ("Batch", "Time", 1), shape=["Batch", "Time", 5000]))
    before = GlobalCounters.mem_used
    for shape in (1, 4), (2, 5), (1, 100), (40, 2), (1, 600):
        result = executor.run("f", {"a": (a := normal(*shape, 1))})["y"]
        assert GlobalCounters.mem_used - before < 100 << 20
        np.testing.assert_array_equal(result.numpy()[..., -1:], a)
