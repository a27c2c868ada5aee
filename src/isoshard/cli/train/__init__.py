"""`isoshard train`: the checks that need no ranks. recipe.py has the options, loop.py the rest."""

import signal
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from isoshard.cli import launch
from isoshard.cli.errors import InputError, blaming_input, optional
from isoshard.cli.train import config, text
from isoshard.cli.train.recipe import Packing, Recipe
from isoshard.runtime.errors import WeightWriteError

# After a SIGTERM, ranks finish their step and save. Whoever sent it may lose patience sooner.
_GRACE_SECONDS = 3600


def train(**options: Any) -> None:
    """Train a causal language model, to the same weights on any number of ranks."""
    recipe = config.recipe_of(**options)
    firsts = [
        next(text.records(path, recipe.encoding, plain=recipe.plain_text)) for path in recipe.files
    ]
    if recipe.packing is None:
        is_text = all("text" in record.fields for record in firsts)
        recipe = replace(recipe, packing=Packing.joined if is_text else Packing.apart)
    ranks = launch.count_ranks(recipe.ranks, default=1)
    _check(recipe, ranks)
    if not launch.run(
        _fit,
        recipe,
        ranks=ranks,
        threads=recipe.threads,
        device=recipe.device,
        grace=_GRACE_SECONDS,
    ):
        raise typer.Exit(128 + signal.SIGTERM)


vars(train)["__signature__"] = config.signature()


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
    for path in Path(recipe.model), *recipe.files:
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
