"""The command line. Commands import torch only once they run, so that `--help` is quick."""

import io
import sys

import typer

from isoshard.cli.bench import bench
from isoshard.cli.check import check
from isoshard.cli.errors import InputError
from isoshard.cli.plan import plan
from isoshard.cli.train import train

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(train)
app.command()(check)
app.command()(plan)
app.command()(bench)


@app.callback()
def _describe() -> None:
    """Sharded PyTorch training that gives the one-process result."""


def main() -> None:
    from isoshard.launch.failure import RankError

    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal must not cost a run's results.
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="isoshard")
    except (InputError, RankError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, InputError) else error
        sys.exit(f"error: {cause}")
