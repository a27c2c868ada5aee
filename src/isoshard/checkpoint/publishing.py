"""Replacing a folder's export, so that a kill at any moment leaves the old one or the new.

Other programs read an export by fixed names, and several files must change at once. So each name
first becomes a symbolic link through `current`, which points to the old files. One rename points
`current` to the new files, and then the links give way to the files themselves.

Without renames or links, the new export is marked as whole in its staging folder, and stays there
until it has been copied into place.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from isoshard.checkpoint import folder, huggingface, tensorfile
from isoshard.checkpoint.errors import listing
from isoshard.checkpoint.folder import Reservation
from isoshard.checkpoint.huggingface import WHOLE_MODELS, Stem

_STAGING = r"export\.tmp"
_MODEL_CONFIG = re.compile(rb'"(architectures|transformers_version|_diffusers_version)"|^$')


@contextlib.contextmanager
def claimed(target: Path) -> Iterator[Reservation]:
    """Claim the folder for an export, and remove leftovers before and after it."""
    with folder.claimed(target, "export") as claim:
        _sweep(target, range(claim.number))
        try:
            yield claim
        finally:
            _sweep(target, range(claim.number, claim.number + 1))


class Publication:
    """Checks that an export may be written. The caller writes its weights to `folder`.

    Args:
        weights: The names of their files, ending with the one at which readers start.
        configs: The other files' contents.
    """

    def __init__(
        self, claim: Reservation, stem: Stem, weights: Sequence[str], configs: Mapping[str, bytes]
    ) -> None:
        self._claim, self._target, self._entry = claim, claim.folder, weights[-1]
        self._obsolete = _obsolete(claim.folder, stem, weights)
        before = {n: p.read_bytes() for n in configs if (p := claim.folder / n).is_file()}
        if stem is not Stem.peft and not _MODEL_CONFIG.search(before.get(stem.config, b"")):
            raise _in_the_way(
                claim.folder / stem.config, "it would replace what is no model's config"
            )
        self._changed = [name for name in configs if before.get(name) != configs[name]]
        self._changed += weights
        self._replaced = {*self._changed, *self._obsolete} & {*folder.names_in(claim.folder)}
        if self._replaced and not claim.deletes:
            raise _in_the_way(claim.folder / min(self._replaced), "this mount can't replace")
        self._direct = not claim.renames and not self._replaced
        self.folder = claim.folder if self._direct else claim.staging / "new"
        self.folder.mkdir(exist_ok=True)
        for name, content in configs.items():
            if not (self._direct and name in before):
                folder.write_synced(self.folder / name, content)

    def commit(self) -> None:
        folder.sync(self.folder)
        if self._claim.renames and self._needs_no_switch():
            for name in self._changed:
                folder.sync(self._target)
                (self.folder / name).replace(self._target / name)
        elif not self._direct and not (self._claim.renames and self._switch()):
            self._copy()
        folder.sync(self._target)
        for staging, number in folder.numbered(self._target, _STAGING).items():
            if number <= self._claim.number and (staging / "whole").exists():
                (staging / "whole").unlink()
        _sweep(self._target, range(self._claim.number))

    def _needs_no_switch(self) -> bool:
        """Whether no reader can see a mixture while the files are renamed one by one."""
        return not self._replaced or (self._changed == [self._entry] and not self._obsolete)

    def _switch(self) -> bool:
        """False, with nothing changed, if the file system has no symbolic links."""
        staging = self._claim.staging
        with folder.if_supported():
            (staging / "current").symlink_to("old")
        if not (staging / "current").is_symlink():
            return False
        (staging / "old").mkdir()
        for name in self._replaced:
            if (old := (self._target / name).resolve()).exists():
                try:
                    os.link(old, staging / "old" / name)
                except OSError:  # this file system has no hard links
                    folder.sync(shutil.copyfile(old, staging / "old" / name))
        for path in staging / "old", staging, self._target:
            folder.sync(path)
        for name in *self._changed, *self._obsolete:
            (staging / "link").symlink_to(_through_current(staging, name))
            (staging / "link").replace(self._target / name)
        folder.sync(self._target)
        (staging / "link").symlink_to("new")
        (staging / "link").replace(staging / "current")
        folder.sync(staging)
        _settle(staging)
        return True

    def _copy(self) -> None:
        folder.write_synced(self._claim.staging / "whole", b"")
        for path in self._claim.staging, self._target:
            folder.sync(path)
        # Readers must not start while the files are a mixture.
        entries = {name for stem in Stem for name in stem.entries}
        for name in sorted(self._replaced, key=lambda name: name not in entries):
            (self._target / name).unlink()
            folder.sync(self._target)
        for name in self._changed:
            with (self.folder / name).open("rb") as new, (self._target / name).open("xb") as copy:
                shutil.copyfileobj(new, copy, tensorfile.BLOCK_BYTES)
                copy.flush()
                os.fsync(copy.fileno())


def whole_export(path: Path) -> Path:
    """`path`, or the staging folder of an export that was killed while it copied its files."""
    stagings = [each for each in folder.numbered(path, _STAGING) if (each / "whole").exists()]
    entry = huggingface.entry_of(path)
    return stagings[-1] / "new" if stagings and (entry is None or _is_ours(entry)) else path


def _obsolete(target: Path, stem: Stem, weights: Collection[str]) -> list[str]:
    """Our earlier files that these don't replace. Raises if others would mislead a reader."""
    present = folder.names_in(target)
    wholes = [name for each in WHOLE_MODELS for name in each.entries]
    for name in wholes if stem is Stem.peft else [Stem.peft.config]:
        if name in present:
            why = "`from_pretrained` would apply the adapter even to a merged model, on finding"
            raise _in_the_way(target / name, why)
    if stem is Stem.peft:
        return []
    shard = re.compile(rf"({'|'.join(WHOLE_MODELS)})-\d{{5}}-of-\d{{5}}\.safetensors")
    found, others, unsigned = [], [], _unsigned_export(target)
    for name in present:
        if name not in weights and (name in wholes or shard.fullmatch(name)):
            if name in unsigned or _is_ours(target / name):
                found.append(name)
            elif name in wholes:
                raise _in_the_way(target / name, "readers could load another program's")
            else:
                others.append(name)
    if others:
        warnings.warn(
            f"The export leaves {listing(sorted(others))} in {target}, which it has no use for "
            "and may be another program's. Remove them unless you need them.",
            stacklevel=1,
        )
    return found


