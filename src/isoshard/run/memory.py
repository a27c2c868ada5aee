"""Where a host keeps a run's snapshots: a private folder in memory. It does not import torch."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from isoshard.runtime.environment import host_identity

VARIABLE = "ISOSHARD_SNAPSHOTS"  # another place than /dev/shm
_LINK = "lineage"  # to the run's file of that name, which goes when the run ends


def snapshots_of(folder: str | os.PathLike[str]) -> Path:
    """This host's folder for the snapshots of the run in `folder`. It may not exist."""
    run = os.fsencode(f"{host_identity()} {Path(folder).expanduser().resolve()}")
    name = f"isoshard-{os.geteuid()}-{hashlib.sha256(run).hexdigest()[:16]}"
    return Path(os.getenv(VARIABLE) or "/dev/shm", name)


def remove_snapshots(folder: str | os.PathLike[str]) -> None:
    """Remove from this host the snapshots of the run in `folder`. It needs no process group."""
    if is_private(place := snapshots_of(folder)):
        shutil.rmtree(place, ignore_errors=True)  # Other ranks may be at it too.


def is_private(place: Path) -> bool:
    """Anyone can make a folder or a link of our name in /dev/shm."""
    with suppress(OSError):
        found = place.lstat()
        is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()
        return is_ours and not found.st_mode & 0o077
    return False


@contextmanager
def in_use(place: Path, lineage: Path) -> Iterator[None]:
    """Make the folder, and keep `remove_orphans` away from it."""
    place.mkdir(0o700, exist_ok=True)
    if not is_private(place):
        raise PermissionError(f"{place} is not this user's alone")
    with _locked(place, fcntl.LOCK_SH):
        with suppress(FileExistsError):
            (place / _LINK).symlink_to(lineage)
        yield


def remove_orphans(root: Path) -> None:
    """Remove this user's snapshots of runs that ended on other hosts, or whose folder is gone."""
    for place in filter(is_private, root.glob(f"isoshard-{os.geteuid()}-{'[0-9a-f]' * 16}")):
        with suppress(OSError):
            if (place / _LINK).is_symlink() and not (place / _LINK).exists():
                with _locked(place, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(place)


def room() -> int:
    """The bytes that we may take: half of what this host, and its control groups, have free."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for group in own, *own.parents:
            with suppress(OSError, ValueError):  # It has no limit.
                free.append(_free_in(Path(f"/sys/fs/cgroup{group}")))
    return min(free) // 2


def _free_in(group: Path) -> int:
    """The page cache counts as free."""
    used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])


@contextmanager
def _locked(place: Path, how: int) -> Iterator[None]:
    descriptor = os.open(place, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
