"""`isoshard diff`."""

from pathlib import Path
from typing import Annotated

import typer

from isoshard.cli.errors import blaming_input
from isoshard.runtime.errors import UnverifiableError
from isoshard.runtime.terminal import printable

_Folder = Annotated[Path, typer.Argument(help="A run's folder.")]


def diff(a: _Folder, b: _Folder) -> None:
    """Find the first step in which two runs differ. Exits 0 if none does, 1 if one does."""
    from isoshard.run import comparing

    with blaming_input("read the runs", OSError):
        first, second = map(comparing.read_digests, (a, b))
        settings = [comparing.read_settings(each) | {"out": None} for each in (a, b)]
    if not (steps := sorted(first.keys() & second.keys())):
        raise UnverifiableError(f"{a} and {b} have no step in common to compare.")
    step = next((s for s in steps if comparing.what_differs(first[s], second[s])), None)
    if step is None:
        lines = [f"The runs agree in steps {steps[0]} to {steps[-1]}."]
        for folder, log in (a, first), (b, second):
            if max(log) > steps[-1]:
                lines.append(f"Only {folder} goes on, to step {max(log)}.")
    else:
        lines = [
            f"The runs part at step {step}: {comparing.what_differs(first[step], second[step])}."
        ]
        lines += [f"  {line}" for line in comparing.differences(first[step], second[step])]
    if steps[0] > 1:
        lines.append(f"Steps before {steps[0]} can't be compared: a log lacks their digests.")
    if changes := comparing.differences(*settings):
        lines += ["Settings and versions that differ:", *(f"  {line}" for line in changes)]
    else:
        lines.append("Their settings and versions are the same.")
    for line in lines:
        print(printable(line, keep=""))
    raise typer.Exit(0 if step is None else 1)
