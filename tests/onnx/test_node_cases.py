"""ONNX's own node cases: a sample that has every op and type, or with ONNX_CASES=all every one."""

import fnmatch
import os
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from tools import make_onnx_coverage
from uopc import Tensor
from uopc.errors import GraphError
from uopc.onnx import InferenceSession
from uopc.onnx.loading.schemas import NEWEST_OPSET

PAGE = make_onnx_coverage.PAGE.read_text("utf-8")
EXPLAINED = re.findall(r"`(test_[\w*]+)`", PAGE)
# The refusals that the manual announces.
UNSUPPORTED = re.compile(
    r"element type string|the op (ai\.onnx\.(ml|preview\.training)\.|ImageDecoder)|format is 'gguf"
)


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return None if value is None else np.asarray(value)


def agree(got, want, case):
    if isinstance(want, list):
        return len(got) == len(want) and all(map(agree, got, want, [case] * len(want)))
    if want is None or got is None:
        return got is want
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if want.dtype.kind in "biu":
        return np.array_equal(got, want)
    rtol = max(case.rtol, 2**-6 * (want.dtype.name == "bfloat16"))
    return np.allclose(got.astype(float), want.astype(float), rtol, case.atol, equal_nan=True)


def fault_in(case):
    try:
        session = InferenceSession(case.model.SerializeToString())
    except GraphError as error:
        return None if UNSUPPORTED.search(str(error)) else str(error)
    names, is_right = [value.name for value in case.model.graph.input], True
    Tensor.manual_seed(0)  # Else a random op now and then draws just what the case expects.
    for inputs, outputs in case.data_sets:
        got = session.run(None, dict(zip(names, plain(inputs), strict=True)))
        is_right &= agree(got, plain(outputs), case)
    if is_right == any(fnmatch.fnmatch(case.name, pattern) for pattern in EXPLAINED):
        return "it is right, but docs/onnx.md says otherwise" if is_right else "it is wrong"
    return None


def sampled(cases):
    """The first case of each op, of each of its attributes, and of each type of result."""
    seen = set()
    for case in cases:
        graph = case.model.graph
        (node, *others), element = graph.node, graph.output[0].type.tensor_type.elem_type
        traits = {node.op_type, element, *[(node.op_type, a.name) for a in node.attribute]}
        if not others and not traits <= seen:
            seen |= traits
            yield case


@pytest.mark.slow
def test_node_cases_are_right_or_are_explained():
    with warnings.catch_warnings(action="ignore"):  # Some overflow on purpose.
        cases = collect_testcases()
    cases = [c for c in cases if max(o.version for o in c.model.opset_import) <= NEWEST_OPSET]
    faults = {}
    for case in cases if os.environ.get("ONNX_CASES") == "all" else sampled(cases):
        try:
            faults[case.name] = fault_in(case)
        except Exception as error:
            faults[case.name] = repr(error)
    assert len(faults) > 250
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_the_table_of_operators_is_current():
    assert "Conv" in make_onnx_coverage.kinds()["`conv_pool`"]
    assert make_onnx_coverage.with_table(PAGE) == PAGE, "run: python -m tools.make_onnx_coverage"
