"""Errors that callers tell apart. Any other bad argument is a plain ValueError or TypeError."""

import re
from collections.abc import Iterable, Iterator

# Backends have no exception type for a peer that is gone or late, so only the text tells.
_BACKEND = re.compile(r"gloo|[NXH]CCL", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"(closed|reset) by peer|Broken pipe|Connection refused|Socket (unexpectedly )?closed"
    r"|[Tt]imed out|(Read|Write|Connect) (timeout|error)|pair closure|No route|unreachable"
    r"|remote process exited|RemoteError|was aborted"
)
_STORE_TIMEOUT = re.compile("Wait timeout|Timeout waiting for key")  # a FileStore's


class MismatchError(RuntimeError):
    """Ranks made different calls, or gave one call things that must be equal and are not."""


class PeerError(RuntimeError):
    """Another rank died, got stuck or failed. The rank that raises this is not at fault."""


class AuditError(RuntimeError):
    """Two ranks got different gradients from one micro-batch. All ranks raise this.

    `suspects` has the ranks to blame, and is empty if the audit can't tell which they are.
    """

    def __init__(self, message: str, suspects: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.suspects = tuple(suspects)


class RerunError(RuntimeError):
    """A step that was done again has another digest than its run logged."""


class UnverifiableError(RuntimeError):
    """There is nothing to compare, or no reason why the bits should be the same."""


class MissingArgumentError(ValueError):
    """A `problem` that an argument would solve. A command, which has none to pass, omits `how`."""

    def __init__(self, problem: str, how: str) -> None:
        super().__init__(problem, how)
        self.problem = problem

    def __str__(self) -> str:
        return " ".join(self.args)


class WeightWriteError(RuntimeError):
    """A pass wrote to a weight that was gathered only to be read."""

    def __init__(self, weight: str) -> None:
        super().__init__(weight)
        self.weight = weight

    def __str__(self) -> str:
        return (
            f"`{self.weight}` was written to during a forward or backward pass, or inside a "
            "read-only `gathered`. Such a write is lost, or applied once per rank. Edit weights "
            "between steps, inside `with isoshard.gathered(module, write=True):`, or pass this "
            "parameter to `shard(..., ignore=...)`."
        )


class ConversionError(RuntimeError, ValueError):
    """A model that has been spread over ranks would not give the one-process result."""


class ExactnessWarning(UserWarning):
    """A condition of `exact=True` is broken: results are right, but may differ in rounding."""


class EndOfStage(BaseException):
    """Ends a pipeline stage's call of the model. It is no failure, and no model may catch it."""

    def __init__(self, output: object) -> None:
        self.output = output


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def is_lost_peer(error: BaseException | None) -> bool:
    """Whether `error` says that a peer is gone or late, or was raised from one that does."""
    import torch.distributed as dist  # The pytest plugin and `--help` import this module.

    for each in causes(error):
        if isinstance(each, PeerError | dist.DistStoreError | dist.DistNetworkError):
            return True
        text = str(each) if isinstance(each, RuntimeError) else ""
        if (_BACKEND.search(text) and _PEER_GONE.search(text)) or _STORE_TIMEOUT.match(text):
            return True
    return False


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
