"""Stored schedules and saved kernels."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.engine.autotune.test_tuning import after, cache, plant, product  # noqa: F401
from tests.support.paths import FIXTURES
from uopc import Context, Tensor, Variable, tuning
from uopc.cli import main
from uopc.engine.autotune import client, database
from uopc.engine.autotune.select import opts_for
from uopc.errors import CompileError
from uopc.opt import Opt, OptOps, Scheduler, Target


def install(text):
    x, expected = product()
    path = database.path_of(x.kernels()[0], Target.cpu())
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return x, expected


def launched(tensor, capsys):
    with Context(DEBUG=2):
        tensor.realize()
    return capsys.readouterr().err


def test_an_entry_of_version_1_is_found_and_used(capsys):
    text = (FIXTURES / "tuning-v1.json").read_text()
    x, expected = install(text)
    assert json.loads(text)["kernel"] == x.kernels()[0].ast.key.hex()
    assert "r_L8L3R24u8u3 " in launched(x, capsys)
    np.testing.assert_array_equal(x.numpy(), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: text.replace("UPCAST(1", "UPCAST(7"),
        lambda text: text.replace("UPCAST(1", "UPCOST(1"),
        lambda text: text.replace('"version": 1', '"version": 9'),
        lambda text: text.replace("1.5e-06", "NaN"),
        lambda text: json.dumps(json.loads(text) | {"pinned": "false"}),
        lambda text: json.dumps(json.loads(text) | {"opts": {}}),
        lambda text: json.dumps(json.loads(text) | {"opts": ["UPCAST()"]}),
        lambda text: json.dumps(json.loads(text) | {"opts": ["SWAP(0)"]}),
        lambda text: json.dumps(json.loads(text) | {"opts": ["PADTO(0,-99999999999999999999)"]}),
        lambda text: "[]",
        lambda text: "[" * 100_000,
    ],
)
def test_a_bad_entry_is_skipped_with_a_warning(damage):
    x, expected = install(damage((FIXTURES / "tuning-v1.json").read_text()))
    with pytest.warns(UserWarning, match="skips the tuning entry"):
        np.testing.assert_array_equal(x.numpy(), expected)


def test_ctrl_c_before_a_stored_schedule_has_its_turn_keeps_it(monkeypatch):
    (kernel,) = install((FIXTURES / "tuning-v1.json").read_text())[0].kernels()
    before, real = database.read(kernel, Target.cpu()), client.WorkerMeasurer.measure

    def interrupted(clock, scheduler, beside=None):
        if beside is not None:
            raise KeyboardInterrupt
        return real(clock, scheduler)

    monkeypatch.setattr(client.WorkerMeasurer, "measure", interrupted)
    assert tuning.beam_search(kernel, 4).interrupted
    assert database.read(kernel, Target.cpu()) == before


def test_each_version_of_the_compiler_checks_an_entry_once(monkeypatch):
    (kernel,) = install((FIXTURES / "tuning-v1.json").read_text())[0].kernels()
    checks, real = [], client.WorkerMeasurer.measure
    monkeypatch.setattr(client.WorkerMeasurer, "measure", lambda *a: checks.append(a) or real(*a))

    def opts(version):
        monkeypatch.setattr("uopc.runtime.cache._package_digest", lambda: version)
        return opts_for(kernel, Target.cpu())

    assert opts(b"first") == opts(b"first") == (Opt.upcast(1, 8), Opt.upcast(0, 3))
    assert len(checks) == 1
    plant(monkeypatch, {OptOps.UPCAST: "wrong"})
    with pytest.warns(UserWarning, match="skips the tuning entry.*a wrong result"):
        assert opts(b"second") is None
    assert len(database.files()) == 1


def test_a_pin_is_used_and_outlasts_search_and_clear(capsys):
    (kernel,) = product()[0].kernels()
    product()[0].realize()  # Its plan has to be made anew.
    tuning.pin(after(Scheduler(kernel), Opt.tile(0, 6)))
    tuning.beam_search(kernel, seconds=0)
    assert main(["tuning", "clear"]) == 0
    assert "r_L4L6L24R24 " in launched(product()[0], capsys)
    tuning.unpin(kernel)
    assert f"{tuning.heuristic(kernel)}" in launched(product()[0], capsys)


def test_only_right_and_replayable_schedules_are_pinned(monkeypatch):
    s = Scheduler(product()[0].kernels()[0])
    plant(monkeypatch, {OptOps.TILE: "silent"})
    with pytest.raises(CompileError, match="a wrong result"):
        tuning.pin(after(s, Opt.tile(0, 6)))
    s.shift_to(s.rngs[0], 2, s.rngs[0].arg.type)
    with pytest.raises(ValueError, match="only opts are stored"):
        tuning.pin(s)
    assert not database.files()


def test_similar_kernels_seed_a_search():
    s = after(Scheduler(product(40)[0].kernels()[0]), Opt.upcast(1, 4), Opt.tile(0, 5))
    tuning.pin(s)
    tuning.pin(after(Scheduler(Tensor.empty(40, 40, 40).sum(2).kernels()[0]), Opt.tile(0, 2)))
    (kernel,) = product(48)[0].relu().kernels()
    assert database.similar(kernel, Target.cpu(), 3) == [tuple(s.applied_opts)]


def test_export_and_import_carry_every_entry(tmp_path, capsys):
    tuning.pin(after(Scheduler(product()[0].kernels()[0]), Opt.tile(0, 6)))
    tuning.beam_search(product(20)[0].kernels()[0], seconds=0)
    before, bundle = list(database.entries()), tmp_path / "all.json"
    assert main(["tuning", "export", str(bundle)]) == 0
    bundle.write_bytes(bundle.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    with Context(UOPC_TUNING=tmp_path / "elsewhere"):
        assert main(["tuning", "import", str(bundle)]) == 0
        assert list(database.entries()) == before
        assert main(["tuning", "list"]) == 0
        assert "TILE(0,6) (pinned)" in capsys.readouterr().out
        (notes := database.files()[0].with_name("notes.json")).write_text("mine")
        assert main(["tuning", "clear", "--pinned"]) == 0
        assert not database.files()
        assert notes.exists()


def test_a_bundle_of_version_1_is_imported():
    assert main(["tuning", "import", str(FIXTURES / "tuning-bundle-v1.json")]) == 0
    assert [entry.pinned for entry in database.entries()] == [True]


def test_a_bad_bundle_imports_nothing(tmp_path, capsys):
    good = json.loads((FIXTURES / "tuning-v1.json").read_text())
    entries = [good, good | {"kernel": "../../escape"}]
    bundle = {"format": "uopc tuning database", "version": 1, "entries": entries}
    (tmp_path / "bad.json").write_text(json.dumps(bundle))
    assert main(["tuning", "import", str(tmp_path / "bad.json")]) == 1
    assert "entry 2 of" in capsys.readouterr().err
    assert not database.files()


WRITER = """
import sys
from uopc import Context
from uopc.engine.autotune import database
from uopc.opt import Opt
with Context(UOPC_TUNING=sys.argv[1]):
    machine = database.Machine("CPU", "a", "b", 1)
    blank = database.TuningEntry("k", "0" * 32, machine, (Opt.tile(0, 2),))
    for gain in range(int(sys.argv[2]), 300, 3):
        database.store_if_better(blank._replace(seconds=1.0, heuristic_seconds=float(gain)))
        assert database._read(blank.path).heuristic_seconds >= gain
