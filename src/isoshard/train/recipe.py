"""What to train, and how: the options of `isoshard train`."""

import difflib
import math
import os
from dataclasses import MISSING, dataclass, fields, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

import typer

from isoshard.layout.spec import Layout
from isoshard.runtime.inputs import InputError, blaming_input
from isoshard.train.output import Output
from isoshard.train.shapes import MODEL_HELP, SHAPES

# These two repeat the library's choices, whose modules import torch. A test keeps them alike.
FormatName = Literal["fp8", "mxfp8"]
TransportName = Literal["auto", "shared", "p2p", "collective"]
Threads = Annotated[int, typer.Option(min=1, max=1024, help="Threads per rank.")]
Device = Annotated[
    str | None,
    typer.Option(
        help="A device type, such as cpu or cuda. Name the accelerator to let ranks share devices.",
        show_default="accelerators if there are enough",
    ),
]
_NEEDS = {
    "adapter_only": "lora",
    "eval_every": "eval_data",
    "matmul_min_features": "matmul_format",
    "tokenizer": "from_scratch",
}
_MOST_STEPS = 2**22  # A step's seed has this many places for its number.

_evaluation = partial(typer.Option, rich_help_panel="Evaluation and logs")
_batches = partial(typer.Option, rich_help_panel="Batches")
_optimizer = partial(typer.Option, rich_help_panel="Optimizer")
_saving = partial(typer.Option, rich_help_panel="Checkpoints")
_layout = partial(typer.Option, rich_help_panel="Layout")
_memory = partial(typer.Option, rich_help_panel="Memory and speed")
_precision = partial(typer.Option, rich_help_panel="Precision")


