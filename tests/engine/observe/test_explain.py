"""`Tensor.explain`, and what DEBUG and DUMP show."""

import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import uopc
from tests.support.paths import ROOT
from uopc import Context, GlobalCounters, Tensor, Variable, jit, nn
from uopc.engine.observe.kernel_names import NAMES
from uopc.errors import SettingError


def data(*shape):
    return Tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def overwritten(x):
    y = x.exp()
    y[:2] = 0
    return y


def many_steps(x):
    for _ in range(60):
        x = x.sin()
    return x


def read_by_two_kernels(x):
    total = x.sum(0)
    return total.exp().contiguous() + total.sin().contiguous()


@pytest.mark.parametrize(
    ("build", "shape", "reason"),
    [
        (lambda x: x + 1, (8,), "it is a result"),
        (lambda x: x.exp().contiguous() + 1, (8,), r"contiguous\(\) asks"),
        (lambda x: x.cumsum(0) + 1, (8,), "a scan"),
        (lambda x: x.sum(), (1 << 17,), "a long reduction"),
        (overwritten, (8,), "overwritten later"),
        (lambda x: x[Tensor([1, 2])], (8,), "checks indices"),
        (many_steps, (8,), "as large as"),
        (read_by_two_kernels, (8, 8), "2 kernels would each compute it"),
        (lambda x: x.exp() @ data(512, 512), (512, 512), "each element 512 times"),
        (lambda x: x.sum(0).pad((1, 1)), (8, 8), "through padding"),
        (lambda x: (x @ x).softmax(), (512, 512), "a row at a time, as its matmul is too large"),
        (lambda x: (x @ x).max(0), (512, 512), "inside its reader's reduction"),
    ],
)
def test_each_boundary_has_its_reason(build, shape, reason):
    explanation = build(data(*shape)).explain()
    assert re.search(reason, explanation.kernels[0].boundary)
    assert re.search(reason, " ".join(str(explanation).split()))
    assert "test_explain.py:" in explanation.kernels[0].boundary


def test_it_lists_what_then_runs_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(NAMES, "_numbers", {})  # Or earlier tests' kernels would have some names.
    x, state = data(37, 11), data(11)
    state += 1  # A pending write runs with the next realize.
    y = (x.sin().contiguous().cos().contiguous() + state).softmax()
    data(37, 11).tan().contiguous().log().explain()  # It must use up no names.
    GlobalCounters.reset()
    used = GlobalCounters.mem_used
    explanation = y.explain()
    assert explanation == y.explain()
    assert (GlobalCounters.kernel_count, GlobalCounters.compile_count) == (0, 0)
    assert GlobalCounters.mem_used == used
    with uopc.profile() as p:
        y.realize()
    (plan,) = p.data.plans
    ran = [p.kernels[place] for place in plan.kernels]
    assert [(k.name, k.lines) for k in explanation.kernels] == [(k.name, k.lines) for k in ran]
    assert ran[1].name == f"{ran[0].name}n1"
    assert explanation.edges == plan.edges
    assert not y.explain().kernels
    assert "No kernels" in str(y.explain())


def test_ops_have_the_names_that_were_called():
    block = nn.TransformerBlock(8, 2)
    result = data(1, 4, 8).sequential([block, Tensor.tanh]).sum(dim=1) / 2
    ops = {op for kernel in result.explain().kernels for op in kernel.ops}
    assert {"Linear", "LayerNorm", "scaled_dot_product_attention", "tanh", "sum", "div"} <= ops


def test_it_works_in_a_trace_and_with_symbolic_sizes():
    seen = []

    @jit
    def total(x, length):
        result = x[:length].exp().sum()
        seen.append(result.explain())
        return result

    x = data(20)
    found = total(x, Variable("n", 1, 20).bind(5)).item()
    assert found == pytest.approx(np.exp(x.numpy()[:5]).sum())
    assert seen[0].kernels[0].ops == ("exp", "sum")
    assert "?" in seen[0].kernels[0].name


def test_debug_levels_add_up_and_need_no_new_trace(capsys):
    traces = []
    step = jit(lambda x: traces.append(1) or (x @ x).relu())
    step(x := data(13, 13))
    marks = ["GFLOP/s", "Opts (heuristic)", "define void", "after decompose"]
    for level in range(2, 6):
        with Context(DEBUG=level):
            step(x)
            step(x)
        printed = capsys.readouterr().err
        expected = [2, 1, 1, 1][: level - 1] + [0] * (5 - level)
        assert [printed.count(mark) for mark in marks] == expected
        assert re.search(r"matmul, relu +\S*test_explain.py:\d+", printed)
    step(x)
    assert not capsys.readouterr().err
    assert len(traces) == 1


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colours_unless_it_refuses(monkeypatch, no_color):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    with Context(DEBUG=2, NOOPT=1):
        data(5, 6).sum(1).realize()
    line = terminal.getvalue().splitlines()[-1]
    assert line.startswith("r_L5R6" if no_color else "r_\x1b[34mL5\x1b[0m\x1b[31mR6\x1b[0m")
    assert re.sub(r"\x1b\[\d+m", "", line).index(" us") == 55


def test_a_dump_has_stable_names_and_reproduces_its_kernel(tmp_path):
    script = (
        "import sys, numpy, uopc\n"
        "assert not {'llvmlite', 'uopc.opt', 'uopc.rangeify', 'uopc.viz.dag'} & set(sys.modules)\n"
        "x = uopc.Tensor(numpy.ones((9, 40), 'f'))\n"
        "x.sin().sum(1).realize(), x.cos().sum(1).realize()"
    )
    for run in "cold", "warm":
        python("-c", script, DUMP=str(tmp_path / run), UOPC_CACHE=str(tmp_path / "cache"))
    cold, warm = (
        {path.relative_to(folder): path.read_text() for path in folder.glob("*/*")}
        for folder in (tmp_path / "cold", tmp_path / "warm")
    )
    assert cold == warm
    first, second = sorted((tmp_path / "cold").iterdir())
    assert second.name == f"{first.name}n1"
    for file in "source.ll", "assembly.s", "about.txt":
        assert second.name in (second / file).read_text()
    assert "cos(" in (second / "nest.txt").read_text()
    assert "= COS" in (second / "uops-2-opts.txt").read_text()
    assert "= COS" not in (second / "uops-3-decompose.txt").read_text()
    printed = python(second / "reproduce.py").stdout
    assert printed.startswith((second / "nest.txt").read_text())
    assert "correct" in printed


def test_a_dump_takes_plans_made_before_and_reports_a_bad_folder(tmp_path):
    step = jit(lambda x: x * 3)
    step(x := data(5))
    with Context(DUMP=tmp_path):
        step(x)
    (about,) = tmp_path.glob("*/about.txt")
    assert "x * 3" in about.read_text()
    with Context(DUMP=about), pytest.raises(SettingError, match=r"DUMP=.*about\.txt"):
        step(x)
