"""The examples in the manual, with the models and the data that they take for granted."""

import numpy as np
import onnx

from tests.onnx.models import model_of, normal
from tests.support import manual
from uopc import Tensor, nn

RUNNING, TUNING = manual.blocks("onnx.md")


def test_running_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = """masked (int64[n] input_ids, int64[n] attention_mask) => (int64[n] y)
        { y = Mul(input_ids, attention_mask) }"""
    onnx.save(model_of(graph), "model.onnx")
    exec(RUNNING, names := {"ids": np.int64([5, 7]), "mask": np.int64([1, 0])})
    assert names["outputs"][0].tolist() == [5, 0]


def test_tuning_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "classify (float[n, 4] image) => (float[n, 3] y) { y = MatMul(image, w) }"
    onnx.save(model_of(graph, w=normal(4, 3)), "model.onnx")
    exec(TUNING, {"pictures": Tensor(normal(2, 4)), "labels": Tensor([0, 2])})
    (tuned,) = nn.state.safe_load("tuned.safetensors").values()
    np.testing.assert_allclose(abs(tuned.numpy() - normal(4, 3)), 1e-3, rtol=0.01)  # Adam's rate.
