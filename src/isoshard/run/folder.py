"""A run's folder, in which it replaces only what it can show that a run wrote.

Each such file has a receipt of the same name in `.isoshard/`. A receipt is written before its file
and removed after it, so a kill leaves nothing of ours unaccounted for. Nothing needs a rename.
"""

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

_LOG_LINE = re.compile(
    rb'\{"step": \d+, ("loss": [^,]+(, "(norm|lr|aux_loss)": [^,]+)*|.*"digest": "\w+".*'
    rb'|"seconds": [^,]+, "tokens_per_second": .*)\}\n'
)
_KEPT = re.compile(r"(?:isoshard-)?checkpoint-([1-9]\d*)")


class RunFolder:
    """Only the first rank changes the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.own = folder, folder / ".isoshard"
        self.checkpoint = folder / "checkpoint"
        self.saving = self.own / "saving"  # It exists while a save is unfinished.
        self.lineage = self.own / "lineage"  # It says which snapshots count, until the run ends.
        self._logs = self.own / "logs"  # empty receipts: a log's lines show the rest
        self._kept = self.own / "checkpoints"  # the names in each kept folder, as written

    def saved_step(self) -> int | None:
        """That of the checkpoint. A first save that was cut short leaves none."""
        from isoshard.checkpoint import CheckpointError, manifest

        if manifest.find(self.checkpoint) is None:
            return None
        extra = _read_checkpoint(self.checkpoint)[1]
        if type(extra.get("step")) is not int or "identity" not in extra:
            raise CheckpointError(f"No run saved {self.checkpoint}. Choose another folder.")
        return extra["step"]

    def stamp(self) -> str | None:
        """Tells the checkpoint from any other."""
        from isoshard.checkpoint import manifest

        found = manifest.find(self.checkpoint)
        return None if found is None else hashlib.sha256(found.read_bytes()).hexdigest()

    def unfinished_save(self) -> str | None:
        """Its step, and whether it was to be kept."""
        return self.saving.read_text() if self.saving.exists() else None

    @contextmanager
    def locked(self, *, force: bool) -> Iterator[None]:
        """Turn a second job away. A restart uses `force`, since a lost rank may hold the lock."""
        from isoshard.checkpoint import CheckpointError, folder

        with ExitStack() as stack:
            if force:
                (self.own / folder.LOCK).unlink(missing_ok=True)
            try:
                stack.enter_context(folder.locked(self.own))
            except CheckpointError:
                raise CheckpointError(
                    f"Another job is running in {self.folder}. End it, or choose another folder. "
                    f"If its host is lost, remove {self.own / folder.LOCK}."
                ) from None
            yield

    def require_newest(self, attempt: str) -> None:
        """Where no lock has kept two jobs apart, the earlier one gives way."""
        from isoshard.checkpoint import CheckpointError

        lineage = self.lineage.read_bytes() if self.lineage.exists() else b""
        if not lineage.rpartition(b'{"attempt": "')[2].startswith(attempt.encode()):
            raise CheckpointError(
                f"Another job has taken over {self.folder}, or the folder was moved or removed. "
                "Give each job a folder of its own."
            )

    def checkpoints(self) -> dict[int, Path]:
        """The newest checkpoint and the kept ones, by their step."""
        found = {}
        for path in self.folder.iterdir():
            if (name := _KEPT.fullmatch(path.name)) and (self._kept / path.name).exists():
                found[int(name[1])] = path
        step = self.saved_step()
        return found if step is None else found | {step: self.checkpoint}

    def log(self, name: str, *, resumed: bool) -> Path:
        """Where to keep this log. A resumed run's own logs need no receipt."""
        paths = [path for path in self._places(name) if not os.path.lexists(path) or _is_log(path)]
        ours = [path for path in paths if (self._logs / path.name).exists()]
        free = [path for path in paths if resumed or not path.exists()]
        if not ours and not free:
            raise foreign(self._places(name)[-1])
        path = (ours or free)[0]
        write_receipt(self._logs / path.name, "")
        return path

    def logged_step(self) -> int:
        """The last step in the run's log."""
        paths = [path for path in self._places("log.jsonl") if (self._logs / path.name).exists()]
        for path in filter(_is_log, paths):
            with path.open("rb") as log:
                return max(filter(None, map(_step_of, log)), default=0)
        return 0

    def read_lineage(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            for line in self.lineage.read_bytes().splitlines():
                with suppress(ValueError):  # A kill cut it short.
                    found |= json.loads(line)
        return found

    def add_to_lineage(self, **facts: object) -> None:
        with self.lineage.open("a") as file:
            file.write("\n" + json.dumps(facts))

    def keep(self, step: int, most: int) -> None:
        """Give the checkpoint a second folder, named by its step, and drop the oldest of those."""
        kept = {}
        for receipt in self._kept.glob("*"):
            path = self.folder / receipt.name
            if path.is_dir() and set(os.listdir(path)) <= set(receipt.read_text().split("\n")):
                kept[int(path.name.rpartition("-")[2])] = path
            else:  # It is gone, or has files of the user's.
                receipt.unlink()
        if step in kept:
            self._drop(kept.pop(step))
        places = self._places(f"checkpoint-{step}")
        if (target := next((path for path in places if not os.path.lexists(path)), None)) is None:
            raise foreign(places[-1])
        names, _ = _read_checkpoint(self.checkpoint)
        write_receipt(self._kept / target.name, "\n".join(names))
        target.mkdir()
        for name in names:
            try:
                os.link(self.checkpoint / name, target / name)  # A save never changes a file.
            except OSError:
                shutil.copyfile(self.checkpoint / name, target / name)
        # A later step is from a run that was taken back. It goes once this run has passed it.
        for old in sorted([step, *(each for each in kept if each < step)])[:-most]:
            self._drop(kept[old])

    def adopt_kept(self) -> None:
        """Write receipts for the kept folders of a run from before there were any."""
        from isoshard.checkpoint import CheckpointError

        identity = _read_checkpoint(self.checkpoint)[1]["identity"]
        for path in self.folder.iterdir():
            if _KEPT.fullmatch(path.name) and not path.is_symlink():
                with suppress(OSError, CheckpointError, LookupError):
                    names, extra = _read_checkpoint(path)
                    if extra["identity"] == identity:
                        write_receipt(self._kept / path.name, "\n".join(names))

    def _places(self, name: str) -> list[Path]:
        return [self.folder / name, self.folder / f"isoshard-{name}"]

    def _drop(self, kept: Path) -> None:
        receipt = self._kept / kept.name
        for name in reversed(receipt.read_text().split()):
            (kept / name).unlink(missing_ok=True)
        shutil.rmtree(kept)
        receipt.unlink()


def foreign(path: Path) -> FileExistsError:
    return FileExistsError(
        errno.EEXIST,
        f"{path} is in the way, and no run is known to have written it as it is now. Move it, or "
        "choose another folder.",
    )


def write_receipt(receipt: Path, text: str) -> None:
    receipt.parent.mkdir(parents=True, exist_ok=True)
    receipt.write_text(text)


def cut_log(path: Path, step: int) -> int:
    """Drop a log's lines from this step on, and any that a crash cut short. Returns its size."""

    def is_kept(line: bytes) -> bool:
        found = _step_of(line)
        return found is not None and found < step

    with path.open("a+b") as log:
        log.seek(0)
        return log.truncate(sum(map(len, itertools.takewhile(is_kept, log))))


def _step_of(line: bytes) -> int | None:
    found = re.fullmatch(rb'\{"step": (\d+),.*\}\n', line)
    return int(found[1]) if found else None


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    start = b'{"step": '
    with path.open("rb") as log:
        for line in log:
            # Zeros are a gap before the late line of a rank that had been given up for lost.
            line = line.lstrip(b"\0")
            is_cut_short = not line.endswith(b"\n") and start.startswith(line[: len(start)])
            if not is_cut_short and not _LOG_LINE.fullmatch(line):
                return False
    return True


def _read_checkpoint(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """Its files, with those that commit it last, and its `extra` as the manifest has it."""
    from isoshard.checkpoint import manifest

    found = manifest.find(folder) or folder / manifest.NAME
    content = manifest.read(found)
    names = [*content["files"], found.name]
    if markers := manifest.markers(folder):
        names += [markers[-1].name, manifest.NAME]
    return names, content["extra"]["values"]
