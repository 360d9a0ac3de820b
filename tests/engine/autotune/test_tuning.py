"""Measuring, searching and the budget. The database has its own file."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from uopc import Context, Tensor, tuning
from uopc.cli import main
from uopc.engine.autotune import client, database, tune
from uopc.opt import AxisType, Opt, OptOps, Scheduler
from uopc.runtime.cpu.roofline import Roofline


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with Context(UOPC_CACHE=tmp_path):
        yield tmp_path


def product(size=24):
    values = np.arange(size * size, dtype=np.float32).reshape(size, size) % 7
    return Tensor(values) @ Tensor(values), values @ values


def before_returning(code):
    return lambda source: source.replace("  ret void", code)


FAULTS = {
    "wrong": lambda source: source.replace("0x0000", "0x3ff0"),
    "silent": lambda source: re.sub(r"\n  store .*", "", source),
    "crash": before_returning("  store volatile i8 0, ptr null\n  ret void"),
    "hang": before_returning("  br label %spin\nspin:\n  br label %spin"),
    "invalid": lambda source: source + "nonsense",
}


def plant(monkeypatch, faults):
    """Makes each of these opts miscompile."""
    honest = client.render

    def render(scheduler):
        candidate = honest(scheduler)
        for op in {opt.op for opt in scheduler.applied_opts} & set(faults):
            candidate = candidate._replace(source=FAULTS[faults[op]](candidate.source))
        return candidate

    monkeypatch.setattr(client, "render", render)


def after(scheduler, *opts):
    scheduler = scheduler.copy()
    for opt in opts:
        scheduler.apply_opt(opt)
    return scheduler


def test_every_action_is_legal():
    s = Scheduler(product(13)[0].kernels()[0])
    actions = tuning.actions(s)
    kinds = {opt.op.name for opt in actions}
    assert kinds >= {"UPCAST", "UNROLL", "LANES", "TILE", "SWAP", "STAGE", "PREFETCH"}
    assert len({str(after(s, opt)) for opt in actions}) > 20


@pytest.mark.filterwarnings("ignore:uopc rejects")
@pytest.mark.parametrize(
    ("fault", "error"),
    [("wrong", "wrong"), ("silent", "wrong"), ("crash", "died"), ("invalid", "CompileError")],
)
def test_a_bad_candidate_costs_only_itself(monkeypatch, fault, error):
    plant(monkeypatch, {OptOps.UNROLL: fault})
    good = Scheduler(product()[0].kernels()[0])
    measured = tuning.measure(after(good, Opt.unroll(0, 2)))
    assert not measured.correct
    assert error in measured.error
    assert tuning.measure(good).correct


def test_search_survives_a_miscompiling_opt_and_a_hanging_one(monkeypatch, capsys):
    x, expected = product(160)
    plant(monkeypatch, {OptOps.PADTO: "silent", OptOps.MERGE: "hang"})
    monkeypatch.setattr(tune, "_AT_THE_ROOF", 1e9)
    seen = []

    def strategy(search):
        for opt in Opt.padto(0, 7), Opt.merge(0), Opt.upcast(1, 8):
            seen.append(search.measure(after(search.start(), opt)))

    with (
        pytest.warns(UserWarning, match="uopc rejects") as caught,
        Context(BEAM=1, BEAM_SECONDS=600),
        tuning.using(strategy),
    ):
        np.testing.assert_array_equal(x.numpy(), expected)
    assert [trial.correct for trial in seen] == [False, False, True]
    wrong, hung = (str(warning.message) for warning in caught)
    assert "a wrong result" in wrong
    assert "no answer" in hung
    (entry,) = database.entries()
    assert not {OptOps.PADTO, OptOps.MERGE} & {opt.op for opt in entry.opts or ()}

    command = wrong.partition("To reproduce it: uopc ")[2].split()
    assert main(command) == 1
    assert "PADTO(0,7)]>: a wrong result" in capsys.readouterr().out
    monkeypatch.undo()
    assert main(command) == 0


def test_a_miscompiled_heuristic_is_replaced(monkeypatch):
    (kernel,) = product()[0].kernels()
    plant(monkeypatch, {OptOps.UPCAST: "silent"})
    with pytest.warns(UserWarning, match="a wrong result"):
        found = tuning.beam_search(kernel, seconds=0)
    assert found.best.applied_opts == []
    assert next(database.entries()).opts == ()


def test_indices_from_data_cover_their_table():
    table, ids = Tensor.empty(3000, 8), Tensor.empty(50, dtype="int32")
    specs = client._buffers_of(table[ids].kernels()[-1])
    assert [spec.bound for spec in specs if spec.dtype.is_int] == [3000]


def test_beam_search_reports_its_trials(tmp_path):
    (kernel,) = product()[0].kernels()
    found = tuning.beam_search(kernel, width=1, seconds=0.5)
    assert found.trials[0].scheduler.applied_opts == tuning.heuristic(kernel).applied_opts
    assert any(trial.scheduler is found.best for trial in found.trials)
    assert all(trial.correct and trial.seconds > 0 for trial in found.trials)
    found.save(tmp_path / "trials.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    assert [line["seconds"] for line in lines] == [trial.seconds for trial in found.trials]
    assert lines[0]["features"] == tuning.features(found.trials[0].scheduler)


def test_a_plugged_in_model_and_log_see_every_trial(monkeypatch, tmp_path):
    class Shortest:
        def __init__(self):
            self.seen = []

        def predict(self, candidates):
            return [len(candidate.applied_opts) for candidate in candidates]

        def update(self, scheduler, seconds):
            self.seen.append(str(scheduler))

    (kernel,) = product()[0].kernels()
    with tuning.using(model=(model := Shortest()), log=tmp_path / "log"):
        found = tuning.search(kernel, tuning.beam(1), trials=9, seconds=600)
    logged = [json.loads(line)["schedule"] for line in (tmp_path / "log").read_text().splitlines()]
    assert model.seen == logged == [str(trial.scheduler) for trial in found.trials]
    assert len(logged) == 9
    assert not database.files()


def test_plugins_add_up_and_reach_beam_search(tmp_path):
    def strategy(search):
        (scheduler := search.start()).shift_to(scheduler.rngs[0], 6, AxisType.LOOP)
        search.measure(scheduler)

    with (
        tuning.using(strategy),
        tuning.using(log=tmp_path / "log"),
        pytest.warns(UserWarning, match="cannot win a search that is stored"),
    ):
        tuning.beam_search(product()[0].kernels()[0], seconds=600)
    _, line = (tmp_path / "log").read_text().splitlines()
    assert json.loads(line)["schedule"] == "r_L4L6L24R24"


def shift(s):
    s.shift_to(s.rngs[0], 2, AxisType.LOOP)
    return after(s, Opt.upcast(2, 4))


@pytest.mark.parametrize(
    "changed", [shift, lambda s: Scheduler(after(s, Opt.swap(0, 1)).ast)], ids=["shift", "order"]
)
def test_what_opts_do_not_give_is_not_stored_in_silence(changed, tmp_path):
    scheduler = changed(Scheduler(product()[0].kernels()[0]))
    with pytest.raises(ValueError, match="only opts are stored"):
        tuning.pin(scheduler)
    for saved in scheduler, scheduler.get_optimized_ast():
        with pytest.warns(UserWarning, match="holds another schedule"):
            tuning.save_kernel(saved, tmp_path / "kernel.json")


def test_a_comparison_says_that_it_runs_on_one_target():
    first = Scheduler(kernel := product()[0].kernels()[0])
    second = Scheduler(kernel, replace(first.target, threads=first.target.threads + 1))
    with pytest.warns(UserWarning, match="another target"):
        tuning.compare(first, second)


@pytest.fixture
def searches(monkeypatch):
    """Pretends that a kernel takes a second per GFLOP, and records each search's budget."""
    budgets, real = {}, tune.search
    monkeypatch.setattr(client.WorkerMeasurer, "time", lambda self, s: s.ast.flops / 1e9)
    monkeypatch.setattr(client.WorkerMeasurer, "roofline", lambda self: None)

    def search(kernel, target, strategy, seconds, **options):
        budgets[kernel.name] = seconds
        return real(kernel, target, lambda _: None, seconds, **options)

    monkeypatch.setattr(tune, "search", search)
    return budgets


