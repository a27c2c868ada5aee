"""What a launcher's environment variables say about this process. It does not import torch."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

# Each launcher's names for the number of ranks, the rank, and the rank within its host. Launchers
# that usually run inside others come first: Hydra's mpiexec starts its proxies with srun.
VARIABLES = {
    "torchrun": ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    # Not SLURM_NTASKS, which a batch script's one process has too.
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}
MAX_RESTARTS, ERROR_FILE = "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_ERROR_FILE"
JOB_FOLDER = "ISOSHARD_JOB_FOLDER"


class Launch(NamedTuple):
    launcher: str
    size: int
    rank: int | None


def launch() -> Launch | None:
    """How this process was started, or None if no launcher did it. The innermost one counts."""
    found = _launches()
    ranked = [each for each in found if each.rank is not None]
    if len({(each.size, each.rank) for each in ranked}) > 1:
        ranked = _innermost(ranked)
    # Batch scripts often export WORLD_SIZE, and leave the rank to srun.
    if found and found[0].launcher == "torchrun" and found[0].rank is None:
        return next((each for each in ranked if each.size == found[0].size), found[0])
    return next((each for each in ranked if each.size > 1 or each.launcher == "torchrun"), None)


def local_rank() -> int | None:
    started = launch()
    # Without RANK, LOCAL_RANK is no outer launcher's: the user has set it.
    names = [] if os.environ.get("RANK") else ["LOCAL_RANK"]
    for each in _launches():
        if started and (each.size, each.rank) == (started.size, started.rank):
            names.append(VARIABLES[each.launcher][2])
    return _number(*names) if started else _number("LOCAL_RANK")


def on_one_host() -> bool:
    """Whether the launcher says that all its ranks are on this host."""
    started = launch()
    if started is None or started.size == 1:
        return True
    is_its_own = started.launcher == "torchrun" or not os.environ.get("RANK")
    return is_its_own and _number("LOCAL_WORLD_SIZE") == started.size


def torchrun_restarts() -> bool:
    """Whether torchrun started this process, and replaces it if it fails."""
    return bool(_number(MAX_RESTARTS))


def job_folder() -> Path | None:
    """A private folder on this host that outlasts restarts: `spawn`'s, or torchrun's for logs."""
    if MAX_RESTARTS not in os.environ:
        return Path(os.environ[JOB_FOLDER]) if os.environ.get(JOB_FOLDER) else None
    error_file = Path(os.environ.get(ERROR_FILE, ""))
    return error_file.parents[2] if error_file.match("attempt_*/*/error.json") else None


def host_identity() -> str:
    """Equal on ranks of one host. Network namespaces count as hosts."""
    namespace = "/proc/self/ns/net"
    inode = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return hashlib.sha256(f"{socket.gethostname()} {inode}".encode()).hexdigest()[:12]


@contextlib.contextmanager
def overridden(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _launches() -> list[Launch]:
    return [
        Launch(launcher, count, _number(rank))
        for launcher, (size, rank, _) in VARIABLES.items()
        if (count := _number(size)) is not None
    ]


def _innermost(launches: list[Launch]) -> list[Launch]:
    """Those whose variables were set last, on the way from the oldest ancestor to this process."""
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):  # another user's, or gone
            if ancestor.name() == "slurmstepd":  # root's, and the parent of srun's tasks
                return [e for e in launches if e.launcher in ("torchrun", "srun")] or launches
            theirs = ancestor.environ()
            newer = [
                each
                for each in launches
                if any(theirs.get(name) != os.getenv(name) for name in VARIABLES[each.launcher][:2])
            ]
            if newer:
                return newer
    return launches


def _number(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name)), None)
