"""The trainer's `Run`, and its final model."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError, manifest
from isoshard.data.corpus import pool_state
from isoshard.runtime.inputs import InputError, blaming_input
from isoshard.train import progress
from isoshard.train.base import Base
from isoshard.train.recipe import Recipe

FILE_ERRORS = (OSError, CheckpointError)
_OF_DATA = "--packing", "--data of checksum"


@contextmanager
def running(
    recipe: Recipe,
    model: nn.Module,
    optimizer: Any,
    corpus: isoshard.Corpus,
    base: Base | None,
    tokenizer: Any,
    rerun: Any,
) -> Iterator[isoshard.Run]:
    """The recipe's run, resumed if it has begun."""
    identity = recipe.identity(corpus.checksum, base.checksum() if base and recipe.lora else None)
    changes: list[str] = []

    def upgrade(extra: dict[str, Any]) -> None:
        # The first release shuffled by a stride, read fewer formats and fields, and named LoRA's
        # base by its path.
        if "version" not in extra:
            saved = extra["identity"]
            extra["identity"], changes[:] = _upgraded(recipe, saved, identity, reread=corpus.reread)
        extra.setdefault("state/data", pool_state(extra["identity"].get("--data of checksum")))
        for key in _OF_DATA:
            if (before := extra["identity"].get(key)) != identity[key] and not recipe.change_data:
                raise InputError(
                    f"The run in {recipe.out} was trained with {key} {before}, not "
                    f"{identity[key]}. Pass the same again, or add --change-data."
                )
            extra["identity"][key] = identity[key]

    what = "redo the run's steps" if rerun else f"resume the run in {recipe.out}"
    with blaming_input(what, *FILE_ERRORS):
        progress.on_first_rank(recipe, lambda: _require_same_optimizer(recipe, "muon" in optimizer))
        run = (rerun or partial(isoshard.Run, recipe.out))(
            model,
            optimizer,
            state={"data": corpus},
            settings=recipe.settings,
            identity=identity,
            save_every=recipe.save_every,
            keep=recipe.keep,
            snapshot_multiple=recipe.audit_every or 1,
            snapshot_seconds=recipe.snapshot_seconds,
            trainable_only=True,
            upgrade=upgrade,
            say=progress.say,
        )
    if run.step > recipe.steps:
        raise InputError(f"The run in {recipe.out} is already at step {run.step}. Raise --steps.")
    if changes and rerun is None:
        progress.say(
            f"Warning: {recipe.checkpoint} is from an earlier release. " + " ".join(changes)
        )
    if rerun is None:
        progress.on_first_rank(
            recipe, lambda: stage(recipe, base, tokenizer, corpus.stops, resumed=run.step > 0)
        )
    try:
        with blaming_input(f"write to the folder {recipe.out}", *FILE_ERRORS), run:
            yield run
    except SystemExit:
        progress.say("Pass --resume to go on.")
        raise


def _require_same_optimizer(recipe: Recipe, has_muon: bool) -> None:
    found = manifest.find(recipe.checkpoint)
    if found and ("muon" in manifest.read(found)["optimizers"]) != has_muon:
        other = "adamw" if has_muon else "muon"
        raise InputError(
            f"{recipe.checkpoint} was trained with --optimizer {other}, not {recipe.optimizer}. "
            "Pass the same again, or choose another --out."
        )


def _upgraded(
    recipe: Recipe, saved: dict[str, Any], identity: dict[str, Any], *, reread: bool
) -> tuple[dict[str, Any], list[str]]:
    """A first version's identity in today's terms, and what the user must be told."""
    saved = {"--packing": "joined", **saved}  # from before there was a choice
    changes = ["The order of the data changes from here on, so this pass may repeat or skip some."]
    data = {key: identity[key] for key in _OF_DATA}
    if reread and not data.items() <= saved.items():
        saved |= data
        changes.append("That release read the data differently, so it can't be compared.")
    base = saved["--lora on"]
    if base and recipe.lora and Path(base).resolve() == Path(recipe.model).resolve():
        saved["--lora on"] = identity["--lora on"]
        changes.append("It has only the path of its base model, whose weights can't be compared.")
    return saved, changes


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
