"""Read plain text and JSON Lines, as editors save them, a piece at a time."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from isoshard.cli.errors import InputError, blaming_input

PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 26
# Characters of a record that are outside its strings. Parsed, each can take 25 bytes or more.
MAX_STRUCTURE = 1 << 22
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_BOM = "\ufeff"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A NUL, or a byte that did not decode.
_ENCODING_REMEDY = (
    "Unpack the file if it is compressed, or name its encoding, as in --encoding cp1252."
)


def pieces(path: Path, encoding: str | None = None) -> Iterator[str | None]:
    """The file's text in pieces of bounded length, and None after each document.

    A plain text file is one document. Line ends become "\\n".
    """
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Put the text in one, and pass that.")
    with blaming_input(f"read {path}", OSError, LookupError), path.open("rb") as raw:
        encoding = encoding or json.detect_encoding(raw.peek(4))
        # A decoder reads ahead, so its errors can't name a line. `_lines` finds the escapes.
        with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
            try:
                is_json = path.suffix.lower() in _JSON_SUFFIXES or _starts_with_record(file)
                file.seek(0)
                blank = True
                for piece in _records(file) if is_json else _plain(file):
                    blank = blank and not (piece and piece.strip())
                    yield piece
            except UnicodeError:  # Not all of UTF-16's and UTF-32's errors can be escaped.
                raise InputError(f"{path} is not {encoding} text. {_ENCODING_REMEDY}") from None
    if blank:
        raise InputError(f"{path} has no text to train on.")


def _lines(file: TextIO, limit: int) -> Iterator[tuple[str, str]]:
    """Each line and where it is. One of more than `limit` characters comes in parts."""
    number = 1
    while line := file.readline(limit):
        where = f"{file.name}, line {number}"
        if _NOT_TEXT.search(line):
            problem = f"is not {file.encoding} text, or has a NUL"
            raise InputError(f"{where}, {problem}. {_ENCODING_REMEDY}")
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
        if len(line) > MAX_STRUCTURE and len(_STRING.sub("", line, MAX_STRUCTURE)) > MAX_STRUCTURE:
            raise InputError(
                f"{where}, has over {MAX_STRUCTURE:,} characters outside its strings. Give each "
                'record a line of its own, and keep only its "text".'
            )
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
