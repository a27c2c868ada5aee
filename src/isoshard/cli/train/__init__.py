"""`isoshard train`: the checks that need no ranks. `isoshard.train` has the rest."""

import signal
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from isoshard.cli import launch
from isoshard.cli.errors import InputError, blaming_input, optional
from isoshard.cli.train import config
from isoshard.data import paths
from isoshard.launch import restarts
from isoshard.launch.failure import RankError
from isoshard.runtime import environment
from isoshard.runtime.errors import WeightWriteError
from isoshard.train.recipe import Packing, Recipe

# After a SIGTERM, ranks finish their step and save. Whoever sent it may lose patience sooner.
_GRACE_SECONDS = 3600


def train(**options: Any) -> None:
    """Train a causal language model, to the same weights on any number of ranks."""
    with launch.not_retried():
        recipe = _with_packing(config.recipe_of(**options))
        ranks = launch.count_ranks(recipe.ranks, default=1)
        _check(recipe, ranks)
    try:
        launch.run(
            _fit,
            recipe,
            ranks=ranks,
            threads=recipe.threads,
            device=recipe.device,
            grace=_GRACE_SECONDS,
            max_restarts=recipe.max_restarts,
            max_silence=recipe.max_silence,
            layout=recipe.layout,
        )
    except RankError as error:
        if error.signal != signal.SIGKILL:  # That is how the kernel frees memory.
            raise
        from isoshard.train.diagnosis import memory_advice

        raise InputError(f"{error}\n\n{memory_advice(recipe, on_host=True)}") from error


vars(train)["__signature__"] = config.signature()


def _with_packing(recipe: Recipe) -> Recipe:
    usual = paths.usual_packing(recipe.files, recipe.encoding, plain=recipe.plain_text)
    return replace(recipe, packing=recipe.packing or Packing(usual))


def _fit(recipe: Recipe) -> None:
    from isoshard.run.memory import snapshots_of
    from isoshard.transport import Group

    world = Group.world()
    if not world.any(restarts.is_claimed(snapshots_of(recipe.out))):
        _start(recipe, has_checkpoint=world.any(recipe.has_checkpoint()))
    fit_here(recipe)


def fit_here(recipe: Recipe, rerun: Any = None) -> None:
    """Train on the ranks that there are. `rerun` is as for `fit`."""
    from isoshard.train import diagnosis, kernels, models
    from isoshard.train.loop import fit
    from isoshard.transport import Group

    layout = recipe.layout.refit(Group.world().size)
    recipe = replace(recipe, **{axis: getattr(layout, axis) for axis in recipe.layout.axes})
    try:
        with kernels.chosen(recipe) as settled, diagnosis.advising_on_memory(settled):
            fit(settled, rerun)
    except WeightWriteError as error:
        raise models.written_weight_error(recipe.model, error.weight) from error


def _check(recipe: Recipe, ranks: int) -> None:
    with blaming_input("lay the model out", ValueError):
        if environment.torchrun_restarts():
            recipe.layout.usable(ranks)
        else:
            recipe.layout.on(ranks)
    if recipe.max_restarts and launch.launched_ranks() and not environment.torchrun_restarts():
        raise InputError("Only the launcher can restart its ranks. Give torchrun --max-restarts.")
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


def _start(recipe: Recipe, *, has_checkpoint: bool) -> None:
    """At the first start, and not at a restart, which always resumes."""
    if recipe.resume:
        return
    if has_checkpoint:
        raise InputError(
            f"{recipe.checkpoint} holds an earlier run. Pass --resume to go on with it, or choose "
            "another --out."
        )
    if recipe.output.lineage.exists():  # An earlier run's snapshots then count no more.
        recipe.output.lineage.unlink(missing_ok=True)
