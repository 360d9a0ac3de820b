"""The rows of tests/peers give the CPU's results and gradients on CUDA."""

import importlib

import numpy as np
import pytest

from tests.peers import table
from tests.support.paths import ROOT
from uopc import Context, Tensor
from uopc.errors import DeviceError

for path in sorted(ROOT.glob("tests/peers/rows_*.py")):
    importlib.import_module(f"tests.peers.{path.stem}")


def one_for_each_operation():
    """Without gradients. The operations take turns at each type that they have."""
    by_name = {}
    for case in table.ROWS:
        by_name.setdefault(case.name, {}).setdefault(case.dtype, case)
    groups = [list(by_type.values()) for by_type in by_name.values()]
    return [cases[turn % len(cases)]._replace(order=0) for turn, cases in enumerate(groups)]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        part, parts = map(int, metafunc.config.getoption("part").split("/"))
        cases = table.ROWS if metafunc.config.getoption("every_row") else one_for_each_operation()
        named = [pytest.param(c, id=f"{c.name}-{c.dtype}-{n}") for n, c in enumerate(cases)]
        metafunc.parametrize("case", named[part - 1 :: parts])


def results_and_gradients(case, inputs):
    found = layer = table._listed(case.ours(*inputs))
    rng, marked = np.random.default_rng(1), [x for x in inputs if x.requires_grad]
    for _ in range(case.order):
        parts = [
            (x * Tensor(rng.uniform(0.5, 1.5, x.shape), x.device, x.dtype)).sum()
            for x in layer
            if x.requires_grad
        ]
        if parts:
            layer = sum(parts[1:], parts[0]).gradient(*marked)
            found = found + layer
    return found


def computed_on(device, case):
    with Context(DEV=device):
        tensors = results_and_gradients(case, table._made(case, np.random.default_rng(0))[0])
        assert {tensor.device for tensor in tensors} == {device}
        tensors[0].realize(*tensors[1:])
        return [(tensor.dtype, tensor.numpy()) for tensor in tensors]


def test_matches_the_cpu(case):
    pairs = zip(computed_on("CUDA", case), computed_on("CPU", case), strict=True)
    for (dtype, got), (expected_type, expected) in pairs:
        assert (dtype, got.shape) == (expected_type, expected.shape)
        if dtype.is_float:
            limit = case.tolerance or table.TOLERANCES[dtype.name]
            np.testing.assert_allclose(got, expected, limit, limit)
        else:
            np.testing.assert_array_equal(got, expected)


def test_results_follow_the_inputs_and_not_the_default_device():
    """A constant that an operation made on the default device would be refused here."""
    strays, rows = [], {(case.name, case.ours): case for case in reversed(table.ROWS)}
    for case in rows.values():
        inputs, _ = table._made(case, np.random.default_rng(0))
        makes_its_own = "Tensor" in getattr(getattr(case.ours, "__code__", None), "co_names", ())
        if inputs and not makes_its_own:
            try:
                with Context(DEV="CUDA"):
                    devices = {tensor.device for tensor in results_and_gradients(case, inputs)}
            except DeviceError:
                devices = {"mixed"}
            strays += [case.name] * (devices != {"CPU"})
    assert strays == []


LARGER = {
    "product": (Tensor.matmul, (80, 96), (96, 72)),
    "convolution": (lambda x, w: x.conv2d(w, padding=1), (2, 16, 9, 9), (32, 16, 3, 3)),
    "attention": (Tensor.scaled_dot_product_attention, *[(2, 2, 48, 32)] * 3),
    "rows": (lambda x: x.softmax(1).cumsum(1) + x.layernorm(), (5, 1500)),
}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "tf32"])
@pytest.mark.parametrize("name", LARGER)
def test_sizes_that_take_tiles_and_tensor_cores(name, dtype):
    function, *shapes = LARGER[name]
    stored = "float32" if dtype == "tf32" else dtype
    case = table.Row(name, function, function, shapes, stored, 0, None)
    with Context(TF32=dtype == "tf32"):
        ((_, got),), ((_, expected),) = computed_on("CUDA", case), computed_on("CPU", case)
    limit = table.TOLERANCES.get(dtype, table.TOLERANCES["float16"])
    np.testing.assert_allclose(got, expected, limit, limit * np.abs(expected).max())
