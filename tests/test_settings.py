"""Settings, what DEBUG prints, and the cache of machine code."""

import os
import re
import subprocess
import sys
import threading

import pytest

from uopc import Context, Tensor, jit, settings
from uopc.errors import SettingError

PROGRAM = """
from uopc import GlobalCounters, Tensor
total = (Tensor.ones(33, 33).contiguous() @ Tensor.ones(33, 33)).sum()
print(total.item(), GlobalCounters.compile_count)
"""


def python(source, **variables):
    command = [sys.executable, "-c", source]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def test_a_context_nests_decorates_and_stays_in_its_thread():
    seen = []

    @Context(BEAM=3)
    def look():
        seen.append(settings.current().beam)

    with Context(BEAM=1):
        look()
        (thread := threading.Thread(target=lambda: seen.append(settings.current().beam))).start()
        thread.join()
        seen.append(settings.current().beam)
    assert seen == [3, 0, 1]


@pytest.mark.parametrize("bad", [{"BEEM": 1}, {"BEAM": -1}, {"DEV": "TPU"}, {"THREADS": 1.5}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(SettingError, match=next(iter(bad))):
        Context(**bad)


def test_prefixed_variables_win_and_must_make_sense():
    show = "from uopc import settings; print(settings.current().beam, settings.current().debug)"
    done = python(show, BEAM="1", UOPC_BEAM="4", DEBUG="express:*")
    assert done.stdout.split() == ["4", "0"]
    assert done.stderr.count("uopc ignores") == 1
    assert "UOPC_DEBUG='yes' is not valid" in python(show, UOPC_DEBUG="yes").stderr


def test_a_prefixed_argument_wins_in_either_order():
    for both in {"BEAM": 1, "UOPC_BEAM": 4}, {"UOPC_BEAM": 4, "BEAM": 1}:
        with Context(**both):
            assert settings.current().beam == 4


def test_a_misspelt_variable_is_not_ignored_in_silence():
    said = python("import uopc", UOPC_BEEM="2", UOPC_CACHE_DIR="x", UOPC_MY_OWN="1").stderr
    assert sorted(re.findall(r"ignores the variable (\w+)", said)) == [
        "UOPC_BEEM",
        "UOPC_CACHE_DIR",
    ]


def test_a_decorated_generator_has_its_settings_only_while_it_runs():
    @Tensor.train()
    def generator():
        sent = yield Tensor.training
        yield sent, Tensor.training

    running = generator()
    assert [next(running), Tensor.training, running.send(5)] == [True, False, (5, True)]
    assert list(running) == []


def test_decorating_a_coroutine_warns():
    async def coroutine():
        pass

    with pytest.warns(UserWarning, match="does not reach the body"):
        Tensor.train()(coroutine)


def test_debug_times_each_kernel_of_a_replay_too(capsys):
    double = jit(lambda x: (x * 2).sum(0))
    x = Tensor.ones(7, 3).realize()
    with Context(DEBUG=2):
        results = [double(x).tolist() for _ in range(3)]
    assert results == [[14, 14, 14]] * 3
    line = r"^r_\w+ +\S+ us +\S+ GFLOP/s +\S+ GB/s  heuristic  mul, sum +\S*test_settings.py:\d+$"
    assert len(re.findall(line, capsys.readouterr().err, re.MULTILINE)) == 3


def test_debug_shows_the_source_and_tells_kernels_apart(capsys):
    x = Tensor.ones(1237).realize()
    with Context(DEBUG=4, NOOPT=1):
        x.exp().realize()
        x.sin().realize()
    printed = capsys.readouterr().err
    assert 'define void @"E_L1237"' in printed
    assert 'define void @"E_L1237n1"' in printed
    assert re.search(r"^E_L1237n\d +[\d.]+ us", printed, re.MULTILINE)


def test_machine_code_is_reused_unless_it_is_damaged(tmp_path):
    def run():
        result, compiled = python(PROGRAM, UOPC_CACHE=str(tmp_path)).stdout.split()
        assert result == "35937.0"
        return int(compiled)

    first = run()
    assert (first > 0, run()) == (True, 0)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:-9] + b"\0" * 8 + b"\1")
    assert run() == first
