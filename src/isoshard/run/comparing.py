"""Where two runs' logs part, and how their settings differ. It needs no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isoshard.run import settings
from isoshard.runtime.errors import UnverifiableError

Entry = Mapping[str, Any]  # a line of a log


def read_digests(folder: Path) -> dict[int, Entry]:
    """The lines of a run's log that have a digest, by their step. There is at least one."""
    # A run's log has the first name only if a file of the user's has the second.
    paths = [folder / "isoshard-log.jsonl", folder / "log.jsonl"]
    if (path := next(filter(Path.is_file, paths), None)) is None:
        raise UnverifiableError(f"{folder} is not a run's folder: it has no log.jsonl.")
    entries = {}
    with path.open("rb") as log:
        for line in log:
            with suppress(ValueError):  # A kill may have cut it short.
                match json.loads(line):
                    case {"step": int(step), "digest": str()} as entry:
                        entries[step] = entry
    if not entries:
        raise UnverifiableError(
            f"{path} has no digests to compare. Its run has finished no step, or is of an earlier "
            "release."
        )
    return entries


def read_settings(folder: Path) -> dict[str, Any]:
    """Empty if the run has none."""
    path = settings.find(folder)
    try:
        return settings.read(path) if path else {}
    except ValueError as error:
        raise UnverifiableError(f"{path} is damaged: {error}") from error


def what_differs(first: Entry, second: Entry) -> str | None:
    """For two lines of one step, after earlier ones that agree."""
    batches = first.get("batch"), second.get("batch")
    if all(batches) and batches[0] != batches[1]:
        return "the data differ first"
    if first["digest"] == second["digest"]:
        return None
    if all(batches):
        return "the weights differ first, on the same data"
    return "the weights differ, and no digest of the batch shows whether the data do"


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """A line for each key whose values differ, those in tables included."""
    lines = []
    for key in {**first, **second}:
        a, b = first.get(key), second.get(key)
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            lines += [f"{key}.{line}" for line in differences(a, b)]
        elif a != b:
            a, b = ("unset" if each is None else each for each in (a, b))
            lines.append(f"{key}: {a} vs {b}")
    return lines
