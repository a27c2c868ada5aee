"""Replacing a folder's checkpoint, so that a kill or a second writer leaves the old or the new.

Each save writes files under its own number. It commits by renaming its manifest out of its staging
folder, so removing that folder stops it for good, and only then may another save remove its files.

Without renames, a save commits by creating a marker, and the highest marker counts. Files are then
removed only once a higher number has committed.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from isoshard.checkpoint import folder, manifest
from isoshard.checkpoint.errors import CheckpointError
from isoshard.checkpoint.folder import Reservation

# The last is the temporary manifest of format 1.
_FILES = r"(weights|optimizer)-\d{5,}\.safetensors|committed|manifest\.json|manifest\.tmp"


@contextlib.contextmanager
def claimed(target: Path, *, lock: bool = True) -> Iterator[Reservation]:
    """Claim the folder for a save, and remove leftovers before and after it."""
    with folder.claimed(target, lock=lock) as claim:
        if manifest.is_foreign(target):
            problem = "Save to another folder, since isoshard did not write"
            raise FileExistsError(errno.EEXIST, problem, str(target / manifest.NAME))
        if manifest.markers(target):  # which readers prefer to anything that is renamed
            claim = claim._replace(renames=False)
        if claim.renames:
            _sweep(target, range(claim.number))
        try:
            yield claim
        finally:
            _sweep(target, range(claim.number, claim.number + 1))


def check_files(claim: Reservation, sizes: Mapping[str, int]) -> None:
    """Raise unless this rank sees the files that the others have written."""
    present = set(folder.names_in(claim.folder))
    if claim.staging.name not in present:
        raise folder.busy(claim.folder)
    for name, size in sizes.items():
        # Opening refreshes a cached size.
        with contextlib.suppress(FileNotFoundError), (claim.folder / name).open("rb") as file:
            if os.fstat(file.fileno()).st_size == size:
                continue
        raise CheckpointError(
            f"Ranks don't all see the same folder at {claim.folder}. Pass one path on all ranks, "
            "on a file system that they share."
        )


def commit(claim: Reservation, text: bytes) -> None:
    """Publish a manifest whose files their writers have synced."""
    try:
        if claim.renames:
            folder.write_synced(claim.staging / manifest.NAME, text)
            folder.sync(claim.folder)
            (claim.staging / manifest.NAME).replace(claim.folder / manifest.NAME)
        else:
            _commit_by_marker(claim, text)
    except FileNotFoundError as error:
        raise folder.busy(claim.folder) from error
    folder.sync(claim.folder)
    _sweep(claim.folder, range(claim.number))


def _commit_by_marker(claim: Reservation, text: bytes) -> None:
    marker = claim.folder / f"{claim.prefix}-committed"
    folder.write_synced(manifest.marked_by(marker), text)
    folder.sync(claim.folder)
    plain = claim.folder / manifest.NAME
    is_first = manifest.NAME not in folder.names_in(claim.folder)
    beside = manifest.stub(claim.number) if is_first else plain.read_bytes()
    folder.write_synced(marker, manifest.stamp(beside))
    if is_first:
        with contextlib.suppress(FileExistsError):  # another job was faster
            folder.write_synced(plain, beside)  # programs look for it to resume
    if manifest.markers(claim.folder)[-1:] != [marker]:
        raise folder.busy(claim.folder)


def _sweep(target: Path, numbers: range) -> None:
    """Remove what these saves wrote, except for the checkpoint. If that can't be read, keep all."""
    with contextlib.suppress(OSError, CheckpointError):
        # Listed first: a save makes its staging folder before any file.
        files = [path for path, n in folder.numbered(target, _FILES).items() if n in numbers]
        for staging, number in folder.numbered(target, r"save\.tmp").items():
            if number in numbers:
                shutil.rmtree(staging)
        if not files:
            return
        needed = set()
        if (current := manifest.find(target)) is not None:
            listed = (target / name for name in manifest.read(current)["files"])
            needed = {current, *manifest.markers(target)[-1:], *listed}
        for path in files:
            if path not in needed:
                path.unlink(missing_ok=True)
