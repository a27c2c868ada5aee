"""`isoshard train`: its options, and the checks that need no ranks. loop.py has the training."""

import signal
import tempfile
from contextlib import closing
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from isoshard.cli import launch
from isoshard.cli.errors import InputError, blaming_input, optional
from isoshard.cli.shapes import MODEL_HELP, SHAPES
from isoshard.cli.train import text
from isoshard.cli.train.recipe import (
    Dtype,
    ExportDtype,
    Format,
    Packing,
    Recipe,
    Schedule,
    Transport,
)
from isoshard.runtime.errors import WeightWriteError

# After a SIGTERM, ranks finish their step and save. Whoever sent it may lose patience sooner.
_GRACE_SECONDS = 3600

_evaluation = partial(typer.Option, rich_help_panel="Evaluation and logs")
_batches = partial(typer.Option, rich_help_panel="Batches")
_optimizer = partial(typer.Option, rich_help_panel="Optimizer (AdamW)")
_saving = partial(typer.Option, rich_help_panel="Checkpoints")
_layout = partial(typer.Option, rich_help_panel="Layout")
_memory = partial(typer.Option, rich_help_panel="Memory and speed")
_precision = partial(typer.Option, rich_help_panel="Precision")


def train(
    *,
    data: Annotated[
        list[Path],
        typer.Option(help="Chats, pairs or text, in JSON, CSV, Parquet or text. May be repeated."),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the model, the log and checkpoints.")],
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "small",
    steps: Annotated[int, typer.Option(min=1, max=2**22, help="Optimizer steps in all.")] = 100,
    lora: Annotated[
        int | None, typer.Option(min=1, help="Train only LoRA adapters, of this rank.")
    ] = None,
    adapter_only: Annotated[
        bool, typer.Option("--adapter-only", help="Write the adapters, not the merged model.")
    ] = False,
    export_dtype: Annotated[
        ExportDtype, typer.Option(help="Of the written weights. base is that of --model's files.")
    ] = ExportDtype.float32,
    seed: Annotated[
        int, typer.Option(min=0, max=2**20, help="For new weights, data order and dropout.")
    ] = 0,
    eval_data: Annotated[
        list[Path] | None, _evaluation(help="Report the loss on this data. May be repeated.")
    ] = None,
    eval_every: Annotated[
        int | None, _evaluation(min=1, help="Steps between evaluations.", show_default="--steps")
    ] = None,
    log_every: Annotated[int, _evaluation(min=1, help="Steps between progress lines.")] = 10,
    tensorboard: Annotated[
        bool, _evaluation("--tensorboard", help="Also write the log for TensorBoard.")
    ] = False,
    encoding: Annotated[
        str | None, _batches(help="The data's, if it is not UTF-8, UTF-16 or UTF-32.")
    ] = None,
    plain_text: Annotated[
        bool, _batches("--plain-text", help="Read each file as one text, even if it has records.")
    ] = False,
    chat_template: Annotated[
        Path | None, _batches(help="A Jinja file, to replace the tokenizer's own template.")
    ] = None,
    packing: Annotated[
        Packing | None,
        _batches(help="How records fill sequences.", show_default="text joined; others apart"),
    ] = None,
    length: Annotated[int, _batches(min=1, help="Tokens in a sequence.")] = 128,
    batch_size: Annotated[
        int, _batches(min=1, max=2**19, help="Sequences in a step, over all ranks.")
    ] = 8,
    micro_batch_size: Annotated[int, _batches(min=1, help="Sequences in a forward pass.")] = 1,
    lr: Annotated[
        float | None,
        _optimizer(min=0, help="Peak rate.", show_default="3e-3; pretrained 5e-5; LoRA 5e-4"),
    ] = None,
    schedule: Annotated[
        Schedule, _optimizer(help="How the rate falls to a tenth of its peak.")
    ] = Schedule.cosine,
    warmup: Annotated[
        int | None, _optimizer(min=0, help="Steps of rising rate.", show_default="5% of --steps")
    ] = None,
    weight_decay: Annotated[float, _optimizer(min=0, help="For every trained weight.")] = 0.01,
    clip: Annotated[float, _optimizer(min=0, help="The largest gradient norm; 0 for any.")] = 1.0,
    aux_loss: Annotated[
        bool, _optimizer(help="Add the model's own losses, such as a mixture's load balancing.")
    ] = True,
    save_every: Annotated[
        int | None, _saving(min=1, help="Steps between saves. SIGTERM always saves.")
    ] = None,
    keep: Annotated[
        int | None, _saving(min=1, help="Keep this many saves, in folders named by their step.")
    ] = None,
    resume: Annotated[
        bool, _saving("--resume", help="Go on from the checkpoint in --out, if there is one.")
    ] = False,
    ranks: Annotated[
        int | None, _layout(min=1, max=256, help="Local ranks.", show_default="1, or torchrun's")
    ] = None,
    threads: launch.Threads = 1,
    device: launch.Device = None,
    replicate: Annotated[int, _layout(min=1, help="Replicas. The ranks left over shard.")] = 1,
    context: Annotated[int, _layout(min=1, help="Ranks that split each sequence.")] = 1,
    tensor: Annotated[int, _layout(min=1, help="Ranks that split each layer.")] = 1,
    slices: Annotated[
        int | None, _layout(min=1, help="Get the same bits for any --tensor that divides this.")
    ] = None,
    pipeline: Annotated[int, _layout(min=1, help="Ranks that divide the blocks.")] = 1,
    interleave: Annotated[
        bool, _layout("--interleave", help="Give each --pipeline rank two stages.")
    ] = False,
    expert_parallel: Annotated[
        bool, _layout("--expert-parallel", help="Send tokens to experts, and gather no expert.")
    ] = False,
    stage: Annotated[
        int, _layout(min=0, max=3, help="Shard nothing, then moments, gradients and weights.")
    ] = 3,
    transport: Annotated[Transport, _layout(help="How bytes move.")] = Transport.auto,
    exact: Annotated[
        bool, _layout(help="Add gradients in one process's order, with deterministic kernels.")
    ] = True,
    fused_loss: Annotated[bool, _memory(help="Never hold all the logits.")] = True,
    checkpoint_activations: Annotated[
        bool, _memory("--checkpoint-activations", help="Recompute each block in backward.")
    ] = False,
    compile: Annotated[
        bool | None, _memory(help="torch.compile each block.", show_default="on accelerators")
    ] = None,
    offload: Annotated[
        bool, _memory("--offload", help="Keep shards, gradients and moments on the host.")
    ] = False,
    dtype: Annotated[
        Dtype | None,
        _precision(help="Of compute. Weights stay fp32.", show_default="bfloat16 on accelerators"),
    ] = None,
    gather_format: Annotated[Format | None, _precision(help="Compress gathered weights.")] = None,
    reduce_format: Annotated[Format | None, _precision(help="Compress gradients.")] = None,
) -> None:
    """Train a causal language model, to the same weights on any number of ranks."""
    lr = (3e-3 if model in SHAPES else 5e-4 if lora else 5e-5) if lr is None else lr
    warmup = steps // 20 if warmup is None else warmup
    eval_data = eval_data or []
    firsts = [next(text.records(path, encoding, plain=plain_text)) for path in (*data, *eval_data)]
    is_text = all("text" in record.fields for record in firsts)
    packing = packing or (Packing.joined if is_text else Packing.apart)
    options = locals()
    recipe = Recipe(**{field.name: options[field.name] for field in fields(Recipe)})
    ranks = launch.count_ranks(ranks, default=1)
    _check(recipe, ranks)
    if not launch.run(
        _fit, recipe, ranks=ranks, threads=threads, device=device, grace=_GRACE_SECONDS
    ):
        raise typer.Exit(128 + signal.SIGTERM)


def _fit(recipe: Recipe) -> bool:
    from isoshard.cli import models
    from isoshard.cli.train import kernels
    from isoshard.cli.train.loop import fit

    try:
        with kernels.chosen(recipe) as settled:
            return fit(settled)
    except WeightWriteError as error:
        raise models.written_weight_error(recipe.model, error.weight) from error


def _check(recipe: Recipe, ranks: int) -> None:
    with blaming_input("lay the model out", ValueError):
        recipe.layout.on(ranks)
    if recipe.tensorboard:
        optional("tensorboard", "--tensorboard", "tensorboard")
    if not recipe.built_in and Path(recipe.model).resolve() == recipe.out.resolve():
        raise InputError("--out would overwrite the model that --model names. Choose another.")
    for path in Path(recipe.model), *recipe.data, *recipe.eval_data:
        if path.resolve().is_relative_to(recipe.output.own.resolve()):
            raise InputError(f"A run clears {recipe.output.own}. Move {path} out of it.")
    with blaming_input(f"write to the folder {recipe.out}", OSError):
        recipe.out.mkdir(parents=True, exist_ok=True)
        with closing(tempfile.TemporaryFile(dir=recipe.out, buffering=0)) as probe:
            probe.write(b"\0")
    other = "config.json" if recipe.adapter_only else "adapter_config.json"
    if (recipe.out / other).exists():
        raise InputError(
            f"{recipe.out / other} exists, and from_pretrained would mix a model with an adapter "
            "beside it. Remove the earlier output, or choose another --out."
        )
    if (recipe.checkpoint / "config.json").exists():
        raise InputError(f"{recipe.checkpoint} holds a model, and saves go there. Move it.")
    if recipe.has_checkpoint() and not recipe.resume:
        raise InputError(
            f"{recipe.checkpoint} holds an earlier run. Pass --resume to go on with it, or choose "
            "another --out."
        )
