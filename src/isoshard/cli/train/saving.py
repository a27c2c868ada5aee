"""The trainer's checkpoints, and its final model."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.train import progress
from isoshard.cli.train.base import Base
from isoshard.cli.train.recipe import Recipe

FILE_ERRORS = (OSError, CheckpointError)
# Checkpoints without this number shuffled by a stride, read fewer formats and fields, named
# LoRA's base by its path, and have no receipts in their folder.
_VERSION = 2


def restore(
    recipe: Recipe, model: nn.Module, optimizer: Any, identity: dict[str, Any], *, reread: bool
) -> int:
    """Load the checkpoint, and return the number of steps behind it.

    Args:
        reread: Whether the data has a format or a field that the first version did not read.
    """
    with blaming_input(f"resume from {recipe.checkpoint}", *FILE_ERRORS):
        extra = isoshard.load(recipe.checkpoint, model, optimizer)
    if not isinstance(extra, dict) or not {"step", "identity"} <= extra.keys():
        raise InputError(f"isoshard train did not save {recipe.checkpoint}. Choose another --out.")
    saved = extra["identity"]
    changes: list[str] = []
    if "version" not in extra:
        saved, changes = _upgraded(recipe, saved, identity, reread=reread)
    for option, value in identity.items():
        if saved[option] != value:
            raise InputError(
                f"{recipe.checkpoint} was trained with {option} {saved[option]}, not {value}. "
                "Pass the same again, or choose another --out."
            )
    if extra["step"] > recipe.steps:
        raise InputError(f"{recipe.checkpoint} is already at step {extra['step']}. Raise --steps.")
    if changes:
        progress.say(
            f"Warning: {recipe.checkpoint} is from an earlier release. " + " ".join(changes)
        )
        progress.on_first_rank(recipe, lambda: recipe.output.adopt_kept(recipe.checkpoint))
    is_unfinished = progress.on_first_rank(recipe, recipe.output.saving.exists)
    if is_unfinished:  # A kill may have left files of the save before, or half a kept folder.
        save(recipe, model, optimizer, extra["step"], identity)
    return extra["step"]


def _upgraded(
    recipe: Recipe, saved: dict[str, Any], identity: dict[str, Any], *, reread: bool
) -> tuple[dict[str, Any], list[str]]:
    """A first version's identity in today's terms, and what the user must be told."""
    saved = {"--packing": "joined", **saved}  # from before there was a choice
    changes = ["The order of the data changes from here on, so this pass may repeat or skip some."]
    data = {key: identity[key] for key in ("--packing", "--data of checksum")}
    if reread and not data.items() <= saved.items():
        saved |= data
        changes.append("That release read the data differently, so it can't be compared.")
    base = saved["--lora on"]
    if base and recipe.lora and Path(base).resolve() == Path(recipe.model).resolve():
        saved["--lora on"] = identity["--lora on"]
        changes.append("It has only the path of its base model, whose weights can't be compared.")
    return saved, changes


def save(
    recipe: Recipe, model: nn.Module, optimizer: Any, step: int, identity: dict[str, Any]
) -> None:
    output, extra = recipe.output, {"step": step, "identity": identity, "version": _VERSION}

    def finish() -> None:
        # A SIGTERM's save between regular ones must not push one of those out.
        if recipe.keep and (recipe.saves_after(step) or not recipe.save_every):
            output.keep(recipe.checkpoint, step, recipe.keep)
        output.saving.unlink()

    progress.on_first_rank(recipe, lambda: output.saving.write_bytes(b""))
    with blaming_input(f"write {recipe.checkpoint}", *FILE_ERRORS):
        isoshard.save(recipe.checkpoint, model, optimizer, extra=extra, trainable_only=True)
    progress.on_first_rank(recipe, finish)
    progress.say(f"Saved step {step} in {recipe.checkpoint}")


def stage(
    recipe: Recipe, base: Base | None, tokenizer: Any, stops: Collection[int], *, resumed: bool
) -> None:
    """Write all of the model but its weights, to know before training that it will have room."""
    output = recipe.output
    if output.has_unpublished():
        output.publish()
        progress.say(f"Finished writing an earlier run's model to {recipe.out}")
    output.clear_staging()
    if base is not None:
        base.copy_companions(output.staging, new_template=recipe.chat_template is not None)
        tokenizer.save_pretrained(output.staging)
        if recipe.adapter_only:
            base.architecture()  # If it can't be built, say so before training.
        else:
            base.write_config(output.staging, _dtype(recipe, base))
        base.copy_code(output.staging)
        for token in base.write_generation_config(output.staging, stops):
            progress.say(
                f"{tokenizer.decode([token])} becomes a stop token in generation_config.json"
            )
    if resumed and (names := output.in_the_way()):
        progress.say(f"Moved {', '.join(names)} to {output.set_aside(names)}")
    output.require_room()


def export(recipe: Recipe, model: nn.Module, base: Base | None) -> None:
    what, adapter = ("adapter", "default") if recipe.adapter_only else ("model", None)
    staging = recipe.output.staging
    exported = staging / "weights"

    def publish() -> None:
        if base is not None and recipe.adapter_only:
            base.fit_adapter(exported)
        if base is not None and base.untrained and not recipe.adapter_only:
            base.complete(exported, staging)
        else:
            for path in [*exported.glob("*model*"), *exported.glob("adapter_config.json")]:
                shutil.move(path, staging / path.name, shutil.copyfile)
        shutil.rmtree(exported)
        recipe.output.publish()

    with blaming_input(f"write the {what} to {recipe.out}", *FILE_ERRORS):
        isoshard.export(exported, model, adapter=adapter, dtype=_dtype(recipe, base))
    progress.on_first_rank(recipe, publish)
    progress.say(f"Wrote the {what} to {recipe.out}")


def _dtype(recipe: Recipe, base: Base | None) -> torch.dtype:
    if recipe.export_dtype == "base":
        return torch.float32 if base is None else base.dtype
    return getattr(torch, recipe.export_dtype)
