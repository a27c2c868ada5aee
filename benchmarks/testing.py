"""The cost of a trivial two-rank test under isoshard's plugin and under torch's own classes.

Each suite is a whole pytest process, timed from outside, and the suites take turns. torch's
classes need the expecttest package.

    python benchmarks/testing.py [--tests 50] [--rounds 3] [--only warm|fresh]
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from importlib.metadata import version
from pathlib import Path

PRELUDE = """
import torch
import torch.distributed as dist

def body():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
"""
# Each defines the class `Base`.
SUITES = {
    "isoshard, warm ranks": """
from isoshard.testing import DistributedTest
class Base(DistributedTest):
    reuse_dist_env = True
    def check(self): body()
""",
    "MultiProcContinuousTest": """
from torch.testing._internal import common_distributed
class Base(common_distributed.MultiProcContinuousTest):
    world_size = 2
    @classmethod
    def backend_str(cls): return "gloo"
    def check(self): body()
""",
    "isoshard, fresh ranks": """
from isoshard.testing import DistributedTest
class Base(DistributedTest):
    reuse_dist_env = False
    def check(self): body()
""",
    "isoshard.spawn in a test": """
import isoshard
class Base:
    def check(self): isoshard.spawn(body, 2, device="cpu")
""",
    "MultiProcessTestCase": """
from torch.testing._internal import common_distributed
class Base(common_distributed.MultiProcessTestCase):
    world_size = 2
    def setUp(self):
        super().setUp()
        self._spawn_processes()
    def check(self):
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        body()
        dist.destroy_process_group()
""",
}


def run(suite: str, tests: int) -> tuple[float, float]:
    """The seconds that the whole run took, and the median of its tests after the first."""
    methods = "".join(f"    def test_{index:03}(self): self.check()\n" for index in range(tests))
    with tempfile.TemporaryDirectory() as folder:
        source = f"{PRELUDE}{SUITES[suite]}class TestCost(Base):\n{methods}"
        Path(folder, "test_cost.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "--junitxml=times.xml", "--ranks-device=cpu"]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        whole = time.perf_counter() - start
        if f"{tests} passed" not in done.stdout:
            sys.exit(f"{suite} did not pass:\n{done.stdout}{done.stderr}")
        cases = ElementTree.parse(Path(folder, "times.xml")).iter("testcase")
        return whole, statistics.median([float(case.attrib["time"]) for case in cases][1:])


def compare(title: str, counts: dict[str, int], rounds: int, *, whole: bool) -> None:
    """Print medians over the rounds, and their ratios to the last suite's."""
    runs = [{suite: run(suite, tests) for suite, tests in counts.items()} for _ in range(rounds)]
    medians = {
        suite: [statistics.median(each[suite][column] for each in runs) for column in (0, 1)]
        for suite in counts
    }
    peer = list(medians.values())[-1]
    print(f"\n{title:28}{'tests':>6}{'whole run':>12}{'a test':>11}{'ratio':>8}")
    for suite, (total, each) in medians.items():
        ratio = total / peer[0] if whole else each / peer[1]
        print(f"{suite:28}{counts[suite]:6}{total:10.1f} s{each * 1000:8.0f} ms{ratio:8.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tests", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("warm", "fresh"))
    options = parser.parse_args()
    if options.tests < 2 or options.rounds < 1:
        parser.error("give at least 2 tests and 1 round")
    print(
        f"torch {version('torch')}, pytest {version('pytest')}, "
        f"Python {platform.python_version()}, {os.cpu_count()} cores of {platform.machine()}"
    )
    warm, continuous, fresh, spawn, per_test = SUITES
    if options.only != "fresh":
        counts = {warm: options.tests, continuous: options.tests}
        compare("Ratio of whole runs", counts, options.rounds, whole=True)
    if options.only != "warm":
        few = min(options.tests, 10)
        counts = {fresh: few, spawn: few, per_test: min(few, 4)}
        compare("Ratio per test", counts, options.rounds, whole=False)


if __name__ == "__main__":
    main()
