"""Keeping what a script writes apart from the user's files.

Each run starts in a fresh copy of the working folder, so it finds nothing of earlier runs there.
Nothing is undone, and only copies that are still as we made them are deleted: the script may have
moved the user's only copy of something into its output.
"""

import contextlib
import fcntl
import filecmp
import os
import shutil
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import wrapt

PREFIX = "isoshard-check-"
# What a run's copy may hold. Anything more is linked.
_BYTES = 256 << 20
_ENTRIES = 2000
_FICLONE = 0x40049409  # Linux's request for a reflink
_REWRITE = os.O_CREAT | os.O_TRUNC


@contextlib.contextmanager
def working_copy(output: Path, name: str) -> Iterator[Path]:
    """What the run leaves in it ends up in `output / name`."""
    here, root = Path.cwd(), output / "running"  # One path for all runs, since scripts can see it.
    ours = {}
    try:
        for path in _fill(root, here):
            ours[path] = _identity(path)
        yield root / here.relative_to("/")
    finally:
        for path, identity in ours.items():
            with contextlib.suppress(OSError):
                if _identity(path) == identity or _is_spare(path, root):
                    path.unlink()
        for path in root.rglob("__pycache__/*.pyc"):
            if path.resolve().is_relative_to(root):
                path.unlink()
        root.rename(output / name)


@contextlib.contextmanager
def output_folder() -> Iterator[Path]:
    """It stays if the runs leave any file in it."""
    output = Path(tempfile.mkdtemp(prefix=f"{PREFIX}output-")).resolve()
    try:
        yield output
    finally:
        for kept in output.glob("replaced-*"):
            for path in kept.rglob("*"):
                if _is_spare(path, kept):
                    path.unlink()
        for folder, _, _ in os.walk(output, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def keep_replaced(output: Path) -> None:
    """From now on, copy each older file before this process may change or delete it.

    A link in the working copy becomes that copy. Other files are copied to `output`, since a second
    run could destroy what one run spares, such as the backup that it made.
    """
    start = time.time()

    def keep(name: Any, flags: int = 0) -> None:
        """`flags` are those of `os.open`, or none if the name is about to be removed."""
        if not isinstance(name, str | bytes | os.PathLike) or not os.path.isfile(name):
            return
        path = Path(os.fsdecode(name))
        if (source := path.resolve()).is_relative_to(output) or path.suffix == ".pyc":
            return
        link, appends = None, flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND
        while path.is_symlink() and path.parent.resolve().is_relative_to(output):
            link, path = path, path.parent / path.readlink()
        with contextlib.suppress(FileNotFoundError):  # Another rank has just removed it.
            status = source.stat()
            if link and flags:
                with _locked(output):
                    if link.is_symlink() and flags & _REWRITE == _REWRITE:
                        link.unlink()
                    elif link.is_symlink():
                        _copy(source, link, output)
            elif not link and status.st_size and status.st_mtime < start and not appends:
                target = output / f"replaced-{status.st_ctime_ns}" / source.relative_to("/")
                with _locked(output):
                    if not target.exists():
                        _copy(source, target, output)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
            keep(args[0], args[2])
        elif event == "os.truncate":
            keep(args[0], os.O_RDWR)
        elif event == "sqlite3.connect":
            name = os.fsdecode(args[0])
            if name.startswith("file:") and "mode=ro" not in name:
                name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
            for suffix in "", "-wal", "-journal":
                keep(name + suffix, os.O_RDWR)
        elif event == "os.remove":
            keep(args[0])
        elif event == "os.rename":
            keep(args[1])
        elif event == "shutil.rmtree":
            for path in Path(os.fsdecode(args[0])).rglob("*"):
                keep(path)

    def save(call: Any, _: object, args: Any, kwargs: Any) -> Any:
        keep(args[1] if len(args) > 1 else kwargs.get("f"), _REWRITE)
        return call(*args, **kwargs)

    def open_hdf5(call: Any, _: object, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("name", "mode"), args, strict=False), **kwargs)
        if (mode := given.get("mode", "r")) != "r":
            keep(given.get("name"), _REWRITE if mode == "w" else os.O_RDWR)
        return call(*args, **kwargs)

    sys.addaudithook(audit)
    # These open their files in compiled code, which raises no event.
    wrapt.wrap_function_wrapper(torch, "save", save)
    wrapt.wrap_function_wrapper(safetensors.torch, "serialize_file", save)
    wrapt.register_post_import_hook(
        lambda h5py: wrapt.wrap_function_wrapper(h5py, "File.__init__", open_hdf5), "h5py"
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Otherwise one rank's copy could replace the one that another rank is already writing to."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _copy(source: Path, target: Path, output: Path) -> None:
    """No reader of `target` sees a part of it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as folder:
        if not _reflink(source, copy := Path(folder, "copy")):
            shutil.copy2(source, copy)
        copy.replace(target)


def _reflink(source: Path, target: Path) -> bool:
    """A copy that takes no time or space, if both are on one file system that can share blocks."""
    try:
        with source.open("rb") as old, target.open("xb") as new:
            fcntl.ioctl(new, _FICLONE, old.fileno())
    except OSError:
        target.unlink(missing_ok=True)
        return False
    shutil.copystat(source, target)
    return True


def _is_spare(path: Path, root: Path) -> bool:
    """Whether the user's file still holds what this copy of it does."""
    source = "/" / path.relative_to(root)
    if path.resolve() != path or not path.is_file() or not os.path.isfile(source):
        return False
    return not source.resolve().is_relative_to(root) and filecmp.cmp(path, source, shallow=False)


def _fill(root: Path, here: Path) -> Iterator[Path]:
    """Copy the small files nearest to `here`, and link the rest. Yields each file and link."""
    (root / here.relative_to("/")).mkdir(parents=True)
    for folder in here.parents:  # for paths such as ../data
        for source in _entries(folder):
            if not here.is_relative_to(source):
                (target := root / source.relative_to("/")).symlink_to(source)
                yield target
    queue, room = _entries(here), _BYTES
    for source in queue:
        target = root / source.relative_to("/")
        plain = os.access(source, os.R_OK) and not source.is_symlink()
        if plain and source.is_dir() and not source.name.startswith((".", "__pycache__", PREFIX)):
            inside = _entries(source)
            if len(queue) + len(inside) <= _ENTRIES:
                target.mkdir()
                queue += inside
                continue
        if plain and source.is_file() and (size := source.stat().st_size) <= room // 4:
            shutil.copy2(source, target)
            room -= size
        elif not (plain and source.is_file() and _reflink(source, target)):
            target.symlink_to(os.readlink(source) if os.path.islink(source) else source)
        yield target


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns
