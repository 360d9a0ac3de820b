import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from uopc import Context, Tensor, tuning
from uopc.engine import database, measure, schedules
from uopc.opt import Opt, Scheduler, Target
from uopc.opt.search import Measurement, beam_search

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with Context(UOPC_CACHE=tmp_path):
        yield tmp_path


def product(size=24):
    values = np.arange(size * size, dtype=np.float32).reshape(size, size) % 7
    return Tensor(values) @ Tensor(values), values @ values


def plant(monkeypatch, change):
    """Changes the source of every kernel that has an unrolled reduction."""
    honest = measure.candidate_of

    def candidate_of(kernel):
        candidate = honest(kernel)
        is_planted = re.search(r"r\d", kernel.name)
        return candidate._replace(source=change(candidate.source)) if is_planted else candidate

    monkeypatch.setattr(measure, "candidate_of", candidate_of)


def test_every_action_is_legal():
    s = Scheduler(product(13)[0].kernels()[0])
    actions = tuning.actions(s)
    assert {"UPCAST", "UNROLL", "LANES", "TILE", "SWAP", "STAGE"} <= {
        opt.op.name for opt in actions
    }
    for opt in actions:
        s.copy().apply_opt(opt)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda source: source.replace("llvm.fmuladd", "llvm.fma").replace("0x0000", "0x3ff0"), ""),
        (lambda source: re.sub(r"\n  store .*", "", source), ""),
        (
            lambda source: source.replace(
                "  ret void", "  store volatile i8 0, ptr null\n  ret void"
            ),
            "died",
        ),
        (
            lambda source: source.replace(
                "  ret void", "  br label %spin\nspin:\n  br label %spin"
            ),
            "no answer",
        ),
        (lambda source: source + "nonsense", "CompileError"),
    ],
    ids=["wrong", "silent", "crash", "hang", "invalid"],
)
def test_a_bad_candidate_costs_only_itself(monkeypatch, change, error):
    plant(monkeypatch, change)
    (kernel,) = product()[0].kernels()
    clock, good = measure.WorkerClock(kernel, Target.cpu()), Scheduler(kernel)
    (bad := good.copy()).apply_opt(Opt.unroll(0, 2))
    measured = clock.measure(bad, give_up_after=0)
    assert not measured.correct
    assert error in measured.error
    assert clock.measure(good).correct


class PretendClock:
    """Schedules with more steps are faster, but the longest are wrong."""

    def __init__(self, repeats):
        self.repeats, self.most = repeats, None

    def measure(self, scheduler, give_up_after=math.inf):
        steps = len(scheduler.applied_opts)
        self.most = self.most or steps + 1
        return Measurement(1e-6 / (1 + steps), steps <= self.most)

    def compare(self, first, second):
        return self.measure(first).seconds / self.measure(second).seconds if self.repeats else 1


def test_search_takes_only_a_right_winner_whose_gain_repeats():
    (kernel,) = product()[0].kernels()
    found = beam_search(kernel, Target.cpu(), PretendClock(repeats=True), 2, math.inf)
    assert len(found.best.applied_opts) == len(found.trials[0].scheduler.applied_opts) + 1
    assert not all(trial.correct for trial in found.trials)
    found = beam_search(kernel, Target.cpu(), PretendClock(repeats=False), 2, math.inf)
    assert found.best is found.trials[0].scheduler


def test_a_search_is_stored_and_not_repeated(cache, monkeypatch):
    monkeypatch.setattr(schedules, "SECONDS_PER_KERNEL", 0.4)
    x, expected = product(160)
    with Context(BEAM=1):
        np.testing.assert_array_equal(x.numpy(), expected)
    (path,) = cache.glob("tuning/*/*.json")
    assert json.loads(path.read_text())["width"] == 1
    monkeypatch.setattr(schedules, "search", None)
    with Context(BEAM=1):
        np.testing.assert_array_equal(product(160)[0].numpy(), expected)


def test_beam_search_reports_its_trials():
    found = tuning.beam_search(product()[0].kernels()[0], width=1, seconds=0.5)
    assert any(trial.scheduler is found.best for trial in found.trials)
    assert all(trial.correct and trial.seconds > 0 for trial in found.trials)


def _install(text):
    x, expected = product()
    path = database.path_of(x.kernels()[0], Target.cpu())
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return x, expected


def test_an_entry_of_version_1_is_found_and_used(capsys):
    text = (FIXTURES / "tuning-v1.json").read_text()
    x, expected = _install(text)
    assert json.loads(text)["kernel"] == x.kernels()[0].ast.key.hex()
    with Context(DEBUG=2):
        np.testing.assert_array_equal(x.numpy(), expected)
    assert "r_L8L3R24u8u3 " in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [lambda t: t[:50], lambda t: t.replace("UPCAST(1", "UPCAST(7"), lambda t: "[]"]
)
def test_a_bad_entry_is_skipped_with_a_warning(damage):
    x, expected = _install(damage((FIXTURES / "tuning-v1.json").read_text()))
    with pytest.warns(UserWarning, match="skips the tuning entry"):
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
