"""What the commands say when the disk is full, or a name is not safe to show."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from isoshard.train import saving

BRIEF = "--steps", 1, "--length", 8, "--batch-size", 2, "--device", "cpu"
NASTY, ESCAPED = "a\x1b[2J\u202eb", "a\\x1b[2J\\u202eb"


@pytest.fixture
def train(isoshard_command, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "words " * 9}))
    return lambda *more: isoshard_command("train", "--data", tmp_path / "data.jsonl", *BRIEF, *more)


def assert_one_message(message):
    assert message.startswith("error: Can't write") and "\n" not in message.strip(), message
    assert "No space left on device. Free some space" in message


def fill_the_disk(*_):
    Path("/dev/full").write_text("x")


def fill_the_disk_in_a_library(*_):
    raise Exception("No space left on device (os error 28)")  # As tokenizers does.


@pytest.mark.parametrize("fault", [fill_the_disk, fill_the_disk_in_a_library])
def test_a_full_disk_in_this_process(train, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(saving, "export", fault)
    assert_one_message(train("--out", tmp_path / "out"))


def test_a_full_disk_on_a_rank(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["isoshard.cli.train"], "_fit", fill_the_disk)
    assert_one_message(train("--out", tmp_path / "out", "--ranks", 2))


def test_a_full_disk_under_standard_output():
    command = [sys.executable, "-m", "isoshard", "--help"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert_one_message(done.stderr)


def test_names_are_escaped(train, isoshard_command, tmp_path, capsys):
    assert train("--out", tmp_path / NASTY) == 0
    assert ESCAPED in capsys.readouterr().out
    assert ESCAPED in train("--out", tmp_path / "out", "--data", NASTY)
    assert isoshard_command("check", __file__, "--json", f"{NASTY}/report.json") == 2
    assert ESCAPED in capsys.readouterr().err


def test_arguments_are_escaped_in_usage_errors_and_stay_on_one_line(train, tmp_path, capsys):
    assert train("--out", tmp_path / "out", NASTY) == 2
    assert ESCAPED in capsys.readouterr().err
    assert "a\\nb" in train("--out", tmp_path / "out", "--data", "a\nb")
