"""Tokenizing files into the cache, and reading the tokens back."""

import bisect
import itertools
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from pydantic import TypeAdapter

from isoshard.data import formats, paths
from isoshard.data.cache import CacheEntry, Report, key_of
from isoshard.data.examples import Encoder, Example
from isoshard.data.schema import Account, DataRecord
from isoshard.runtime.inputs import InputError, blaming_input

ENTRY_BYTES = 1 << 26  # Small files share an entry, up to this size.
CHUNK = 1 << 18  # characters or tokens that are handled at once
_CHAT_SIZE = 2048  # what a chat or pair counts for in a chunk
# For each example: the end of its tokens, its file, and a place there such as "line 7".
_INDEX = np.dtype([("end", "<i8"), ("file", "<i4"), ("place", "S19"), ("is_text", "?")])
_ARRAYS = "tokens", "counted", "index"
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first number of a 1024-byte header
_ACCOUNTS = TypeAdapter(Account)


def signature(path: Path) -> tuple[int, int, int]:
    """Any write changes the ctime, which no tool can set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def mapped(path: Path, dtype: Any, offset: int = 0) -> Any:
    """Callers soon drop the map, so that the pages that they touch don't stay resident."""
    if path.stat().st_size <= offset:  # An empty file can't be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r", offset))


class TokenFile:
    """Some consecutive files, or one flat file of tokens. `open` it once its entry is made."""

    def __init__(self, files: list[Path], *, is_flat: bool, joined: bool) -> None:
        self.files, self.is_flat, self.joined = files, is_flat, joined or is_flat
        self.signatures = [signature(path) for path in files]
        self.size = sum(size for size, _, _ in self.signatures)

    def open(self, folder: Path, notes: dict[str, Any]) -> None:
        self._folder, self._notes = folder, notes
        self.key, self.count = folder.name, notes["count"]
        self.account = _ACCOUNTS.validate_python(notes["account"])

    def check_unchanged(self) -> None:
        for path, before in zip(self.files, self.signatures, strict=True):
            if signature(path)[:2] != before[:2]:  # A chmod or a new link must not end a run.
                raise InputError(f"{path} changed while it was in use. Start again.")

    def read(self, start: int, stop: int) -> Any:
        if self.is_flat:
            self.check_unchanged()
        path = self.files[0] if self.is_flat else self._folder / "tokens"
        return mapped(path, self._notes["dtype"], self._notes.get("offset", 0))[start:stop]

    def examples(self, length: int) -> Iterator[tuple[int, Example]]:
        """Each example, and where its tokens start. A flat file has one for each `length`."""
        if self.is_flat:
            for start in range(0, self.count - 1, length):
                yield start, Example(self.read(start, start + length + 1), True, is_text=True)
            return
        start, index = 0, self._folder / "index"
        for first in range(0, len(mapped(index, _INDEX)), 1024):
            tokens, counted = self.read(0, self.count), mapped(self._folder / "counted", bool)
            for end, _, _, is_text in mapped(index, _INDEX)[first : first + 1024].tolist():
                yield start, Example(tokens[start:end], counted[start:end], is_text)
                start = end

    def places(self, start: int, stop: int) -> list[str]:
        """Where these tokens came from."""
        if self.is_flat:
            return [f"{self.files[0]}, token {start}"]
        index = mapped(self._folder / "index", _INDEX)
        first, last = (bisect.bisect(index["end"], token) for token in (start, stop - 1))
        rows = index[first : last + 1].tolist()
        return [f"{self.files[file]}, {place.decode()}" for _, file, place, _ in rows]


