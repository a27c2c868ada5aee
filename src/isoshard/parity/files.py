"""Undoing what a script does to files, so that each run finds what the first one did.

Python's audit events tell of a change before it is made. The first change of each path is noted in
a journal, with a copy of what was there. Caches are left alone, so that downloads are kept.
"""

import fcntl
import hashlib
import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
import wrapt

_WRITING = os.O_WRONLY | os.O_RDWR
# For each event, which of its arguments are paths that change, and which a folder's descriptor.
_EVENTS = {
    "os.mkdir": ((0,), 2),
    "os.remove": ((0,), 1),
    "os.rmdir": ((0,), 1),
    "os.rename": ((0, 1), 2),
    "os.link": ((1,), 3),
    "os.symlink": ((1,), 2),
    "shutil.rmtree": ((0,), 1),
}
_CACHE_VARIABLES = "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"
_CACHE_NAMES = ".cache", "__pycache__", "torchinductor_"
_LARGE = 1 << 30


class Journal:
    """One run's, which all its ranks write."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "files"
        kept = [folder.parent, "/dev", "/proc", sys.prefix, *map(os.getenv, _CACHE_VARIABLES)]
        self._kept = {Path(path).resolve() for path in kept if path}
        self._folder.mkdir(exist_ok=True)

    def watch(self) -> None:
        """From now on, in this process and its forks."""
        busy = threading.local()

        def note(path: object) -> None:
            if isinstance(path, str | bytes | os.PathLike) and not vars(busy):
                busy.noting = True
                try:
                    self._note(Path(os.fsdecode(path)))
                finally:
                    del busy.noting

        def audit(event: str, args: tuple[Any, ...]) -> None:
            for path in _changed_by(event, args):
                note(path)

        def save(call: Any, _: object, args: Any, kwargs: Any) -> Any:
            note(args[1] if args[1:] else kwargs.get("f", kwargs.get("filename")))
            return call(*args, **kwargs)

        def follow(module: Any) -> None:
            wrapt.wrap_function_wrapper(module, "serialize_file", save)

        sys.addaudithook(audit)
        # These two open their files in compiled code, which raises no event.
        wrapt.wrap_function_wrapper(torch, "save", save)
        wrapt.register_post_import_hook(follow, "safetensors.torch")

    def undo(self) -> None:
        """When the ranks have ended."""
        entries = sorted(
            self._folder.glob("*.path"), key=lambda entry: int(entry.stem.split("-")[0])
        )
        for entry in reversed(entries):
            path, copy = Path(os.fsdecode(entry.read_bytes())), entry.with_suffix(".copy")
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.is_symlink() or copy.is_symlink() or not copy.is_file():
                path.unlink(missing_ok=True)
            if os.path.lexists(copy):
                path.parent.mkdir(parents=True, exist_ok=True)
                _copy(copy, path)

    def _note(self, path: Path) -> None:
        path = Path(os.path.realpath(path.parent)) / path.name
        family = [path, *path.parents]
        if _is_cache(path) or self._kept.intersection(family):
            return
        if path.name in ("", "..") or not path.parent.is_dir():
            return  # The call will fail.
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if any((self._folder / _name(each)).exists() for each in family):
                return
            entry = self._folder / f"{time.monotonic_ns()}-{_name(path)}.path"
            if path.is_symlink() or path.is_file() or path.is_dir():
                _copy(path, entry.with_suffix(".copy"))
            elif path.exists():  # a pipe or a socket
                return
            # Last, and whole: an entry with no copy means that the path is to be removed.
            (marker := self._folder / _name(path)).write_bytes(os.fsencode(path))
            os.link(marker, entry)


def _changed_by(event: str, args: tuple[Any, ...]) -> list[Any]:
    if event == "open" and args[2] & _WRITING and not isinstance(args[0], int):
        path = os.path.realpath(args[0])
        # A data set may be opened for writing and only read, as `numpy.memmap` does by default.
        is_data = os.path.isfile(path) and os.path.getsize(path) > _LARGE
        return [] if os.path.isdir(path) or (is_data and not args[2] & os.O_TRUNC) else [path]
    if event not in _EVENTS or args[_EVENTS[event][1]] not in (None, -1):
        return []
    if event == "os.mkdir" and os.path.lexists(args[0]):
        return []
    if event == "os.rmdir" and os.path.isdir(args[0]) and os.listdir(args[0]):
        return []
    return [args[index] for index in _EVENTS[event][0]]


def _is_cache(path: Path) -> bool:
    """A hidden entry of the home folder counts as one, unless the script is run inside it."""
    if any(part.startswith(_CACHE_NAMES) for part in path.parts):
        return True
    top = next((each for each in (path, *path.parents) if each.parent == Path.home()), None)
    return top is not None and top.name.startswith(".") and not Path.cwd().is_relative_to(top)


def _name(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def _copy(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)
