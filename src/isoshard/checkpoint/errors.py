"""The error for bad checkpoints, and raising an error on all ranks."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from isoshard.transport import Group
from isoshard.transport.group import BUILTIN_ERRORS


class CheckpointError(RuntimeError):
    """Saved weights or state are damaged, or do not fit the model."""


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"`{name}`" for name in names[:3]) + more


def damaged(path: Path, why: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {why}. Copy it again, or load an earlier save.")


def agreed(ranks: Group) -> AbstractContextManager[None]:
    """A block of local work. All ranks leave it together, and all raise if one does."""
    return ranks.agreed((CheckpointError, *BUILTIN_ERRORS))
