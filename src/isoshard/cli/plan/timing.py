"""A step's time and traffic.

Matrix products run at the stated rate, and nothing else takes time to compute. Gathers and
reductions overlap the blocks' compute. The root unit's don't, nor do the other axes' transfers.
"""

from collections import defaultdict
from collections.abc import Iterable

from isoshard.cli.plan.buckets import FP32, BucketSizes, Holdings
from isoshard.cli.plan.job import Cluster, JobSpec
from isoshard.cli.plan.links import Axes, Cost
from isoshard.cli.plan.meter import Usage
from isoshard.cli.plan.pipeline import StagePlan
from isoshard.layout.spec import Layout
from isoshard.layout.timetable import Action
from isoshard.sharding.core.settings import STAGES


def step_cost(
    job: JobSpec, cluster: Cluster, layout: Layout, pipeline: StagePlan, holdings: list[Holdings]
) -> Cost:
    """The time is the whole job's, and the traffic that of the rank that sends the most."""
    axes, rounds = Axes(cluster, layout), job.rounds(layout)
    stages = [
        _StageCost(job, cluster, layout, axes, pipeline, index, holdings[rank])
        for index, rank in enumerate(pipeline.holders)
    ]
    sampled = pipeline.sampled(rounds)
    ranks: dict[int, Cost] = defaultdict(Cost)  # whose `seconds` is when each is free
    ready: dict[Action | None, float] = defaultdict(float)
    for action in pipeline.actions(sampled):
        rank, first, last = pipeline.holders[action.stage], not action.round, action.round + 1
        cost = stages[action.stage].cost(action.backward, first=first, last=last == sampled)
        ranks[rank] = (ranks[rank] | Cost(ready[action])) + cost
        ready[action.following(len(stages), training=True)] = ranks[rank].seconds

    steady: dict[int, Cost] = defaultdict(Cost)
    for rank, stage in zip(pipeline.holders, stages, strict=True):
        steady[rank] += stage.cost(False) + stage.cost(True)
    more = rounds - sampled
    return Cost(
        max(c.seconds for c in ranks.values()) + more * max(c.seconds for c in steady.values()),
        max(ranks[rank].sent + more * steady[rank].sent for rank in ranks),
        max(ranks[rank].network + more * steady[rank].network for rank in ranks),
    )


class _StageCost:
    """What the passes of one pipeline stage cost."""

    def __init__(
        self,
        job: JobSpec,
        cluster: Cluster,
        layout: Layout,
        axes: Axes,
        pipeline: StagePlan,
        index: int,
        held: Holdings,
    ) -> None:
        self._job, self._cluster, self._axes, self._stage = job, cluster, axes, STAGES[layout.stage]
        spans = pipeline.stages[index]
        names = {span.block for span in spans}
        blocks = [bucket for bucket in held.blocks if names.intersection(bucket.blocks)]
        is_tail = pipeline.is_ring and index == len(pipeline.stages) - 1
        root = [held.root, *held.ends] if "" in names and not is_tail else []
        self._gathers = self._gather(blocks), self._gather(root)
        self._reductions = self._reduce(blocks), self._reduce(root)
        self._forward = self._compute(span.forward for span in spans)
        self._backward = self._compute(span.backward for span in spans)
        if index < len(pipeline.stages) - 1:
            self._forward += axes.pipeline.neighbour(pipeline.sent)
        if index > 0:
            self._backward += axes.pipeline.neighbour(pipeline.handed)

    def cost(self, backward: bool, *, first: bool = False, last: bool = False) -> Cost:
        """Of one round's pass."""
        (gather, gather_root), stage = self._gathers, self._stage
        if not backward:
            gathers = stage.frees_weights or first
            return (self._forward | gather) + gather_root if gathers else self._forward
        transfers = gather if stage.frees_weights else Cost()
        if self._job.exact or stage.frees_gradients or last:
            return (self._backward | transfers + self._reductions[0]) + self._reductions[1]
        return self._backward | transfers

    def _compute(self, usages: Iterable[Usage]) -> Cost:
        axes, total = self._axes, Usage()
        for usage in usages:
            total.flops += usage.flops
            total.sent.update(usage.sent)
            total.transfers.update(usage.transfers)
        sent, transfers = total.sent, total.transfers
        elsewhere = 1 - 1 / axes.shards.size  # the share of tokens whose experts are
        return (
            Cost(total.flops / self._cluster.flops)
            + axes.tensor.ring(sent["tensor"], transfers["tensor"])
            + axes.context.ring(sent["context"], transfers["context"])
            + axes.shards.all_to_all(sent["experts"] * elsewhere, transfers["experts"])
        )

    def _gather(self, buckets: list[BucketSizes]) -> Cost:
        shards, elements = self._axes.shards, sum(bucket.elements for bucket in buckets)
        return shards.ring(elements * (shards.size - 1) * self._job.itemsize, len(buckets))

    def _reduce(self, buckets: list[BucketSizes]) -> Cost:
        """See Note [Ordered reduction]. Replicas own a piece each, and gather the fp32 sums."""
        axes, count = self._axes, len(buckets)
        shards, replicas, everyone = axes.shards, axes.replicas, axes.everyone
        piece, size = sum(bucket.trained for bucket in buckets) / replicas.size, self._job.itemsize
        if self._job.exact:
            cost = everyone.all_to_all(piece * (everyone.size - 1) * size, count)
        else:
            cost = shards.ring(piece * replicas.size * (shards.size - 1) * size, count)
            cost += replicas.ring(piece * (replicas.size - 1) * size, count)
        return cost + replicas.ring(piece * (replicas.size - 1) * FP32, count)
