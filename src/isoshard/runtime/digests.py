"""A 64-bit checksum of a tensor's bits, to which its parts add up in any order.

Note [Digest]: logs store this function's values, so it must not change. Read each element as a
signed integer. An element of more than four bytes is several of four, along a new last dimension.
Multiply it by `key(d, i)` for its index i in each dimension d, where the key is SplitMix64's
finalizer of `(d + 1) * 2**48 + i`, made odd. Add the products and 1, and multiply the sum by XXH3
of the tensor's label, made odd. A digest is the sum of that over all tensors, modulo 2**64.
Odd factors lose no bit, so a change to one integer always changes the digest.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from isoshard.layout.boxes import Shape
from isoshard.runtime.compiling import never_compiled, on_first_call

_WORDS = {1: torch.int8, 2: torch.int16}
# Longer dimensions are taken in pieces, so that their keys stay small.
_LONGEST = 1 << 18
# Below this many elements, a compiled kernel would cost more to load than it saves.
_LARGE = 1 << 16
# How many tensors of one shape an accelerator reads in one launch.
_SMALL_AT_ONCE, _LARGE_AT_ONCE = 64, 8


class _BoxKind(NamedTuple):
    """Boxes of one kind have the same keys."""

    start: Shape
    shape: Shape
    dtype: torch.dtype
    device: torch.device


class Digest:
    """A sum of tensors' terms. See Note [Digest]. Nothing here waits for an accelerator."""

    def __init__(self) -> None:
        self._host = 0
        self._unread: dict[_BoxKind, list[tuple[Tensor, int]]] = {}  # words, and their factor
        self._sums: list[Tensor] = []  # vectors on an accelerator
        self._factors: list[int] = []  # one for each of their elements

    def add(self, label: str, values: Tensor, start: Shape = (), times: int = 1) -> None:
        """Add a tensor, or its box that begins at `start`. It must not change before `read`."""
        factor = (xxhash.xxh3_64_intdigest(label.encode()) | 1) * times
        if not any(start):
            self._host += factor
        if not values.numel():
            return
        words = _words(values)
        for piece, first in _pieces(words, start + (0,) * (words.ndim - len(start))):
            kind = _BoxKind(first, piece.shape, piece.dtype, piece.device)
            self._unread.setdefault(kind, []).append((piece, factor))

    def read(self) -> None:
        """Read the tensors that have been added, or queue the kernels that will."""
        for kind, terms in self._unread.items():
            pieces, factors = zip(*terms, strict=True)
            rows, columns = _keys(kind.start, kind.shape, kind.device)
            if isinstance(rows, np.ndarray):
                self._host += sum(_host_sum(piece, rows, columns) * f for piece, f in terms)
            else:
                self._sums += _device_sums(pieces, rows, columns)
                self._factors += factors
        self._unread.clear()

    @never_compiled
    def result(self, device: torch.device | None = None) -> Tensor:
        """An int64 scalar. Without a `device`, it is on the accelerator if any tensor was."""
        self.read()
        numbers = np.array([each % 2**64 for each in (self._host, *self._factors)], np.uint64)
        factors = torch.from_numpy(numbers.view(np.int64))
        if device is None:
            device = self._sums[0].device if self._sums else factors.device
        factors = factors.to(device, non_blocking=True)
        if not self._sums:
            return factors[0]
        sums = torch.cat([each.to(device) for each in self._sums])
        return factors[0] + (sums * factors[1:]).sum()


def as_hex(digest: Tensor | int) -> str:
    """Sixteen digits. This waits for a tensor's device."""
    return f"{int(digest) % 2**64:016x}"


def _words(values: Tensor) -> Tensor:
    if values.layout is not torch.strided:
        values = values.to_dense()
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    if values.element_size() > 4:
        values = values.contiguous().view(-1).view(*values.shape, 1)
    return values.view(_WORDS.get(values.element_size(), torch.int32))


def _pieces(words: Tensor, start: Shape) -> Iterator[tuple[Tensor, Shape]]:
    if (longest := max(words.shape, default=0)) <= _LONGEST:
        yield words, start
        return
    dim = words.shape.index(longest)
    for index, piece in enumerate(words.split(_LONGEST, dim)):
        first = (*start[:dim], start[dim] + index * _LONGEST, *start[dim + 1 :])
        yield from _pieces(piece, first)


@functools.lru_cache(maxsize=128)
def _keys(start: Shape, shape: Shape, device: torch.device) -> tuple[Any, Any]:
    """The keys' products for the rows and the columns of a box, seen as the squarest matrix."""
    keys = [_keys_along(dim, start[dim], size) for dim, size in enumerate(shape)]
    cut = min(range(len(shape) + 1), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    return _products(keys[:cut], device), _products(keys[cut:], device)


def _keys_along(dim: int, first: int, count: int) -> NDArray[Any]:
    keys = np.arange(count, dtype=np.uint64) + np.uint64(((dim + 1) << 48) + first)
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return (keys ^ keys >> 31 | 1).view(np.int64)


def _products(keys: Sequence[NDArray[Any]], device: torch.device) -> NDArray[Any] | Tensor:
    products = functools.reduce(np.multiply.outer, keys, np.ones(1, np.int64)).ravel()
    if device.type == "cpu":
        return products
    return torch.from_numpy(products).to(device, non_blocking=True)


def _device_sums(pieces: Sequence[Tensor], rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """The pieces' sums, a few to a vector."""
    shape = len(rows), len(columns)
    is_large = math.prod(shape) >= _LARGE
    while pieces:
        if is_large:  # Each number of arguments is compiled anew, so there are only two.
            count = _LARGE_AT_ONCE if len(pieces) >= _LARGE_AT_ONCE else 1
            matrices = (piece.contiguous().view(shape) for piece in pieces[:count])
            yield weighted_sums(rows, columns, *matrices)
        else:
            count = _SMALL_AT_ONCE
            words = torch.stack(tuple(pieces[:count])).reshape(-1, *shape)
            yield ((words * columns).sum(2) * rows).sum(1)
        pieces = pieces[count:]


@on_first_call
def weighted_sums(rows: Tensor, columns: Tensor, *matrices: Tensor) -> Tensor:
    """The compiler joins the inner sums in one kernel, and stores none of the products."""
    return (torch.stack([(words * columns).sum(1) for words in matrices]) * rows).sum(1)


def _host_sum(piece: Tensor, rows: NDArray[Any], columns: NDArray[Any]) -> int:
    # `Tensor.numpy()` would forbid resizing the storage from then on.
    matrix = np.from_dlpack(piece.contiguous()).reshape(len(rows), -1)
    kernel = _host_kernel() if matrix.size >= _LARGE else _einsum
    return int(kernel(matrix, rows, columns))


def _einsum(words: Any, rows: Any, columns: Any) -> int:
    return np.einsum("ij,j->i", words, columns) @ rows


def _loop(words: Any, rows: Any, columns: Any) -> int:
    total, half = 0, (len(rows) + 1) // 2
    for top in range(half):  # Two streams from memory are faster than one.
        bottom, upper, lower = min(top + half, len(rows) - 1), 0, 0
        for column in range(len(columns)):
            upper += words[top, column] * columns[column]
            lower += words[bottom, column] * columns[column]
        total += upper * rows[top] + (lower * rows[bottom] if bottom == top + half else 0)
    return total


@functools.cache
def _host_kernel() -> Callable[..., int]:
    if find_spec("numba") is None:
        return _einsum
    import numba

    return numba.njit(_loop, nogil=True)
