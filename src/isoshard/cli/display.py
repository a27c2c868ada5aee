"""How the commands print."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from rich import box
from rich.console import Console
from rich.table import Table

from isoshard.runtime.terminal import printable


def console() -> Console:
    """Standard output, on which names and paths are never read as markup."""
    return Console(markup=False, emoji=False, highlight=False)


def status(text: str) -> AbstractContextManager[object]:
    """Show what is going on until the block ends, if standard error is a terminal."""
    errors = Console(stderr=True)
    return errors.status(text, spinner="line") if errors.is_terminal else nullcontext()


def print_table(title: str, rows: Sequence[Mapping[str, str]]) -> None:
    """Print rows that have the same keys. A narrow terminal never cuts a figure short."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(rows[0]):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row.values())
    output = console()
    output.width = 1000
    output.print(printable(title, keep=""), table)
