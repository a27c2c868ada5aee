"""What to train, and how."""

import math
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path

from isoshard.cli.errors import InputError
from isoshard.cli.shapes import SHAPES
from isoshard.cli.train.output import Output
from isoshard.layout.spec import Layout


class Schedule(StrEnum):
    cosine = "cosine"
    linear = "linear"
    constant = "constant"


class Packing(StrEnum):
    joined = "joined"
    apart = "apart"
    none = "none"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class ExportDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"
    base = "base"


# These two repeat the library's choices, whose modules import torch. A test keeps them alike.
class Format(StrEnum):
    fp8 = "fp8"
    mxfp8 = "mxfp8"


class Transport(StrEnum):
    auto = "auto"
    shared = "shared"
    p2p = "p2p"
    collective = "collective"


_NEEDS = {"adapter_only": "lora", "eval_every": "eval_data"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `isoshard train`, which has their meanings and defaults."""

    data: list[Path]
    eval_data: list[Path]
    eval_every: int | None
    out: Path
    model: str
    steps: int
    encoding: str | None
    plain_text: bool
    chat_template: Path | None
    packing: Packing
    length: int
    batch_size: int
    micro_batch_size: int
    seed: int
    lr: float
    schedule: Schedule
    warmup: int
    weight_decay: float
    clip: float
    aux_loss: bool
    lora: int | None
    adapter_only: bool
    export_dtype: ExportDtype
    save_every: int | None
    keep: int | None
    resume: bool
    log_every: int
    tensorboard: bool
    replicate: int
    context: int
    tensor: int
    slices: int | None
    pipeline: int
    interleave: bool
    expert_parallel: bool
    stage: int
    transport: Transport
    exact: bool
    fused_loss: bool
    checkpoint_activations: bool
    compile: bool | None  # None until the ranks know their devices, as is `dtype`
    offload: bool
    dtype: Dtype | None
    gather_format: Format | None
    reduce_format: Format | None

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "clip"):
            if not math.isfinite(value := getattr(self, name)):
                raise InputError(f"--{name.replace('_', '-')} must be finite, not {value}.")
        if self.lora and self.built_in:
            raise InputError("--lora adapts a pretrained model. Name one with --model.")
        if self.chat_template and self.built_in:
            raise InputError("--chat-template needs a tokenizer. Name a pretrained --model.")
        for option, needed in _NEEDS.items():
            if getattr(self, option) and not getattr(self, needed):
                raise InputError(f"--{option} needs --{needed}.".replace("_", "-"))

    @property
    def built_in(self) -> bool:
        return self.model in SHAPES

    @property
    def layout(self) -> Layout:
        names = {field.name for field in fields(Layout)}
        return Layout(**{name: value for name, value in vars(self).items() if name in names})

    @property
    def checkpoint(self) -> Path:
        return self.out / "checkpoint"

    @property
    def output(self) -> Output:
        return Output(self.out)

    def has_checkpoint(self) -> bool:
        """A first save that was cut short leaves the folder, but no manifest."""
        return (self.checkpoint / "manifest.json").exists()

    def identity(self, checksum: int, base_checksum: int | None) -> dict[str, object]:
        """What a resumed run must repeat, or it would skip some data and see some twice."""
        return {
            "--packing": self.packing.value,
            "--data of checksum": checksum,
            "--length": self.length,
            "--batch-size": self.batch_size,
            "--seed": self.seed,
            # A checkpoint of adapters does not hold the weights that they adapt.
            "--lora on": f"weights of checksum {base_checksum}" if self.lora else None,
        }

    def saves_after(self, done: int) -> bool:
        return self.save_every is not None and (done % self.save_every == 0 or done == self.steps)

    def evaluates_after(self, done: int) -> bool:
        return bool(self.eval_data) and (
            done % (self.eval_every or self.steps) == 0 or done == self.steps
        )

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 0: up to `lr`, and then down to a tenth of it."""
        if step < self.warmup:
            return self.lr * (step + 1) / self.warmup
        done = (step - self.warmup) / max(self.steps - self.warmup - 1, 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return self.lr * (0.1 + 0.9 * left[self.schedule])