"""


def test_concurrent_writers_keep_the_best_result(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-W", "error", "-c", WRITER, tmp_path, str(first)])
        for first in (1, 2, 3)
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    with Context(UOPC_TUNING=tmp_path):
        assert [entry.heuristic_seconds for entry in database.entries()] == [299]


def varied_kernels():
    x, ids = Tensor.empty(6, 10), Tensor.empty(6, 3, dtype="int32")
    size = Variable("n", 1, 10).bind(4)
    tensors = [
        x.softmax().cumsum(1), x.gather(1, ids).half() * 0.3, x[:, :size].max(1), (x < -0.0).any(),
        x.scatter(1, ids, x[:, :3]), x.pad((1, 2), value=float("-inf")).argmax(0), x.sort()[0],
    ]  # fmt: skip
    return [kernel for tensor in tensors for kernel in tensor.kernels()]


def test_a_saved_kernel_comes_back_whole(tmp_path):
    for kernel in varied_kernels():
        tuning.save_kernel(kernel, tmp_path / "k.json")
        loaded = tuning.load_kernel(tmp_path / "k.json")
        assert (loaded.ast, loaded.order) == (kernel.ast, kernel.order)
        tuning.save_kernel(scheduled := tuning.heuristic(kernel), tmp_path / "k.json")
        assert repr(Scheduler(tuning.load_kernel(tmp_path / "k.json"))) == repr(scheduled)


def test_a_kernel_file_of_version_1_loads():
    s = Scheduler(tuning.load_kernel(FIXTURES / "kernel-v1.json"))
    assert str(s) == "r_L24L3R24u8"
    assert tuning.measure(s).correct


def test_a_kernel_file_of_version_2_loads():
    s = Scheduler(tuning.load_kernel(FIXTURES / "kernel-v2.json"))
    assert "?" in str(s)
    assert "merge=" in s.nest()
    assert tuning.measure(s).correct


@pytest.mark.parametrize(
    ("old", "new"),
    [('"MUL"', '"POOL"'), ('"size": 576', '"size": "576"'), ('"FOLD"', '"SINK"'), ("]}", "")],
)
def test_a_damaged_kernel_file_is_refused(tmp_path, old, new):
    (tmp_path / "k.json").write_text((FIXTURES / "kernel-v1.json").read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"cannot read .*k\.json"):
        tuning.load_kernel(tmp_path / "k.json")
