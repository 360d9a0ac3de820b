"""Runs code for the first x86-64 CPUs, which have no F16C, no FMA and no rounding instructions."""

import os
import platform
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support import manual
from uopc import Tensor, dtypes, tuning
from uopc.opt import Target
from uopc.target import converts_float16

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")

EVERY_FP16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def _hard_to_round(dtype):
    """Every float16, every tie between two, the numbers beside those, and random bits."""
    steps = np.append(EVERY_FP16[:0x7C00].astype(dtype), dtype(65536))
    exact = np.concatenate([steps, (steps[1:] + steps[:-1]) / 2])
    near = np.concatenate([exact, np.nextafter(exact, np.inf), np.nextafter(exact, 0)])
    drawn = np.frombuffer(np.random.default_rng(0).bytes(8 * 20011), dtype)
    return np.concatenate([near, -near, np.array([np.inf, -np.inf, np.nan], dtype), drawn])


SINGLES, DOUBLES = _hard_to_round(np.float32), _hard_to_round(np.float64)
PLAIN = (np.arange(-400, 403, dtype=np.float32) / 8).reshape(11, 73)  # Its sums are exact.


def conversions():
    return {
        "widened": Tensor(EVERY_FP16).float(),
        "doubled": Tensor(EVERY_FP16).double(),
        "narrowed": Tensor(SINGLES).half(),
        "narrowed twice": Tensor(DOUBLES).half(),
    }


def arithmetic():
    x, whole = Tensor(PLAIN), Tensor(np.arange(1, 74, dtype=np.uint64) << 57)
    half, brain = x.half(), x.cast(dtypes.bfloat16)
    return {
        "rounded": Tensor.stack(x.floor(), x.ceil(), x.trunc(), x.round(), x.double().round()),
        "elementary": (x / 8).sigmoid().log().tanh() + x.double().sin() + x % 3,
        "fp16 matmul": half @ half.T,
        "fp16 formula": (half * half / 3).int().half().max(1),
        "bfloat16": (brain * brain).half().cast(dtypes.bfloat16).float(),
        "integers": (whole // whole.flip(0) + whole).float().cast(dtypes.uint64),
    }


def save_results(path):
    assert Target.cpu().arch == "x86-64"
    np.savez(path, **{name: x.numpy() for name, x in (conversions() | arithmetic()).items()})


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "results.npz"
    code = f"from tests.codegen.test_baseline_x86 import save_results; save_results({str(path)!r})"
    environment = os.environ | {"UOPC_ISA": "sse2"}
    subprocess.run([sys.executable, "-c", code], cwd=manual.ROOT, env=environment, check=True)
    return dict(np.load(path))


@np.errstate(all="ignore")
def test_float16_converts_as_numpy_does(baseline):
    expected = {
        "widened": EVERY_FP16.astype(np.float32),
        "doubled": EVERY_FP16.astype(np.float64),
        "narrowed": SINGLES.astype(np.float16),
        "narrowed twice": DOUBLES.astype(np.float32).astype(np.float16),  # As PyTorch rounds.
    }
    for name, wanted in expected.items():
        np.testing.assert_array_equal(baseline[name], wanted, name, strict=True)
        np.testing.assert_array_equal(np.signbit(baseline[name]), np.signbit(wanted), name)


@pytest.mark.skipif(not converts_float16(Target.cpu()), reason="it compares with F16C")
def test_results_have_the_bits_that_a_newer_cpu_gives(baseline):
    for name, result in (conversions() | arithmetic()).items():
        assert baseline[name].tobytes() == result.numpy().tobytes(), name


@pytest.mark.parametrize(
    ("features", "in_hardware"),
    [("+avx,+f16c", True), ("+avx,-f16c", False), ("+f16c,-avx", False), ("", False)],
)
def test_only_a_cpu_without_f16c_converts_in_software(features, in_hardware):
    target = replace(Target.cpu("sse2"), features=features)
    (kernel,) = (Tensor.empty(64, dtype=dtypes.half) + 1).kernels(target)
    source = tuning.source(tuning.heuristic(kernel, target))
    assert bool(re.search(r"\bhalf\b", source)) == in_hardware
