"""What is to be trained, and on what hardware. No torch."""

from dataclasses import dataclass

from isoshard.layout.spec import Layout
from isoshard.train.recipe import Dtype, Packing
from isoshard.train.shapes import SHAPES


@dataclass(frozen=True, kw_only=True)
class JobSpec:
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
    context_slices: int | None = None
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

    def rounds(self, layout: Layout) -> int:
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
