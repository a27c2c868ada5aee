"""A rank's peak of live tensors: its passes are replayed, with `shard`'s buffers beside them."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from isoshard.cli.plan.buckets import FP32, BucketSizes, Holdings
from isoshard.cli.plan.job import JobSpec
from isoshard.cli.plan.pipeline import StagePlan
from isoshard.cli.plan.spans import Span
from isoshard.layout.spec import Layout
from isoshard.layout.timetable import Action
from isoshard.sharding.core.settings import STAGES


class Footprint(NamedTuple):
    """Bytes. The parts peak at different moments, so they don't add up to `peak`."""

    peak: int
    state: int  # shards, their gradients and the optimizer's moments
    activations: int  # what forward passes have saved for backward


def memory_of(
    job: JobSpec, layout: Layout, pipeline: StagePlan, rank: int, held: Holdings
) -> Footprint:
    replay = _Replay(job, layout, pipeline, held)
    for action in pipeline.actions(replay.rounds):
        if pipeline.holders[action.stage] == rank:
            (replay.backward if action.backward else replay.forward)(action)
    return Footprint(max(replay.peak, held.state), held.state, replay.activations)


class _Ledger:
    """Live bytes by their owner, with a running total."""

    def __init__(self) -> None:
        self.total, self._sizes = 0, dict[Hashable, int]()

    def __getitem__(self, owner: Hashable) -> int:
        return self._sizes.get(owner, 0)

    def __setitem__(self, owner: Hashable, nbytes: int) -> None:
        self.total += nbytes - self[owner]
        self._sizes[owner] = nbytes

    def pop(self, owner: Hashable) -> int:
        nbytes, self[owner] = self[owner], 0
        return nbytes


class _Replay:
    """One step after the first, in which the optimizer has its moments."""

    def __init__(self, job: JobSpec, layout: Layout, pipeline: StagePlan, held: Holdings) -> None:
        self._job, self._pipeline, self._held = job, pipeline, held
        stage = STAGES[layout.stage]
        self._frees_gradients, self._frees_weights = stage.frees_gradients, stage.frees_weights
        self._bucket_of = {block: bucket for bucket in held.blocks for block in bucket.blocks}
        self.rounds = pipeline.sampled(job.rounds(layout))
        self.peak = self.activations = 0
        # Live bytes, by what they are:
        kept = [held.root] if stage.frees_weights else held.buckets
        self._resting = held.state - FP32 * held.trained + sum(bucket.weights for bucket in kept)
        self._resting += pipeline.sent + pipeline.handed  # a message in each direction
        # See Note [Cast once]. Each pass of a pipeline is a round of its block.
        self._casts_once = job.itemsize != FP32 and (self.rounds > 1 or layout.pipeline > 1)
        self._unshards_to_casts = self._casts_once and stage.frees_weights and layout.shards == 1
        if self._casts_once:
            self._resting += sum(n for _, n in held.experts.values()) * job.itemsize
        if self._casts_once and stage.frees_weights:
            self._resting += sum(bucket.casts for bucket in held.buckets)
            self._resting -= held.root.casts * self._unshards_to_casts
        self._totals = _Ledger()  # sharded gradients
        self._graphs = _Ledger()  # by stage and round
        self._weights = 0  # unsharded
        self._pending = _Ledger()  # unsharded gradients that wait for more rounds
        for bucket in held.buckets:
            self._totals[bucket] = bucket.kept_totals
        self._reducing = 0  # the reduction in flight

    def forward(self, action: Action) -> None:
        spans, key = self._pipeline.stages[action.stage], (action.stage, action.round)
        if action.stage:  # it keeps what it was sent
            self._graphs[key] += self._pipeline.handed
        for span, bucket, following in self._walk(spans):
            if self._frees_weights:
                self._unshard(bucket, following, *self._held.ends)
            else:  # the first round's gathers replace the last step's weights
                self._unshard(None if action.round else following)
            self._note(span.forward.peak + self._experts(span)[0])
            self._graphs[key] += span.forward.kept
            self.activations = max(self.activations, self._graphs.total)

    def backward(self, action: Action) -> None:
        spans, key = self._pipeline.stages[action.stage], (action.stage, action.round)
        held, last = self._held, action.round == self.rounds - 1
        for span, bucket, following in self._walk(spans[::-1]):
            has_loss = span is self._pipeline.stages[-1][-1]
            ends = [b for b in held.ends if b in held.heads or not b.trained] if has_loss else []
            self._unshard(*((bucket, following, *ends) if self._frees_weights else [None]))
            weights, gradients = self._experts(span)
            self._totals[span.block] = gradients * FP32 // self._job.itemsize
            # The trace frees each block's gradients, which wait here for the bucket's other blocks.
            waiting = 0
            if bucket is not None:
                later = len(bucket.blocks) - 1 - bucket.blocks.index(span.block)
                waiting = bucket.gradients * later // len(bucket.blocks)
            self._note(span.backward.peak + waiting + weights + gradients)
            self._graphs[key] += span.backward.kept
            if has_loss:
                for head in held.heads:
                    self._graphs[key] -= head.gradients
                    self._reduce(head, last=last)
            if bucket is not None and span.block == bucket.blocks[0]:
                self._reduce(bucket, last=last)
        self._unshard(None)
        left = self._graphs.pop(key)
        if self._pipeline.is_ring and action.stage == len(self._pipeline.stages) - 1:
            self._graphs[0, action.round] += max(left, 0)  # the head's gradient
        elif any(not span.block for span in spans):
            for bucket in *held.embeddings, held.root:
                self._reduce(bucket, last=last)
        self._reducing = 0

    def _walk(self, spans: list[Span]) -> list[tuple[Span, BucketSizes | None, BucketSizes | None]]:
        """Each span with its bucket, and the one that is prefetched meanwhile."""
        buckets = [self._bucket_of.get(span.block) for span in spans]
        following: list[BucketSizes | None] = [None]
        for after, bucket in itertools.pairwise(reversed(buckets)):
            following.append(following[-1] if after in (bucket, None) else after)
        return list(zip(spans, buckets, reversed(following), strict=True))

    def _unshard(self, arrived: BucketSizes | None, *others: BucketSizes | None) -> None:
        """Have just these buckets' weights, beside those that always stay."""
        buckets = [bucket for bucket in (arrived, *others) if bucket]
        self._weights = sum(bucket.weights for bucket in buckets)
        if self._unshards_to_casts:
            self._weights -= sum(bucket.casts for bucket in buckets)
        self._note(arrived.unpacking if arrived else 0)

    def _reduce(self, bucket: BucketSizes, *, last: bool) -> None:
        """Starting a reduction ends the one before."""
        waits = not (self._job.exact or self._frees_gradients or last)
        if self._pending[bucket]:  # they add up in fp32
            self._pending[bucket] = bucket.gradients * FP32 // self._job.itemsize
            self._note(bucket.gradients)
        elif waits:
            self._pending[bucket] = bucket.gradients
        if not waits:
            self._totals[bucket] = FP32 * bucket.trained
            self._reducing = bucket.transit + max(self._pending.pop(bucket), bucket.gradients)
            self._note(0)

    def _experts(self, span: Span) -> tuple[int, int]:
        """The cast weights and the gradients of the rank's own experts, while they run."""
        (elements, trained), size = self._held.experts.get(span.block, (0, 0)), self._job.itemsize
        cast = elements - trained if self._casts_once else elements
        return cast * size * (size != FP32), trained * size

    def _note(self, more: int) -> None:
        live = self._totals.total + self._graphs.total + self._weights + self._pending.total
        self.peak = max(self.peak, self._resting + self._reducing + live + more)
