"""Jobs of several ranks under a real mpiexec. The scripts that they run are in ranks/."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from uopc import Context
from uopc.distributed import cores, launchers

SCRIPTS = Path(__file__).parent / "ranks"
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")


def launch(ranks, *arguments):
    launcher = [MPIEXEC, "-n", str(ranks)] if ranks > 1 else []
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def output_of(ranks, script, *arguments):
    done = launch(ranks, SCRIPTS / script, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives(ranks):
    assert output_of(ranks, "collectives.py") == "ok" * ranks


def test_long_messages_travel_in_chunks():
    assert output_of(3, "parts.py") == "ok" * 3


@pytest.mark.slow
def test_ranks_have_the_losses_of_one_process_and_resume_at_another_number(tmp_path):
    alone = json.loads(output_of(1, "training.py", 0, 10))
    begun = json.loads(output_of(2, "training.py", 0, 5, tmp_path / "run"))
    resumed = json.loads(output_of(3, "training.py", 5, 10, tmp_path / "run"))
    np.testing.assert_allclose(begun[:5] + resumed, alone, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_ranks_divide_a_search_and_share_its_results(tmp_path):
    lines = output_of(2, "searching.py", tmp_path).splitlines()
    (first, known), (second, also_known) = map(json.loads, lines)
    products = [[name for name in names if name.startswith("r_")] for names in (first, second)]
    assert sorted(map(len, products)) in ([2, 2], [1, 3])
    assert known == also_known == sorted(first + second)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 / 0", "rank 1 of 2 ends the job: ZeroDivisionError"),
        ("sys.exit('enough')", "the end of its program"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("d.all_reduce(Tensor([1.0, 2.0]))", "all_reduce(sum) of float32[2]"),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_a_message(line, message):
    code = "import os, sys\nfrom uopc import Tensor, distributed as d\n"
    done = launch(2, "-c", f"{code}if d.rank(): {line}\nd.all_reduce(Tensor([1.0]))")
    assert done.returncode
    assert message in done.stdout + done.stderr


def test_a_checkpoint_that_is_missing_is_an_error_on_every_rank():
    code = "from uopc import distributed as d\ntry: d.safe_load('/missing')\n"
    done = launch(
        2, "-c", code + "except OSError as error: print('/missing' in str(error), end='')"
    )
    assert (done.returncode, done.stdout) == (0, "TrueTrue")


def test_a_launcher_of_another_library_is_named():
    command = [sys.executable, "-c", "from uopc import distributed"]
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "the launcher started 2 ranks, but MPI sees 1" in done.stderr


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ("RANK=0 WORLD_SIZE=4", "RANK=0 WORLD_SIZE=4"),
        ("SLURM_PROCID=0 SLURM_NTASKS=2", "SLURM_PROCID=0 SLURM_NTASKS=2"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NUM_TASKS=2"),
        ("RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=1", "WORLD_SIZE=2"),
        ("PMIX_RANK=3", "PMIX_RANK=3"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 PMI_RANK=0 PMI_SIZE=1", None),
        ("SLURM_NTASKS=8", None),  # The shell that salloc starts.
        ("RANK=0 WORLD_SIZE=1", None),
        ("RANK=major", None),
    ],
)
def test_a_lone_process_warns_if_its_launcher_started_several(
    variables, said, monkeypatch, recwarn
):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    launchers.warn_if_one_of_several()
    assert [said in str(warning.message) for warning in recwarn] == [True] * bool(said)


@pytest.mark.parametrize("first", ["", "import mpi4py.MPI; "])
def test_importing_under_torchrun_warns_and_goes_on_alone(first):
    command = [sys.executable, "-c", first + "from uopc import distributed as d; print(d.size())"]
    environment = os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert "runs alone" in done.stderr


def test_ranks_join_under_any_launcher_once_mpi_has_started():
    code = """
import os, mpi4py.MPI
for name in [name for name in os.environ if name.startswith("PMI")]:
    del os.environ[name]
from uopc import distributed
print(distributed.size(), end="")"""
    assert launch(2, "-c", code).stdout == "22"


@pytest.fixture
def share(monkeypatch):
    """Gives, rank after rank, the cores that it is bound to if any, and then its threads."""
    given = []
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: given.append(cpus), raising=False)
    monkeypatch.setattr(cores, "_core_of", lambda cpu: (cpu % 4, cpu))
    monkeypatch.setattr(cores.target, "limit_cores", given.append)

    def share(*ranks):
        given.clear()
        for rank in range(len(ranks)):
            cores.take_share(rank, ranks)
        return given

    return share


EIGHT = list(range(8))


def test_ranks_on_one_host_get_cores_of_their_own(share):
    assert share(*[[host, EIGHT] for host in "aab"]) == [[0, 4, 1, 5], 4, [2, 6, 3, 7], 4, 8]
    with Context(THREADS=6):
        assert share(["a", EIGHT], ["a", EIGHT]) == [4, 4]


def test_ranks_divide_only_the_quotas_that_they_share(share):
    assert share(["a", EIGHT, ["one", 3]], ["a", EIGHT, ["other", 2]])[1::2] == [3, 2]
    assert share(["a", EIGHT[:4], ["job", 4]], ["a", EIGHT[4:], ["job", 4]]) == [2, 2]
    assert share(["a", EIGHT, ["job", 4]], ["b", EIGHT, ["job", 4]]) == [4, 4]
