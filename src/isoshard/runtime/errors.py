"""Errors that concern several ranks. A bad argument is a plain ValueError or TypeError."""

from collections.abc import Iterable


class MismatchError(RuntimeError):
    """Ranks made different calls, or gave one call things that must be equal and are not."""


class PeerError(RuntimeError):
    """Another rank died, got stuck or failed. The rank that raises this is not at fault."""


class ExactnessWarning(UserWarning):
    """A condition of `exact=True` is broken: results are right, but may differ in rounding."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Word a set of ranks briefly: "rank 1", "ranks 0, 2-5"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank {listed}" if listed.isdigit() else f"ranks {listed}"
