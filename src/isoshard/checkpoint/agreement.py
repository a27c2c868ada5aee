"""What goes wrong on one rank is raised on all."""

import builtins
import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from isoshard.runtime.errors import MismatchError, PeerError, name_ranks
from isoshard.sharding import is_sharded, together
from isoshard.transport import Group

T = TypeVar("T")


class CheckpointError(RuntimeError):
    """Saved weights or state are damaged, or do not fit the model."""


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"`{name}`" for name in names[:3]) + more


class Ranks:
    """The ranks that make one call together, or this process alone."""

    def __init__(self, channel: Group | None) -> None:
        self.channel = channel if channel is not None and len(channel.ranks) > 1 else None
        self.size = len(self.channel.ranks) if self.channel else 1
        self.index = self.channel.index if self.channel else 0

    @staticmethod
    def meeting(call: str, models: Iterable[nn.Module]) -> "Ranks":
        """Models that are not sharded are taken to have replicas on all ranks, as under DDP."""
        params = [param for model in models for param in model.parameters()]
        sharded = any(map(is_sharded, params))
        return Ranks(together(call, params if sharded else (), plain_spans_world=True))

    def gather(self, value: T) -> list[T]:
        return self.channel.gather(value) if self.channel else [value]

    def first(self, value: T) -> T:
        return self.gather(value if self.index == 0 else None)[0]  # type: ignore[return-value]

    def any(self, flag: bool) -> bool:
        return bool(self.channel.maximum(np.array([flag], np.int64))[0]) if self.channel else flag

    def require_equal(self, value: object, message: str) -> None:
        if self.channel and not self.channel.all_equal(value):
            raise MismatchError(message)

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """A block of local work. All ranks leave it together, and all raise if one does."""
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            self.any(True)
            self.gather(_describe(error))
            raise
        if self.any(False):
            assert self.channel is not None
            reports = zip(self.channel.ranks, self.gather(None), strict=True)
            raise _rebuild({rank: report for rank, report in reports if report is not None})


class BackgroundRanks(Ranks):
    """The same ranks on a group of their own, which one thread may use while training goes on."""

    def __init__(self, channel: Group) -> None:
        super().__init__(channel)
        self._ranks = channel.ranks
        self._process_group = channel.job.process_group(
            channel.ranks, "checkpoint", dist.Backend.GLOO
        )

    def gather(self, value: T) -> list[T]:
        """For JSON values."""
        data = bytearray(json.dumps(value).encode())
        sizes = self._all_gather(torch.tensor([len(data)], device="cpu"))
        padded = data.ljust(int(max(sizes)))
        parts = self._all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def _all_gather(self, mine: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(mine) for _ in self._ranks]
        try:  # on the group itself, which outlives `destroy_process_group`
            self._process_group.allgather([parts], [mine]).wait()
        except RuntimeError as error:
            raise PeerError(
                f"One of {name_ranks(self._ranks)} was lost during a background save. The folder "
                "holds the earlier checkpoint, if it had one, or else the complete new one."
            ) from error
        return parts


def _describe(error: Exception) -> list[Any]:
    if isinstance(error, OSError) and error.errno is not None:
        where = f": {error.filename!r}" if error.filename else ""
        return ["OSError", error.errno, f"{error.strerror}{where}"]
    kind = type(error).__name__
    if kind in _KINDS:
        return [kind, None, str(error)]
    return ["RuntimeError", None, f"{kind}: {error}"]


def _rebuild(reports: dict[int, Any]) -> Exception:
    kind, errno, message = first = next(iter(reports.values()))
    ranks = name_ranks(rank for rank, report in reports.items() if report == first)
    message = f"{message} (on {ranks})"
    return _KINDS[kind](message) if errno is None else OSError(errno, message)


_KINDS: dict[str, type[Exception]] = {
    "CheckpointError": CheckpointError,
    **{n: getattr(builtins, n) for n in ("OSError", "RuntimeError", "TypeError", "ValueError")},
}
