"""The arithmetic of memory and traffic, for `shard`'s default units and a private copy a rank."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from isoshard.layout.cuts import Cut, Shape, merge
from isoshard.parallel import expert
from isoshard.parallel.pipeline.stages import divide
from isoshard.sharding.core.settings import DEFAULT_BUCKET_BYTES, STAGES
from isoshard.sharding.module.units import repeated_blocks

_FP32 = 4
_STATE_COPIES = 4  # weights, gradients and two moments


@dataclass(frozen=True)
class Layout:
    stage: int
    replicas: int
    shards: int
    experts: bool = False  # tokens go to them

    def __str__(self) -> str:
        hybrid = self.replicas > 1 and self.shards > 1
        name = f"stage {self.stage}" + f", {self.replicas} replicas of {self.shards}" * hybrid
        return name + ", expert-parallel" * self.experts


@dataclass(frozen=True)
class Cost:
    """Bytes, for one rank."""

    state: int
    whole: int
    transit: int
    sent: int
    sent_across: int  # the part that goes to other replicas

    @property
    def memory(self) -> int:
        return self.state + self.whole + self.transit


@dataclass(frozen=True)
class Buckets:
    """The shapes of the parameters that travel together."""

    root: list[Shape]
    blocks: list[list[Shape]]
    experts: list[list[Shape]]  # of each layer whose tokens are dispatched

    @staticmethod
    def of(
        model: nn.Module, absent: Collection[Tensor] = (), *, experts: bool = False
    ) -> "Buckets":
        """`absent` has the parameters of other pipeline stages."""
        owners: dict[Tensor, nn.Module] = {}
        for block in repeated_blocks(model):
            for param in block.parameters():
                owners[param] = model if param in owners else block
        layers = list(filter(expert.follows_transformers, model.modules())) if experts else []
        owners |= {param: layer for layer in layers for param in layer.parameters()}
        units: dict[nn.Module, list[Shape]] = defaultdict(list)
        for param in model.parameters():
            if param not in absent:
                units[owners.get(param, model)].append(tuple(param.shape))
        dispatched = [units.pop(layer) for layer in layers if layer in units]
        root, blocks = units.pop(model, []), list(units.values())
        runs = merge([(None, _share(shapes, 1) * _FP32) for shapes in blocks], DEFAULT_BUCKET_BYTES)
        merged = [[shape for index in run for shape in blocks[index]] for run in runs]
        return Buckets(root, merged, dispatched)


def has_experts(model: nn.Module) -> bool:
    return any(map(expert.follows_transformers, model.modules()))


def absent_parameters(model: nn.Module, ranks: int) -> list[set[Tensor]]:
    """For each rank of a pipeline, the parameters that it leaves to the others."""
    if ranks == 1:
        return [set()]
    places = divide(model, ranks, "1f1b", None).params
    named = list(model.named_parameters())
    return [{param for name, param in named if places[name] != rank} for rank in range(ranks)]


def layouts(ranks: int, host_ranks: int, *, experts: bool = False) -> list[Layout]:
    """Every stage over all ranks, and stage 3 over 1, 2, 4, ... hosts."""
    if ranks == 1:
        return [Layout(0, 1, 1)]
    sizes = (host_ranks << doublings for doublings in range(ranks.bit_length()))
    hybrids = [
        Layout(3, ranks // size, size) for size in sizes if 1 < size < ranks and not ranks % size
    ]
    return [
        Layout(0, ranks, 1),
        Layout(1, 1, ranks),
        Layout(2, 1, ranks),
        *hybrids,
        Layout(3, 1, ranks),
        *(Layout(stage, 1, ranks, experts=True) for stage in (2, 3) if experts),
    ]


def cost(buckets: Buckets, layout: Layout, microbatches: int, itemsize: int) -> Cost:
    """What a step costs, when weights and gradients travel at `itemsize` bytes an element."""
    stage, replicas, shards = STAGES[layout.stage], layout.replicas, layout.shards
    root = _share(buckets.root, shards)
    blocks = [_share(shapes, shards) for shapes in buckets.blocks]
    share, largest = root + sum(blocks), max(blocks, default=0)

    # The root stays gathered from forward to backward.
    gathered = microbatches * (2 * share - root) if stage.frees_weights else share
    reduced = share * (microbatches if stage.frees_gradients else 1)
    within = (shards - 1) * (gathered + reduced) * itemsize
    # Replicas reduce a piece each, and gather the fp32 sums.
    across = (replicas - 1) * reduced * (itemsize + _FP32) // replicas

    copies_weights = shards > 1 or itemsize != _FP32
    keeps_weights = copies_weights and not stage.frees_weights
    keeps_gradients = microbatches > 1 and not stage.frees_gradients
    whole = share * shards * (keeps_weights * itemsize + keeps_gradients * _FP32)

    # Weights: one bucket in use and one arriving. Gradients: one being made, one leaving and one
    # arriving. The root has a part at each end of the model, so it is there throughout.
    transit = (shards > 1) * (root + 2 * largest) + 2 * root + 3 * largest
    state = _STATE_COPIES * _FP32 * share

    # Experts stay where they are. One layer's are cast and differentiated at a time.
    owned = [_share(shapes, shards) for shapes in buckets.experts]
    state += _STATE_COPIES * _FP32 * sum(owned)
    transit = transit * shards + 2 * max(owned, default=0)
    return Cost(state, whole, transit * itemsize, within + across, across)


def _share(shapes: Sequence[Shape], shards: int) -> int:
    """The elements that each rank holds, padding included."""
    return sum(Cut(shape, (), shards).part for shape in shapes)
