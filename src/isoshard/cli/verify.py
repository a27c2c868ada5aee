"""`isoshard verify`."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import isoshard
from isoshard.cli import launch
from isoshard.cli.errors import blaming_input
from isoshard.runtime.errors import UnverifiableError
from isoshard.train.recipe import Recipe


def verify(
    run: Annotated[Path, typer.Argument(help="The --out of isoshard train.")],
    start: Annotated[
        int | None,
        typer.Option(
            "--from", min=0, help="A checkpoint's step, or 0.", show_default="the oldest, or 0"
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="The most steps to redo.", show_default="all")
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=256, help="Local ranks.", show_default="the fewest"),
    ] = None,
    device: launch.Device = None,
) -> None:
    """Redo a run's steps, and compare their digests. Exits 0 if they repeat, 1 if not."""
    from isoshard.run import comparing

    with blaming_input(f"read {run}", OSError):
        comparing.read_digests(run)
        recorded = comparing.read_settings(run)
    if not {"data", "out", "model", "exact"} <= recorded.keys():
        raise UnverifiableError(
            f"{run} has no settings of isoshard train. To verify a loop of your own, run it with "
            "isoshard.Rerun in place of isoshard.Run."
        )
    recipe = Recipe.read(run)
    if not recipe.exact or recipe.reduce_format:
        raise UnverifiableError("Can't tell: bits don't repeat with --no-exact or --reduce-format.")
    with blaming_input("lay the model out", ValueError):
        ranks = recipe.layout.usable(launch.count_ranks(ranks, recipe.layout.fewest_ranks))
    if device is None and recorded.get("hardware", {}).get("device") == "cpu":
        device = "cpu"
    launch.run(_redo, recipe, run, start, steps, ranks=ranks, threads=recipe.threads, device=device)


def _redo(recipe: Recipe, run: Path, start: int | None, count: int | None) -> None:
    from isoshard.run import comparing, rerun
    from isoshard.train.loop import fit

    rerun.require_same_kernels(comparing.read_settings(run))  # before the model is built
    with tempfile.TemporaryDirectory(prefix="isoshard-") as scratch:
        recipe = replace(recipe, out=Path(scratch), resume=False, tensorboard=False)
        recipe = replace(recipe, eval_data=None, eval_every=None, profile=False)
        # Other data than a checkpoint's show in the batches' digests.
        recipe = replace(recipe, audit_every=None, change_data=True)
        fit(recipe, functools.partial(isoshard.Rerun, run, start=start, count=count))
