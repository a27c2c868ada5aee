"""`spawn` in a script of its own, where signals can be sent to the caller."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

SAVING = """
import os, signal, sys, time, psutil, isoshard

class Greeting(str): ...

def greet():
    return Greeting(f"hello from {os.environ['RANK']}")

def save_on_sigterm():
    stop = []
    signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
    print("ready")
    while not stop:
        time.sleep(0.01)
    if os.environ["RANK"] == "0":
        raise RuntimeError("a peer's failure does not cut the time to save")
    time.sleep(0.5)
    print("saved")

import isoshard.launch.supervisor
isoshard.launch.supervisor._GRACE_SECONDS = 0
greetings = isoshard.spawn(greet, 2, device="cpu")
print(greetings, type(greetings[0]) is Greeting, psutil.Process().children(recursive=True))
isoshard.spawn(save_on_sigterm, 2, device="cpu")
print("went on after SIGTERM")
"""
STUBBORN = """
import signal, subprocess, time, isoshard

def stubborn():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    print("ready")
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
isoshard.spawn(stubborn, 2, device="cpu")
"""


@contextmanager
def script(source, folder):
    (folder / "script.py").write_text(source)
    # The working folder is one that others can write to.
    (shared := folder / "shared").mkdir()
    (shared / "json.py").write_text("raise SystemExit('imported from the working folder')")
    command, environment = (
        [sys.executable, folder / "script.py"],
        os.environ | {"TMPDIR": str(folder)},
    )
    with psutil.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=shared, env=environment
    ) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_script_needs_no_main_guard_and_sigterm_lets_its_ranks_save(tmp_path):
    with script(SAVING, tmp_path) as process:
        assert process.stdout.readline() == "['hello from 0', 'hello from 1'] True []\n"
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        process.terminate()
        assert process.communicate(timeout=120)[0] == "saved\n"
        assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_no_process_or_store_outlives_the_caller(signum, tmp_path):
    with script(STUBBORN, tmp_path) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        started = process.children(recursive=True)
        assert len(started) == 5  # The server, two ranks and their children.
        assert list(tmp_path.glob("isoshard-*/*.store"))
        process.send_signal(signum)
        # The ranks and their children hold this pipe open for as long as they live.
        assert process.communicate(timeout=120)[0] == ""
        assert not [each for each in psutil.wait_procs(started, 10)[1] if each.status() != "zombie"]
    assert not list(tmp_path.glob("isoshard-*"))
