"""Random nodes against onnxruntime. ONNX_DRAWS=500 draws that many of each family."""

import itertools
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from tests.peers.onnx_draws import FAMILIES, Dice
from uopc.onnx import InferenceSession

DRAWS = int(os.environ.get("ONNX_DRAWS", "16"))
TOLERANCES = {"float16": 2e-2, "float32": 2e-4, "float64": 1e-6}


def model_of(drawn, dice):
    """Each input after the first is fed or is a constant, and sizes are fixed or have names."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(drawn.inputs)]
    while not names[-1]:
        names.pop()
    given = {name: x.copy() for name, x in zip(names, drawn.inputs, strict=False) if name}
    feeds = {name: x for name, x in given.items() if name == "x0" or dice.flag()}
    outputs, is_named = [f"y{n}" for n in range(drawn.outputs)], dice.flag()
    graph = helper.make_graph(
        [helper.make_node(drawn.op, names, outputs, **drawn.attributes)],
        "drawn",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"size{n}" for n in x.shape] if is_named else x.shape,
            )
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", drawn.opset)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnx.shape_inference.infer_shapes(model).SerializeToString(), feeds


def accepted_by_onnxruntime(family):
    """Some draws are not valid, or are of a type that it has no kernel for."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.set_default_logger_severity(4)
    for seed in range(10 * DRAWS):
        dice = Dice(seed, *family.encode())
        drawn = FAMILIES[family](dice)
        model, feeds = model_of(drawn, dice)
        try:
            wanted = onnxruntime.InferenceSession(model, options).run(None, feeds)
        except Exception:
            continue
        yield seed, drawn, model, feeds, wanted


def compare(model, feeds, wanted, dtype):
    for got, want in zip(InferenceSession(model).run(None, feeds), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            tolerance = max(TOLERANCES[want.dtype.name], TOLERANCES.get(dtype.name, 0))
            np.testing.assert_allclose(got, want, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_nodes_match_onnxruntime(family):
    cases = list(itertools.islice(accepted_by_onnxruntime(family), DRAWS))
    assert len(cases) == DRAWS
    for seed, drawn, model, feeds, wanted in cases:
        try:
            compare(model, feeds, wanted, drawn.inputs[0].dtype)
        except Exception as error:
            error.add_note(f"seed {seed}: {drawn}")
            raise
