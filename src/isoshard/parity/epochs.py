"""Whether the ranks divide a data set between them.

One process is given the ranks' samples, so it agrees with them whichever they take, and a few steps
seldom meet a sample twice. So when a run ends, its DataLoader's pass is followed on to the end.
"""

import contextlib
import itertools
import pickle
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isoshard.parity.division import REMEDY
from isoshard.parity.findings import Finding

# How far a pass is followed. Samples must be loaded, and their indices need not.
INDICES, SAMPLES, _SECONDS = 1 << 20, 4096, 5


@dataclass
class Visits:
    """What a pass takes, until it repeats itself: as it will if it draws with replacement."""

    seen: dict[Any, int] = field(default_factory=dict)  # with their positions
    complete: bool = False

    def follow(self, items: Iterator[Any], limit: int) -> None:
        """In a thread, since a stream may be slow, wait for the training, or have been closed."""
        found = Visits()
        (thread := threading.Thread(target=found._add, args=(items, limit), daemon=True)).start()
        thread.join(_SECONDS)
        self.complete, self.seen = found.complete, found.seen.copy()

    def _add(self, items: Iterator[Any], limit: int) -> None:
        end = time.monotonic() + _SECONDS
        with contextlib.suppress(Exception):
            for position, item in enumerate(items):
                first = self.seen.setdefault(item, position)
                if 0 < first < position and self.seen.get(next(items)) == first + 1:
                    # A cycle that `reseeded` caused says nothing of the script.
                    self.seen = dict(itertools.islice(self.seen.items(), first))
                if first < position or position == limit or time.monotonic() > end:
                    return
            self.complete = True


@dataclass
class Epoch:
    """One rank's pass over one DataLoader. Samples are known by their hashes."""

    share: int  # its first batch, which tensor-parallel ranks have in common
    batch_size: int
    samples: Visits = field(default_factory=Visits)
    # The rest is for a data set that has indices.
    indices: Visits = field(default_factory=Visits)
    length: int | None = None
    first: Visits = field(default_factory=Visits)  # sample 0, loaded twice

    def read_indexed(self, order: Iterable[Any], load: Callable[[Any], int], length: Any) -> None:
        order, again = itertools.tee(i.item() if torch.is_tensor(i) else i for i in order)
        self.length = length
        self.first.follow(reseeded(map(load, (0, 0))), 2)
        self.indices.follow(order, INDICES)
        self.samples.follow(reseeded(map(load, again)), SAMPLES)


def reseeded(items: Iterable[Any]) -> Iterator[Any]:
    """Draw each item from one seed. Ranks then augment alike, and made-up data repeats at once."""
    iterator = iter(items)
    with contextlib.suppress(StopIteration):
        while True:
            for seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
                seed(0)
            yield next(iterator)


def misdivided(ranks: Path, alone: Path) -> Finding | None:
    """Compare the passes that two runs left in their folders."""
    for path in sorted(alone.glob("*.epoch.0")):
        # These files were written by this check's own runs, in its private folder.
        own = pickle.loads(path.read_bytes())
        epochs = (pickle.loads(each.read_bytes()) for each in ranks.glob(f"{path.stem}.*"))
        shares = list({epoch.share: epoch for epoch in epochs}.values())
        if shares and (finding := _repeated(shares, own) or _miscounted(shares, own)):
            return finding
        if finding := _reordered(shares, own):
            return finding
    return None


def _repeated(shares: list[Epoch], own: Epoch) -> Finding | None:
    kinds = [([epoch.samples for epoch in shares], own.samples)]
    if all(epoch.length == own.length for epoch in shares):  # Otherwise each has its own indices.
        kinds.insert(0, ([epoch.indices for epoch in shares], own.indices))
    for theirs, ours in kinds:
        taken = sum(len(each.seen) for each in theirs)
        distinct = len(set().union(*(each.seen for each in theirs)))
        allowed = _slack(shares)
        if not all(each.complete for each in (ours, *theirs)):
            allowed += 10 * len(shares) * (len(shares) - 1)  # Independent draws meet by chance.
        elif len(ours.seen) - distinct >= len(shares):
            allowed = 1  # A sampler pads only if it skips nothing.
        else:
            allowed = min(allowed, max(distinct, 1))
        if taken - distinct >= allowed:
            message = (
                f"The ranks train on the same data: of {taken:,} samples in one pass over their "
                f"DataLoaders, {taken - distinct:,} are another rank's too. Each shuffles or "
                f"augments the data set for itself, or their shares overlap. {REMEDY} Shuffle with "
                "the same seed on all ranks."
            )
            return Finding("same-data", message)
    return None


def _miscounted(shares: list[Epoch], own: Epoch) -> Finding | None:
    ours, *theirs = (each.indices if own.length else each.samples for each in (own, *shares))
    if not all(each.complete for each in (ours, *theirs)):
        return None
    taken, wanted = sum(len(each.seen) for each in theirs), len(ours.seen)
    start = f"In one pass over their DataLoaders the ranks take {taken:,} samples"
    start += f", and one process {wanted:,}"
    if wanted - taken >= min(_slack(shares), wanted / 2) > 0:
        message = f"{start}: no rank takes the rest. Divide by the number of data-parallel ranks."
        return Finding("skipped-data", message)
    grows = own.length and any((each.length or 0) > own.length for each in shares)
    if taken - wanted >= min(_slack(shares), wanted) > 0 and not grows:
        message = f"{start}: each may be augmenting the whole data set for itself. {REMEDY}"
        return Finding("data", message)
    return None


def _reordered(shares: list[Epoch], own: Epoch) -> Finding | None:
    """Dividing the indices divides the data only if an index means one sample on all ranks."""
    if any(each.length != own.length or len(each.first.seen) != 1 for each in shares):
        return None
    if len({min(each.first.seen) for each in shares}) < 2:
        return None
    if all(each.samples.complete for each in shares):  # Then no overlap has been missed.
        return None
    message = (
        "The ranks' data sets have one length but different samples at index 0, and are too large "
        "to compare. If each rank shuffles or splits the data for itself, their shares overlap. "
        "Build the data set from the same seed on all ranks."
    )
    return Finding("data", message)


def _slack(shares: list[Epoch]) -> int:
    """More than samplers pad or drop to give all ranks whole batches."""
    return sum(epoch.batch_size + 1 for epoch in shares)
