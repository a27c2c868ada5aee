"""The trainer's checkpoints, and its final model."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.train import progress
from isoshard.cli.train.recipe import Recipe

FILE_ERRORS = (OSError, CheckpointError)


def restore(recipe: Recipe, model: nn.Module, optimizer: Any, identity: dict[str, Any]) -> int:
    """Load the checkpoint, and return the number of steps behind it."""
    with blaming_input(f"resume from {recipe.checkpoint}", *FILE_ERRORS):
        extra = isoshard.load(recipe.checkpoint, model, optimizer)
    for option, value in identity.items():
        # Checkpoints from before there was a choice have joined text.
        if (saved := {"--packing": "joined", **extra["identity"]}[option]) != value:
            raise InputError(
                f"{recipe.checkpoint} was trained with {option} {saved}, not {value}. Pass the "
                "same again, or choose another --out."
            )
    if extra["step"] > recipe.steps:
        raise InputError(f"{recipe.checkpoint} is already at step {extra['step']}. Raise --steps.")
    return extra["step"]


def save(recipe: Recipe, model: nn.Module, optimizer: Any, extra: dict[str, Any]) -> None:
    with blaming_input(f"write {recipe.checkpoint}", *FILE_ERRORS):
        isoshard.save(recipe.checkpoint, model, optimizer, extra=extra, trainable_only=True)
        if recipe.keep and dist.get_rank() == 0:
            _keep(recipe.checkpoint, extra["step"], recipe.keep)
    progress.say(f"Saved step {extra['step']} in {recipe.checkpoint}")


def export(recipe: Recipe, model: nn.Module, tokenizer: Any) -> None:
    what, adapter = ("adapter", "default") if recipe.adapter_only else ("model", None)
    with blaming_input(f"write the {what} to {recipe.out}", *FILE_ERRORS):
        isoshard.export(recipe.out, model, adapter=adapter)
        if tokenizer is not None and dist.get_rank() == 0:
            tokenizer.save_pretrained(recipe.out)
    progress.say(f"Wrote the {what} to {recipe.out}")


def _keep(checkpoint: Path, step: int, most: int) -> None:
    """Give the checkpoint a second folder, named by its step, and remove the oldest of those."""
    kept, staging = (checkpoint.with_name(f"checkpoint-{end}") for end in (step, "incomplete"))
    for path in staging, kept:
        shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(checkpoint, staging, copy_function=_link)
    staging.rename(kept)
    names = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in kept.parent.iterdir())
    # A later step is from a run that was taken back. It goes once this run has passed it.
    for old in sorted(int(name[1]) for name in names if name and int(name[1]) <= step)[:-most]:
        shutil.rmtree(checkpoint.with_name(f"checkpoint-{old}"))


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)  # A save never changes a file, so folders can share it.
    except OSError:
        shutil.copyfile(source, target)
