"""`make test-gpu`, rehearsed on CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

from isoshard.runtime.device import VISIBLE_DEVICES

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_report.py"
SUITE = """
import pytest

@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(4))
def test_small(number):
    assert number < 2, "too large"
"""


def run(*arguments):
    environment = os.environ | dict.fromkeys(VISIBLE_DEVICES, "")
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_host_without_a_gpu_is_told_so(tmp_path):
    done = run("--out", tmp_path / "report.md")
    assert (done.returncode, "finds no GPU" in done.stderr) == (1, True)
    assert not (tmp_path / "report.md").exists()


def test_the_report_has_the_setup_the_failures_and_the_benchmarks(tmp_path):
    (tmp_path / "test_sample.py").write_text(SUITE)
    options = "--device=cpu", "--workers=0", "--out", tmp_path / "report.md"
    done = run(*options, "--short", "--", tmp_path / "test_sample.py")
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "| commit | " in report and "| torch | 2." in report
    assert "| all | 1 | 1 | 0 |" in report and "too large" in report
    assert "Failed:" not in report, report
    sent = dict(re.findall(r"^\| (floor|fsdp2|isoshard)\S* \|.* (\S+) \|$", report, re.MULTILINE))
    assert float(sent["floor"]) == 0 < min(float(sent["fsdp2"]), float(sent["isoshard"]))
    assert re.search(r"\| MXFP8, both ways \|.* \| 0 \|", report)
