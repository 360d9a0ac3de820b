"""What the environment says about how this process was started."""

import itertools
import os
import sys

from uopc.util.warn import warn

_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_MPI_VARIABLES = (*_MPI_SIZES, "PMIX_RANK", "PMI_ID")
# The variables for a process's rank and for the number of processes. One launcher may run inside
# another, as torchrun or mpiexec does in a Slurm job, so the inner ones come first.
_RANKS_AND_SIZES = (
    ("RANK", "WORLD_SIZE"),  # torchrun, DeepSpeed and Accelerate.
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),  # LSF's jsrun.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Some launchers set only the rank. Then only a rank above 0 shows that there are others.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "SLURM_PROCID")


def may_be_an_mpi_rank() -> bool:
    """Only then is MPI asked, since starting it under the wrong launcher can end the process."""
    if any(name in os.environ for name in _MPI_VARIABLES):
        return True
    mpi = sys.modules.get("mpi4py.MPI")  # The program may have started MPI itself.
    return mpi is not None and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1


def promised_mpi_size() -> int | None:
    return next((int(os.environ[name]) for name in _MPI_SIZES if name in os.environ), None)


def warn_if_one_of_several() -> None:
    """For a process that found no other rank."""
    if names := _signs_of_others():
        said = " ".join(f"{name}={os.environ[name]}" for name in names)
        warn(
            "uopc.distributed runs alone, as rank 0 of 1, though its job has several processes "
            f"({said}). Each would train on all the data and write the same files. Ranks meet only "
            "through MPI: start them with mpiexec, or with srun --mpi=pmi2 or --mpi=pmix"
        )


def _signs_of_others() -> list[str]:
    """The variables which show that the job has several processes, if any do."""
    known = {*_RANKS, *itertools.chain(*_RANKS_AND_SIZES)}
    numbers = {name: int(text) for name in known if (text := os.environ.get(name, "")).isdecimal()}
    for rank, size in _RANKS_AND_SIZES:
        if rank in numbers and size in numbers:
            return [rank, size] if numbers[size] > 1 else []
    return [name for name in _RANKS if numbers.get(name)]
