"""`isoshard check`: whether a script trains on several ranks as it does in one process."""

import errno
import re
import signal
import traceback
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from isoshard.cli import display, launch
from isoshard.cli.errors import message, no_room
from isoshard.runtime.terminal import printable

_STATUS = {"equal": 0, "different": 1, "inconclusive": 2}
_STYLES = {"equal": "bold green", "different": "bold red", "inconclusive": "bold yellow"}
# How the JSON and the page begin.
_REPORT = re.compile(
    rb'\{\n "verdict": "\w+",\n "identical": \w+,\n "finding": '
    rb"|<!doctype html>.*<title>isoshard check: ",
    re.DOTALL,
)


def check(
    script: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A script written for torchrun.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own arguments, after `--`.")
    ] = None,
    ranks: Annotated[str, typer.Option(help="Rank counts, such as 2,4.")] = "2",
    steps: Annotated[int, typer.Option(help="Optimizer steps to compare.")] = 3,
    reference: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            help="A plain one-process script. It gets the same arguments.",
            show_default="the script on one rank",
        ),
    ] = None,
    rtol: Annotated[
        float, typer.Option(help="The relative error to allow whatever the rounding noise.")
    ] = 0.0,
    timeout: Annotated[float, typer.Option(help="Seconds after which a run counts as hung.")] = 300,
    device: launch.Device = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write every figure here.")
    ] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write the report as a page here.")
    ] = None,
) -> None:
    """Tell whether a training script computes the same on several ranks as in one process.

    The exit status is 0 if it does, 1 if it does not, and 2 if the check could not tell.
    """
    # Mistakes are usage errors, since those exit with 2, and 1 would mean "different".
    if launch.launched_ranks():
        raise typer.BadParameter("check starts its own ranks. Run it without torchrun.")
    try:
        counts = [int(count) for count in ranks.split(",")]
    except ValueError:
        problem = f"{ranks!r} is not a list of rank counts, such as 2,4."
        raise typer.BadParameter(problem, param_hint="--ranks") from None
    for option, path in (("--json", json_file), ("--html", html_file)):
        if path:
            _check_output(option, path)
    if json_file and html_file and json_file.samefile(html_file):
        raise typer.BadParameter("--json and --html name the same file.")

    from isoshard import parity
    from isoshard.parity.runs import Script

    passed = tuple(arguments or ())
    # Unwind as on Ctrl-C, so that the records are deleted.
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # as under nohup
    }
    try:
        with Console(stderr=True).status("Starting") as status:
            report = parity.check(
                Script(str(script), passed),
                ranks=counts,
                steps=steps,
                reference=Script(str(reference), passed) if reference else None,
                rtol=rtol,
                timeout=timeout,
                device=device,
                progress=lambda what: status.update(f"Running {what}"),
            )
        text = Text(str(report))
        for each in report.comparisons:
            text.highlight_words([each.headline], _STYLES[each.verdict])
        display.console().print(text, soft_wrap=True)
        for path, render in ((json_file, report.to_json), (html_file, report.to_html)):
            if path:
                _refuse_foreign(path)  # Another job may have written it since.
                path.write_text(render(), encoding="utf-8")
    except Exception as error:
        expected = isinstance(error, ValueError | OSError) or no_room(error)
        typer.echo(message(error) if expected else printable(traceback.format_exc()), err=True)
        raise typer.Exit(_STATUS["inconclusive"]) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    raise typer.Exit(_STATUS[report.verdict])


def _check_output(option: str, path: Path) -> None:
    """Refuse before the runs, not after them."""
    try:
        _refuse_foreign(path)
        path.touch()
    except OSError as error:
        problem = f"Can't write {printable(str(path), keep='')}: {error.strerror}."
        raise typer.BadParameter(problem, param_hint=option) from None


def _refuse_foreign(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(500)) and not _REPORT.match(start):
                reason = "It is not a report of `isoshard check`, so choose another name"
                raise FileExistsError(errno.EEXIST, reason, str(path))
