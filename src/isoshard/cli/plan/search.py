"""Trying every layout of a job."""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from isoshard.cli.display import status
from isoshard.cli.errors import InputError, problem_of
from isoshard.cli.plan import experts, pipeline
from isoshard.cli.plan.buckets import Holdings
from isoshard.cli.plan.job import Cluster, JobSpec
from isoshard.cli.plan.links import Cost
from isoshard.cli.plan.memory import Footprint, memory_of
from isoshard.cli.plan.timing import step_cost
from isoshard.cli.plan.trace import ModelTrace, trace_variant, trace_whole
from isoshard.cli.plan.workload import Workload
from isoshard.layout.spec import Layout

# Longer pipelines take long to simulate. They are planned if asked for.
_MOST_PIPELINE_RANKS = 16
# Context ranks span hosts only while each keeps this many tokens of a sequence.
_CONTEXT_TOKENS = 4096
_BOTH = False, True


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    memory: Footprint  # of the rank that needs the most
    step: Cost


class Planner:
    """Keeps the traces, which many layouts share. It starts and ends fake process groups."""

    def __init__(self, job: JobSpec, cluster: Cluster) -> None:
        self.job, self.cluster, self.workload = job, cluster, Workload(job)
        self.refusals: dict[str, str] = {}  # for each axis, the first reason to leave a size out
        try:
            with status("Tracing the whole model"):
                self.whole = trace_whole(self.workload, functools.cache(_announce_loop))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Can't run {job.model} on fake tensors: {_gist(error)}") from error
        self._trace = functools.cache(self._try_trace)
        self._divide = functools.cache(self._try_divide)

    def search(self, pinned: Mapping[str, int]) -> list[Estimate]:
        """The layouts that can run and have the `pinned` fields, fastest first."""
        found = filter(None, map(self.estimate, self._layouts(pinned)))
        # Times that differ by less than a thousandth count as equal.
        return sorted(found, key=lambda e: (round(math.log(e.step.seconds + 1e-12), 3), e.memory))

    def estimate(self, layout: Layout, *, exact: bool | None = None) -> Estimate | None:
        """None if the layout can't run."""
        job = self.job if exact is None else replace(self.job, exact=exact)
        # Sharding and pipelines don't change what a rank computes, so they share a trace.
        variant = replace(layout, pipeline=1, replicate=1, shard=1, stage=3, interleave=False)
        traced = self._trace(variant)
        if not traced or not (divided := self._divide(traced, layout.pipeline, layout.interleave)):
            return None
        holdings = [Holdings.of(weights, job, layout) for weights in divided.weights]
        memory = max(memory_of(job, layout, divided, *each) for each in enumerate(holdings))
        step = step_cost(job, self.cluster, layout, divided, holdings)
        return Estimate(layout, memory._replace(peak=memory.peak + traced.fixed), step)

    def _layouts(self, pinned: Mapping[str, int]) -> Iterator[Layout]:
        counts = experts.count(self.whole.model)
        switches: list[dict[str, Any]] = [
            {"stage": stage, "interleave": interleave, "expert_parallel": dispatches}
            for stage, interleave, dispatches in itertools.product((3, 2, 1, 0), _BOTH, _BOTH)
        ]
        for mesh, options in itertools.product(self._meshes(pinned), switches):
            layout = replace(mesh, **options)
            is_asked = all(getattr(layout, name) == value for name, value in pinned.items())
            if is_asked and _is_distinct(layout, pinned) and _divides_experts(layout, counts):
                yield layout

    def _meshes(self, pinned: Mapping[str, int]) -> Iterator[Layout]:
        ranks, host = self.cluster.ranks, self.cluster.host_ranks

        def sizes(axis: str, left: int, most: int) -> list[int]:
            tried = [pinned[axis]] if axis in pinned else range(1, min(left, most) + 1)
            return [size for size in tried if left % size == 0]

        for tensor in sizes("tensor", ranks, host):
            most = max(host // tensor, self.job.length // _CONTEXT_TOKENS, 1)
            for context in sizes("context", ranks // tensor, most):
                for stages in sizes("pipeline", ranks // tensor // context, _MOST_PIPELINE_RANKS):
                    axes: Any = {"pipeline": stages, "context": context, "tensor": tensor}
                    try:
                        mesh = Layout(**axes, context_slices=self.job.context_slices).on(ranks)
                    except ValueError:  # no model could have it
                        continue
                    data, inner = mesh.shard, tensor * context
                    for replicas in _replicas(data, inner, host, pinned.get("replicate")):
                        yield replace(mesh, replicate=replicas, shard=data // replicas)

    def _try_trace(self, variant: Layout) -> ModelTrace | None:
        if variant == Layout():
            return self.whole
        try:
            with status(f"Tracing {variant}"):
                return trace_variant(self.workload, self.whole, variant)
        except Exception as error:  # A model may fail in any way once it is cut.
            if (reason := _gist(error)) not in self.refusals.values():
                axis = "context" if variant.cuts_tokens else next(iter(variant.axes), "experts")
                self.refusals.setdefault(axis, reason)
            return None

    def _try_divide(
        self, traced: ModelTrace, ranks: int, interleave: bool
    ) -> pipeline.StagePlan | None:
        try:
            return pipeline.divide(traced, ranks, interleave=interleave)
        except ValueError as error:
            self.refusals.setdefault("pipeline", _gist(error))
            return None


def _announce_loop() -> None:
    print(
        "This model loops in Python, probably over its tokens, so each trace may take minutes. "
        "A shorter --length is quicker, and --tensor 1 --context 1 needs fewer traces.",
        file=sys.stderr,
    )


def _replicas(data: int, inner: int, host: int, pinned: int | None) -> list[int]:
    """Of `data` ranks, each with `inner` peers. A replica is all of them, or 1, 2, 4, ... hosts."""
    if pinned is not None:
        return [] if data % pinned else [pinned]
    spans = (host << doublings for doublings in range(data.bit_length() + inner.bit_length()))
    shards = [span // inner for span in spans if span % inner == 0]
    return [1, *(data // size for size in shards if 1 < size < data and data % size == 0)]


def _is_distinct(layout: Layout, pinned: Mapping[str, int]) -> bool:
    """Stage 0 has no use for replicas, and the other stages none for a single shard."""
    if layout.interleave and layout.pipeline == 1:
        return False
    if "stage" in pinned or "replicate" in pinned:
        return True
    return layout.shards > 1 if layout.stage else layout.replicate == 1


def _divides_experts(layout: Layout, counts: set[int]) -> bool:
    """A trace stands for ranks that have equal numbers of experts, and no replicas."""
    is_even = (
        bool(counts) and layout.shards > 1 and all(count % layout.shards == 0 for count in counts)
    )
    return not layout.expert_parallel or (is_even and layout.replicas == 1)


def _gist(error: Exception) -> str:
    text = problem_of(error).strip().partition("\n")[0]
    return text if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"
