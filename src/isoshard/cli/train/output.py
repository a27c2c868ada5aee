"""The output folder, in which a run replaces only what it can show that a run wrote.

Each such file has a receipt of the same name in `.isoshard/`. A receipt is written before its file
and removed after it, so a kill leaves nothing of ours unaccounted for. Nothing needs a rename.
"""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from isoshard.cli.errors import InputError, blaming_input

# Files that any export writes, or that a reader would take in place of its weights.
_MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
)
_LOG_LINE = re.compile(rb'\{"step": \d+, "loss": [^,]+(, "(norm|lr|aux_loss)": [^,]+)*\}\n')
_KEPT = re.compile(r"(?:isoshard-)?checkpoint-([1-9]\d*)")
_HASHED_BYTES = 1 << 26


class Output:
    """Only the first rank changes the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.own = folder, folder / ".isoshard"
        self.staging = self.own / "staging"  # The model is put together here.
        self.saving = self.own / "saving"  # It exists while a save is unfinished.
        self._staged = self.own / "staged"  # the model's file names, once it is complete
        self._logs = self.own / "logs"  # empty receipts: a log's lines show the rest
        self._kept = self.own / "checkpoints"  # the names in each kept folder, as written
        self._model = self.own / "model"  # a fingerprint, or nothing while the file is written

    def log(self, name: str, *, resumed: bool) -> Path:
        """Where to keep this log. A resumed run's own logs need no receipt."""
        paths = [path for path in self._places(name) if not os.path.lexists(path) or _is_log(path)]
        ours = [path for path in paths if (self._logs / path.name).exists()]
        free = [path for path in paths if resumed or not path.exists()]
        if not ours and not free:
            raise _foreign(self._places(name)[-1])
        path = (ours or free)[0]
        _write(self._logs / path.name, "")
        return path

    def keep(self, checkpoint: Path, step: int, most: int) -> None:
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
            raise _foreign(places[-1])
        names, _ = _read_checkpoint(checkpoint)
        _write(self._kept / target.name, "\n".join(names))
        target.mkdir()
        for name in names:
            try:
                os.link(checkpoint / name, target / name)  # A save never changes a file.
            except OSError:
                shutil.copyfile(checkpoint / name, target / name)
        # A later step is from a run that was taken back. It goes once this run has passed it.
        for old in sorted([step, *(each for each in kept if each < step)])[:-most]:
            self._drop(kept[old])

    def adopt_kept(self, checkpoint: Path) -> None:
        """Write receipts for the kept folders of a run from before there were any."""
        identity = _read_checkpoint(checkpoint)[1]["identity"]
        for path in self.folder.iterdir():
            if _KEPT.fullmatch(path.name) and not path.is_symlink():
                with suppress(InputError, LookupError):
                    names, extra = _read_checkpoint(path)
                    if extra["identity"] == identity:
                        _write(self._kept / path.name, "\n".join(names))

    def has_unpublished(self) -> bool:
        """Whether a run ended with a complete model, some or all of which is still staged."""
        names = self._staged.read_text().split("\n") if self._staged.exists() else [""]
        return (self.staging / names[-1]).is_file()

    def clear_staging(self) -> None:
        _write(self._staged, "")
        try:
            self._staged.unlink()
        except OSError as error:
            raise InputError(
                f"Files can't be deleted in {self.folder} ({error.strerror}), and a run needs "
                "that. Mount it with deletes allowed, or choose another --out."
            ) from error
        if self.staging.exists():
            shutil.rmtree(self.staging)
        self.staging.mkdir()

    def in_the_way(self) -> list[str]:
        """The files that `publish` would replace or leave stale, and that are not ours."""
        names = {*_files(self.staging), *filter(_MODEL_FILE.fullmatch, os.listdir(self.folder))}
        present = (name for name in sorted(names) if os.path.lexists(self.folder / name))
        return [name for name in present if not self._is_ours(name) and not self._is_staged(name)]

    def set_aside(self, names: Collection[str]) -> Path:
        """Move files to a folder that no run removes."""
        for number in itertools.count(1):
            aside = self.folder / ("earlier-model" if number == 1 else f"earlier-model-{number}")
            if not any(os.path.lexists(aside / name) for name in names):
                break
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.folder / name, aside / name)
        return aside

    def require_room(self) -> None:
        if names := self.in_the_way():
            raise _foreign(self.folder / names[0])

    def publish(self) -> None:
        """Replace the model by the staged one, or finish that. No reader finds parts of both."""
        if not self.has_unpublished():
            _write(self._staged, "\n".join(_files(self.staging)))
        if names := self.in_the_way():
            raise InputError(
                f"{self.folder / names[0]} appeared during a run, and stays. The model is in "
                f"{self.staging}: move one of the two elsewhere before the next run."
            )
        staged = _files(self.staging)
        moved = set(self._staged.read_text().split("\n")) - set(staged)
        for name in reversed(_files(self._model)):
            if name not in moved:
                if self._is_ours(name):
                    (self.folder / name).unlink()
                (self._model / name).unlink()
        for name in staged:
            if not (self.folder / name).exists():  # The user's own copy of a file stays theirs.
                _write(self._model / name, "")
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.staging / name, self.folder / name, shutil.copyfile)
                _write(self._model / name, _fingerprint(self.folder / name))
        self._staged.unlink()
        shutil.rmtree(self.staging)

    def _places(self, name: str) -> list[Path]:
        return [self.folder / name, self.folder / f"isoshard-{name}"]

    def _drop(self, kept: Path) -> None:
        receipt = self._kept / kept.name
        for name in reversed(receipt.read_text().split()):
            (kept / name).unlink(missing_ok=True)
        shutil.rmtree(kept)
        receipt.unlink()

    def _is_staged(self, name: str) -> bool:
        paths = self.staging / name, self.folder / name
        return all(path.is_file() for path in paths) and filecmp.cmp(*paths, shallow=False)

    def _is_ours(self, name: str) -> bool:
        path, receipt = self.folder / name, self._model / name
        if path.is_symlink() or not path.is_file() or not receipt.exists():
            return False
        return receipt.read_text() in ("", _fingerprint(path))


def _foreign(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and no run is known to have written it as it is now. Move it, or "
        "choose another --out."
    )


def _files(folder: Path) -> list[str]:
    """In the order of writing. Readers start at the index or the only weights, so that is last."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return sorted(names, key=lambda name: ("model.safetensors" in name, name))


def _is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    start = b'{"step": '
    with path.open("rb") as log:
        for line in log:
            is_cut_short = not line.endswith(b"\n") and start.startswith(line[: len(start)])
            if not is_cut_short and not _LOG_LINE.fullmatch(line):
                return False
    return True


def _read_checkpoint(folder: Path) -> tuple[list[str], dict[str, Any]]:
    """Its files, with those that commit it last, and its `extra` as the manifest has it."""
    from isoshard.checkpoint import CheckpointError, manifest

    with blaming_input(f"read {folder}", OSError, CheckpointError):
        found = manifest.find(folder) or folder / manifest.NAME
        content = manifest.read(found)
    names = [*content["files"], found.name]
    if markers := manifest.markers(folder):
        names += [markers[-1].name, manifest.NAME]
    return names, content["extra"]["values"]


def _fingerprint(path: Path) -> str:
    """Hashing a large model would take minutes."""
    if (status := path.stat()).st_size > _HASHED_BYTES:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(receipt: Path, text: str) -> None:
    receipt.parent.mkdir(parents=True, exist_ok=True)
    receipt.write_text(text)
