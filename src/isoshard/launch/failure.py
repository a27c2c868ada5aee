"""What went wrong on which rank, and who is to blame."""

import errno
import re
import signal
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field

from isoshard.runtime.errors import AuditError, causes, is_lost_peer, name_ranks

_THREAD = re.compile(r"^(Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(
    r"/(_pytest|pluggy)/|/isoshard/(testing/|launch/(forkserver|launcher|spawn)\.py)|^<string>$"
)
# What a network or a remote file system reports when it falters.
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


@dataclass(frozen=True)
class Failure:
    """One rank's exception or death."""

    rank: int
    summary: str  # Follows the rank's name: "raised ValueError: ...", "was killed by SIGSEGV".
    traceback: str = ""
    lost_peer: bool = False
    stack: str = ""  # The traceback's frames alone.
    exitcode: int | None = None  # Set if the process died. Negative for a signal.
    repeats: bool = False  # New ranks would fail in the same way.
    is_local: bool = True  # The cause may lie in this rank's device.
    suspects: tuple[int, ...] = ()  # The ranks that failed an audit.
    when: float = field(default_factory=time.monotonic)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> "Failure":
        account = traceback.TracebackException.from_exception(error)
        account.stack[:] = _without_harness(account.stack)
        summary = f"raised {type(error).__name__}: {account}".splitlines()[0].removesuffix(": ")
        whole, stack = "".join(account.format()), "".join(account.stack.format())
        audits = [each for each in causes(error) if isinstance(each, AuditError)]
        lost_peer, suspects = is_lost_peer(error), tuple(audits[0].suspects) if audits else ()
        is_local = not lost_peer and any(map(_may_pass, causes(error)))
        repeats = not (lost_peer or audits or is_local)
        return cls(rank, summary, whole, lost_peer, stack, None, repeats, is_local, suspects)

    @classmethod
    def from_death(cls, rank: int, exitcode: int) -> "Failure":
        summary = f"exited with status {exitcode} before finishing"
        if exitcode < 0:
            names = {each.value: each.name for each in signal.Signals}
            summary = f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}"
        if exitcode == -signal.SIGKILL:
            summary += ", which often means that memory ran out"
        return cls(rank, summary, exitcode=exitcode)


class RankError(RuntimeError):
    """A rank raised, died or did not finish in time.

    Attributes:
        rank: The rank to blame. None after a timeout, or if ranks only lost their peers.
        traceback: The traceback of the exception that this error leads with, or "".
        signal: The number of the signal that killed `rank`, or None.
        timeout: The limit in seconds, if it was exceeded, or None.
        stacks: By rank, where each one was that had not returned.
        failures: Every rank's exception or death, the ones to blame first.
    """

    def __init__(
        self,
        ranks: int,
        failures: Sequence[Failure],
        stacks: dict[int, str],
        timeout: float | None = None,
    ) -> None:
        super().__init__(ranks, failures, stacks, timeout)
        # Earliest first, but ranks that lost a peer last, and like failures together by rank.
        ordered = sorted(failures, key=lambda each: (each.lost_peer, each.when))
        self.failures = [each for group in alike(ordered) for each in group]
        self.timeout = timeout
        self.stacks = {each.rank: each.traceback for each in reversed(self.failures)} | stacks
        self._returned = set(range(ranks)) - set(self.stacks)
        first = self.failures[0] if self.failures else None
        self.rank = first.rank if first and not first.lost_peer else None
        self.traceback = first.traceback if first else ""
        self.signal = -first.exitcode if first and first.exitcode and first.exitcode < 0 else None

    def __str__(self) -> str:
        return "\n\n".join(self.paragraphs())

    def paragraphs(self, omit: Sequence[Failure] = ()) -> list[str]:
        """The report: the cause, then what became of the other ranks."""
        blamed = [each for each in self.failures if not each.lost_peer]
        lost = [each for each in self.failures if each.lost_peer]
        paragraphs = []
        if self.timeout is not None:
            late = name_ranks(self.stacks)
            paragraphs.append(f"Timed out: {late} did not finish in {self.timeout:g} s.")
        for group in alike([each for each in blamed or lost if each not in omit]):
            who = name_ranks({each.rank for each in group}).capitalize()
            where = group[0].traceback or self.stacks[group[0].rank]
            paragraphs.append(f"{who} {group[0].summary}\n{where}".rstrip())
        return paragraphs + self._bystanders(lost if blamed else [])

    def _bystanders(self, lost: Sequence[Failure]) -> list[str]:
        """Where the ranks were that are not to blame."""
        failed = {each.rank for each in self.failures}
        places: dict[tuple[str, str], list[int]] = {}
        for rank in sorted(set(self.stacks) - failed):
            stack = self.stacks[rank] or "  (no Python stack: the process did not answer)"
            places.setdefault(("had not finished, at:", stack), []).append(rank)
        for each in lost:
            places.setdefault(("only lost a peer, at:", each.stack), []).append(each.rank)
        if self._returned:
            places["had finished.", ""] = sorted(self._returned)
        return [
            f"{name_ranks(ranks).capitalize()} {state}\n{stack}".rstrip()
            for (state, stack), ranks in places.items()
        ]


def _may_pass(error: BaseException) -> bool:
    """Whether a device or the network failed, and not the program or its input."""
    import torch

    if isinstance(error, torch.AcceleratorError | torch.distributed.DistError):
        return "device-side assert" not in str(error)  # an index out of range, say
    return isinstance(error, ConnectionError) or (
        isinstance(error, OSError) and error.errno in _PASSING
    )


def alike(failures: Sequence[Failure]) -> list[list[Failure]]:
    """Group failures that read the same, so that each is shown once."""
    groups: dict[tuple[str, str], list[Failure]] = {}
    for each in failures:
        groups.setdefault((each.summary, each.traceback), []).append(each)
    return [sorted(group, key=lambda each: each.rank) for group in groups.values()]


def stacks_in(dump: str) -> str:
    """faulthandler's frames with their source: the main thread's, then the other threads'."""
    threads = []
    for section in reversed(_THREAD.split(dump)[2::2]):  # The main thread is dumped last.
        frames = [
            traceback.FrameSummary(file, int(line), name)
            for file, line, name in reversed(_FRAME.findall(section))
        ]
        if frames:
            threads.append("".join(traceback.format_list(_without_harness(frames))))
    return "  Another thread:\n".join(threads)


def _without_harness(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not _HARNESS.search(frame.filename)] or list(frames[-1:])
