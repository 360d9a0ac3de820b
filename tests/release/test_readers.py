"""A damaged file loads or gets a clear error, and no file or name becomes code or a path."""

import contextlib
import functools
import gzip
import io
import json
import operator
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.onnx.models import model_of
from tests.support import decoders
from tests.support.paths import FIXTURES
from uopc import Context, Tensor, Variable, dtypes, tuning
from uopc.cli import arrays
from uopc.codegen.cpu import lower, render, symbol_for
from uopc.codegen.cuda import render_cuda
from uopc.engine.autotune import database
from uopc.errors import DTypeError
from uopc.graph import Executor, Program
from uopc.llm import DecoderIR, ModelConfig
from uopc.llm.checkpoint import INDEX, Checkpoint
from uopc.nn import datasets
from uopc.nn.state import safe_load, safe_metadata
from uopc.onnx import InferenceSession
from uopc.opt import Scheduler, Target
from uopc.runtime.cpu.llvm import Library, compile_object
from uopc.settings import tuning_folder
from uopc.util import json_files

HOSTILE = '../../x"""\'\\\n*/ ; } @evil(){ #include <evil> %0 {0} \0\u202e'
VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 2, 7, 2**31, 2**62, 2**70, 0.5, 1e400, float("nan"), "", "x", "1",
     HOSTILE, [], [[]], [0], [0] * 70, [1] * 70, [0, 2**62], {}, {"": 1}]
)  # fmt: skip
HEADER = {
    "__metadata__": {"uopc_format": "1"},
    "empty": {"dtype": "F16", "shape": [0, 2], "data_offsets": [0, 0]},
    "weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]},
    "flags": {"dtype": "BOOL", "shape": [4], "data_offsets": [4, 8]},
}


def checkpoint(header):
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + bytes(range(8))


def fixture(name):
    return json.loads((FIXTURES / f"{name}-v1.json").read_text())


def read_kernel(path):
    kernel = tuning.load_kernel(path)
    assert "evil" not in tuning.source(Scheduler(kernel))


def read_entry(path):
    try:
        entry = database.entry_of(json_files.read_json(path))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    assert entry.path.resolve().parent.parent == tuning_folder().resolve()


def read_bundle(path):
    for entry in database.read_bundle(path):
        assert entry.path.resolve().parent.parent == tuning_folder().resolve()


def read_index(path):
    (path.parent / "shard").write_bytes(checkpoint(HEADER))
    (path.parent / INDEX).write_bytes(path.read_bytes())
    try:
        tensors = Checkpoint(path.parent).tensors()
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"{path}: {error}") from None
    assert {tensor.path.parent for tensor in tensors.values()} <= {path.parent}


def read_checkpoint(path):
    with contextlib.suppress(DTypeError):
        assert all(t.numpy().shape == t.shape for t in safe_load(path).values())
    safe_metadata(path)


DOCUMENTS = {
    "kernel": (fixture("kernel"), read_kernel),
    "entry": (fixture("tuning"), read_entry),
    "bundle": (fixture("tuning-bundle"), read_bundle),
    "program": (fixture("program"), Program.load),
    "config": (decoders.CONFIG, ModelConfig.load),
    "ir": (fixture("decoder"), DecoderIR.load),
    "backward ir": (fixture("decoder-backward"), DecoderIR.load),
    "index": ({"weight_map": {"weight": "shard", "flags": "shard"}}, read_index),
    "checkpoint": (HEADER, read_checkpoint),
}


def places(value, route=()):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    return [route, *(place for key in keys for place in places(value[key], (*route, key)))]


@st.composite
def edited(draw, document):
    """One or two values are replaced, swapped for another of the file's own, or removed."""
    holder = json.loads(json.dumps([document]))
    for _ in range(draw(st.integers(1, 2))):
        if not (routes := places(holder)[1:]):
            break
        *route, key = draw(st.sampled_from(routes))
        parent = functools.reduce(operator.getitem, route, holder)
        other = functools.reduce(operator.getitem, draw(st.sampled_from(routes)), holder)
        parent[key] = json.loads(json.dumps(draw(st.one_of(VALUES, st.just(other)))))
        if route and not draw(st.integers(0, 7)):
            del parent[key]
    return holder[0]