class Tokenizing:
    """Makes the cache's entries. They never depend on the ranks, nor on the length if joined."""

    def __init__(
        self,
        tokenizer: Any,
        length: int,
        vocabulary: int | None,
        encoding: str | None,
        *,
        plain: bool,
    ) -> None:
        vocabulary = vocabulary or (256 if tokenizer is None else len(tokenizer))
        self._tokenizer, self._vocabulary, self._encoding = tokenizer, vocabulary, encoding
        self._plain, self._length, self._encoder = plain, length, Encoder(tokenizer, length)
        self._dtype = np.min_scalar_type(vocabulary - 1)
        self._key = key_of(_identity(tokenizer), vocabulary, encoding, plain)

    def groups(self, files: Sequence[Path], *, joined: bool) -> Iterator[TokenFile]:
        group: list[Path] = []
        size = 0
        for path in files:
            is_flat = paths.is_flat(path, plain=self._plain)
            if group and (is_flat or size >= ENTRY_BYTES):
                yield TokenFile(group, is_flat=False, joined=joined)
                group, size = [], 0
            if is_flat:
                yield TokenFile([path], is_flat=True, joined=joined)
            else:
                group.append(path)
                size += path.stat().st_size
        if group:
            yield TokenFile(group, is_flat=False, joined=joined)

    def entry(self, group: TokenFile) -> CacheEntry:
        # A link's own name may choose the format.
        names = [(os.path.realpath(path), path.name) for path in group.files]
        key = key_of(self._key, names, group.signatures, None if group.joined else self._length)
        if group.is_flat:
            return CacheEntry(key, group.size, group.open, partial(self._scan, group))
        write, write_part = partial(self._write, group), partial(self._write_part, group)
        return CacheEntry(key, group.size, group.open, write, write_part, self._join)

    def _write(self, group: TokenFile, folder: Path, report: Report) -> Any:
        account = Account(form="")
        return self._store(self._chunks(group, account, 0, 1, report), account, folder)

    def _write_part(
        self, group: TokenFile, path: Path, index: int, count: int, report: Report
    ) -> None:
        account = Account(form="")
        with path.open("wb") as file:
            for array in itertools.chain.from_iterable(
                self._chunks(group, account, index, count, report)
            ):
                np.save(file, array)
        if index:  # All parts have counted the same records.
            account.records = account.unwanted = 0
        Path(f"{path}.account").write_bytes(_ACCOUNTS.dump_json(account))

    def _join(self, parts: list[Path], folder: Path, report: Report) -> Any:
        saved = (Path(f"{path}.account").read_bytes() for path in parts)
        account, size = Account.total(map(_ACCOUNTS.validate_json, saved)), parts[0].stat().st_size

        def chunks() -> Iterator[list[Any]]:
            with ExitStack() as stack:
                files = [stack.enter_context(path.open("rb")) for path in parts]
                for file in itertools.takewhile(lambda file: file.peek(), itertools.cycle(files)):
                    yield [np.load(file) for _ in _ARRAYS]
                    report(files[0].tell() / size)
            for path in parts:
                path.unlink()

        return self._store(chunks(), account, folder)

    def _store(self, chunks: Iterable[list[Any]], account: Account, folder: Path) -> Any:
        count = 0
        with ExitStack() as stack:
            files = [stack.enter_context((folder / name).open("wb")) for name in _ARRAYS]
            for tokens, counted, index in chunks:
                index["end"] += count
                count += len(tokens)
                for file, array in zip(files, (tokens, counted, index), strict=True):
                    file.write(array.tobytes())
        return _notes(self._dtype, count, account)

    def _chunks(
        self, group: TokenFile, account: Account, index: int, count: int, report: Report
    ) -> Iterator[list[Any]]:
        """The arrays of every `count`th chunk of records. A compressed file allows no seeking."""
        _wait_for_a_new_ctime(group)
        turns = itertools.cycle(range(count))
        records: list[tuple[int, DataRecord]] = []
        size = done = 0
        for number, path in enumerate(group.files):
            own = Account()
            for record in formats.records(path, self._encoding, own, plain=self._plain):
                records.append((number, record))
                content = record.fields.get("text", record.fields.get("input_ids"))
                size += _CHAT_SIZE if content is None else len(content) + 1
                if size >= CHUNK:
                    if next(turns) == index:
                        yield self._encode(group, records, account)
                    records, size = [], 0
                    report((done + own.bytes_read) / group.size)
            account.add(own)
            done += group.signatures[number][0]
        if next(turns) == index:
            yield self._encode(group, records, account)
        group.check_unchanged()

    def _encode(
        self, group: TokenFile, records: list[tuple[int, DataRecord]], account: Account
    ) -> list[Any]:
        self._encoder.forget()  # or a chunk would depend on which others this rank has seen
        tokens, counted, index, end = [np.empty(0, self._dtype)], [np.empty(0, bool)], [], 0
        encoded = self._encoder.examples([record for _, record in records], joined=group.joined)
        for (number, record), examples in zip(records, encoded, strict=True):
            place = record.where[len(f"{group.files[number]}, ") :]
            for example in examples:
                if group.joined and not example.is_text:
                    raise record.error("is not text to join to the others. Pass --packing apart.")
                tokens.append(self._checked(np.asarray(example.tokens), record))
                if not group.joined:
                    counted.append(np.asarray(example.counted, bool))
                end += len(example.tokens)
                index.append((end, number, place, example.is_text))
        account.add(self._encoder.account)
        return [np.concatenate(tokens), np.concatenate(counted), np.array(index, _INDEX)]

    def _checked(self, tokens: Any, record: DataRecord) -> Any:
        """Some tokenizers have added tokens that their model lacks. That is harmless until used."""
        if (unknown := (tokens < 0) | (tokens >= self._vocabulary)).any():
            token = int(tokens[unknown][0])
            if self._tokenizer is not None and 0 <= token < len(self._tokenizer):
                token = self._tokenizer.decode([token])
            raise record.error(
                f"has the token {token!r}, for which the model has no embedding. Remove it, or "
                "save the model after `resize_token_embeddings`."
            )
        return tokens.astype(self._dtype)

    def _scan(self, group: TokenFile, _: Path, report: Report) -> Any:
        """Check a flat file's tokens."""
        _wait_for_a_new_ctime(group)
        path = group.files[0]
        with blaming_input(f"read {path}", OSError, ValueError):
            dtype, offset = _flat_type(path, self._vocabulary)
            count = len(mapped(path, dtype, offset))
            for start in range(0, count, 16 * CHUNK):
                tokens = mapped(path, dtype, offset)[start : start + 16 * CHUNK]
                if (unknown := np.flatnonzero((tokens < 0) | (tokens >= self._vocabulary))).size:
                    raise InputError(
                        f"{path}, read as {dtype.name}, is not a list of tokens below "
                        f"{self._vocabulary:,}: token {start + unknown[0]} is "
                        f"{tokens[unknown[0]]}. Use the model's own tokenizer, or --plain-text."
                    )
                report(start / count)
        group.check_unchanged()
        account = Account(f"{dtype.name} tokens", has_text=count > 0)
        return _notes(dtype, count, account) | {"offset": offset}


