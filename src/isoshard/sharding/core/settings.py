"""What the user chose, validated."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from isoshard import transport
from isoshard.sharding.core.codec import Fp8Codec
from isoshard.sharding.core.topology import Topology

Format = Literal["fp8", "mxfp8"]
DEFAULT_BUCKET_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The dtypes of compute and communication. Shards and their gradients keep the model's own.

    Args:
        compute: The dtype of floating-point weights during forward and backward.
        reduce: The dtype in which sums of gradients travel. Defaults to `compute`.
        output: The dtype to which a unit's floating-point outputs are cast.
        cast_inputs: Whether a unit's floating-point inputs are cast to `compute`.
        gather_format: "fp8" or "mxfp8", to compress weight matrices when they are gathered.
        reduce_format: The same for their gradients, which are summed after decompression.
        matmul_format: "fp8", to gather and multiply the weights of large linear layers in FP8.
        matmul_min_features: A layer is large if it has this many features both in and out.
    """

    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None
    output: torch.dtype | None = None
    cast_inputs: bool = True
    gather_format: Format | None = None
    reduce_format: Format | None = None
    matmul_format: Literal["fp8"] | None = None
    matmul_min_features: int = 3072  # on an H100, FP8 loses at width 2,048 and gains at 4,096

    def __post_init__(self) -> None:
        dtypes = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
        for name in ("compute", "reduce", "output"):
            _require(f"Precision's {name}", getattr(self, name), dtypes)
        for name in ("gather_format", "reduce_format"):
            _require(f"Precision's {name}", getattr(self, name), (None, "fp8", "mxfp8"))
        _require("Precision's matmul_format", self.matmul_format, (None, "fp8"))
        _require_count("Precision's matmul_min_features", self.matmul_min_features, 1)


@dataclass(frozen=True)
class Stage:
    shards: bool  # parameters at rest, and so the optimizer's state
    frees_gradients: bool  # unsharded gradients are reduced after every micro-batch
    frees_weights: bool  # unsharded weights exist only while their unit runs


STAGES = {
    0: Stage(shards=False, frees_gradients=False, frees_weights=False),
    1: Stage(shards=True, frees_gradients=False, frees_weights=False),
    2: Stage(shards=True, frees_gradients=True, frees_weights=False),
    3: Stage(shards=True, frees_gradients=True, frees_weights=True),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `shard` that apply to all its units."""

    stage: int = 3
    reduce: str = "mean"
    exact: bool = False
    transport: str = "auto"
    offload: bool = False
    bucket_bytes: int = DEFAULT_BUCKET_BYTES

    def __post_init__(self) -> None:
        _require("stage", self.stage, tuple(STAGES))
        _require("reduce", self.reduce, ("mean", "sum"))
        _require("transport", self.transport, transport.NAMES)
        _require("exact", self.exact, (False, True))
        _require("offload", self.offload, (False, True))
        _require_count("bucket_bytes", self.bucket_bytes, 0)


@dataclass
class Controls:
    """What torch's API chooses, and its setters change between steps."""

    exposes: bool = False  # units that stay unsharded keep plain tensors between passes
    awaits_backward: bool = False  # no backward pass has reached the last forward pass's outputs
    sync: bool = True
    all_reduce: bool = True
    reshard_after_forward: bool | None = None  # None: all but the outermost unit
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    divide_factor: float | None = None
    # For each direction, weak references to the engines to gather along with this one.
    prefetch: dict[int, list[Any]] = field(default_factory=dict)


class Summing:
    """The open `summing` blocks. Not thread-local, since autograd has threads of its own."""

    depth = 0


@dataclass(frozen=True, eq=False)
class Config:
    """What all buckets of one `shard` call have in common."""

    number: int  # of the call, the same on all ranks
    settings: Settings
    controls: Controls
    topology: Topology
    pool: transport.Pool
    fp8: Fp8Codec = field(default_factory=Fp8Codec)

    @cached_property
    def stage(self) -> Stage:
        return STAGES[self.settings.stage]

    @cached_property
    def device(self) -> torch.device:
        return self.topology.device

    @cached_property
    def offloads(self) -> bool:
        """Whether shards rest on another device than the one that computes."""
        return self.settings.offload and self.device.type != "cpu"

    @property
    def divisor(self) -> float:
        """What the sum of the ranks' gradients is divided by, outside `microbatches`."""
        ranks = len(self.topology.ranks)
        if self.settings.reduce == "sum" or Summing.depth:  # context-parallel ranks share one loss
            return ranks // len(self.topology.batch_ranks)
        return self.controls.divide_factor or ranks


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer >= {least}, not {value!r}.")


def _require(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if not any(value == each and type(value) is type(each) for each in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}.")
