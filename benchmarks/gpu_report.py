"""Run the tests on ranks that share this host's GPUs, then the GPU benchmarks, and write a report.

python benchmarks/gpu_report.py [--short] [--only tests] [--out FILE] [-- PYTEST ARGUMENTS]

It tests this checkout, installed or not, with the packages that the interpreter already has.
`--device cpu` rehearses it with tiny benchmarks.
"""

import argparse
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections import Counter, defaultdict
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SHORT_TESTS_A_FILE = 2
BENCHMARKS = {
    "full": [
        "throughput.py",
        "linear_loss.py",
        "one_rank.py --model 0.4b --tokens 1024 floor fsdp2 isoshard isoshard+exact",
        "one_rank.py --model 0.4b --tokens 1024 floor+graph fsdp2+graph isoshard+exact+graph",
        "one_rank.py --model 0.4b --tokens 1024 isoshard+exact+replay isoshard+replay+checkpoint",
        "one_rank.py --model llama-8b floor fsdp2 isoshard isoshard+exact isoshard+fp8",
        "one_rank.py --model llama-8b floor+compile isoshard+exact+compile",
        "one_rank.py --model llama-8b isoshard+exact+compile+matmul isoshard+compile+matmul+replay",
        "one_rank.py --model llama-8b --link 50 fsdp2 isoshard isoshard+exact isoshard+fp8",
        "one_rank.py --model llama-8b --link 50 fsdp2+reduce16 isoshard+fp8+matmul+compile",
        "quant_gpu.py",
    ],
    "short": [
        "throughput.py chats",
        "one_rank.py --model 1b floor fsdp2 isoshard",
        "one_rank.py --model 0.4b --tokens 1024 floor+graph isoshard+exact isoshard+exact+replay",
        "quant_gpu.py --calls 5",
    ],
    "cpu": [
        "throughput.py --size tiny",
        "linear_loss.py --small",
        "one_rank.py --model small --tokens 8 --steps 1 --threads 1 floor fsdp2 isoshard+exact",
        "quant_gpu.py --size 128 --calls 1",
    ],
}


def use_this_checkout(scratch):
    """Put the source on the path. pytest finds the plugin only through a package's metadata."""
    paths = [str(ROOT / "src")]
    if not metadata.entry_points(group="pytest11", name="isoshard"):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        plugin = project["entry-points"]["pytest11"]["isoshard"]
        (folder := scratch / f"isoshard-{project['version']}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: isoshard\nVersion: {project['version']}\n")
        (folder / "entry_points.txt").write_text(f"[pytest11]\nisoshard = {plugin}\n")
        paths.append(str(scratch))
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))


def output_of(*command):
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL)
    return ""


def describe(args):
    import torch

    from isoshard.cli.bench.measure import setup

    found = setup()
    commit = args.commit or output_of("git", "describe", "--always", "--dirty").strip()
    query = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"
    facts = {"command": shlex.join(sys.argv), "commit": commit or "unknown", **found["hardware"]}
    facts["GPUs and driver"] = "; ".join(output_of("nvidia-smi", *query).splitlines()) or None
    facts |= found["versions"] | {"torch": torch.__version__}
    if torch.distributed.is_nccl_available():
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items())
    return f"# isoshard on {args.device}\n\n| | |\n| --- | --- |\n{rows}"


def pytest_collection_modifyitems(items):
    """For --short, this file is a plugin too: keep a few evenly spaced multi-rank tests a file."""
    files = defaultdict(list)
    for item in items:
        if item.get_closest_marker("ranks"):
            files[item.path].append(item)
    strides = [(each, math.ceil(len(each) / SHORT_TESTS_A_FILE)) for each in files.values()]
    items[:] = [item for each, stride in strides for item in each[::stride]]


def run_tests(args, scratch):
    """The report's section, and whether all passed."""
    results = scratch / "results.xml"
    command = [sys.executable, "-m", "pytest", "-q", f"--ranks-device={args.device}"]
    command += [f"-n{args.workers}", "--dist=worksteal", "--tb=short", f"--junitxml={results}"]
    command += ["-p", "benchmarks.gpu_report"] * args.short + args.pytest
    start = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT) as pytest:
        # An interrupted pytest still reports the tests that it has run.
        limit = threading.Timer(60 * args.minutes, pytest.send_signal, [signal.SIGINT])
        limit.daemon = True
        limit.start()
    limit.cancel()
    counts, failures = defaultdict(Counter), []
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        if not case.get("name"):  # The test that was interrupted.
            continue
        problem = next((each for each in case if each.tag in ("failure", "error")), None)
        skipped = case.find("skipped") is not None
        outcome = "failed" if problem is not None else "skipped" if skipped else "passed"
        counts["/".join(case.get("classname").split(".")[:2])][outcome] += 1
        if problem is not None:
            name = f"{case.get('classname')}::{case.get('name')}"
            failures.append(f"### {name}\n\n```\n{(problem.text or '')[:4000]}\n```")
    counts["all"] = sum(counts.values(), Counter())
    ending = "were interrupted" if pytest.returncode == 2 else f"exited with {pytest.returncode}"
    lines = [f"## Tests\n\nThey {ending} after {time.monotonic() - start:.0f} s.\n"]
    lines.append("| tests | passed | failed | skipped |\n" + "| --- " * 4 + "|")
    for name, count in counts.items():
        lines.append(f"| {name} | {count['passed']} | {count['failed']} | {count['skipped']} |")
    return "\n\n".join(["\n".join(lines), *failures]), pytest.returncode == 0


def run_benchmark(line, device):
    command = [sys.executable, *f"benchmarks/{line}".split(), "--device", device]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    problem = f"\nFailed:\n\n```\n{done.stderr[-4000:]}\n```" if done.returncode else ""
    section = f"## `python benchmarks/{line}`\n\n{done.stdout}{problem}"
    print(section, flush=True)
    return section, done.returncode == 0


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pytest", nargs="*", help="pytest's own arguments, after --")
    parser.add_argument("--short", action="store_true", help="a sample, in about ten minutes")
    parser.add_argument("--only", choices=["tests", "benchmarks"])
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--device", help="default: the accelerator")
    # Every worker's ranks take memory and time slices on the same GPU.
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() // 2, 8))
    parser.add_argument("--minutes", type=float, help="after which the tests are interrupted")
    parser.add_argument("--commit", help="for a copy that git does not know")
    args = parser.parse_args()
    args.minutes = args.minutes or (3 if args.short else 24 * 60)
    return args


def main(args, scratch):
    use_this_checkout(scratch)
    from isoshard.runtime.device import preferred_type

    if args.device != "cpu" and preferred_type() == "cpu":
        sys.exit(f"torch in {sys.executable} finds no GPU. `make test` runs the tests on CPU.")
    args.device = args.device or preferred_type()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(describe(args), encoding="utf-8")
    failed = False

    def add(section, passed):  # At once, so that a run that is killed leaves what it has.
        nonlocal failed
        failed |= not passed
        with args.out.open("a", encoding="utf-8") as report:
            report.write(f"\n{section.rstrip()}\n")

    if args.only != "benchmarks":
        add(*run_tests(args, scratch))
    if args.only != "tests":
        size = "cpu" if args.device == "cpu" else "short" if args.short else "full"
        for line in BENCHMARKS[size]:
            add(*run_benchmark(line, args.device))
    print(f"{'FAILED' if failed else 'Passed'}. The report is in {args.out}")
    sys.exit(int(failed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(parse(), Path(folder))
