"""Read plain text, JSON and Parquet, as editors and tools save them, a record at a time."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from isoshard.cli.errors import InputError, blaming_input, optional

PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 26
# Characters of a record that are outside its strings. Parsed, each can take 25 bytes or more.
MAX_STRUCTURE = 1 << 22
FIELDS = "text", "messages", "prompt", "completion", "tools", "chat_template_kwargs"
REMEDY = 'A record is one object, with "text", with "messages", or with "prompt" and "completion".'
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_TOKEN = re.compile(_STRING.pattern + r"|[][{},]", re.DOTALL)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_RECORD_START = re.compile(r'\s*\{(.*"text"|(.*,)?\s*"(messages|prompt|completion)"\s*:)')
_BOM = "\ufeff"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A NUL, or a byte that did not decode.
_SWAPPED_LINE_END = "\u0a00"  # UTF-16's, read in the wrong byte order. It is no character.
_ENCODING_REMEDY = (
    "Unpack the file if it is compressed, or name its encoding, as in --encoding cp1252."
)


class Record(NamedTuple):
    where: str
    fields: dict[str, Any]  # those of `FIELDS` that are not null
    continued: bool = False  # whether the next one has more of the same text

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}, {problem}")


def records(path: Path, encoding: str | None = None) -> Iterator[Record]:
    """The file's records, with long texts in pieces. A plain text file is one text."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Put the text in one, and pass that.")
    blank = True
    with blaming_input(f"read {path}", OSError, LookupError), path.open("rb") as raw:
        is_parquet = raw.peek(5).startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet"
        for record in _rows(path) if is_parquet else _decoded(path, raw, encoding):
            blank = blank and not record.fields.get("text", "other").strip()
            yield record
    if blank:
        raise InputError(f"{path} has no text to train on.")


def pieces(path: Path, encoding: str | None = None) -> Iterator[str | None]:
    """The file's text in pieces of bounded length, and None after each document."""
    for record in records(path, encoding):
        if "text" not in record.fields:
            raise record.error('has no "text" field to join to the others. Pass --packing apart.')
        yield record.fields["text"]
        if not record.continued:
            yield None


def _decoded(path: Path, raw: io.BufferedReader, encoding: str | None) -> Iterator[Record]:
    encoding = encoding or json.detect_encoding(raw.peek(4))
    # A decoder reads ahead, so its errors can't name a line. `_lines` finds the escapes.
    with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
        try:
            first = next((line for _, line in _lines(file, PIECE) if line.strip()), "")
            file.seek(0)
            if path.suffix.lower() not in _JSON_SUFFIXES and not _RECORD_START.match(first):
                yield from _plain(file)
                return
            is_array = first.lstrip().startswith("[")
            for where, item in _items(file) if is_array else _lines(file, MAX_RECORD + 1):
                _check_size(item, where)
                if is_array or item.strip():
                    yield from _checked(_parsed(item, where), where)
        except UnicodeError:  # Not all of UTF-16's and UTF-32's errors can be escaped.
            raise InputError(f"{path} is not {encoding} text. {_ENCODING_REMEDY}") from None


def _lines(file: TextIO, limit: int) -> Iterator[tuple[str, str]]:
    """Each line and where it is. One of more than `limit` characters comes in parts."""
    number = 1
    while line := file.readline(limit):
        where = f"{file.name}, line {number}"
        swapped = file.encoding.startswith("utf-16-") and _SWAPPED_LINE_END in line
        if swapped or _NOT_TEXT.search(line):
            problem = f"is not {file.encoding} text, or has a NUL"
            raise InputError(f"{where}, {problem}. {_ENCODING_REMEDY}")
        yield where, line.removeprefix(_BOM)  # Files that were joined have a mark each.
        number += line.endswith("\n")


def _plain(file: TextIO) -> Iterator[Record]:
    piece = ""
    for where, line in _lines(file, PIECE):
        if len(piece) + len(line) > PIECE:
            yield Record(where, {"text": piece}, continued=True)
            piece = ""
        piece += line
    yield Record(file.name, {"text": piece})


