"""One rank's part of a snapshot, as two files: its tensors' boxes end to end, and a record.

The record is JSON after its own checksum. It holds the data's checksum, the rank's report as `save`
would gather it, and a row of integers for each box. It is removed before the data changes and
written last.
"""

import itertools
import json
import mmap
import os
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from isoshard.checkpoint.values import Json
from isoshard.layout.boxes import Box
from isoshard.sharding.core.pinned import pin

_SUM_BYTES = 16


class SnapshotSlot:
    """Memory that is used again and again, since fresh pages cost more than the copy into them."""

    def __init__(self, path: Path, nbytes: int, device: torch.device) -> None:
        self.path = path
        remove(path)
        with path.open("x+b") as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # or a full tmpfs would end us by SIGBUS
            pages = mmap.mmap(file.fileno(), nbytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._array = pin(pages, device)
        self.data = torch.from_numpy(self._array)

    def invalidate(self) -> None:
        record_of(self.path).unlink(missing_ok=True)

    def seal(self, record: Json) -> bytes:
        """The record's file, for the data as it is now."""
        text = json.dumps(
            {**record, "checksum": xxhash.xxh3_128_hexdigest(self._array.data)}
        ).encode()
        return xxhash.xxh3_128_digest(text) + text


def key_of(value: Json) -> int:
    """An int64 that stands for the value. A thousand ranks' boxes are too many for Python."""
    return xxhash.xxh3_64_intdigest(json.dumps(value).encode()) >> 1


def row_of(tensor: str, rank: int, offset: int, box: Box) -> list[int]:
    """Whose box it is and where it lies, then its start and length in each dimension."""
    return [key_of(tensor), rank, offset, *itertools.chain(*zip(*box, strict=True))]


def record_of(path: Path) -> Path:
    return path.with_suffix(".record")


def read_record(path: Path) -> Json:
    """None, unless it is whole."""
    with suppress(OSError):
        content = record_of(path).read_bytes()
        if xxhash.xxh3_128_digest(content[_SUM_BYTES:]) == content[:_SUM_BYTES]:
            return json.loads(content[_SUM_BYTES:])
    return None


def is_intact(path: Path, record: Json) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        total = xxhash.xxh3_128()
        while data := file.read(1 << 18):  # which stays in the cache
            total.update(data)
        return total.hexdigest() == record["checksum"]
    return False


def remove(path: Path) -> None:
    record_of(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
