"""`isoshard.check` on ten scripts in the styles of tutorials, each correct and with a planted bug.

python benchmarks/check_scripts.py [--ranks 2] [--verbose] [NAME ...]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from isoshard.launch.launcher import Launcher

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import scripts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(scripts.SCRIPTS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--verbose", action="store_true")
    options, wrong = parser.parse_args(), 0
    for name in options.names:
        for expected in None, scripts.SCRIPTS[name][0]:
            runs, start = [], time.monotonic()
            report = scripts.check(
                name, bug=bool(expected), ranks=options.ranks, progress=runs.append
            )
            cause = report.finding and report.finding.cause
            wrong += (is_wrong := cause != expected or any(Path().iterdir()))
            took = f"{len(runs)} runs, {time.monotonic() - start:.0f} s"
            print(
                f"{name}{' --bug' * bool(expected)}: {report.verdict}, {cause}; {took}", flush=True
            )
            if is_wrong or options.verbose:
                print(report, *Path().iterdir(), flush=True)
    print(f"{wrong} wrong")
    return wrong


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Launcher():
        sys.exit(min(main(), 1))