@st.composite
def garbled(draw, data):
    start = draw(st.integers(0, len(data)))
    stop = draw(st.sampled_from([start, start + 1, start + 1, start + 4, len(data)]))
    return data[:start] + draw(st.binary(min_size=stop == start + 1, max_size=4)) + data[stop:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged").resolve()


def loads_or_names_the_file(read, path, data):
    path.write_bytes(data)
    try:
        read(path)
    except ValueError as error:
        if str(path.parent) not in str(error):
            raise


@pytest.mark.parametrize("kind", DOCUMENTS)
@given(data=st.data())
def test_an_edited_document(folder, kind, data):
    document, read = DOCUMENTS[kind]
    document = data.draw(edited(document))
    content = checkpoint(document) if kind == "checkpoint" else json.dumps(document).encode()
    loads_or_names_the_file(read, folder / "file.json", content)


def saved(save, *arrays):
    save(file := io.BytesIO(), *arrays)
    return file.getvalue()


def idx(*shape, data=b""):
    return bytes([0, 0, 8, len(shape)]) + b"".join(n.to_bytes(4, "big") for n in shape) + data


def read_arrays(path):
    return arrays.read_inputs([str(path)], ["x"])


def read_idx(path):
    return datasets._read_idx(path.parent, path.name.removesuffix(".gz"))


BINARIES = {
    "a.safetensors": (checkpoint(HEADER), read_checkpoint),
    "a.npy": (saved(np.save, np.ones((2, 3))), read_arrays),
    "a.npz": (saved(np.savez_compressed, np.ones(3), np.arange(2)), read_arrays),
    "images": (idx(2, 2, 2, data=bytes(8)), read_idx),
    "labels.gz": (gzip.compress(idx(8, data=bytes(8)), mtime=0), read_idx),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", BINARIES)
@given(data=st.data())
def test_garbled_bytes(folder, name, data):
    content, read = BINARIES[name]
    loads_or_names_the_file(read, folder / name, data.draw(garbled(content)))


def test_the_undamaged_files_load(folder):
    for name, (content, read) in BINARIES.items():
        (folder / name).write_bytes(content)
        read(folder / name)
    for kind, (document, read) in DOCUMENTS.items():
        content = checkpoint(document) if kind == "checkpoint" else json.dumps(document).encode()
        (folder / "file.json").write_bytes(content)
        read(folder / "file.json")


@pytest.mark.parametrize("kind", ["kernel", "bundle", "program", "config", "ir"])
def test_json_beyond_the_limits_is_refused(tmp_path, kind):
    (_, read), path = DOCUMENTS[kind], tmp_path / "file.json"
    for depth in 101, 900, 1_000_000:
        path.write_text("[" * depth + "]" * depth)
        with pytest.raises(ValueError, match="over 100 levels"):
            read(path)
    os.truncate(path, (1 << 30) + 1)  # A hole, which takes no room.
    with pytest.raises(ValueError, match="larger than"):
        read(path)


def test_small_files_that_stand_for_large_ones_are_refused(tmp_path, monkeypatch):
    (path := tmp_path / "labels.gz").write_bytes(gzip.compress(idx(1 << 16, 1 << 16)))
    with pytest.raises(ValueError, match="more than 2 GiB"):
        read_idx(path)
    path.write_bytes(gzip.compress(idx(8, data=bytes(1 << 20))) + b"never reached")
    with pytest.raises(ValueError, match="length does not fit"):
        read_idx(path)
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", saved(np.save, np.ones(3)))
        archive.filelist[0].file_size = 17 << 30
    with pytest.raises(ValueError, match="16 GiB"):
        read_arrays(path)
    (path := tmp_path / "a.safetensors").write_bytes((100_000_001).to_bytes(8, "little"))
    os.truncate(path, 200_000_000)
    with pytest.raises(ValueError, match=r"(?i)header too large"):
        safe_load(path)


def test_no_reader_unpickles(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    objects = np.array([Payload()])
    readers = dict.fromkeys(["a.npy", "a.npz", "a.safetensors"], read_arrays)
    readers |= {f"{kind}.json": read for kind, (_, read) in DOCUMENTS.items()}
    for content in pickle.dumps(Payload()), saved(np.save, objects), saved(np.savez, objects):
        for name, read in readers.items():
            (tmp_path / name).write_bytes(content)
            with pytest.raises(ValueError, match=name):
                read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [HOSTILE, "llvm.fmuladd.f32", "sinf", "int", "0", "é"])
def test_any_name_override_is_one_plain_symbol(name):
    (kernel,) = Tensor.empty(9).sin().kernels()
    program = lower(Scheduler(kernel).get_optimized_ast(name))
    Library(compile_object(render(program), Target.cpu()), [symbol_for(name)])
    gpu = tuning.heuristic(kernel, target := Target.cuda("sm_90"))
    named, plain = (render_cuda(gpu.get_optimized_ast(n), target) for n in (name, "plain"))
    assert named.symbol.isascii()
    assert named.symbol.isidentifier()
    assert named.source == plain.source.replace(plain.symbol, named.symbol)


def test_names_of_variables_and_nodes_stay_out_of_code_and_paths(tmp_path):
    name, graph = HOSTILE.replace("\0", ""), (program := Program()).graph("evil")
    x = graph.input(f"{name}x", (None, 11))
    graph.output(name, graph.op("add", x, graph.param("evil w", (11,), "ones"), name=name))
    model = model_of("g (float[N, 13] x) => (float[N, 13] y) { y = Neg(x) }")
    model.graph.name = model.graph.node[0].name = name
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    for value in *model.graph.input, *model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = name
    with Context(DUMP=(dump := tmp_path / "a" / "b" / "dump")):
        rows = Tensor.ones(17, dtype=dtypes.int32).contiguous()[: Variable(HOSTILE, 1, 17).bind(5)]
        assert rows.sum().item() == 5
        ones = np.ones((2, 11), np.float32)
        assert Executor(program).run("evil", {f"{name}x": ones})[name].numpy().min() == 2
        ones = np.ones((2, 13), np.float32)
        assert InferenceSession(model.SerializeToString()).run(None, {name: ones})[0].max() == -1
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent.parent for path in written} == {dump}
    assert len(os.listdir(dump)) >= 3
    for path in written:
        assert "evil" not in str(path)
        assert path.suffix == ".txt" or "evil" not in path.read_text()
