"""Profiles: which kernel took the time, and which line made it."""

import inspect
import itertools
import json
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import uopc
from uopc import Context, GlobalCounters, Tensor, jit, nn, tuning
from uopc.engine.autotune import database, tune
from uopc.ir.uop import Origin
from uopc.opt import Opt, Scheduler
from uopc.tensor.autograd.tape import mode


def here():
    return inspect.currentframe().f_back.f_lineno


def data(*shape):
    return Tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


class Model:
    def __init__(self):
        self.first, self.last = nn.Linear(16, 64), nn.Linear(64, 4)
        self.grid = data(2048)

    def __call__(self, x):
        h = self.first(x).relu()
        h, self.slow_line = h + (h.unsqueeze(-1) * self.grid).sin().exp().mean(-1), here()
        return self.last(h)


def test_a_slow_line_planted_in_a_jitted_model_is_at_the_top():
    model, x, traces = Model(), data(64, 16), []
    model.grid.requires_grad = False
    optimizer = nn.optim.SGD(nn.state.get_parameters([model.first, model.last]), 0.01)

    @jit
    def step(x):
        traces.append(1)
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(3):
        step(x)
    before = len(traces)
    GlobalCounters.reset()
    with uopc.profile() as p:
        for _ in range(4):
            step(x)
    assert len(traces) == before
    assert GlobalCounters.compile_count == p.data.compile_seconds == 0
    assert len(p.data.launches) == GlobalCounters.kernel_count
    top = p.lines[0]
    assert (top.file, top.line) == (__file__, model.slow_line)
    assert {"sin", "exp", "sin.grad"} <= set(top.ops)
    assert p.kernels[0].lines[0].line == model.slow_line
    assert p.kernels[0].calls == 4
    assert sum(line.seconds for line in p.lines) == pytest.approx(sum(k.seconds for k in p.kernels))
    assert {line.file for line in p.lines} == {__file__}
    assert {"Linear", "Linear.grad", "step"} <= {op for line in p.lines for op in line.ops}
    for heading in "share +time +calls", "share +time +kernels":
        rows = str(p).splitlines()
        (at,) = [n for n, row in enumerate(rows) if row.split()[:3] == heading.split(" +")]
        assert f"test_profile.py:{model.slow_line} " in rows[at + 1]
    assert "more, with" in p.table(1)
    assert "more, with" not in p.table(None)


def test_lines_that_share_a_plan_are_told_apart():
    x, y = data(33, 5), data(33, 5)
    x.exp().sum(0).realize()
    with uopc.profile() as p:
        _, first = x.exp().sum(0).realize(), here()
        _, second = y.exp().sum(0).realize(), here()
    assert not p.data.spans
    assert len({kernel.name for kernel in p.kernels}) == 1
    assert [p.kernels[launch.kernel].lines[0].line for launch in p.data.launches] == [first, second]


def test_a_value_that_an_earlier_line_also_built_goes_to_the_line_at_hand():
    x, w = data(24, 24), data(24, 24).requires_grad_()
    kept = (x @ w).relu().realize()  # Its record keeps the product's UOp alive.
    with uopc.profile() as p:
        _, line = (x @ w).tanh().realize(), here()
    assert kept.requires_grad
    assert [entry.line for entry in p.lines] == [line]


def test_a_fused_kernel_goes_to_the_line_with_the_work():
    x = data(96, 96)
    product, heavy = x @ x, here()
    result, light = product + 2, here()
    with uopc.profile() as p:
        result.realize()
    (kernel,) = p.kernels
    assert kernel.ops == ("matmul", "add")
    assert [line.line for line in kernel.lines] == [heavy, light]
    assert kernel.lines[0].share > 0.95
    assert "x @ x" in kernel.lines[0].text
    assert kernel.flops >= 2 * 96**3
    roof = p.data.roofs["CPU"]
    shares = kernel.flops / roof.flops, kernel.bytes / roof.bandwidth
    assert kernel.roof_share == pytest.approx(max(shares) / kernel.seconds)
    assert f'@"{kernel.name}"' in kernel.source