class Packing(StrEnum):
    joined = "joined"
    apart = "apart"
    mixed = "mixed"
    none = "none"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each field is an option. Defaults that depend on others are settled as the run starts."""

    data: Annotated[
        list[Path],
        typer.Option(help="A file, folder or pattern of text, chats or tokens. May be repeated."),
    ]
    out: Annotated[Path, typer.Option(help="The folder for the model, the log and checkpoints.")]
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "small"
    from_scratch: Annotated[
        bool, typer.Option(help="Start from random weights. --model may be a config.json.")
    ] = False
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="With --from-scratch, a Hugging Face name or folder.", show_default="--model's"
        ),
    ] = None
    steps: Annotated[int, typer.Option(min=1, max=_MOST_STEPS, help="Optimizer steps.")] = 100
    epochs: Annotated[
        float | None, typer.Option(help="Passes over the data, in place of --steps.")
    ] = None
    lora: Annotated[
        int | None, typer.Option(min=1, help="Train only LoRA adapters, of this rank.")
    ] = None
    adapter_only: Annotated[
        bool, typer.Option(help="Write the adapters, not the merged model.")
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
    tensorboard: Annotated[bool, _evaluation(help="Also write the log for TensorBoard.")] = False
    data_weight: Annotated[
        list[float] | None, _batches(min=0, help="Mix by weight: one for each --data, in order.")
    ] = None
    data_cache: Annotated[
        Path | None,
        _batches(help="Where tokens are kept.", show_default="~/.cache/isoshard/tokens"),
    ] = None
    change_data: Annotated[
        bool, _batches("--change-data", help="Let --resume go on with other data or weights.")
    ] = False
    peak_tflops: Annotated[
        float | None, _evaluation(min=0, help="A rank's, for MFU.", show_default="of known GPUs")
    ] = None
    profile: Annotated[bool, _evaluation(help="Write each rank's trace of three steps.")] = False
    encoding: Annotated[
        str | None, _batches(help="The data's, if it is not UTF-8, UTF-16 or UTF-32.")
    ] = None
    plain_text: Annotated[
        bool, _batches(help="Read each file as one text, even if it has records.")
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
    optimizer: Annotated[
        Literal["adamw", "muon"],
        _optimizer(help="muon is for the blocks' matrices, and leaves the rest to AdamW."),
    ] = "adamw"
    lr: Annotated[
        float | None,
        _optimizer(min=0, help="Peak rate.", show_default="5e-5; LoRA, from scratch 5e-4"),
    ] = None
    final_lr: Annotated[
        float | None, _optimizer(min=0, help="The last step's rate.", show_default="--lr / 10")
    ] = None
    schedule: Annotated[
        Literal["cosine", "linear", "wsd", "constant"],
        _optimizer(help="How the rate falls. wsd stays at the peak until the --cooldown."),
    ] = "cosine"
    warmup: Annotated[
        int | None, _optimizer(min=0, help="Steps of rising rate.", show_default="5% of --steps")
    ] = None
    cooldown: Annotated[
        int | None, _optimizer(min=0, help="wsd's steps of falling rate.", show_default="20%")
    ] = None
    betas: Annotated[tuple[float, float], _optimizer(help="AdamW's.")] = (0.9, 0.999)
    weight_decay: Annotated[float, _optimizer(min=0, help="For all but norms and biases.")] = 0.01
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
        bool, _saving(help="Go on from the checkpoint in --out, if there is one.")
    ] = False
    snapshot_seconds: Annotated[
        float | None,
        _saving(min=0, help="Between snapshots in host memory.", show_default="under a minute"),
    ] = None
    max_restarts: Annotated[
        int, _saving(min=0, help="After a fault, go on with the ranks that are left, this often.")
    ] = 0
    max_silence: Annotated[
        float, _saving(min=1, max=1e8, help="Seconds until a restart replaces a silent rank.")
    ] = 60
    audit_every: Annotated[
        int | None, _saving(min=1, help="Steps between checks of each rank's gradients by another.")
    ] = None
    ranks: Annotated[
        int | None, _layout(min=1, max=256, help="Local ranks.", show_default="1, or torchrun's")
    ] = None
    threads: Threads = 1
    device: Device = None
    replicate: Annotated[int, _layout(min=1, help="Replicas. The ranks left over shard.")] = 1
    context: Annotated[int, _layout(min=1, help="Ranks that split each sequence.")] = 1
    context_slices: Annotated[
        int | None, _layout(min=1, help="Get the same bits for any --context that divides this.")
    ] = None
    tensor: Annotated[int, _layout(min=1, help="Ranks that split each layer.")] = 1
    slices: Annotated[
        int | None, _layout(min=1, help="Get the same bits for any --tensor that divides this.")
    ] = None
    sequence_parallel: Annotated[
        bool, _layout(help="Let --tensor ranks split the tokens outside attention and MLPs.")
    ] = False
    pipeline: Annotated[int, _layout(min=1, help="Ranks that divide the blocks.")] = 1
    interleave: Annotated[bool, _layout(help="Give each --pipeline rank two stages.")] = False
    expert_parallel: Annotated[
        bool, _layout(help="Send tokens to experts, and gather no expert.")
    ] = False
    stage: Annotated[
        int, _layout(min=0, max=3, help="Shard nothing, then moments, gradients and weights.")
    ] = 3
    transport: Annotated[TransportName, _layout(help="How bytes move.")] = "auto"
    exact: Annotated[
        bool, _layout(help="Add gradients in one process's order, with deterministic kernels.")
    ] = True
    fused_loss: Annotated[bool, _memory(help="Never hold all the logits.")] = True
    checkpoint_activations: Annotated[bool, _memory(help="Recompute each block in backward.")] = (
        False
    )
    compile: Annotated[
        bool | None, _memory(help="torch.compile each block.", show_default="on accelerators")
    ] = None
    graph: Annotated[bool, _memory(help="Replay each step as a CUDA graph.")] = False
    offload: Annotated[bool, _memory(help="Keep shards, gradients and moments on the host.")] = (
        False
    )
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
        for name in ("lr", "final_lr", "weight_decay", "clip", "epochs", "peak_tflops"):
            if not math.isfinite(value := getattr(self, name) or 0):
                raise InputError(f"--{name.replace('_', '-')} must be finite, not {value}.")
        if self.epochs is not None and self.epochs <= 0:
            raise InputError(f"--epochs must be above 0, not {self.epochs}.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"--betas must be at least 0 and below 1, not {self.betas}.")
        if self.cooldown is not None and self.schedule != "wsd":
            raise InputError(f"--cooldown is for --schedule wsd, not {self.schedule}.")
        if self.final_lr is not None and self.schedule == "constant":
            raise InputError("--final-lr needs a --schedule that is not constant.")
        divided = self.pipeline * self.tensor * self.context > 1 or self.expert_parallel
        if self.graph and (self.offload or divided or self.slices or self.context_slices):
            raise InputError("--graph can't capture --offload, or any but data parallelism.")
        if self.audit_every and not self.exact:
            raise InputError("--audit-every needs --exact.")
        if self.lora and not self.pretrained:
            raise InputError("--lora adapts a pretrained model. Name one with --model.")
        if self.tokenizer and self.built_in:
            raise InputError("A built-in model reads bytes. Leave out --tokenizer.")
        if self.chat_template and self.built_in:
            raise InputError("--chat-template needs a tokenizer. Name a pretrained --model.")
        for option, needed in _NEEDS.items():
            if getattr(self, option) and not getattr(self, needed):
                raise InputError(f"--{option} needs --{needed}.".replace("_", "-"))

    @staticmethod
    def read(path: Path | str, **changes: Any) -> "Recipe":
        """The recipe in a TOML file or a run's folder, with these fields changed."""
        options = read_options(Path(path)) | changes
        for field in fields(Recipe):
            if field.default is MISSING and field.name not in options:
                raise InputError(f'The settings in {path} have no "{field.name}".')
        return Recipe(**options)

    @property
    def settings(self) -> dict[str, Any]:
        """The options that repeat this run from any working directory, for `settings.write`."""
        options = vars(self) | {"lr": self.peak_lr, "warmup": self.warmup_steps}
        if not self.built_in:
            names = {"model": self.model, "tokenizer": self.tokenizer}
            options |= {k: Path(name) for k, name in names.items() if name and Path(name).exists()}
        return options

    def for_data(self, sequences: int) -> "Recipe":
        """The recipe with `epochs` over this many sequences turned into `steps`."""
        if self.epochs is None:
            return self
        # Rounded first, or 0.7 epochs of 10 batches would take 8 steps.
        steps = round(self.epochs * sequences / self.batch_size, 6)
        if steps > _MOST_STEPS:
            raise InputError(f"--epochs gives over {_MOST_STEPS:,} steps. Raise --batch-size.")
        return replace(self, steps=max(math.ceil(steps), 1), epochs=None)

    @property
    def built_in(self) -> bool:
        return self.model in SHAPES

    @property
    def pretrained(self) -> bool:
        return not self.built_in and not self.from_scratch

    @property
    def keeps_apart(self) -> bool:
        """Whether a sequence may hold several examples, which must not see each other."""
        return self.packing in (Packing.apart, Packing.mixed)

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

    def audits(self, step: int) -> bool:
        """Steps count from 1."""
        return self.audit_every is not None and step % self.audit_every == 0

    def seed_of(self, step: int) -> int:
        return self.seed * _MOST_STEPS + step

    def evaluates_after(self, done: int) -> bool:
        return bool(self.eval_data) and (
            done % (self.eval_every or self.steps) == 0 or done == self.steps
        )

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        if self.built_in:
            return 3e-3
        return 5e-4 if self.lora or self.from_scratch else 5e-5

    @property
    def warmup_steps(self) -> int:
        return self.steps // 20 if self.warmup is None else self.warmup

    def learning_rate(self, step: int) -> float:
        """The rate of a step, counted from 0: up to the peak, then down to `final_lr`."""
        peak = self.peak_lr
        if step < self.warmup_steps:
            return peak * (step + 1) / self.warmup_steps
        top, last = self.warmup_steps, self.steps - 1  # `top` is the last step at the peak.
        if self.schedule == "wsd":
            cooldown = max(self.steps // 5, 1) if self.cooldown is None else self.cooldown
            top = max(top, last - cooldown)
        if step <= top or self.schedule == "constant":
            return peak
        done = (step - top) / (last - top)
        if self.schedule == "cosine":
            done = (1 - math.cos(math.pi * done)) / 2
        return peak * (1 - done) + (peak / 10 if self.final_lr is None else self.final_lr) * done


def read_options(path: Path) -> dict[str, Any]:
    """The fields of a `Recipe` that a TOML file sets, under the names of their flags."""
    from pydantic import TypeAdapter, ValidationError  # Both would slow `--help`.

    from isoshard.run import settings

    with blaming_input(f"read {path} as TOML", OSError, ValueError):
        content = settings.read(path)
    known = {name.replace("_", "-"): kind for name, kind in get_type_hints(Recipe).items()}
    options = {}
    for key, value in content.items():
        if key in settings.TABLES:
            continue
        if key not in known:
            near = difflib.get_close_matches(key, known, 1)
            hint = f'Did you mean "{near[0]}"?' if near else "Keys are flags, with no [table]."
            raise InputError(f'{path} has "{key}", which is not an option. {hint}')
        if key in ("data", "eval-data") and isinstance(value, str):
            value = [value]
        try:  # Strictly for numbers, or `true` would pass for 1.
            strict = isinstance(value, int | float)
            checked = TypeAdapter(known[key]).validate_python(value, strict=strict)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise InputError(f'{path} has {value!r} for "{key}". {problem}.') from None
        options[key.replace("-", "_")] = _with_home(checked)
    return options


def _with_home(value: Any) -> Any:
    """No shell has turned a `~` in the file into the home folder."""
    if isinstance(value, list):
        return [_with_home(each) for each in value]
    if isinstance(value, Path | str) and str(value).startswith("~"):
        return type(value)(os.path.expanduser(value))
    return value
