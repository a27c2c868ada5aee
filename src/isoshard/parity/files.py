"""Keeping what a script writes apart from the user's files.

Each run starts in a fresh copy of the working folder, so it finds nothing of earlier runs there.
Nothing is undone, and only copies that are still as we made them are deleted: the script may have
moved the user's only copy of something into its output.
"""

import contextlib
import os
import shutil
import sys
import tempfile
import time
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
                if _identity(path) == identity:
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
        for folder, _, _ in os.walk(output, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def keep_replaced(output: Path) -> None:
    """From now on, copy each older file to `output` before this process overwrites or deletes it.

    A second run could otherwise destroy what one run spares, such as the backup that it made.
    """
    start = time.time()

    def keep(name: Any, *, overwrites: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike) or not os.path.isfile(name):
            return
        path = Path(os.fsdecode(name))
        if path.resolve().is_relative_to(output) or path.suffix == ".pyc":
            return
        if path.is_symlink() and path.parent.resolve().is_relative_to(output):
            if overwrites:  # a file that was too large to copy
                path.unlink(missing_ok=True)
            return
        with contextlib.suppress(FileNotFoundError):  # Another rank has just removed it.
            if path.stat().st_size and path.stat().st_mtime < start:
                shutil.copy2(path, tempfile.mkdtemp(prefix="replaced-", dir=output))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & os.O_TRUNC:
            keep(args[0], overwrites=True)
        elif event == "os.remove":
            keep(args[0])
        elif event == "os.rename":
            keep(args[1])
        elif event == "shutil.rmtree":
            for path in Path(os.fsdecode(args[0])).rglob("*"):
                keep(path)

    def save(call: Any, _: object, args: Any, kwargs: Any) -> Any:
        keep(args[1] if len(args) > 1 else kwargs.get("f"), overwrites=True)
        return call(*args, **kwargs)

    sys.addaudithook(audit)
    # These open their files in compiled code, which raises no event.
    wrapt.wrap_function_wrapper(torch, "save", save)
    wrapt.wrap_function_wrapper(safetensors.torch, "serialize_file", save)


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
        else:
            target.symlink_to(os.readlink(source) if os.path.islink(source) else source)
        yield target


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if os.access(folder, os.R_OK) else []


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns
