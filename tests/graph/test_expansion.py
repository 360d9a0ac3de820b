"""Small Programs that stand for a great many nodes."""

import itertools

import numpy as np
import pytest

from uopc import Tensor, jit
from uopc.cli import main
from uopc.errors import GraphError
from uopc.graph import Executor, Program, RuntimeConfig, expansion, register_op
from uopc.viz.programs import program_html


@pytest.fixture(autouse=True)
def built():
    """Notes each leaf that is built, and ends a test that would go on to build them all."""
    leaves = []

    @register_op("leaf")
    def leaf(x):
        leaves.append(x)
        assert len(leaves) < 1000
        return x + 1

    return leaves


@register_op("through", context=True, subgraphs=["body"])
def through(context, x, *, body: str):
    return context.call(body, [x])


def nested(levels, link, shape=(None,), **dims):
    """`link` makes the nodes by which each graph uses the one below. The outermost is "top"."""
    program, names = Program(dims), [*(f"g{level}" for level in range(levels)), "top"]
    (g := program.graph("g0")).output("y", g.op("leaf", g.input("x", shape)))
    for inner, name in itertools.pairwise(names):
        (g := program.graph(name)).output("y", link(g, g.input("x", shape), inner))
    return program


def twice(g, x, inner):
    return g.op("call", g.op("call", x, graph=inner), graph=inner)


def twice_through_an_op(g, x, inner):
    return g.op("through", g.op("through", x, body=inner), body=inner)


def repeated(n):
    return lambda g, x, inner: g.op("repeat", x, graph=inner, n=n)


def run(program, size=2, **dims):
    inputs = {"x": np.zeros(size, np.float32)}
    return Executor(program, RuntimeConfig(dims)).run("top", inputs)["y"].tolist()[0]


TOO_LARGE = {
    "calls": nested(30, twice),
    "repeats": nested(2, repeated(65536)),
    "short repeats": nested(30, repeated(2)),
    "a named count": nested(3, repeated("N*2"), N=500),
    "an op of one's own": nested(30, twice_through_an_op),
}


@pytest.mark.parametrize("program", TOO_LARGE.values(), ids=TOO_LARGE)
def test_too_large_a_program_is_shown_but_never_expanded(program, built, tmp_path, capsys):
    program.save(path := tmp_path / "p.json")
    loaded = Program.load(path)
    assert "graph top:" in str(loaded)
    assert "<svg" in program_html(loaded)
    traced = jit(lambda x: Executor(loaded).run("top", {"x": x})["y"])
    for use in loaded.check, lambda: run(loaded), lambda: traced(Tensor([0.0])):
        with pytest.raises(GraphError, match=r"graph '\w+', node .*too many nodes"):
            use()
    np.save(tmp_path / "x.npy", np.zeros(2, np.float32))
    assert main(["run", str(path), str(tmp_path / "x.npy"), "--graph", "top"]) == 1
    assert "too many nodes" in capsys.readouterr().err
    assert not built


def test_a_count_is_that_of_the_run(built):
    with pytest.raises(GraphError, match="too many nodes"):
        run(nested(3, repeated("N"), N=2), N=1000)
    by_the_input = nested(3, repeated("N"), ("N",), N=1000)
    by_the_input.check()
    with pytest.raises(GraphError, match="too many nodes"):
        run(by_the_input, size=1000)
    assert not built
    assert run(by_the_input, size=2) == run(TOO_LARGE["a named count"], N=1) == 8


def test_what_does_not_run_does_not_count():
    program = nested(30, twice)
    (g := program.graph("never")).output("y", repeated(0)(g, g.input("x", (1,)), "top"))
    executor = Executor(program)
    assert executor.run("g3", {"x": [0.0]})["y"].tolist() == [8]
    assert executor.run("never", {"x": [0.0]})["y"].tolist() == [0]


@pytest.mark.parametrize(("n", "shape"), [(3, (None,)), ("N", ("N",))])
def test_the_limit_is_exact(n, shape, monkeypatch):
    def link(g, x, inner):
        return twice(g, x, inner) if g.name == "top" else repeated(n)(g, x, inner)

    nodes = 2 * (1 + 3 * 2)  # Each call has the repeat, and three turns with a leaf in each.
    monkeypatch.setattr(expansion, "MAX_NODES", nodes)
    assert run(nested(2, link, shape), size=3) == 6
    monkeypatch.setattr(expansion, "MAX_NODES", nodes - 1)
    with pytest.raises(GraphError, match=f"at least {nodes},"):
        run(nested(2, link, shape), size=3)


def test_the_longest_repeat_of_a_large_graph_is_allowed():
    program = nested(1, repeated(65536))
    for _ in range(200):
        program.graph("g0").op("neg", "x")
    program.check()


def test_parameters_are_sought_once_in_each_graph():
    """There are 2^46 paths from the top to the bottom."""
    program = Program()
    for level, side in itertools.product(range(47), "ab"):
        x = (g := program.graph(f"{side}{level}")).input("x", (1,))
        for callee in (f"a{level - 1}", f"b{level - 1}") if level else ():
            x = g.op("call", x, graph=callee)
        g.output("y", x)
    assert Executor(program).all_params() == []


def test_a_repeat_without_parameters_is_not_expanded_to_look_for_them(built):
    assert Executor(nested(2, repeated("N"), ("N",))).all_params() == built == []


def test_an_array_of_very_many_empty_rows_prints_briefly():
    (g := Program().graph("f")).op("constant", value=np.empty((1 << 20, 0), np.float32))
    assert str(g).endswith("constant(value=float32[1048576, 0])")