def _unsigned_export(target: Path) -> set[str]:
    """The index and files of an export by the first release, which signed none.

    Its index has these exact bytes, and is in the model's order. Hugging Face's is sorted.
    """
    index = target / Stem.transformers.index_file
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        content = json.loads(text := index.read_bytes())
        size, homes = content["metadata"]["total_size"], dict(content["weight_map"])
        expected = json.dumps({"metadata": {"total_size": size}, "weight_map": homes}, indent=2)
        if text == f"{expected}\n".encode() and list(homes) != sorted(homes):
            names = index.name, *homes.values()
            return {name for name in names if not (target / name).is_symlink()}
    return set()


def _in_the_way(path: Path, why: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, f"Export to another folder, since {why}", str(path))


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100)
    return not start or tensorfile.SIGNED.search(start) is not None  # a kill may leave it empty


def _through_current(staging: Path, name: str) -> Path:
    return Path(staging.name, "current", name)


def _settle(staging: Path) -> None:
    """Replace each link through `current` by the file that it shows, if any."""
    for path in list(staging.parent.iterdir()):
        if path.is_symlink() and path.readlink() == _through_current(staging, path.name):
            if path.exists():
                (staging / "current" / path.name).replace(path)
            else:
                path.unlink()
    folder.sync(staging.parent)


def _sweep(target: Path, numbers: range) -> None:
    for staging, number in folder.numbered(target, _STAGING).items():
        if number in numbers and not (staging / "whole").exists():
            _settle(staging)
            shutil.rmtree(staging, ignore_errors=True)
