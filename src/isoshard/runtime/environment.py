"""What a launcher's environment variables say about this process. It does not import torch."""

import os
from typing import NamedTuple

# Each launcher's names for the number of ranks, the rank, and the rank within its host.
_VARIABLES = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # Not SLURM_NTASKS, which a batch script's one process has too.
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
}


class Launch(NamedTuple):
    launcher: str
    size: int
    rank: int | None


def launch() -> Launch | None:
    """How this process was started, or None if no launcher did it."""
    found = [
        Launch(launcher, count, _number(rank))
        for launcher, (size, rank, _) in _VARIABLES.items()
        if (count := _number(size)) is not None and (count > 1 or launcher == "torchrun")
    ]
    if not found:
        return None
    # Batch scripts often export WORLD_SIZE, and leave the rank to srun.
    ranked = (each for each in found if each.rank is not None and each.size == found[0].size)
    return next(ranked, found[0])


def local_rank() -> int | None:
    started = launch()
    return _number("LOCAL_RANK", _VARIABLES[started.launcher if started else "torchrun"][2])


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), None)
