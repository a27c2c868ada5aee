"""Replacing what a folder holds, so that a crash at any moment leaves the old or the new.

Each save writes files under new names, and then renames its manifest over the last one. Files
that the manifest does not list are leftovers, which the next save removes.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from isoshard.checkpoint import manifest
from isoshard.checkpoint.errors import CheckpointError
from isoshard.checkpoint.tensorfile import naming

_OURS = re.compile(r"isoshard-[0-9a-f]{16}-[\w.-]+\.(safetensors|tmp)")


def new_prefix() -> str:
    return f"isoshard-{secrets.token_hex(8)}"


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, keep other writers out of it, and sweep it before and after."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in new:
        sync(path.parent)
    with _locked(folder):
        _sweep(folder)
        try:
            yield
        finally:
            _sweep(folder)


def refuse_foreign_manifest(folder: Path) -> None:
    if manifest.is_foreign(folder):
        problem = "Save to another folder, since isoshard did not write"
        raise FileExistsError(errno.EEXIST, problem, str(folder / manifest.NAME))


def commit(folder: Path, prefix: str, sizes: Mapping[str, int], text: bytes) -> None:
    """Publish a manifest whose files, of these sizes, their writers have synced."""
    for name, size in sizes.items():
        try:
            with (folder / name).open("rb") as file:  # opening refreshes a network cache
                complete = os.fstat(file.fileno()).st_size == size
        except FileNotFoundError:
            complete = False
        if not complete:
            raise not_shared(folder)
    temporary = folder / f"{prefix}-manifest.tmp"
    write_synced(temporary, text)
    sync(folder)
    temporary.replace(folder / manifest.NAME)
    sync(folder)


def not_shared(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"Ranks don't all see the same folder at {folder}. Pass one path on all ranks, on a "
        "file system that they share."
    )


def write_synced(path: Path, data: bytes) -> None:
    with naming(path), path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts can't sync folders
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(
                f"Another process is writing to {folder}. Give each job a folder of its own."
            ) from None
        except OSError:  # this file system has no locks
            pass
        yield
    finally:
        with contextlib.suppress(OSError):  # closing is not enough once a data loader has forked
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Remove our files that the manifest does not list. If it can't be read, keep them all."""
    with contextlib.suppress(OSError, CheckpointError):
        exists = os.path.lexists(folder / manifest.NAME)
        listed = manifest.read(folder)["files"] if exists else {}
        for path in folder.iterdir():
            if _OURS.fullmatch(path.name) and path.name not in listed:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
