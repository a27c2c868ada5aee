"""Read plain text, JSON, CSV and Parquet, as editors and tools save them, a record at a time."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import ijson  # type: ignore[import-untyped]

from isoshard.cli.errors import InputError, blaming_input, optional
from isoshard.cli.train import schema
from isoshard.cli.train.schema import REMEDY, Account, DataRecord

PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 26
# Characters of a record that are outside its strings. Parsed, each can take 25 bytes or more.
MAX_STRUCTURE = 1 << 22
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BEFORE_OBJECT = re.compile(r'(?=\{")')
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\]++|\\.)*+"\s*:')
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEADERS = {"text"}, {"messages"}, {"prompt", "completion"}, {"instruction", "output"}
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_BOM = "\ufeff"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A NUL, or a byte that did not decode.
_ENCODING_REMEDY = (
    "Unpack the file if it is compressed, or name its encoding, as in --encoding cp1252."
)


def records(
    path: Path, encoding: str | None = None, account: Account | None = None, *, plain: bool = False
) -> Iterator[DataRecord]:
    """The file's records, with long texts in pieces. A plain text file is one text.

    Args:
        account: Is told how the file was read.
        plain: Take the file for plain text, whatever its name and content.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Put the text in one, and pass that.")
    blank, account = True, account or Account()
    with blaming_input(f"read {path}", OSError, LookupError), path.open("rb") as raw:
        if raw.peek(5).startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet":
            found = _understood(_rows(path, account), account)
        else:
            found = _decoded(path, raw, encoding, account, plain)
        for record in found:
            blank = blank and not record.fields.get("text", "other").strip()
            yield record
    if blank:
        raise InputError(f"{path} has no text to train on: {account}.")


def pieces(texts: Iterable[DataRecord]) -> Iterator[str | None]:
    """The records' text in pieces of bounded length, and None after each document."""
    for record in texts:
        if "text" not in record.fields:
            raise record.error('has no "text" field to join to the others. Pass --packing apart.')
        yield record.fields["text"]
        if not record.continued:
            yield None


def _understood(values: Iterable[tuple[str, Any]], account: Account) -> Iterator[DataRecord]:
    for where, value in values:
        if (record := schema.understood(value, where, account)) is None:
            continue
        if "text" not in record.fields:
            yield record
            continue
        text = record.fields["text"]
        for start in range(0, len(text), PIECE):
            yield DataRecord(
                where, {"text": text[start : start + PIECE]}, start + PIECE < len(text)
            )


def _decoded(
    path: Path, raw: io.BufferedReader, encoding: str | None, account: Account, plain: bool
) -> Iterator[DataRecord]:
    encoding = encoding or json.detect_encoding(raw.peek(4))
    # A decoder reads ahead, so its errors can't name a line. `_lines` finds the escapes.
    with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
        try:
            values = None if plain else _values(file, path.suffix.lower(), account)
            yield from _plain(file) if values is None else _understood(values, account)
        except UnicodeError:  # Not all of UTF-16's and UTF-32's errors can be escaped.
            raise InputError(f"{path} is not {encoding} text. {_ENCODING_REMEDY}") from None


def _values(file: TextIO, suffix: str, account: Account) -> Iterator[tuple[str, Any]] | None:
    """The file's values and where each is, or None if it is plain text."""
    lines = (line for _, line in _lines(file, PIECE) if line.strip())
    start = "".join(itertools.islice(lines, 3))[:PIECE]
    file.seek(0)
    if suffix in _JSON_SUFFIXES or _RECORD_START.match(start):
        is_array = start.lstrip().startswith("[")
        account.form = "a JSON array" if is_array else "JSON lines"
        account.reread = suffix not in _JSON_SUFFIXES
        return _json_array(file) if is_array else _json_lines(file)
    first = start.partition("\n")[0]
    for delimiter, word in _DELIMITERS.items():
        names = _names(next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), []))
        # Prose may begin with the word "text", but then it goes on in phrases.
        is_header = len(names) > 1 and all(len(name.split()) < 3 for name in names)
        if (is_header or suffix in _TABLE_SUFFIXES) and any(h <= set(names) for h in _HEADERS):
            if len(names) == 1 and suffix == ".tsv" and delimiter != "\t":
                continue
            account.form, account.reread = f"a table with {word} between its columns", True
            return _table(file, delimiter)
    if suffix in _TABLE_SUFFIXES and first:
        raise InputError(
            f"{file.name} begins with {first[:60]!r}, and not with a header that has the column "
            '"text", or "messages", or "prompt" and "completion". Add one, or pass --plain-text.'
        )
    return None


def _json_lines(file: TextIO) -> Iterator[tuple[str, Any]]:
    for where, line in _lines(file, MAX_RECORD + 1):
        _check_size(line, where)
        if line.strip():
            yield where, schema.parsed(line, where)


def _names(header: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in header]


