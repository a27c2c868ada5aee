"""Safetensors files, written and read a few megabytes at a time.

The safetensors library checks each header that is read. It does not move the bytes: its writer
needs all tensors on the host at once and holds the interpreter lock, and its reader maps whole
files into memory.
"""

import contextlib
import ctypes
import io
import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

from isoshard.checkpoint import jsonfile
from isoshard.checkpoint.errors import damaged
from isoshard.layout.boxes import Box, Shape

# The span of one checksum, and about the most that is held at once on the way to or from a file.
BLOCK_BYTES = 8 << 20
_HEADER_LIMITS = jsonfile.Limits(100_000_000)  # the safetensors library's own limit on bytes
# Near the start of each file and index that we write, so that we know which ones we may remove.
SIGNATURE = {"writer": "isoshard"}
SIGNED = re.compile(rb'"writer": ?"isoshard"')

CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class HeaderEntry(NamedTuple):
    code: str
    shape: Shape
    offset: int  # from the start of the file


def stored_as(dtype: torch.dtype, shape: Shape) -> tuple[str, Shape]:
    """Dtypes that not every safetensors release knows are bytes, along one more dimension."""
    return (CODES[dtype], shape) if dtype in CODES else ("U8", (*shape, dtype.itemsize))


class FileWriter:
    """Writes a new file of tensors like these, in any order. `order` is the one without seeks."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        # Widest first, so that each tensor is aligned for readers that map the file.
        self.order = sorted(tensors, key=lambda key: -tensors[key].itemsize)
        self._path, self._starts, end = path, {}, 0
        header: dict[str, object] = {"__metadata__": {"format": "pt", **SIGNATURE}}
        for key in self.order:
            self._starts[key], end = end, end + tensors[key].nbytes
            code, shape = stored_as(tensors[key].dtype, tuple(tensors[key].shape))
            header[key] = {"dtype": code, "shape": shape, "data_offsets": [self._starts[key], end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + end
        self.checksums: list[int] = []  # of each block, if tensors came in `order`
        self._written = 0

    def __enter__(self) -> "FileWriter":
        self._file = self._path.open("xb", buffering=0)
        try:
            self._append(memoryview(self._header))
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with naming(self._path), self._file:
            if failure is None:
                os.fsync(self._file.fileno())

    def write(self, key: str, tensor: Tensor) -> None:
        self._file.seek(len(self._header) + self._starts[key])
        for data in _chunks(tensor):
            self._append(data)

    def _append(self, data: memoryview) -> None:
        with naming(self._path):
            while data:
                filled = self._written % BLOCK_BYTES
                count = self._file.write(data[: BLOCK_BYTES - filled])
                self.checksums.append(zlib.crc32(data[:count], filled and self.checksums.pop()))
                self._written, data = self._written + count, data[count:]
                if filled + count == BLOCK_BYTES:
                    self._start_writeback()

    def _start_writeback(self) -> None:
        """Let the disk work while we go on, instead of all at the final fsync."""
        if hasattr(os, "posix_fadvise"):
            start = max(self._file.tell() - BLOCK_BYTES, 0)
            os.posix_fadvise(self._file.fileno(), start, BLOCK_BYTES, os.POSIX_FADV_DONTNEED)


def fingerprint(tensor: Tensor) -> str:
    result = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for data in _chunks(tensor):
        result = zlib.crc32(data, result)
    return f"{result:08x}"


def read_header(path: Path) -> dict[str, HeaderEntry]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        jsonfile.check(path, file, length, _HEADER_LIMITS)
        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise damaged(path, f"it is not a complete safetensors file ({error})") from None
        file.seek(8)
        header = json.loads(file.read(length))
    return {
        key: HeaderEntry(
            entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0]
        )
        for key, entry in header.items()
        if key != "__metadata__"
    }


def read_box(path: Path, at: int, dtype: torch.dtype, shape: Shape, box: Box, out: Tensor) -> None:
    """Fill `out` with `box`, a part of the tensor of this `shape` that starts at the byte `at`."""
    if not shape:
        shape, box, out = (1,), Box((0,), (1,)), out.unsqueeze(0)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    with naming(path), path.open("rb", buffering=0) as file:
        file.seek(at + box.start[0] * row_bytes)
        if box.shape[1:] == shape[1:] and out.dtype == dtype and _is_raw(out):
            read_into(file, _memory(out))
            return
        for rows in out.split(max(BLOCK_BYTES // row_bytes, 1)):
            staged = torch.empty((len(rows), *shape[1:]), dtype=dtype, device="cpu")
            read_into(file, _memory(staged))
            rows.copy_(staged[:, *box.slices[1:]])


def checksum(path: Path, start: int, stop: int) -> int:
    result, buffer = 0, memoryview(bytearray(min(stop - start, 1 << 18)))  # stays in the cache
    with naming(path), path.open("rb", buffering=0) as file:
        file.seek(start)
        for position in range(start, stop, len(buffer)):
            read_into(file, data := buffer[: stop - position])
            result = zlib.crc32(data, result)
    return result


def read_into(file: io.FileIO, buffer: memoryview) -> None:
    while buffer:
        if not (count := file.readinto(buffer)):
            raise damaged(Path(str(file.name)), "it became shorter while it was being read")
        buffer = buffer[count:]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the file's name to an OSError. That of a full disk has none."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    """The tensor's bytes in row-major order. Each chunk is valid until the next."""
    if not tensor.numel():
        return
    if _is_raw(tensor):
        yield _memory(tensor)
        return
    tensor = tensor if tensor.ndim else tensor.unsqueeze(0)
    for rows in tensor.split(max(BLOCK_BYTES * len(tensor) // tensor.nbytes, 1)):
        staged = host_copy(rows)
        yield _memory(staged)


def host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _is_raw(tensor: Tensor) -> bool:
    lazy = tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous() and not lazy


def _memory(tensor: Tensor) -> memoryview:
    # Not `.numpy()`, which would make the tensor's storage unresizable for good.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
