"""Read plain text and JSON Lines, as editors save them, a piece at a time."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from isoshard.cli.errors import InputError, blaming_input

PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 26
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It begins with UTF-16's mark, so it comes first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BOM = "\ufeff"

# A decoder reads ahead, so its errors can't name a line. This leaves a NUL for `_lines` to find.
codecs.register_error("isoshard.nul", lambda error: ("\0", getattr(error, "end", 0)))


def pieces(path: Path, encoding: str | None = None) -> Iterator[str | None]:
    """The file's text in pieces of bounded length, and None after each document.

    A plain text file is one document. Line ends become "\\n".
    """
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Put the text in one, and pass that.")
    with blaming_input(f"read {path}", OSError, LookupError, UnicodeError):
        with path.open(encoding=_encoding(path, encoding), errors="isoshard.nul") as file:
            is_json = path.suffix.lower() in _JSON_SUFFIXES or _starts_with_record(file)
            file.seek(0)
            blank = True
            for piece in _records(file) if is_json else _plain(file):
                blank = blank and not (piece and piece.strip())
                yield piece
    if blank:
        raise InputError(f"{path} has no text to train on.")


def _encoding(path: Path, asked: str | None) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    even, odd = head[::2].count(0), head[1::2].count(0)
    if asked is None and abs(even - odd) > len(head) / 8:  # ASCII characters, in two bytes each
        return "utf-16-be" if even > odd else "utf-16-le"
    return asked or "utf-8"


def _lines(file: TextIO, limit: int) -> Iterator[tuple[str, str]]:
    """Each line and where it is. One of more than `limit` characters comes in parts."""
    number = 1
    while line := file.readline(limit):
        where = f"{file.name}, line {number}"
        if "\0" in line:
            raise InputError(
                f"{where}, is not {file.encoding} text, or has a NUL. Unpack the file if it is "
                "compressed, or name its encoding, as in --encoding cp1252."
            )
        yield where, line.removeprefix(_BOM)  # Files that were joined have a mark each.
        number += line.endswith("\n")


def _starts_with_record(file: TextIO) -> bool:
    first = next((line for _, line in _lines(file, PIECE) if line.strip()), "")
    return first.lstrip().startswith("{") and '"text"' in first


def _plain(file: TextIO) -> Iterator[str | None]:
    piece = ""
    for _, line in _lines(file, PIECE):
        if len(piece) + len(line) > PIECE:
            yield piece
            piece = ""
        piece += line
    yield from (piece, None)


def _records(file: TextIO) -> Iterator[str | None]:
    for where, line in _lines(file, MAX_RECORD + 1):
        if len(line) >= MAX_RECORD:
            raise InputError(f"{where}, has {MAX_RECORD:,} characters or more. Split the record.")
        if line.strip() and (text := _text_of(line, where)):
            yield from (text[start : start + PIECE] for start in range(0, len(text), PIECE))
            yield None


def _text_of(line: str, where: str) -> str:
    remedy = 'Each line should be one object, such as {"text": "..."}.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise InputError(f"{where}, is not JSON: {reason}. {remedy}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}, has too deep a nesting or too long a number.") from None
    if not isinstance(record, dict) or "text" not in record:
        raise InputError(f'{where}, has no "text" field. {remedy}')
    if not isinstance(text := record["text"], str):
        raise InputError(f'{where}, has a "text" that is not a string. {remedy}')
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(text[error.start])
        raise InputError(f"{where}, has half of a character, {half}. Remove it.") from None
    return text