def _table(file: TextIO, delimiter: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_RECORD)
    lines, ahead, behind = itertools.tee((line for _, line in _lines(file, MAX_RECORD + 1)), 3)
    # A space after a separator is part of the cell, unless the header has such spaces too.
    is_spaced = f"{delimiter} " in next(filter(str.strip, ahead), "")
    del ahead
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    remedy = "Put a cell that has a separator or a quote in quotes, and double its own."
    where, names, done = f"{file.name}, line 1", None, 0
    try:
        for row in reader:
            written, done = list(itertools.islice(behind, reader.line_num - done)), reader.line_num
            if not any(map(str.strip, row)):
                pass
            elif names is None:
                names = _names(row)
                if twice := [name for name in schema.NAMES if names.count(name) > 1]:
                    raise InputError(f'{where}, has "{twice[0]}" twice. Rename one column.')
            elif len(row) != len(names):
                raise InputError(f"{where}, has {len(row)} cells, not {len(names)}. {remedy}")
            elif _has_doubtful_quotes(row, written, delimiter):
                raise InputError(
                    f"{where}, has quotes that may be part of its text, or not. Save the table "
                    "from a spreadsheet as CSV, or use JSON lines."
                )
            else:
                yield where, {n: _cell(n, cell, where) for n, cell in zip(names, row, strict=True)}
            where = f"{file.name}, line {done + 1}"
    except csv.Error as error:
        raise InputError(f"{where}, is not a table's row: {error}. {remedy}") from None


def _has_doubtful_quotes(row: list[str], written: list[str], delimiter: str) -> bool:
    """Quotes after a space, or stray ones in a TSV, which would join several rows into one."""
    if any(cell.startswith(' "') and delimiter + cell in "".join(written) for cell in row):
        return True
    are_rows = all(line.count("\t") == len(row) - 1 for line in written)
    return delimiter == "\t" and len(written) > 1 and len(row) > 1 and are_rows


def _cell(name: str, cell: str, where: str) -> Any:
    if name in ("messages", "prompt", "completion") and _MESSAGES.match(cell):
        _check_size(cell, where)
        return schema.parsed(cell, f'{where}, in "{name}"')
    return cell if cell or name in ("text", "prompt", "completion") else None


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


def _plain(file: TextIO) -> Iterator[DataRecord]:
    piece = ""
    for where, line in _lines(file, PIECE):
        if len(piece) + len(line) > PIECE:
            yield DataRecord(where, {"text": piece}, continued=True)
            piece = ""
        piece += line
    yield DataRecord(file.name, {"text": piece})


def _json_array(file: TextIO) -> Iterator[tuple[str, Any]]:
    items = _Items(file.name)
    # The parser in C would put a "?" in place of half of a character.
    parser = ijson.get_backend("python").basic_parse_coro(items, use_float=True)
    try:
        for _, line in _lines(file, PIECE):
            # ijson frees its buffer only where a part ends between tokens.
            for part in filter(None, _BEFORE_OBJECT.split(line)):
                items.characters += len(part)
                _check_limits(items.characters, items.events, items.where)
                parser.send(part.encode())
                yield from items.ready
                items.ready.clear()
        parser.close()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        if not items.depth:
            raise InputError(f"{file.name} is not one JSON array of records. {REMEDY}") from None
        problem = "is cut short" if isinstance(error, ijson.IncompleteJSONError) else "is not JSON"
        raise InputError(f"{items.where}, {problem}: {str(error)[:80]}. {REMEDY}") from None
    finally:
        with suppress(ijson.JSONError):  # the reader may have stopped early
            parser.close()


class _Items:
    """Builds an array's items from ijson's events, and counts the size of the unfinished one."""

    def __init__(self, name: str) -> None:
        self._places = (f"{name}, record {number}" for number in itertools.count(1))
        self.ready: list[tuple[str, Any]] = []
        self.depth = 0
        self._start()

    def _start(self) -> None:
        self.where, self._builder = next(self._places), ijson.ObjectBuilder()
        self.characters = self.events = 0

    def send(self, event: tuple[str, Any]) -> None:
        before = self.depth
        self.depth += event[0].startswith("start") - event[0].startswith("end")
        if before and self.depth:
            self._builder.event(*event)
            self.events += 1
            if self.depth == 1:
                self.ready.append((self.where, self._builder.value))
                self._start()


def _rows(path: Path, account: Account) -> Iterator[tuple[str, Any]]:
    arrow, parquet = (
        optional(name, str(path), "parquet") for name in ("pyarrow", "pyarrow.parquet")
    )
    with blaming_input(f"read {path}", arrow.ArrowException, ValueError):
        file = parquet.ParquetFile(path)
        columns = [name for name in schema.NAMES if name in file.schema_arrow.names]
        account.form = "Parquet"
        account.ignore(set(file.schema_arrow.names) - set(columns))
        rows = (row for rows in file.iter_batches(64, columns=columns) for row in rows.to_pylist())
        kinds = {name: file.schema_arrow.field(name).type for name in columns}
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", {n: _as_json(row[n], kind) for n, kind in kinds.items()}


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
    may_exceed = MAX_STRUCTURE < len(item) < MAX_RECORD
    _check_limits(len(item), len(_STRING.sub("", item, MAX_STRUCTURE)) if may_exceed else 0, where)


def _check_limits(characters: int, outside_strings: int, where: str) -> None:
    if characters >= MAX_RECORD:
        raise InputError(f"{where}, has {MAX_RECORD:,} characters or more. Split the record.")
    if outside_strings > MAX_STRUCTURE:
        raise InputError(
            f"{where}, has over {MAX_STRUCTURE:,} characters outside its strings. Give each "
            "record a line of its own, and keep only the fields to train on."
        )
