"""`isoshard train`: starts ranks that run `isoshard.train`."""

import signal
from typing import Any

from isoshard.cli import launch
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.train import config
from isoshard.launch.failure import RankError
from isoshard.runtime import environment
from isoshard.train.checks import checked
from isoshard.train.recipe import Recipe

# After a SIGTERM, ranks finish their step and save. Whoever sent it may lose patience sooner.
_GRACE_SECONDS = 3600


def train(**options: Any) -> None:
    """Train a causal language model, to the same weights on any number of ranks."""
    with launch.not_retried():
        recipe = config.recipe_of(**options)
        ranks = launch.count_ranks(recipe.ranks, default=1)
        _check_ranks(recipe, ranks)
        recipe = checked(recipe)  # Before any rank starts, so that a mistake shows at once.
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


def _fit(recipe: Recipe) -> None:
    from isoshard.train.loop import fit

    fit(recipe)


def _check_ranks(recipe: Recipe, ranks: int) -> None:
    with blaming_input("lay the model out", ValueError):
        if environment.torchrun_restarts():
            recipe.layout.usable(ranks)
        else:
            recipe.layout.on(ranks)
    if recipe.max_restarts and launch.launched_ranks() and not environment.torchrun_restarts():
        raise InputError("Only the launcher can restart its ranks. Give torchrun --max-restarts.")
