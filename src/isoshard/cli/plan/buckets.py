"""The bytes that `shard` keeps and moves for its default units, on the `collective` transport."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from isoshard.cli.plan.job import JobSpec
from isoshard.cli.plan.trace import WeightInfo
from isoshard.layout import cuts
from isoshard.layout.spec import Layout
from isoshard.sharding.core.settings import DEFAULT_BUCKET_BYTES

FP32 = 4


@dataclass(frozen=True, eq=False)
class BucketSizes:
    """Elements are of this rank's rows, with padding. The other sizes are bytes."""

    blocks: tuple[str, ...]
    elements: int
    trained: int  # of those elements
    weights: int  # unsharded, unless they are the shards' own memory
    casts: int  # what Note [Cast once] keeps at stage 3
    unpacking: int  # the copy of small weights, which travel packed
    gradients: int  # unsharded
    kept_totals: int  # of the sharded gradients, those that `zero_grad` doesn't free
    transit: int  # what a reduction needs beside the gradients


@dataclass(frozen=True)
class Holdings:
    """The parameters of one rank of a pipeline."""

    root: BucketSizes  # stays gathered from forward to backward
    # The root's huge weights have buckets of their own, which don't.
    embeddings: list[BucketSizes]  # frozen heads too
    heads: list[BucketSizes]
    blocks: list[BucketSizes]
    experts: dict[str, tuple[int, int]]  # for a block, its own experts' elements: all, and trained

    @staticmethod
    def of(weights: Iterable[WeightInfo], job: JobSpec, layout: Layout) -> "Holdings":
        units: dict[str, list[WeightInfo]] = defaultdict(list)
        owned: dict[str, list[WeightInfo]] = defaultdict(list)
        for weight in weights:
            (owned if weight.dispatched else units)[weight.block].append(weight)
        outside, names = units.pop("", []), list(units)
        huge = [w for w in outside if FP32 * _part(w.shape, 1) > cuts.HUGE_BYTES and not w.is_tied]
        root = _bucket([weight for weight in outside if weight not in huge], job, layout)
        embeddings = [_bucket([weight], job, layout) for weight in huge if not weight.is_head]
        heads = [_bucket([weight], job, layout) for weight in huge if weight.is_head]
        sizes = [(None, FP32 * sum(_parts(units[name], 1))) for name in names]
        blocks = [
            _bucket([weight for index in run for weight in units[names[index]]], job, layout)
            for run in cuts.merge(sizes, DEFAULT_BUCKET_BYTES)
        ]
        experts = {
            name: (sum(_parts(own, layout.shards)), sum(_parts(_trained(own), layout.shards)))
            for name, own in owned.items()
        }
        return Holdings(root, embeddings, heads, blocks, experts)

    @property
    def ends(self) -> list[BucketSizes]:
        return [*self.embeddings, *self.heads]

    @property
    def buckets(self) -> list[BucketSizes]:
        return [self.root, *self.ends, *self.blocks]

    @property
    def trained(self) -> int:
        return sum(b.trained for b in self.buckets) + sum(n for _, n in self.experts.values())

    @property
    def state(self) -> int:
        """The shards in fp32, and for the trained ones a gradient and AdamW's two moments."""
        held = sum(b.elements for b in self.buckets) + sum(n for n, _ in self.experts.values())
        return FP32 * (held + 3 * self.trained)


def _bucket(weights: list[WeightInfo], job: JobSpec, layout: Layout) -> BucketSizes:
    shards, size, trained = layout.shards, job.itemsize, _trained(weights)
    parts, gradients = _parts(weights, shards), _parts(trained, shards)
    packed = _packed(gradients, size / layout.replicas)
    return BucketSizes(
        blocks=tuple(dict.fromkeys(weight.block for weight in weights)),
        elements=sum(parts),
        trained=sum(gradients),
        weights=sum(parts) * shards * size * (shards > 1 or size != FP32),
        casts=_casts(weights, job, shards),
        unpacking=sum(_packed(parts, size)) * shards * size * (shards > 1),
        gradients=sum(_parts(trained, 1)) * size,
        kept_totals=sum(packed) * FP32,
        transit=_transit(trained, job, layout),
    )


def _casts(weights: list[WeightInfo], job: JobSpec, shards: int) -> int:
    if job.itemsize == FP32:
        return 0
    packed = _packed(_parts(weights, shards), job.itemsize) if shards > 1 else []
    return sum(n for n in _parts(_trained(weights), shards) if n not in packed) * job.itemsize


def _transit(trained: list[WeightInfo], job: JobSpec, layout: Layout) -> int:
    """See `Gradients.reduce` and `Scatter`."""
    shards, replicas, size = layout.shards, layout.replicas, job.itemsize
    is_hybrid = shards > 1 and replicas > 1
    peers = shards if is_hybrid and not job.exact else shards * replicas
    # An all-to-all receives as much as it sends, and a reduce-scatter only its sum.
    received = 0 if peers == 1 else 1 if job.exact else 1 / peers
    parts = _parts(trained, shards)
    packed, total, piece = set(_packed(parts, size / replicas)), 0.0, 0.0
    for part, whole in zip(parts, _parts(trained, 1), strict=True):
        nbytes = part * shards * size
        is_copied = part in packed or part * shards != whole or part % replicas > 0
        if job.exact and peers > 1 and len(parts) > 1 and cuts.is_flat(part * size, shards):
            is_copied = True  # see Note [Flat gradients]
        if nbytes > cuts.HUGE_BYTES and job.exact and part not in packed:
            total += nbytes * is_copied
            piece = cuts.PIECE_BYTES * (1 + received) if peers > 1 else 0
        else:  # under `exact` a hybrid's rows are copied into the order of the ranks
            total += nbytes * (is_copied + (is_hybrid and job.exact) + received)
    if is_hybrid and not job.exact:  # the replica's sums
        total += FP32 * sum(parts)
    return int(total + piece)


def _packed(parts: Sequence[int], itemsize: float) -> list[int]:
    """Those that share a transfer."""
    small = [part for part in parts if part * itemsize < cuts.ALONE_BYTES]
    return small if len(small) > 1 else []


def _trained(weights: list[WeightInfo]) -> list[WeightInfo]:
    return [weight for weight in weights if weight.trained]


def _parts(weights: list[WeightInfo], shards: int) -> list[int]:
    return [_part(weight.shape, shards) for weight in weights]


@functools.cache
def _part(shape: cuts.Shape, shards: int) -> int:
    return cuts.Cut(shape, (), shards).part
