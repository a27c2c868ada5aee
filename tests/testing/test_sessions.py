"""Whole pytest sessions: side by side, interrupted, and with no ranks at all."""

import re
import signal
from pathlib import Path

import psutil
import pytest
from support import accelerator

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
ON_A_PRETEND_GPU = """
import os, sys, pytest, torch

@pytest.mark.ranks(1, device="cpu")
def test_cpu():
    assert os.environ["SEEN_BY_CONFTEST"] == ""

@pytest.mark.ranks(2, device="cuda")
def test_shared(rank):
    assert (os.environ["SEEN_BY_CONFTEST"], os.environ["LOCAL_RANK"]) == ("0", "0")
    assert torch.accelerator.current_device_index() == 0
    assert "asks" in sys.modules and "initializes" not in sys.modules
"""
PRETEND_CONFTEST = """
import os, torch, pretend

torch.distributed.get_default_backend_for_device = lambda device: "gloo"
if "SEEN_BY_CONFTEST" not in os.environ:  # The main process.
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    torch.accelerator.current_device_index()
os.environ["SEEN_BY_CONFTEST"] = os.environ["CUDA_VISIBLE_DEVICES"]
"""


def test_ranks_start_clean_whatever_has_used_the_accelerator(start_pytest):
    files = {
        "pretend.py": Path(accelerator.__file__).read_text() + "install(1)",
        "asks.py": "import torch; torch.accelerator.is_available()",
        "initializes.py": "import torch; torch.accelerator.current_device_index()",
        "pytest.ini": "[pytest]\nranks_preload = pretend initializes asks",
        "conftest.py": PRETEND_CONFTEST,
        "test_ranks.py": ON_A_PRETEND_GPU,
    }
    output = start_pytest(files).finish().output
    assert "2 passed" in output, output
    assert re.findall(r"isoshard: (\w+) was not preloaded", output) == ["initializes"]


def test_the_manuals_examples_pass_in_two_sessions_at_once_and_under_xdist(start_pytest):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    files = {f"test_example_{index}.py": source for index, source in enumerate(examples)}
    files |= {"test_failing.py": FAILING, "test_warning.py": WARNING}
    sessions = [start_pytest(files), start_pytest(files, "-n2")]
    for session in sessions:
        session.finish()
        assert "1 failed, 8 passed" in session.output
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
