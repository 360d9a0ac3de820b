"""A second process takes its plans, traces and weights from the cache, and gets the same bits."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.onnx.models import model_of, normal
from tests.support import decoders

REPORT = """
import hashlib, json, sys
digests = [hashlib.sha256(x.tobytes()).hexdigest() for x in results]
parts = [x for x in ("onnx", "uopc.graph", "uopc.rangeify", "uopc.codegen") if x in sys.modules]
print(json.dumps([digests, parts]))
"""
TENSORS = """
import numpy as np
from uopc import Tensor, jit
rng = np.random.default_rng(0)
w = Tensor(rng.standard_normal((256, 256), np.float32))
f = jit(lambda x: (x @ w).softmax())
inputs = [Tensor(rng.standard_normal((n, 256), np.float32)) for n in (8, 30, 9)]
results = [y.numpy() for x in inputs for y in (f(x), x.sum(0))]
"""
SESSION = """
import sys, numpy as np
from uopc.onnx import InferenceSession
session, rng = InferenceSession("model.onnx"), np.random.default_rng(0)
feeds = [{"x": rng.standard_normal((int(n), 256), np.float32)} for n in sys.argv[1:]]
results = [session.run(None, each)[0] for each in feeds]
"""
DECODER = """
import numpy as np
from uopc import llm
results = [np.array([*llm.load("llama").generate([3, 1, 4], 5, stop=())])]
"""


@pytest.fixture
def start(tmp_path):
    """Runs a script, and returns digests of its results and the parts of uopc that it needed."""

    def run(script, *arguments, cache="cache", **variables):
        variables = os.environ | {"UOPC_CACHE": str(tmp_path / cache), **variables}
        command = sys.executable, "-c", script + REPORT, *map(str, arguments)
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))

    return run


def save_model(folder, scale=1):
    text = "g (float[N, 256] x) => (float[N, 256] y) { h = MatMul(x, w)\n y = Softmax(h) }"
    model = model_of(text, w=normal(256, 256) * scale)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    time.sleep(0.05)  # A file that has only just changed is hashed in every process.


def test_tensors_are_not_cut_or_compiled_again(start):
    cold, needed = start(TENSORS)
    assert "uopc.codegen" in needed
    assert start(TENSORS) == [cold, []]


def test_a_model_is_not_imported_or_traced_again_and_its_history_decides_its_plans(start, tmp_path):
    save_model(tmp_path)
    start(SESSION, 8)
    cold, _ = start(SESSION, 8, 40, 9, cache="other")
    assert start(SESSION, 8, 40, 9)[0] == cold  # It goes from a saved call to tracing.
    assert start(SESSION, 8, 40, 9) == [cold, []]


def test_a_changed_model_and_a_damaged_cache_are_noticed(start, tmp_path):
    save_model(tmp_path)
    before, _ = start(SESSION, 8)
    times = (status := (tmp_path / "model.onnx").stat()).st_atime_ns, status.st_mtime_ns
    save_model(tmp_path, scale=2)
    os.utime(tmp_path / "model.onnx", ns=times)
    after, _ = start(SESSION, 8)
    assert after != before
    for path in (tmp_path / "cache" / "weights").iterdir():
        path.write_bytes(path.read_bytes()[:5000] + b"\x7f" * 8 + path.read_bytes()[5008:])
    assert start(SESSION, 8)[0] == after
    assert start(SESSION, 8, cache="full", UOPC_CACHE_MB="0")[0] == after


def test_a_decoder_is_not_compiled_again(start, tmp_path):
    (tmp_path / "llama").mkdir()
    decoders.write(tmp_path / "llama")
    time.sleep(0.05)
    cold, _ = start(DECODER)
    warm, needed = start(DECODER)
    assert warm == cold
    assert "uopc.rangeify" not in needed
    assert any((tmp_path / "cache" / "weights").iterdir())