def test_a_gradient_has_its_forward_line():
    x = data(2, 3, 8, 8).requires_grad_()
    y, forward = x.conv2d(data(4, 3, 3, 3)), here()
    y.backward(data(*y.shape))
    y.realize()
    with uopc.profile() as p:
        x.grad.realize()
    assert [(line.line, line.ops) for line in p.lines] == [(forward, ("conv2d.grad",))]


def test_a_label_has_no_line_number(monkeypatch):
    x = data(12, 12)
    monkeypatch.setattr(mode, "origin", Origin(file="forward/hidden\x1b[2J"))
    y = (x @ x).exp()
    monkeypatch.undo()
    with uopc.profile() as p:
        y.realize()
    assert p.lines[0].place == "forward/hidden\x1b[2J"
    assert {"product", "exp"} <= set(p.lines[0].ops)
    assert "forward/hidden\\x1b[2J  " in str(p)


def test_compile_time_memory_and_edges(tmp_path):
    x = data(509, 512)
    with Context(UOPC_CACHE=tmp_path), uopc.profile() as p:
        held = GlobalCounters.mem_used
        (x * 1.5).tanh().contiguous().max(1).realize()
    assert p.data.peak_bytes >= held + x.nbytes() > GlobalCounters.mem_used
    assert 0 < sum(k.compile_seconds for k in p.kernels) < p.data.compile_seconds < p.data.seconds
    (plan,) = p.data.plans
    assert plan.edges == ((0, 1, x.nbytes()),)
    assert [p.kernels[place].ops[-1] for place in plan.kernels] == ["tanh", "max"]


def test_it_says_where_opts_came_from(tmp_path):
    x = data(41, 43)

    def chooser(**settings):
        with Context(**settings), uopc.profile() as p:
            x.sin().realize()
        return p.kernels[0].opts_from, p.kernels[0].opts

    with Context(UOPC_TUNING=tmp_path):
        assert chooser()[0] == "heuristic"
        assert chooser(NOOPT=1) == ("NOOPT", "")
        scheduler = Scheduler(*x.sin().kernels())
        scheduler.apply_opt(Opt.upcast(0, 2))
        tuning.pin(scheduler)
        assert chooser() == ("pinned", "UPCAST(0,2)")
        entry = database.read(kernel := scheduler.ast.unscheduled, scheduler.target)
        tuning.unpin(kernel)
        database.store(entry._replace(pinned=False))
        assert chooser() == ("database", "UPCAST(0,2)")
        scheduler.apply_opt(Opt.upcast(0, 2))
        found = SimpleNamespace(best=scheduler, seconds=1e-6, trials=[Mock(seconds=1.0)])
        tune._store_result(kernel, scheduler.target, found, None, 2, 1.0)
        assert chooser() == ("search", "UPCAST(0,2) UPCAST(0,2)")


def test_the_trace_and_the_report_have_every_launch(tmp_path):
    x = data(19, 7)
    with uopc.profile() as p:
        for _ in range(2):
            x.cumsum(0).sum(1).realize()
    p.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = [event for event in events if event.get("cat") == "kernel"]
    assert [e["name"] for e in launches] == [
        p.kernels[each.kernel].name for each in p.data.launches
    ]
    assert len(launches) == 4
    for earlier, later in itertools.pairwise(launches):
        assert earlier["ph"] == "X"
        assert earlier["ts"] < earlier["ts"] + earlier["dur"] <= later["ts"]
    p.save_html(tmp_path / "report.html")
    assert "test_profile.py" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_profiles_nest_see_other_threads_and_end_with_an_error():
    x = data(6)
    with uopc.profile() as outer:
        thread = threading.Thread(target=lambda: x.sin().realize())
        thread.start()
        thread.join()
        with pytest.raises(IndexError), uopc.profile() as inner:
            x[Tensor([9])].realize()
    x.cos().realize()
    assert len(outer.data.launches) == len(inner.data.launches) + 1
    assert inner.data.launches


def test_misuse_and_an_empty_block():
    with pytest.raises(RuntimeError, match="nothing is recorded"):
        uopc.profile().table()
    with uopc.profile() as p, pytest.raises(RuntimeError, match="open already"):
        p.__enter__()
    assert str(p).startswith("0 s in 0 launches")
