"""`log.jsonl`: a line for each step, which the host never waits for an accelerator to write."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isoshard.checkpoint.tensorfile import naming
from isoshard.run.comparing import what_differs
from isoshard.run.folder import cut_log
from isoshard.runtime import streams
from isoshard.runtime.digests import as_hex

DIGESTS = ("digest", "batch")


class StepLog:
    """The first rank's. On an accelerator a line is written a step late, once it has arrived."""

    def __init__(
        self, path: Path, step: int, device: torch.device, say: Callable[[str], None]
    ) -> None:
        self._path, self._say = path, say
        self._redone = _lines_after(path, step) if step else {}
        self._size = cut_log(path, step + 1)
        self._waiting: dict[str, Any] | None = None
        self._arrival = torch.Event(device) if streams.has_streams(device) else None

    def add(self, entry: dict[str, Any]) -> None:
        """Its tensors have been through `on_host`."""
        self.flush()
        self._waiting = entry
        if self._arrival is None:
            self.flush()
        else:
            self._arrival.record()

    def flush(self, *, wait: bool = True) -> None:
        if self._waiting is None:
            return
        if self._arrival is not None and not self._arrival.query():
            if not wait:
                return
            self._arrival.synchronize()
        entry, self._waiting = self._waiting, None
        entry |= {key: as_hex(sum(map(int, entry[key]))) for key in DIGESTS if key in entry}
        line = json.dumps(entry, default=_plain).encode() + b"\n"
        # Not appended: a rank that was given up for lost may wake, and write its line again.
        with naming(self._path), self._path.open("r+b") as log:
            log.seek(self._size)
            self._size += log.write(line)
        earlier = self._redone.pop(entry["step"], None)
        if earlier and (cause := what_differs(earlier, entry)):
            self._redone.clear()
            self._say(
                f"Warning: step {entry['step']} is not as it was before the restart: {cause}. If "
                "the run is exact, and its code and settings are the same, its `state` lacks "
                "something that a step depends on, or a device is faulty."
            )


def _lines_after(path: Path, step: int) -> dict[int, Any]:
    found = {}
    with suppress(FileNotFoundError, ValueError), path.open("rb") as log:
        for entry in map(json.loads, itertools.islice(log, step, None)):
            if "digest" in entry:
                found[entry["step"]] = entry
    return found


def on_host(tensor: Tensor) -> Tensor:
    """A copy, which is complete when the device has come this far."""
    return tensor.detach().to("cpu", non_blocking=True, copy=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"Can't log a {type(value).__name__}. Pass numbers, strings or tensors.")
