"""Whether the ranks divide a data set between them.

One process is given the ranks' samples, so it agrees with them whichever they take, and a few steps
seldom meet a sample twice. So when a run ends, its DataLoader's pass is followed on to the end.
"""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from isoshard.parity.division import REMEDY
from isoshard.parity.findings import Finding

# How far a pass is followed. Samples must be loaded, and their indices need not.
INDICES, SAMPLES, _SECONDS = 1 << 20, 4096, 5
_PROBES = 8  # samples that tell one data set from another


@dataclass
class Visits:
    """What a pass takes, in order."""

    seen: list[Any] = field(default_factory=list)
    complete: bool = False

    def follow(self, items: Iterator[Any], limit: int) -> None:
        """In a thread, since a stream may be slow, wait for the training, or have been closed."""
        found = Visits()
        (thread := threading.Thread(target=found._add, args=(items, limit), daemon=True)).start()
        thread.join(_SECONDS)
        self.complete, self.seen = found.complete, found.seen.copy()

    def drop_cycle(self) -> None:
        """A stream that ends in a cycle that `reseeded` caused says nothing of the script there."""
        seen = self.seen
        periods = (n for n in range(1, len(seen) - 1) if seen[-n - 2 : -n] == seen[-2:])
        if period := next(periods, 0):
            start = len(seen) - period
            while start and seen[start - 1] == seen[start - 1 + period]:
                start -= 1
            if start:
                self.complete, self.seen = False, seen[:start]

    def _add(self, items: Iterator[Any], limit: int) -> None:
        end = time.monotonic() + _SECONDS
        with contextlib.suppress(Exception):
            for item in items:
                hash(item)  # A sampler's keys may be of any type.
                self.seen.append(item)
                if len(self.seen) > limit or time.monotonic() > end:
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
    identity: tuple[int, ...] | None = None  # a few samples, if loading them again gives the same

    def read_indexed(self, order: Iterable[Any], load: Callable[[Any], int], limit: int) -> None:
        order, again = itertools.tee(i.item() if torch.is_tensor(i) else i for i in order)
        spread = [(self.length or 0) * i // _PROBES for i in range(_PROBES)]
        (probes := Visits()).follow(reseeded(map(load, spread * 2)), 2 * _PROBES)
        if probes.complete and probes.seen[:_PROBES] == probes.seen[_PROBES:]:
            self.identity = tuple(probes.seen)
        self.indices.follow(order, INDICES)
        self.samples.follow(reseeded(map(load, again)), limit)


def reseeded(items: Iterable[Any]) -> Iterator[Any]:
    """Draw each item from one seed. Ranks then augment alike, and made-up data repeats at once."""
    iterator = iter(items)
    with contextlib.suppress(StopIteration):
        while True:
            for seed in random.seed, np.random.seed, torch.default_generator.manual_seed:
                seed(0)
            yield next(iterator)


def misdivided(passes: Iterable[tuple[Epoch, list[Epoch]]]) -> Finding | None:
    """Compare each pass of one process with the ranks'."""
    for own, epochs in passes:
        shares = list({epoch.share: epoch for epoch in epochs}.values())
        if shares and (finding := _repeated(shares, own) or _miscounted(shares, own)):
            return finding
        if finding := _reordered(shares, own):
            return finding
    return None


def _one_data_set(epochs: list[Epoch]) -> bool:
    """Whether an index means the same sample to all, as far as can be seen."""
    identities = {epoch.identity for epoch in epochs} - {None}
    lengths = {epoch.length for epoch in epochs}
    return bool(epochs[0].indices.seen) and len(lengths) == 1 and len(identities) < 2


def _repeated(shares: list[Epoch], own: Epoch) -> Finding | None:
    indexed = _one_data_set([own, *shares])
    ours, *theirs = (each.indices if indexed else each.samples for each in (own, *shares))
    ranks, known = len(shares), set(ours.seen)
    union = set().union(*(each.seen for each in theirs))
    complete = all(each.complete for each in (ours, *theirs))
    # Draws with replacement would also find samples that one process missed.
    skips = complete and union <= known and len(known - union) >= _slack(shares)
    # Shorter and shorter starts are tried too, since a stream of many epochs repeats everything.
    length = max(len(each.seen) for each in theirs)
    while length:
        counts = [Counter(each.seen[:length]) for each in theirs]
        shared = sum(map(len, counts)) - len(set().union(*counts))
        # Duplicate rows and draws with replacement show within one process's pass, or a rank's.
        alone = Counter(ours.seen if ours.complete else ours.seen[: length * ranks])
        duplicates = max(
            sum(min(count, ranks) - 1 for count in alone.values()),
            (ranks - 1) * sum(count > 1 for each in counts for count in each.values()),
        )
        allowed = _slack(shares)
        if not complete or (duplicates and not skips):
            allowed += 2 * duplicates + 10 * ranks * (ranks - 1)  # Draws also meet by chance.
        elif len(known) - len(union) >= ranks and not duplicates:
            allowed = 1  # A sampler pads only if it skips nothing.
        else:
            allowed = min(allowed, len(union))
        if shared >= allowed:
            message = (
                f"The ranks train on the same data: of {sum(each.total() for each in counts):,} "
                f"samples in one pass over their DataLoaders, {shared:,} are another rank's too. "
                "Each shuffles or augments the data set for itself, or their shares overlap. "
                f"{REMEDY} Shuffle with the same seed on all ranks."
            )
            if indexed and not own.identity and len(theirs[0].seen) >= len(ours.seen):
                doubt = "Samples differ at each load, so each rank may have a shard of its own."
                return Finding("data", f"{doubt} If not: {message}")
            return Finding("same-data", message)
        length = 0 if complete or not shared else length * 7 // 8
    return None


def _miscounted(shares: list[Epoch], own: Epoch) -> Finding | None:
    indexed = bool(own.indices.seen)
    ours, *theirs = (each.indices if indexed else each.samples for each in (own, *shares))
    if not all(each.complete for each in (ours, *theirs)):
        return None
    taken, wanted = sum(len(each.seen) for each in theirs), len(ours.seen)
    start = f"In one pass over their DataLoaders the ranks take {taken:,} samples"
    start += f", and one process {wanted:,}"
    if wanted - taken >= min(_slack(shares), wanted / 2) > 0:
        message = f"{start}: no rank takes the rest. Divide by the number of data-parallel ranks."
        return Finding("skipped-data", message)
    if not taken - wanted >= min(_slack(shares), wanted) > 0:
        return None
    if indexed and not _one_data_set([own, *shares]):  # Each rank brings a data set of its own.
        return None
    rows = Counter(ours.seen)
    if (indexed and wanted == own.length) or all(Counter(each.seen) == rows for each in theirs):
        return Finding(
            "same-data", f"{start}: they repeat its epoch, and don't divide it. {REMEDY}"
        )
    return Finding("data", f"{start}: each may be taking a whole epoch for itself. {REMEDY}")


def _reordered(shares: list[Epoch], own: Epoch) -> Finding | None:
    """Dividing the indices divides the data only if an index means one sample on all ranks."""
    if len({each.identity for each in shares} - {None}) < 2:
        return None
    if any(each.length != own.length for each in shares):
        return None
    if all(each.samples.complete for each in shares):  # Then no overlap has been missed.
        return None
    message = (
        "The ranks' data sets have one length but different samples at an index, and are too large "
        "to compare. If each rank shuffles or splits the data for itself, their shares overlap. "
        "Unless each loads a shard of its own, build the data set from the same seed on all ranks."
    )
    return Finding("data", message)


def _slack(shares: list[Epoch]) -> int:
    """More than samplers pad or drop to give all ranks whole batches."""
    return sum(epoch.batch_size + 1 for epoch in shares)
