"""What is to be trained, on what hardware, and one way to lay it out. No torch."""

from dataclasses import dataclass

from isoshard.cli.shapes import SHAPES
from isoshard.cli.train.recipe import Dtype, Packing


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options that all layouts have in common, with the meanings of `isoshard train`."""

    model: str
    length: int
    batch_size: int
    micro_batch_size: int = 1
    packing: Packing = Packing.joined
    dtype: Dtype = Dtype.float32
    lora: int | None = None
    checkpoint_activations: bool = False
    fused_loss: bool = True
    exact: bool = True
    images: int | None = None  # in each sequence. None: one, unless `train` takes the model
    image_size: int = 448
    device: str = "cuda"  # whose attention kernels run

    @property
    def built_in(self) -> bool:
        return self.model in SHAPES

    @property
    def itemsize(self) -> int:
        """Of the weights and gradients that are computed with, and sent."""
        return 4 if self.dtype is Dtype.float32 else 2

    def rounds(self, layout: "Layout") -> int:
        """The micro-batches of the busiest rank in one step."""
        return -(-self.batch_size // (self.micro_batch_size * layout.replicate * layout.shard))


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Speeds are for one rank, in one direction, and per second."""

    ranks: int
    host_ranks: int = 8
    flops: float = 400e12
    host_link: float = 300e9
    network: float = 50e9


@dataclass(frozen=True, kw_only=True)
class Layout:
    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    stage: int = 3
    interleave: bool = False
    expert_parallel: bool = False

    @property
    def ranks(self) -> int:
        return self.pipeline * self.replicate * self.shard * self.context * self.tensor

    @property
    def shards(self) -> int:
        """How many ranks cut each parameter by rows. Context ranks do so too."""
        return self.shard * self.context if self.stage else 1

    @property
    def replicas(self) -> int:
        """How many ranks hold the same rows."""
        return self.replicate * self.shard * self.context // self.shards

    @property
    def axes(self) -> dict[str, int]:
        """The arguments of `isoshard.mesh`, which leaves the other ranks to shard."""
        names = "pipeline", "replicate", "context", "tensor"
        return {name: size for name in names if (size := getattr(self, name)) > 1}

    def __str__(self) -> str:
        parts = [f"stage {self.stage}", *(f"{name} {size}" for name, size in self.axes.items())]
        parts += ["interleaved"] * self.interleave + ["expert-parallel"] * self.expert_parallel
        return ", ".join(parts)
