"""Writing to a folder that may be on NFS, Lustre or a mounted bucket, beside other writers."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from isoshard.checkpoint.errors import CheckpointError
from isoshard.checkpoint.tensorfile import naming

LOCK = ".isoshard-writing.lock"
_UNSUPPORTED = errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV


class Reservation(NamedTuple):
    """One write to a folder."""

    folder: Path
    number: int  # above that of each write that had left anything there when this one began
    staging: Path  # a subfolder of its own
    renames: bool
    deletes: bool

    @property
    def prefix(self) -> str:
        return f"isoshard-{self.number:016x}"


@contextlib.contextmanager
def claimed(folder: Path, call: str = "save", *, lock: bool = True) -> Iterator[Reservation]:
    """Make the folder, lock it if that is possible, and find out what its file system can do."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)
    with locked(folder) if lock else contextlib.nullcontext():
        # The random step keeps apart two writers that no lock does.
        number = max(numbered(folder, ".*").values(), default=0) + 1 + secrets.randbits(40)
        staging = folder / f"isoshard-{number:016x}-{call}.tmp"
        staging.mkdir()
        try:
            yield Reservation(folder, number, staging, *_probe(staging))
        finally:
            with contextlib.suppress(OSError):
                staging.rmdir()


def names_in(folder: Path) -> list[str]:
    """The folder's entries now, or none if it is no folder.

    NFS remembers that a name did not exist, for up to a minute or until its parent is opened.
    """
    for parent in reversed(folder.parents):
        with contextlib.suppress(OSError):
            os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def numbered(folder: Path, ending: str) -> dict[Path, int]:
    """Our entries whose names end in this pattern, with their writes' numbers, oldest first."""
    pattern = re.compile(rf"isoshard-([0-9a-f]{{16,}})-(?:{ending})")
    matches = (pattern.fullmatch(name) for name in names_in(folder))
    found = sorted((int(match[1], 16), match[0]) for match in matches if match)
    return {folder / name: number for number, name in found}


def busy(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"Another process is writing to {folder}. Give each job a folder of its own."
    )


def write_synced(path: Path, data: bytes) -> None:
    with naming(path), path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path), if_supported():  # some mounts can't sync folders
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """Leave the block at an operation that the file system lacks."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _probe(staging: Path) -> tuple[bool, bool]:
    """Whether a file can be renamed over another, and whether one can be deleted."""
    source, target = staging / "probe-0", staging / "probe-1"
    renames = deletes = False
    try:
        for path in source, target:
            with path.open("xb") as file:
                os.fsync(file.fileno())  # a bucket has an empty file only after this
        with if_supported():
            source.replace(target)
            renames = True
        with if_supported():
            source.unlink(missing_ok=True)
            target.unlink()
            deletes = True
    except FileNotFoundError as error:
        raise busy(staging.parent) from error
    return renames, deletes


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Turns a second writer away early. Nothing relies on it: many mounts lock one host or none.

    NFS sends a lock to its server only for a regular file that is open for writing.
    """
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context((folder / LOCK).open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked data loader keeps it open
        except BlockingIOError:
            raise busy(folder) from None
        except OSError:
            pass
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                stack.close()
                (folder / LOCK).unlink()
