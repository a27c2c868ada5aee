"""The checks of a recipe's files that need no ranks, and no torch."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from isoshard.data import paths
from isoshard.runtime.inputs import InputError, blaming_input, optional
from isoshard.train.recipe import Packing, Recipe


def checked(recipe: Recipe) -> Recipe:
    """The recipe with its `packing` settled, if a run can write to `out` and harm nothing."""
    packing = recipe.packing or paths.usual_packing(
        recipe.files, recipe.encoding, plain=recipe.plain_text, weighted=bool(recipe.data_weight)
    )
    if recipe.tensorboard:
        optional("tensorboard", "--tensorboard", "tensorboard")
    if not recipe.built_in and Path(recipe.model).resolve() == recipe.out.resolve():
        raise InputError("--out would overwrite the model that --model names. Choose another.")
    if recipe.out.resolve() in [path.resolve() for path in recipe.files]:
        raise InputError(
            f"{recipe.out} holds the data, and the logs would join it. Choose another --out."
        )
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
    return replace(recipe, packing=Packing(packing))
