"""What to train, and how: the options of `isoshard train`."""

import math
from dataclasses import dataclass, fields
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from isoshard.cli import launch
from isoshard.cli.errors import InputError
from isoshard.cli.shapes import MODEL_HELP, SHAPES
from isoshard.cli.train.output import Output
from isoshard.layout.spec import Layout

# These two repeat the library's choices, whose modules import torch. A test keeps them alike.
FormatName = Literal["fp8", "mxfp8"]
TransportName = Literal["auto", "shared", "p2p", "collective"]
_NEEDS = {"adapter_only": "lora", "eval_every": "eval_data", "matmul_min_features": "matmul_format"}

_evaluation = partial(typer.Option, rich_help_panel="Evaluation and logs")
_batches = partial(typer.Option, rich_help_panel="Batches")
_optimizer = partial(typer.Option, rich_help_panel="Optimizer (AdamW)")
_saving = partial(typer.Option, rich_help_panel="Checkpoints")
_layout = partial(typer.Option, rich_help_panel="Layout")
_memory = partial(typer.Option, rich_help_panel="Memory and speed")
_precision = partial(typer.Option, rich_help_panel="Precision")


class Packing(StrEnum):
    joined = "joined"
    apart = "apart"
    none = "none"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is an option. `packing`, `compile` and `dtype` are settled as the run starts."""

    data: Annotated[
        list[Path],
        typer.Option(help="Chats, pairs or text, in JSON, CSV, Parquet or text. May be repeated."),
    ]
    out: Annotated[Path, typer.Option(help="The folder for the model, the log and checkpoints.")]
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "small"
    steps: Annotated[int, typer.Option(min=1, max=2**22, help="Optimizer steps in all.")] = 100
    lora: Annotated[
        int | None, typer.Option(min=1, help="Train only LoRA adapters, of this rank.")
    ] = None
    adapter_only: Annotated[
        bool, typer.Option("--adapter-only", help="Write the adapters, not the merged model.")
    ] = False
    export_dtype: Annotated[
        Literal["float32", "bfloat16", "float16", "base"],
        typer.Option(help="Of the written weights. base is that of --model's files."),
    ] = "float32"
    seed: Annotated[
        int, typer.Option(min=0, max=2**20, help="For new weights, data order and dropout.")
    ] = 0
    eval_data: Annotated[
        list[Path] | None, _evaluation(help="Report the loss on this data. May be repeated.")
    ] = None
    eval_every: Annotated[
        int | None, _evaluation(min=1, help="Steps between evaluations.", show_default="--steps")
    ] = None
    log_every: Annotated[int, _evaluation(min=1, help="Steps between progress lines.")] = 10
    tensorboard: Annotated[
        bool, _evaluation("--tensorboard", help="Also write the log for TensorBoard.")
    ] = False
    encoding: Annotated[
        str | None, _batches(help="The data's, if it is not UTF-8, UTF-16 or UTF-32.")
    ] = None
    plain_text: Annotated[
        bool, _batches("--plain-text", help="Read each file as one text, even if it has records.")
    ] = False
    chat_template: Annotated[
        Path | None, _batches(help="A Jinja file, to replace the tokenizer's own template.")
    ] = None
    packing: Annotated[
        Packing | None,
        _batches(help="How records fill sequences.", show_default="text joined; others apart"),
    ] = None
    length: Annotated[int, _batches(min=1, help="Tokens in a sequence.")] = 128
    batch_size: Annotated[
        int, _batches(min=1, max=2**19, help="Sequences in a step, over all ranks.")
    ] = 8
    micro_batch_size: Annotated[int, _batches(min=1, help="Sequences in a forward pass.")] = 1
    lr: Annotated[
        float | None,
        _optimizer(min=0, help="Peak rate.", show_default="3e-3; pretrained 5e-5; LoRA 5e-4"),
    ] = None
    schedule: Annotated[
        Literal["cosine", "linear", "constant"],
        _optimizer(help="How the rate falls to a tenth of its peak."),
    ] = "cosine"
    warmup: Annotated[
        int | None, _optimizer(min=0, help="Steps of rising rate.", show_default="5% of --steps")
    ] = None
    weight_decay: Annotated[float, _optimizer(min=0, help="For every trained weight.")] = 0.01
    clip: Annotated[float, _optimizer(min=0, help="The largest gradient norm; 0 for any.")] = 1.0
    aux_loss: Annotated[
        bool, _optimizer(help="Add the model's own losses, such as a mixture's load balancing.")
    ] = True
    save_every: Annotated[
        int | None, _saving(min=1, help="Steps between saves. SIGTERM always saves.")
    ] = None
    keep: Annotated[
        int | None, _saving(min=1, help="Keep this many saves, in folders named by their step.")
    ] = None
    resume: Annotated[
        bool, _saving("--resume", help="Go on from the checkpoint in --out, if there is one.")
    ] = False
    ranks: Annotated[
        int | None, _layout(min=1, max=256, help="Local ranks.", show_default="1, or torchrun's")
    ] = None
    threads: launch.Threads = 1
    device: launch.Device = None
    replicate: Annotated[int, _layout(min=1, help="Replicas. The ranks left over shard.")] = 1
    context: Annotated[int, _layout(min=1, help="Ranks that split each sequence.")] = 1
    context_slices: Annotated[
        int | None, _layout(min=1, help="Get the same bits for any --context that divides this.")
    ] = None
    tensor: Annotated[int, _layout(min=1, help="Ranks that split each layer.")] = 1
    slices: Annotated[
        int | None, _layout(min=1, help="Get the same bits for any --tensor that divides this.")
    ] = None
    pipeline: Annotated[int, _layout(min=1, help="Ranks that divide the blocks.")] = 1
    interleave: Annotated[
        bool, _layout("--interleave", help="Give each --pipeline rank two stages.")
    ] = False
    expert_parallel: Annotated[
        bool, _layout("--expert-parallel", help="Send tokens to experts, and gather no expert.")
    ] = False
    stage: Annotated[
        int, _layout(min=0, max=3, help="Shard nothing, then moments, gradients and weights.")
    ] = 3
    transport: Annotated[TransportName, _layout(help="How bytes move.")] = "auto"
    exact: Annotated[
        bool, _layout(help="Add gradients in one process's order, with deterministic kernels.")
    ] = True
    fused_loss: Annotated[bool, _memory(help="Never hold all the logits.")] = True
    checkpoint_activations: Annotated[
        bool, _memory("--checkpoint-activations", help="Recompute each block in backward.")
    ] = False
    compile: Annotated[
        bool | None, _memory(help="torch.compile each block.", show_default="on accelerators")
    ] = None
    graph: Annotated[bool, _memory("--graph", help="Replay each step as a CUDA graph.")] = False
    offload: Annotated[
        bool, _memory("--offload", help="Keep shards, gradients and moments on the host.")
    ] = False
    dtype: Annotated[
        Dtype | None,
        _precision(help="Of compute. Weights stay fp32.", show_default="bfloat16 on accelerators"),
    ] = None
    gather_format: Annotated[FormatName | None, _precision(help="Compress gathered weights.")] = (
        None
    )
    reduce_format: Annotated[FormatName | None, _precision(help="Compress gradients.")] = None
    matmul_format: Annotated[
        Literal["fp8"] | None, _precision(help="Gather and multiply large linear layers in it.")
    ] = None
    matmul_min_features: Annotated[
        int | None, _precision(min=1, help="Of such a layer, in and out.", show_default="3072")
    ] = None

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "clip"):
            if not math.isfinite(value := getattr(self, name) or 0):
                raise InputError(f"--{name.replace('_', '-')} must be finite, not {value}.")
        divided = self.pipeline * self.tensor * self.context > 1 or self.expert_parallel
        if self.graph and (self.offload or divided or self.slices or self.context_slices):
            raise InputError("--graph can't capture --offload, or any but data parallelism.")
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
    def files(self) -> list[Path]:
        return [*self.data, *(self.eval_data or ())]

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
            "--packing": str(self.packing),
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
        usual = 3e-3 if self.built_in else 5e-4 if self.lora else 5e-5
        peak = usual if self.lr is None else self.lr
        warmup = self.steps // 20 if self.warmup is None else self.warmup
        if step < warmup:
            return peak * (step + 1) / warmup
        done = (step - warmup) / max(self.steps - warmup - 1, 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return peak * (0.1 + 0.9 * left[self.schedule])