def _items(file: TextIO) -> Iterator[tuple[str, str]]:
    """The text of each item of a JSON array, and where it is. Only brackets are checked."""
    lines = (line for _, line in _lines(file, PIECE))
    text, start, scanned, depth, number = "", 0, 0, 0, 1
    # A long item is read in ever larger steps, or a long string would be scanned for each piece.
    while more := "".join(itertools.islice(lines, len(text) // PIECE + 1)):
        text += more
        for token in _TOKEN.finditer(text, scanned):
            scanned = token.start() if token[0][0] == '"' else token.end()  # A string may go on.
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if (token[0], depth) == ("[", 1):
                start = scanned
            elif (token[0], depth) == (",", 1) or depth < 1:
                item, start = text[start : token.start()], scanned
                if item.strip() or number > 1 or depth:
                    yield f"{file.name}, record {number}", item
                number += 1
            if depth < 1:
                if token[0] != "]" or text[start:].strip() or any(map(str.strip, lines)):
                    raise InputError(f"{file.name} is not one JSON array of records. {REMEDY}")
                return
        text, start, scanned = text[start:], 0, scanned - start
        if len(text) >= MAX_RECORD:
            _check_size(text, f"{file.name}, record {number}")
    raise InputError(f"{file.name}, record {number}, is cut short: the array has no end.")


def _rows(path: Path) -> Iterator[Record]:
    arrow, parquet = (
        optional(name, str(path), "parquet") for name in ("pyarrow", "pyarrow.parquet")
    )
    with blaming_input(f"read {path}", arrow.ArrowException, ValueError):
        file = parquet.ParquetFile(path)
        columns = [name for name in FIELDS if name in file.schema_arrow.names]
        rows = (row for rows in file.iter_batches(64, columns=columns) for row in rows.to_pylist())
        kinds = {name: file.schema_arrow.field(name).type for name in columns}
        for number, row in enumerate(rows, 1):
            fields = {name: _as_json(row[name], kind) for name, kind in kinds.items()}
            yield from _checked(fields, f"{path}, row {number}")


def _as_json(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, as it was before it was put in a table."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):  # A struct has each field that any row has, such as any tool's.
        return {k: _as_json(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(item, kind.value_type) for item in value]
    return value


def _check_size(item: str, where: str) -> None:
    if len(item) >= MAX_RECORD:
        raise InputError(f"{where}, has {MAX_RECORD:,} characters or more. Split the record.")
    if len(item) > MAX_STRUCTURE and len(_STRING.sub("", item, MAX_STRUCTURE)) > MAX_STRUCTURE:
        raise InputError(
            f"{where}, has over {MAX_STRUCTURE:,} characters outside its strings. Give each "
            "record a line of its own, and keep only the fields to train on."
        )


def _parsed(item: str, where: str) -> Any:
    try:
        return json.loads(item)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise InputError(f"{where}, is not JSON: {reason}. {REMEDY}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}, has too deep a nesting or too long a number.") from None


def _checked(value: Any, where: str) -> Iterator[Record]:
    given = value if isinstance(value, dict) else {}
    record = Record(where, {key: given[key] for key in FIELDS if given.get(key) is not None})
    fields = record.fields
    for key in "tools", "chat_template_kwargs":
        if isinstance(fields.get(key), str):  # as tables often store them
            fields[key] = _parsed(fields[key] or "null", f'{where}, in "{key}"')
            if fields[key] is None:
                del fields[key]
    is_example = "messages" in fields or {"prompt", "completion"} <= fields.keys()
    if is_example and fields.get("text", "") == "":  # as a table fills a column that a row lacks
        fields.pop("text", None)
        yield record
        return
    if "text" not in given:
        names = [json.dumps(key[:40]) for key in given if given[key] is not None][:5]
        instead = f", but {', '.join(names)}" if names else ""
        raise record.error(f'has no "text" field, nor a chat or a pair{instead}. {REMEDY}')
    if not isinstance(text := given["text"], str):
        raise record.error(f'has a "text" that is not a string. {REMEDY}')
    check_characters(text, record)
    for start in range(0, len(text), PIECE):
        yield Record(where, {"text": text[start : start + PIECE]}, start + PIECE < len(text))


def check_characters(text: str, record: Record) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(text[error.start])
        raise record.error(f"has half of a character, {half}. Remove it.") from None
