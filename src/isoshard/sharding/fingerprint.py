"""A cheap digest of a batch of any class, to check that all ranks have the same one."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from isoshard.runtime import trees

_SAMPLE = 4096  # elements of one array
_OBJECTS = 4096  # that are opened, in case a batch refers to its whole dataset
_SIMPLE = str | bytes | int | float | complex | range | slice | np.generic
# These differ between ranks that have the same data.
_PER_RANK = torch.device | torch.Generator | nn.Module


def fingerprint(batch: Any, *, read_devices: bool) -> int:
    """Without `read_devices`, only the shape of a tensor on an accelerator counts."""
    digest = 0
    for data in _contents(batch, read_devices, {}):
        digest = zlib.crc32(data, digest)
    return digest


def _contents(tree: Any, read_devices: bool, opened: dict[int, Any]) -> Iterator[bytes]:
    for leaf in trees.leaves(tree):
        if isinstance(leaf, Tensor):
            yield from _tensor_contents(leaf, read_devices)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            yield leaf.flat[:: max(leaf.size // _SAMPLE, 1) | 1].tobytes()
        elif isinstance(leaf, _SIMPLE):
            yield repr(leaf).encode()
        elif isinstance(leaf, set | frozenset):  # their order differs between processes
            yield repr(sorted(repr(each) for each in leaf if isinstance(each, _SIMPLE))).encode()
        elif isinstance(leaf, _PER_RANK) or id(leaf) in opened or len(opened) >= _OBJECTS:
            yield type(leaf).__name__.encode()
        else:
            opened[id(leaf)] = leaf  # kept alive, so that its id is not reused
            yield type(leaf).__name__.encode()
            with contextlib.suppress(RecursionError):
                yield from _contents(_state(leaf), read_devices, opened)


def _tensor_contents(tensor: Tensor, read_devices: bool) -> Iterator[bytes]:
    if tensor.is_nested:
        return
    yield repr(tensor.shape).encode()
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta
    if plain and (tensor.is_cpu or read_devices):
        sample = tensor.detach().reshape(-1)[:: max(tensor.numel() // _SAMPLE, 1) | 1]
        copy = torch.empty(len(sample), dtype=tensor.dtype, device="cpu").copy_(sample)
        yield copy.view(torch.uint8).numpy().tobytes()


def _state(value: Any) -> list[Any]:
    """What `copy.copy` would rebuild the object from. Nothing, for a file or a generator."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        return []
    parts = () if isinstance(recipe, str) else recipe[1:]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
