import json
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from typer.testing import CliRunner

from isoshard.cli import app

SCRIPT = """\
import argparse, os
import torch, torch.distributed as dist
from neighbour import make

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--reduce", choices=["mean", "sum", "alone"], default="mean")
    reduce = parser.parse_args().reduce
    model = make()
    optimizer = torch.optim.AdamW(model.parameters())
    if reduce != "alone":
        dist.init_process_group("gloo")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    while True:
        print("chatter")
        model(torch.randn(6, 4).chunk(ranks)[rank]).square().mean().backward()
        for param in model.parameters() if reduce != "alone" else ():
            dist.all_reduce(param.grad)
            param.grad /= ranks if reduce == "mean" else 1
        optimizer.step()
        optimizer.zero_grad()
"""
NEIGHBOUR = """\
import torch

def make():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)
"""
PLAIN = """\
import torch
from neighbour import make

model = make()
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
for _ in range(5):
    model(torch.randn(6, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    for name, source in {"train": SCRIPT, "neighbour": NEIGHBOUR, "plain": PLAIN}.items():
        (tmp_path / "code" / f"{name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def check(*arguments):
    return CliRunner().invoke(app, ["check", "--device", "cpu", *arguments], env={"COLUMNS": "200"})


def test_the_command_reports_a_difference_in_three_forms(folder):
    options = [
        "--device",
        "cpu",
        "--ranks",
        "2",
        "--steps",
        "2",
        "--json",
        "r.json",
        "--html",
        "r.html",
    ]
    command = [sys.executable, "-c", "from isoshard.cli import main; main()", "check"]
    command += ["code/train.py", *options, "--", "--reduce", "sum"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    # torch warns on a host without DNS.
    assert [line for line in done.stderr.splitlines() if "[c10d]" not in line] == []
    assert done.returncode == 1
    cause = "Every gradient is 2.00× too large: summed over ranks instead of averaged."
    assert done.stdout.splitlines()[:2] == ["DIFFERENT on 2 ranks: step 1, `weight`", cause]
    assert "chatter" not in done.stdout
    data = json.loads((folder / "r.json").read_text())
    assert (data["finding"]["message"], data["comparisons"][0]["steps"]) == (cause, 2)
    assert cause in (folder / "r.html").read_text(encoding="utf-8")
    assert check("code/train.py", *options).exit_code == 0  # Its own reports are replaced.
    assert json.loads((folder / "r.json").read_text())["verdict"] == "equal"


def test_a_file_that_appears_meanwhile_is_not_overwritten(folder):
    (folder / "other.py").write_text(f"open({str(folder / 'r.json')!r}, 'a').write('results')")
    result = check("other.py", "--json", "r.json")
    assert result.exit_code == 2 and "not a report" in result.output
    assert (folder / "r.json").read_text().startswith("results")


def test_a_correct_script_exits_with_0():
    result = check("code/train.py", "--ranks", "2,3")
    assert result.exit_code == 0, result.output
    assert "EQUAL on 2 ranks" in result.output
    assert "EQUAL on 3 ranks" in result.output


def test_sigterm_leaves_no_records_behind(folder, monkeypatch):
    (folder / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    (folder / "stop.py").write_text(
        f"import os, signal\nos.kill({os.getpid()}, {signal.SIGTERM:d})\nsignal.pause()"
    )
    assert check("stop.py", "--ranks", "1", "--reference", "stop.py").exit_code == 130
    assert not list((folder / "tmp").iterdir())


def test_a_reference_script():
    result = check("code/train.py", "--reference", "code/plain.py")
    assert result.exit_code == 1
    assert "weight_decay is 0.01 on the ranks and 0.5 in one process" in result.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["code/train.py", "--", "--reduce", "max"], "invalid choice: 'max'"),
        (["code/train.py", "--", "--reduce", "alone"], "made no process group"),
        (["code/neighbour.py"], "No optimizer step"),
        (["missing.py"], "does not exist"),
        (["code/train.py", "--ranks", "two"], "not a list of rank counts"),
        (["code/train.py", "--ranks", "1"], "2 or more"),
        (["code/train.py", "--steps", "0"], "steps must be"),
        (["code/train.py", "--html", "nowhere/r.html"], "Can't write"),
        (["code/train.py", "--json", "code/train.py"], "not a report"),
        (["code/train.py", "--html", "code/neighbour.py"], "not a report"),
        (["code/train.py", "--json", "r", "--html", "r"], "the same file"),
    ],
)
def test_what_cannot_be_told_exits_with_2(arguments, words):
    result = check(*arguments)
    assert result.exit_code == 2
    assert words in result.output
