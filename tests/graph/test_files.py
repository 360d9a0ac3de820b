"""Programs as files, and `uopc run`."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.support import manual
from tests.support.paths import FIXTURES
from uopc import Tensor, nn
from uopc.cli import main
from uopc.errors import GraphError
from uopc.graph import Executor, Program
from uopc.graph.parameters import INITS

FIXTURE = FIXTURES / "program-v1.json"
X = np.arange(8, dtype=np.float32).reshape(2, 4)
EXPECTED = X.sum(1, keepdims=True) * 0.5 + [1, 2, 3]

names = st.text(min_size=1, max_size=5)
shapes = st.lists(st.integers(0, 99) | names, max_size=3)
dtypes = st.sampled_from([None, "bfloat16", "int8", "float64", "bool"])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
leaves |= arrays(st.sampled_from(["f2", ">f8", "u8", "?"]), array_shapes(min_dims=0, min_side=0))
keys = st.sampled_from(["float", "map", "array"]) | names
attributes = st.recursive(leaves, lambda x: st.lists(x) | st.dictionaries(keys, x), max_leaves=4)


@st.composite
def programs(draw):
    program = Program(draw(st.dictionaries(names, st.integers(0, 1 << 40), max_size=2)))
    for name in draw(st.sets(names.filter(lambda name: "/" not in name), max_size=2)):
        g = program.graph(name)
        for value in draw(st.lists(names.filter(lambda n: ":" not in n), max_size=5, unique=True)):
            kind = draw(st.integers(0, 3))
            if kind == 0:
                g.input(value, draw(st.none() | shapes | st.just([None])), draw(dtypes))
            elif kind == 1:
                init, frozen = draw(st.sampled_from(list(INITS))), draw(st.booleans())
                g.param(value, draw(shapes), init, draw(dtypes), frozen, draw(st.floats(-9, 9)))
            else:
                inputs = draw(st.lists(st.none() | names, max_size=2))
                held = draw(st.dictionaries(names.map("_{}".format), attributes, max_size=2))
                outputs = draw(st.none() | st.integers(1, 3))
                g.op(draw(names), *inputs, name=value, outputs=outputs, **held)
        for output in draw(st.lists(names, max_size=2, unique=True)):
            g.output(output, draw(names))
    return program


def spelled(value):
    """Tells apart what == does not: 1 and 1.0, the two zeros, and the types of arrays."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    return [spelled(item) for item in value] if isinstance(value, tuple | list) else repr(value)


@given(programs())
def test_any_program_survives_a_save_and_a_load(tmp_path_factory, program):
    program.save(path := tmp_path_factory.getbasetemp() / "drawn.json")
    loaded = Program.load(path)
    assert loaded == program
    assert loaded.dims == program.dims
    assert spelled(loaded._parts()) == spelled(program._parts())
    assert [list(g.outputs) for g in loaded.graphs.values()] == [
        list(g.outputs) for g in program.graphs.values()
    ]


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(reversed_keys(json.loads(text))).encode(),
    ],
)
def test_a_file_of_version_1_runs_however_it_was_saved(tmp_path, rewrite):
    (tmp_path / "p.json").write_bytes(rewrite(FIXTURE.read_text()))
    result = Executor(Program.load(tmp_path / "p.json")).run("forward", {"x": X})
    np.testing.assert_array_equal(result.output().numpy(), EXPECTED)


