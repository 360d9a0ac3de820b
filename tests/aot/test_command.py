"""`uopc export`."""

import numpy as np
import pytest

from tests.aot.library import Exported, Refused
from tests.onnx.models import model_of
from uopc.cli import main
from uopc.onnx import InferenceSession

TEXT = """g (float[N, T, 3] x) => (float[N, T, 2] y, int64[3] sizes) {
    h = MatMul(x, w)
    y = Relu(h)
    sizes = Shape(h)
}"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of(TEXT, w=np.float32([[1, -1], [2, -2], [3, 1]]))
    (tmp_path / "my net.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "my net.onnx"


@pytest.mark.parametrize("inputs", [[], ["x.npy"]])
def test_every_named_dimension_varies(path, inputs):
    np.save("x.npy", np.ones((1, 5, 3), np.float32))
    assert main(["export", str(path), *inputs, "-o", "out"]) == 0
    files = {file.name for file in (path.parent / "out").iterdir()}
    assert files == {"main.c", "my_net.h", "my_net.o", "my_net.weights"}
    model, session = Exported(path.parent / "out"), InferenceSession(path)
    for batch, steps in (1, 5), (1, 1), (4, 9):
        x = np.arange(batch * steps * 3, dtype=np.float32).reshape(batch, steps, 3)
        for got, expected in zip(model(x), session.run(None, {"x": x}), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_a_dimension_can_be_fixed(path, capsys):
    assert main(["export", str(path), "-o", "out", "--dim", "N=2"]) == 0
    with pytest.raises(Refused, match=r"axis 0 .* must be 2"):
        Exported(path.parent / "out")(np.ones((3, 1, 3), np.float32))
    assert main(["export", str(path), "-o", "out", "--dim", "M=2"]) == 1
    assert "no input has the dimension 'M'" in capsys.readouterr().err