def _flat_type(path: Path, vocabulary: int) -> tuple[Any, int]:
    """A flat file's dtype and offset. With no header, it is the widest in which most are tokens."""
    if path.suffix.lower() not in paths.FLAT_SUFFIXES:
        raise InputError(f"{path} is compressed, and so can't be mapped. Unpack it.")
    content = mapped(path, "u1")
    if content[:6].tobytes() == b"\x93NUMPY":
        array = np.load(path, mmap_mode="r")
        if array.ndim != 1 or array.dtype.kind not in "iu":
            found = f"{array.dtype} of shape {array.shape}"
            raise InputError(f"{path} has {found}. Save a flat array of integers.")
        return array.dtype, array.offset
    if known := _LLM_C_TYPES.get(int.from_bytes(content[:4].tobytes(), "little")):
        return np.dtype(known), 1024
    for dtype in map(np.dtype, ("<u8", "<u4", "<u2")):
        # Any bytes would pass for tokens in a type that is too narrow for the vocabulary.
        if len(content) % dtype.itemsize == 0 and vocabulary <= 256**dtype.itemsize:
            sample = content[:CHUNK].view(dtype)
            if (sample < vocabulary).sum() >= 0.75 * len(sample):
                return dtype, 0
    raise InputError(
        f"{path} is not a list of tokens below {vocabulary:,}, in a type that can hold them all. "
        "Use the model's own tokenizer, save them as .npy, or pass --plain-text."
    )


def _notes(dtype: Any, count: int, account: Account) -> dict[str, Any]:
    return {
        "dtype": dtype.str,
        "count": count,
        "account": _ACCOUNTS.dump_python(account, mode="json"),
    }


def _wait_for_a_new_ctime(group: TokenFile) -> None:
    """File times advance in ticks. An edit in the tick of the last one would leave no trace."""
    newest = max(ctime for _, _, ctime in group.signatures)
    tick = 0.02 if newest % 10**9 else 2
    time.sleep(min(max(newest / 1e9 + tick - time.time(), 0), tick))


def _identity(tokenizer: Any) -> object:
    """All that the tokenizer saves, its template included, and the code that runs it."""
    if tokenizer is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        saved = [(path.name, xxhash.xxh3_128_hexdigest(path.read_bytes())) for path in files]
    versions = [metadata.version(name) for name in ("transformers", "tokenizers", "jinja2")]
    return type(tokenizer).__name__, tokenizer.split_special_tokens, saved, versions
