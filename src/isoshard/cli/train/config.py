"""`--config`: a TOML file that gives the flags other defaults."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import typer

from isoshard.cli.errors import InputError
from isoshard.train.recipe import Recipe, read_options


def _use(call: typer.Context, path: Path | None) -> None:
    if path is not None:
        call.default_map = read_options(path)


Config = Annotated[
    Path | None,
    typer.Option(is_eager=True, callback=_use, help="A TOML file of options. Flags override it."),
]


def recipe_of(call: typer.Context, config: Config = None, **options: Any) -> Recipe:
    steps, epochs = (call.get_parameter_source(name) for name in ("steps", "epochs"))
    if options["epochs"] is not None and steps == epochs:
        raise InputError("--epochs takes the place of --steps. Give only one.")
    if steps is not None and steps.name == "COMMANDLINE":  # It overrides the file's epochs.
        options["epochs"] = None
    return Recipe(**options)


def signature() -> inspect.Signature:
    """That of `recipe_of`, with a parameter for each field. From it typer makes the options."""
    *own, _ = inspect.signature(recipe_of).parameters.values()
    return inspect.Signature([*own, *inspect.signature(Recipe).parameters.values()])