def test_the_budget_follows_each_kernels_share_and_is_spent_once(searches):
    def step():
        Tensor.realize(*(product(size)[0] for size in (200, 100, 8)))

    with Context(BEAM=2, BEAM_SECONDS=90):
        step()
    assert list(searches) == ["r_L200L200R200", "r_L100L100R100"]
    assert searches["r_L200L200R200"] == pytest.approx(80, rel=0.05)
    assert searches["r_L100L100R100"] >= 10  # With what the first left over.
    searches.clear()
    with Context(BEAM=2, BEAM_SECONDS=90, DEBUG=2):
        step()
    assert not searches
    with Context(BEAM=3):
        step()
    assert len(searches) == 2


def test_a_larger_budget_is_spent_on_a_plan_that_is_known(searches):
    for seconds in 1, 90:
        with Context(BEAM=2, BEAM_SECONDS=seconds):
            product(200)[0].realize()
        assert list(searches.values()) == [pytest.approx(seconds)]


def test_a_kernel_at_the_roof_gets_no_search(searches, monkeypatch):
    monkeypatch.setattr(client.WorkerMeasurer, "roofline", lambda self: Roofline(1.02e9, 1e12))
    with Context(BEAM=2):
        product(200)[0].realize()
    assert not searches
    assert [x.at_the_roof for x in database.entries() if x.family] == [True]


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    monkeypatch.setattr(tune, "_AT_THE_ROOF", 1e9)
    monkeypatch.setattr("uopc.opt.search.session.heuristic", Scheduler)  # Easy to beat.
    x, expected = product(160)
    fast = tuning.heuristic(x.kernels()[0])

    def strategy(search):
        search.measure(fast)
        raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        Context(BEAM=2, BEAM_SECONDS=600),
        tuning.using(strategy),
    ):
        x.realize()
    (entry,) = database.entries()
    assert (list(entry.opts), entry.width) == (fast.applied_opts, 0)
    np.testing.assert_array_equal(x.numpy(), expected)


def test_a_script_without_a_guard_runs_once_and_needs_no_compiler(cache):
    script = cache / "script.py"
    script.write_text(
        "from uopc import Tensor, tuning\nfrom uopc.opt import Scheduler\n"
        "print(tuning.measure(Scheduler((Tensor.empty(9) + 1).kernels()[0])).correct)"
    )
    environment = os.environ | {"PATH": "", "UOPC_CACHE": str(cache)}
    assert shutil.which("cc", path="") is None
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, check=True
    )
    assert done.stdout.split() == [b"True"]


def test_an_entry_that_has_become_illegal_is_searched_again(searches):
    (kernel,) = product(200)[0].kernels()
    blank = database.blank_entry(kernel, tuning.heuristic(kernel).target)
    database.store(blank._replace(opts=(Opt.tile(9, 2),), width=2, heuristic_seconds=0.01))
    with pytest.warns(UserWarning, match="skips the tuning entry"), Context(BEAM=2):
        product(200)[0].realize()
    assert list(searches) == [kernel.name]
    assert Opt.tile(9, 2) not in (next(database.entries()).opts or ())
