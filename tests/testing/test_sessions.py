"""Whole pytest sessions: side by side, interrupted, and with no ranks at all."""

import re
import signal
from pathlib import Path

import psutil
import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "testing.md"
WARNING = """
import warnings
import pytest

@pytest.mark.ranks(2)
def test_warns():
    warnings.warn("usual")
    warnings.warn("unusual", type("Odd", (Warning,), {}))
"""
FAILING = """
import pytest

@pytest.mark.ranks(2)
def test_fails(rank):
    assert rank == 0
"""
HANGING = """
import signal, subprocess, time, pytest

signal.signal(signal.SIGINT, signal.default_int_handler)

@pytest.mark.ranks(3)
def test_leaves_a_rank_idle():
    pass

@pytest.mark.ranks(2)
def test_hangs():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    print("hanging")
    time.sleep(600)
"""
PLAIN = """
import sys, psutil

def test_plain():
    assert "torch" not in sys.modules
    assert not psutil.Process().children()
"""


def test_the_manuals_examples_pass_in_two_sessions_at_once_and_under_xdist(start_pytest):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    files = {f"test_example_{index}.py": source for index, source in enumerate(examples)}
    files |= {"test_failing.py": FAILING, "test_warning.py": WARNING}
    sessions = [start_pytest(files), start_pytest(files, "-n2")]
    for session in sessions:
        session.finish()
        assert "1 failed, 10 passed" in session.output
        assert "UserWarning: usual" in session.output
        assert "Odd: unusual" in session.output
        assert "Rank 1 of 2 failed:" in session.reports["test_fails"][0]["text"]


def test_nothing_survives_ctrl_c(start_pytest):
    session = start_pytest({"test_hanging.py": HANGING}, "--capture=no")
    seen = 0
    while seen < 2:
        line = session.process.stdout.readline()
        assert line
        seen += line.count("hanging\n")
    started = session.process.children(recursive=True)
    assert len(started) == 6  # The server, three ranks and two children.
    session.process.send_signal(signal.SIGINT)
    assert session.finish().process.returncode == pytest.ExitCode.INTERRUPTED
    assert not [each for each in psutil.wait_procs(started, 10)[1] if each.status() != "zombie"]


def test_a_project_without_ranks_does_not_import_torch(start_pytest):
    session = start_pytest({"test_plain.py": PLAIN}).finish()
    assert session.categories("test_plain") == ["passed"]
    assert "isoshard:" not in session.output
