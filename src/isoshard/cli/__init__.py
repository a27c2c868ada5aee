"""The command line. Commands import torch only once they run, so that `--help` is quick."""

import io
import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from isoshard.cli.bench import bench
from isoshard.cli.check import check
from isoshard.cli.diff import diff
from isoshard.cli.errors import InputError, message, no_room
from isoshard.cli.launch import not_retried
from isoshard.cli.plan import plan
from isoshard.cli.train import train
from isoshard.cli.verify import verify
from isoshard.runtime.errors import AuditError, PeerError, RerunError, UnverifiableError
from isoshard.runtime.terminal import printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer's usage errors quote arguments, and have no public class
            if hasattr(error, "format_message"):
                error.message = printable(error.message, keep="")  # type: ignore[attr-defined]
                with not_retried():
                    raise
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(train)
app.command()(diff)
app.command()(verify)
app.command()(check)
app.command()(plan)
app.command()(bench)


@app.callback()
def _describe() -> None:
    """Sharded PyTorch training that gives the one-process result."""


def main() -> None:
    from isoshard.launch.failure import RankError

    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII terminal must not cost a run's results.
        sys.stdout.reconfigure(errors="replace", line_buffering=True)
    try:
        app(prog_name="isoshard")
    except Exception as error:
        cause = error.__cause__ if isinstance(error, RankError) else error
        is_comparing = sys.argv[1:2] in (["diff"], ["verify"])  # Their status 1 means "differs".
        if is_comparing and isinstance(cause, UnverifiableError | InputError):
            print(message(cause), file=sys.stderr)
            sys.exit(2)
        if cause and (isinstance(cause, InputError | RerunError) or no_room(cause)):
            sys.exit(message(cause))
        if isinstance(error, RankError | PeerError | AuditError):
            sys.exit(message(error))
        raise
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Python would try again at exit, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
