"""Read plain text, JSON, CSV, Parquet and Arrow, as tools save them, a record at a time."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import ijson  # type: ignore[import-untyped]

from isoshard.data import schema
from isoshard.data.schema import REMEDY, Account, DataRecord
from isoshard.runtime.inputs import InputError, blaming_input, optional

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Records = Generator[DataRecord, None, None]
PIECE = 1 << 16  # characters
MAX_RECORD = 1 << 26
_ROWS = 64  # of a table, that are Python objects at once
# Characters of a record that are outside its strings. Parsed, each can take 25 bytes or more.
MAX_STRUCTURE = 1 << 22
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_BEFORE_OBJECT = re.compile(r'(?=\{")')
JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # for `zstd --long`
# By a file's first bytes. pzstd's files begin with a skippable frame.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(zstd.open, options=_ANY_WINDOW),
}
_READ_ERRORS = OSError, LookupError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"(?:[^"\\]++|\\.)*+"\s*:')
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEADERS = [{"text"}, {"messages"}, {"conversations"}, {"input_ids"}]
_HEADERS += [{"prompt", "completion"}, {"instruction", "output"}]
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_BOM = "\ufeff"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A NUL, or a byte that did not decode.
_ENCODING_REMEDY = "Unpack it if it is an archive, or name its encoding, as in --encoding cp1252."


def records(
    path: Path, encoding: str | None = None, account: Account | None = None, *, plain: bool = False
) -> Records:
    """The file's records, with long texts in pieces. A plain text file is one text.

    Args:
        account: Is told how the file was read.
        plain: Take the file for plain text, whatever its name and content.
    """
    account = account or Account()
    with blaming_input(f"read {path}", *_READ_ERRORS), ExitStack() as stack:
        file = raw = stack.enter_context(path.open("rb"))
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, raw.peek(10)):
                file = stack.enter_context(decompress(raw))
                break
        start = file.peek(8)
        if start.startswith(b"PAR1\x15") or suffix_of(path) == ".parquet":
            found = _understood(_rows(path, file, account, "Parquet"), account)
        elif start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
            found = _understood(_rows(path, file, account, "Arrow"), account)
        else:
            found = _decoded(path, file, encoding, account, plain)
        for record in stack.enter_context(closing(found)):
            account.has_text |= bool(record.fields.get("text", "other").strip())
            account.bytes_read = raw.tell()
            yield record


def suffix_of(path: Path) -> str:
    """The suffix that tells the format: .jsonl for a.JSONL.gz."""
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return Path(path.stem if is_compressed else path).suffix.lower()


def _understood(values: Iterable[tuple[str, Any]], account: Account) -> Records:
    for where, value in values:
        if (record := schema.understood(value, where, account)) is None:
            continue
        if len(record.fields.get("text", "")) <= PIECE:
            yield record
            continue
        account.reread = True  # The first version cut it within lines.
        lines = iter(partial(io.StringIO(record.fields["text"]).readline, PIECE), "")
        yield from _pieces(zip(itertools.repeat(where), lines))


class _NamedText(io.TextIOWrapper):
    name = ""  # Not every decompressor passes its file's name on.


def _decoded(
    path: Path, raw: io.BufferedReader, encoding: str | None, account: Account, plain: bool
) -> Records:
    encoding = encoding or json.detect_encoding(raw.peek(4))
    # A decoder reads ahead, so its errors can't name a line. `_lines` finds the escapes.
    with _NamedText(raw, encoding, errors="surrogateescape") as file:
        file.name = str(path)
        try:
            values = None if plain else _values(file, suffix_of(path), account)
            if values is None:
                yield from _pieces(_lines(file, PIECE))
            else:
                yield from _understood(values, account)
        except UnicodeError:  # Not all of UTF-16's and UTF-32's errors can be escaped.
            raise InputError(f"{path} is not {encoding} text. {_ENCODING_REMEDY}") from None


def _values(file: TextIO, suffix: str, account: Account) -> Iterator[tuple[str, Any]] | None:
    """The file's values and where each is, or None if it is plain text."""
    lines = (line for _, line in _lines(file, PIECE) if line.strip())
    start = "".join(itertools.islice(lines, 3))[:PIECE]
    file.seek(0)
    if suffix in JSON_SUFFIXES or _RECORD_START.match(start):
        is_array = start.lstrip().startswith("[")
        account.form = "a JSON array" if is_array else "JSON lines"
        account.reread = suffix not in JSON_SUFFIXES
        return _json_array(file) if is_array else _json_lines(file)
    first = start.partition("\n")[0]
    for delimiter, word in _DELIMITERS.items():
        names = _names(next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), []))
        # Prose may begin with the word "text", but then it goes on in phrases.
        is_header = len(names) > 1 and all(len(name.split()) < 3 for name in names)
        if (is_header or suffix in TABLE_SUFFIXES) and any(h <= set(names) for h in _HEADERS):
            if len(names) == 1 and suffix == ".tsv" and delimiter != "\t":
                continue
            account.form, account.reread = f"a table with {word} between its columns", True
            return _table(file, delimiter)
    if suffix in TABLE_SUFFIXES and first:
        raise InputError(
            f"{file.name} begins with {first[:60]!r}, and not with a header that has the column "
            f'"text", or those of another record. Add one, or pass --plain-text. {REMEDY}'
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
    return (
        cell if cell or name in ("text", "prompt", "completion", "instruction", "output") else None
    )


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


def _pieces(lines: Iterable[tuple[str, str]]) -> Iterator[DataRecord]:
    """One text, cut between its lines, so that the tokenizer's memory is bounded."""
    start, piece, is_rest = "", "", False
    for where, line in lines:
        if len(piece) + len(line) > PIECE:
            yield DataRecord(start, {"text": piece}, continued=True, is_rest=is_rest)
            start, piece, is_rest = "", "", True
        start, piece = start or where, piece + line
    if start:
        yield DataRecord(start, {"text": piece}, is_rest=is_rest)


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


def _rows(path: Path, file: Any, account: Account, form: str) -> Iterator[tuple[str, Any]]:
    arrow = optional("pyarrow", str(path), "parquet")
    account.form, numbers = form, itertools.count(1)
    with blaming_input(f"read {path}", arrow.ArrowException, ValueError):
        if form == "Parquet":
            # By default, all that was read stays in memory, and a column of a group is read whole.
            parquet = optional("pyarrow.parquet", str(path), "parquet")
            reader = parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            fields = reader.schema_arrow
            columns = [name for name in schema.NAMES if name in fields.names]
            batches = reader.iter_batches(_ROWS, columns=columns, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(file)
            fields, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
            fields = batches.schema
        if not any(header <= set(fields.names) for header in _HEADERS):
            raise InputError(f"{path} has the columns {fields.names[:12]}. Rename some. {REMEDY}")
        kinds = {field.name: field.type for field in fields if field.name in schema.NAMES}
        account.ignore(set(fields.names) - kinds.keys())
        for batch in batches:
            for start in range(0, len(batch), _ROWS):
                for row in batch.select(list(kinds)).slice(start, _ROWS).to_pylist():
                    value = {name: _as_json(row[name], kind) for name, kind in kinds.items()}
                    yield f"{path}, row {next(numbers)}", value


def _as_json(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, as it was before it was put in a table."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):  # A struct has each field that any row has, such as any tool's.
        return {k: _as_json(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if (
        isinstance(value, list)
        and hasattr(kind, "value_type")
        and value
        and not isinstance(value[0], int)
    ):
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
