"""Readable stacks: with source lines, and without the frames that only run the user's code."""

import re
import traceback
from collections.abc import Sequence

_THREAD = re.compile(r"^(Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(
    r"/(_pytest|pluggy)/|/isoshard/(testing/|launch/(forkserver|launcher|spawn)\.py)|^<string>$"
)


def from_faulthandler(dump: str) -> str:
    """The main thread's frames with their source, outermost first, then the other threads'."""
    threads = []
    for section in reversed(_THREAD.split(dump)[2::2]):  # The main thread is dumped last.
        frames = [
            traceback.FrameSummary(file, int(line), name)
            for file, line, name in reversed(_FRAME.findall(section))
        ]
        if frames:
            threads.append("".join(traceback.format_list(without_harness(frames))))
    return "  Another thread:\n".join(threads)


def without_harness(frames: Sequence[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not _HARNESS.search(frame.filename)] or list(frames[-1:])
