"""Make faulthandler's dumps read like tracebacks."""

import re
import traceback

_THREAD = re.compile(r"^(Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(
    r"/(_pytest|pluggy)/|/isoshard/(testing/|runtime/(forkserver|launcher|spawn)\.py)|^<string>$"
)


def from_faulthandler(dump: str) -> str:
    """The main thread's frames with their source, outermost first, then the other threads'."""
    threads = []
    for section in reversed(_THREAD.split(dump)[2::2]):  # The main thread is dumped last.
        frames = [
            traceback.FrameSummary(file, int(line), name)
            for file, line, name in reversed(_FRAME.findall(section))
        ]
        own = [frame for frame in frames if not _HARNESS.search(frame.filename)]
        if frames:
            threads.append("".join(traceback.format_list(own or frames[-1:])))
    return "  Another thread:\n".join(threads)
