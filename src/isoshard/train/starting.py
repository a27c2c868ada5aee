"""What comes before a recipe's run, on each rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

import isoshard
from isoshard.launch import restarts
from isoshard.run.memory import snapshots_of
from isoshard.runtime.errors import WeightWriteError
from isoshard.runtime.inputs import InputError
from isoshard.train import diagnosis, kernels, models
from isoshard.train.checks import checked
from isoshard.train.recipe import Recipe
from isoshard.transport import Group


@contextmanager
def settled(recipe: Recipe) -> Iterator[Recipe]:
    """Join the ranks and set torch up. Gives the recipe with its defaults, for those ranks.

    In the block, an error that an option would cure becomes one that names the option.
    """
    isoshard.init(device=recipe.device)
    torch.set_num_threads(recipe.threads)
    recipe = checked(recipe)
    _start_anew_unless_resuming(recipe)
    layout = recipe.layout.refit(Group.world().size)
    recipe = replace(recipe, **{axis: getattr(layout, axis) for axis in recipe.layout.axes})
    try:
        with kernels.chosen(recipe) as recipe, diagnosis.advising_on_memory(recipe):
            yield recipe
    except WeightWriteError as error:
        raise models.written_weight_error(recipe.model, error.weight) from error


def _start_anew_unless_resuming(recipe: Recipe) -> None:
    """A restart always resumes."""
    world = Group.world()
    if recipe.resume or world.any(restarts.is_claimed(snapshots_of(recipe.out))):
        return
    if world.any(recipe.has_checkpoint()):
        raise InputError(
            f"{recipe.checkpoint} holds an earlier run. Pass --resume to go on with it, or choose "
            "another --out."
        )
    if recipe.output.lineage.exists():  # An earlier run's snapshots then count no more.
        recipe.output.lineage.unlink(missing_ok=True)
