"""Reading JSON that may be damaged or hostile, in memory proportional to that of a real file.

Parsing `[],` takes twenty times its length in memory. So a text is first scanned in small chunks,
and refused if it has far more items for its length than a real file does.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from isoshard.checkpoint.errors import damaged

# Any text may have this many items, and one more for each `_ITEM_BYTES` of its length.
FREE_ITEMS = 1 << 20
_ITEM_BYTES = 8
_CHUNK_BYTES = 1 << 20
_BLANK = b" \t\r\n\0"  # NULs are the other bytes of UTF-16 and UTF-32


class Limits(NamedTuple):
    """What every real file of one kind has."""

    max_bytes: int
    word: bytes = b""  # which occurs in it
    # The characters that count as an item. Without the comma, lists of numbers may be any length.
    items: bytes = b"[{,"


def excess(chunks: Iterable[bytes], limits: Limits) -> str | None:
    """Why a text is outside the limits, if it is."""
    size = items = 0
    found, tail = not limits.word, b""
    for chunk in chunks:
        chunk = chunk.translate(None, _BLANK)
        size, items = size + len(chunk), items + sum(map(chunk.count, limits.items))
        found, tail = found or limits.word in tail + chunk, chunk[-len(limits.word) :]
    if items > FREE_ITEMS + size // _ITEM_BYTES:
        return f"it has {items} items in {size} bytes, far more than a real one"
    return None if found else f"it does not contain {limits.word.decode()}"


def check(path: Path, file: BinaryIO, length: int, limits: Limits) -> None:
    """Raise unless the next `length` bytes of the file are within the limits."""
    if length > limits.max_bytes:
        raise damaged(path, f"its JSON is over {limits.max_bytes} bytes")
    if why := excess(_chunks(file, length), limits):
        raise damaged(path, why)


def read(path: Path, limits: Limits) -> Any:
    if not path.is_file():
        raise damaged(path, "it is not a regular file")
    with path.open("rb") as file:
        check(path, file, path.stat().st_size, limits)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    except MemoryError:
        raise damaged(path, "it is too large to parse in this process's memory") from None


def _chunks(file: BinaryIO, length: int) -> Iterator[bytes]:
    while chunk := file.read(min(length, _CHUNK_BYTES)):
        length -= len(chunk)
        yield chunk
