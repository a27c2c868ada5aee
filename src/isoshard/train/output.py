"""The finished model's files in the output folder, each with a receipt as in run/folder.py."""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from isoshard.run.folder import RunFolder, foreign, write_receipt
from isoshard.runtime.inputs import InputError

# Files that any export writes, or that a reader would take in place of its weights.
_MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
)
_HASHED_BYTES = 1 << 26


class Output(RunFolder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.staging = self.own / "staging"  # The model is put together here.
        self._staged = self.own / "staged"  # the model's file names, once it is complete
        self._model = self.own / "model"  # a fingerprint, or nothing while the file is written

    def has_unpublished(self) -> bool:
        """Whether a run ended with a complete model, some or all of which is still staged."""
        names = self._staged.read_text().split("\n") if self._staged.exists() else [""]
        return (self.staging / names[-1]).is_file()

    def clear_staging(self) -> None:
        write_receipt(self._staged, "")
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
            raise foreign(self.folder / names[0])

    def publish(self) -> None:
        """Replace the model by the staged one, or finish that. No reader finds parts of both."""
        if not self.has_unpublished():
            write_receipt(self._staged, "\n".join(_files(self.staging)))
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
                write_receipt(self._model / name, "")
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.staging / name, self.folder / name, shutil.copyfile)
                write_receipt(self._model / name, _fingerprint(self.folder / name))
        self._staged.unlink()
        shutil.rmtree(self.staging)

    def _is_staged(self, name: str) -> bool:
        paths = self.staging / name, self.folder / name
        return all(path.is_file() for path in paths) and filecmp.cmp(*paths, shallow=False)

    def _is_ours(self, name: str) -> bool:
        path, receipt = self.folder / name, self._model / name
        if path.is_symlink() or not path.is_file() or not receipt.exists():
            return False
        return receipt.read_text() in ("", _fingerprint(path))


def _files(folder: Path) -> list[str]:
    """In the order of writing. Readers start at the index or the only weights, so that is last."""
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return sorted(names, key=lambda name: ("model.safetensors" in name, name))


def _fingerprint(path: Path) -> str:
    """Hashing a large model would take minutes."""
    if (status := path.stat()).st_size > _HASHED_BYTES:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