@pytest.mark.parametrize(
    ("old", "new", "place"),
    [
        ('"op": "matmul",', '"op": "matmul"', r"line \d+ column \d+"),
        ('"op": "matmul",', "", r"graph 'forward', nodes\[0\]: the key 'op' is missing"),
        ('"op": "matmul",', '"op": "matmul", "op": "add",', "the key 'op' twice"),
        ('"init"', '"inti"', r"params\[0\]: unknown key 'inti'"),
        ('"ones"', '"onse"', "parameter 'w': unknown init"),
        ('["Batch", 4]', '["Batch", -4]', "input 'x': -4"),
        ('"shape": [3]', '"shape": [4]', "node 'bias', attribute 'value'"),
        ('"version": 1', '"version": 2', "version 2"),
    ],
)
def test_a_damaged_file_gets_a_message_with_the_place(tmp_path, old, new, place):
    (tmp_path / "p.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(GraphError, match=rf"cannot read .*p\.json.*{place}"):
        Program.load(tmp_path / "p.json")


@given(st.data())
def test_no_damage_gets_any_other_error(tmp_path_factory, data):
    document = place = json.loads(FIXTURE.read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(place) if isinstance(place, dict) else range(len(place)))
        )
        if not (
            isinstance(place[key], dict | list) and place[key] and data.draw(st.integers(0, 5))
        ):
            break
        place = place[key]
    place[key] = data.draw(st.sampled_from([None, -1, 1e400, 2**70, "", "x", [], [[]], {}, True]))
    (path := tmp_path_factory.getbasetemp() / "damaged.json").write_text(json.dumps(document))
    try:
        outputs = Executor(Program.load(path)).run("forward", {"x": X}).outputs
    except GraphError:
        return
    assert all(tensor.numpy().shape == tensor.shape for tensor in outputs.values())


def test_a_program_prints_as_text():
    assert str(Program.load(FIXTURE)).splitlines()[:6] == [
        "dims Hidden=3",
        "",
        "graph forward:",
        "  input x: [Batch, 4]",
        "  param w: [4, Hidden] = ones * 0.5",
        "  hidden = matmul(x, w)",
    ]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.savez("in.npz", x=X)
    nn.state.safe_save({"x": Tensor(X)}, "in.safetensors")
    nn.state.safe_save({"forward/w": Tensor.zeros(4, 3)}, "p.safetensors")
    Path("bad.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    np.save("object.npy", np.array([print]))


@pytest.mark.parametrize("source", ["x.npy", "x=x.npy", "in.npz", "in.safetensors"])
def test_run_reads_and_writes_each_kind_of_file(folder, source):
    readers = {
        "y.npy": np.load,
        "y.npz": lambda path: np.load(path)["y"],
        "y.safetensors": lambda path: nn.state.safe_load(path)["y"].numpy(),
    }
    for target, read in readers.items():
        assert main(["run", str(FIXTURE), source, "-o", target]) == 0
        np.testing.assert_array_equal(read(target), EXPECTED)


def test_run_loads_parameters_and_prints(folder, capsys):
    assert main(["run", str(FIXTURE), "--params", "p.safetensors", "x.npy"]) == 0
    assert capsys.readouterr().out == "y: float32[2, 3]\n[[1. 2. 3.]\n [1. 2. 3.]]\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "'x' is missing"),
        (["bad.npy"], "not a whole NumPy file"),
        (["object.npy"], "not a whole NumPy file"),
        (["x.npy", "x.npy"], "too many"),
        (["x.npy", "-o", "y.txt"], "ends in"),
        (["x.npy", "--graph", "g"], "pick one with --graph"),
        (["x.npy", "--dim", "Batch=3"], "'Batch' is 3"),
    ],
)
def test_a_mistake_gets_one_line(folder, capsys, words, message):
    assert main(["run", str(FIXTURE), *words]) == 1
    assert re.fullmatch(f"uopc run: .*{message}.*\n", capsys.readouterr().err)


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = manual.code("programs.md")
    assert "assert" in code
    exec(code, {})


def test_a_damaged_array_gets_one_line(tmp_path, capsys):
    (g := (program := Program()).graph("f")).output("y", g.input("x", None))
    program.save(model := tmp_path / "net.json")
    np.save(npy := tmp_path / "x.npy", np.ones(2, np.float32))
    npy.write_bytes(npy.read_bytes().replace(b"(2,)", b"(2, "))
    with zipfile.ZipFile(npz := tmp_path / "x.npz", "w") as archive:
        archive.writestr("x", "text")
    for path in npy, npz:
        assert main(["run", str(model), str(path)]) == 1
        assert str(path) in capsys.readouterr().err
