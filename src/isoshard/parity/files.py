"""Undoing what a script does to files, so that each run finds what the first one did.

Python's audit events tell of a change before it is made. Each is noted in a journal, with a copy of
what it would destroy, and they are undone last first. The call may yet fail, so undoing a change
that was never made must do nothing. Nothing is deleted that the script was not seen to create.
"""

import contextlib
import fcntl
import filecmp
import functools
import json
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import wrapt

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These open their files in compiled code, which raises no event: the module, the function, and the
# position and keyword of its path.
_COMPILED = (
    ("torch", "save", 1, "f"),
    ("torch.serialization", "save", 1, "f"),
    ("torch.jit", "RecursiveScriptModule.save", 0, "f"),
    ("torch.jit", "save", 1, "f"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("safetensors.numpy", "serialize_file", 1, "filename"),
    ("tokenizers", "Tokenizer.save", 0, "path"),
)
_CACHE_VARIABLES = "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME"
_LARGE = 1 << 30


class _Change(NamedTuple):
    kind: Literal["created", "written", "removed", "removed folder", "moved folder"]
    path: str
    other: str = ""  # the copy of the old file, or the folder's new path
    number: int = 0  # a removed folder's mode, or a moved one's inode


class Journal:
    """One run's, which all its ranks write. It is deleted only when all is undone."""

    def __init__(self, records: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="isoshard-originals-")).resolve()
        self._log = self._folder / "changes.jsonl"
        self._log.touch()
        self._here, self._home = Path.cwd(), Path.home().resolve()
        kept: list[str | Path] = [records, self._folder, "/dev", "/proc", sys.prefix]
        self._kept = {Path(p).resolve() for p in (*kept, *map(os.getenv, _CACHE_VARIABLES)) if p}

    def watch(self) -> None:
        """From now on, in this process and its forks."""
        busy = threading.local()
        notes: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.truncate": lambda path, _: self._opening(path, None, os.O_TRUNC),
            "os.mkdir": lambda path, _, at: self._creating(_locate(path, at)),
            "os.symlink": lambda _, path, at: self._creating(_locate(path, at)),
            "os.link": lambda _, path, __, at: self._creating(_locate(path, at)),
            "os.remove": lambda path, at: self._removing(_locate(path, at)),
            "os.rmdir": lambda path, at: self._removing(_locate(path, at)),
            "os.rename": lambda a, b, at, to: self._moving(_locate(a, at), _locate(b, to)),
        }

        def note(how: Callable[..., None], *args: Any) -> None:
            if vars(busy):
                return
            busy.noting = True
            try:
                # Another rank must not change a file between our look at it and our copy.
                with (self._folder / "lock").open("w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    try:
                        how(*args)
                    finally:  # A fork would hold it after the file is closed.
                        fcntl.flock(lock, fcntl.LOCK_UN)
            finally:
                del busy.noting

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in notes and (event != "open" or args[2] & _WRITING):
                note(notes[event], *args)

        def follow(name: str, index: int, keyword: str, module: Any) -> None:
            def save(call: Any, _: object, args: Any, kwargs: Any) -> Any:
                path = args[index] if args[index:] else kwargs.get(keyword)
                if isinstance(path, str | bytes | os.PathLike):
                    note(self._saving, path)
                return call(*args, **kwargs)

            with contextlib.suppress(AttributeError):  # another version of the library
                wrapt.wrap_function_wrapper(module, name, save)

        sys.addaudithook(audit)
        for module, name, index, keyword in _COMPILED:
            wrapt.register_post_import_hook(functools.partial(follow, name, index, keyword), module)

    def undo(self) -> list[Path]:
        """When the ranks have ended. Returns the new folders that stay, for the files in them."""
        lines = self._log.read_text(encoding="utf-8").split("\n")[:-1]
        changes = [_Change(*json.loads(line)) for line in lines]
        failed: dict[Path, OSError] = {}
        for change in reversed(changes):
            paths = [Path(change.path), *[Path(change.other)] * (change.kind == "moved folder")]
            # Where a later change stands, undoing an earlier one could destroy the wrong file.
            if not any(a.is_relative_to(b) or b.is_relative_to(a) for a in paths for b in failed):
                try:
                    _undo(change)
                except OSError as error:
                    failed |= dict.fromkeys(paths, error)
        for path, cause in failed.items():
            raise OSError(
                f"The script changed {path}, which could not be put back: {cause}. {self._log} "
                "lists its changes, and the files beside that are the originals."
            )
        shutil.rmtree(self._folder)
        first = {Path(change.path): change.kind for change in reversed(changes)}
        left = {path for path, kind in first.items() if kind == "created" and _is_folder(path)}
        return sorted(path for path in left if path.parent not in left)

    def _opening(self, name: Any, mode: object, flags: int) -> None:
        if isinstance(name, int):
            return
        if self._is_kept(path := Path(os.path.realpath(os.fsdecode(name)))):
            return
        if not os.path.isfile(path):
            self._creating(path)
            return
        status = path.stat()
        copied = self._folder / f"{status.st_dev}-{status.st_ino}.seen"  # Once is enough.
        # A data set may be opened for writing and only read, as `numpy.memmap` does by default.
        if not copied.exists() and (flags & os.O_TRUNC or status.st_size <= _LARGE):
            self._add(_Change("written", str(path), self._keep(path, shutil.copy2)))
            copied.touch()

    def _saving(self, name: Any) -> None:
        """Some libraries write through a symbolic link, and some replace it."""
        if os.path.islink(name):
            self._removing(_locate(name))
        self._opening(name, None, os.O_TRUNC)

    def _creating(self, path: Path) -> None:
        if not (os.path.lexists(path) or self._is_kept(path)):
            self._add(_Change("created", str(path)))

    def _removing(self, path: Path, *, always: bool = False) -> None:
        if self._is_kept(path) and not always:
            return
        if _is_folder(path):
            self._add(_Change("removed folder", str(path), number=path.stat().st_mode))
        elif os.path.islink(path) or os.path.isfile(path):
            with contextlib.suppress(FileNotFoundError):  # Another rank has just removed it.
                self._add(_Change("removed", str(path), self._keep(path, _link_or_copy)))

    def _moving(self, source: Path, target: Path) -> None:
        if not os.path.lexists(source) or (self._is_kept(source) and self._is_kept(target)):
            return
        self._removing(target)
        if not _is_folder(source):
            self._removing(source, always=True)
            self._creating(target)
            return
        if self._is_kept(source):  # Across disks it is copied, and then deleted unseen.
            for path in source.rglob("*"):
                self._removing(path, always=True)
        self._add(_Change("moved folder", str(source), str(target), source.stat().st_ino))

    def _keep(self, path: Path, copy: Callable[[Path, Path], object]) -> str:
        copy(path, kept := self._folder / uuid.uuid4().hex)
        return str(kept)

    def _add(self, change: _Change) -> None:
        with self._log.open("a", encoding="utf-8") as log:
            log.write(json.dumps(change) + "\n")

    def _is_kept(self, path: Path) -> bool:
        """Caches keep their downloads. A folder that the check is run in is not a cache."""
        return any(
            not self._here.is_relative_to(each)
            for each in (path, *path.parents)
            if each in self._kept
            or each.name in (".cache", "__pycache__")
            or each.name.startswith("torchinductor_")
            or (each.parent == self._home and each.name.startswith("."))
        )


def _undo(change: _Change) -> None:
    path, other = Path(change.path), Path(change.other)
    if change.kind == "created":
        _remove_new(path)
    elif change.kind == "removed folder":
        if not os.path.lexists(path):
            path.mkdir(parents=True)
            path.chmod(change.number)
    elif change.kind == "moved folder":
        # If the old path is taken again, this fails unless that is an empty folder.
        if _is_folder(other) and (other.stat().st_ino == change.number or not path.exists()):
            other.rename(path)
    elif not _is_same(path, other):
        # Only a file that was written in place is restored so: it may have other names.
        if change.kind == "removed" or path.is_symlink():
            path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            shutil.copyfile(other, path)
            shutil.copystat(other, path)
        else:
            _link_or_copy(other, path)


def _remove_new(path: Path) -> None:
    """A folder stays if it holds files that others put there."""
    if _is_folder(path):
        if all(each.is_socket() for each in path.iterdir()):  # DataLoader workers leave these.
            shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _is_same(path: Path, copy: Path) -> bool:
    if path.is_symlink() or copy.is_symlink():
        return path.is_symlink() and copy.is_symlink() and path.readlink() == copy.readlink()
    if not path.exists() or path.stat().st_mtime_ns != copy.stat().st_mtime_ns:
        return False
    return path.samefile(copy) or filecmp.cmp(path, copy, shallow=False)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _locate(name: Any, descriptor: int = -1) -> Path:
    """The absolute path of the entry itself, not of what it may link to."""
    path = Path(os.fsdecode(name))
    if descriptor >= 0 and sys.platform == "darwin":
        path = (
            os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")) / path
        )
    elif descriptor >= 0:
        path = f"/proc/self/fd/{descriptor}" / path
    return Path(os.path.realpath(path.parent)) / path.name


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
