"""`isoshard diff`, `isoshard verify` and `--audit-every`."""

import json
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from isoshard.run import memory, settings
from isoshard.train.loss import Loss


@pytest.fixture
def train(isoshard_command, tmp_path, device):
    (tmp_path / "data.txt").write_text(topics["assignment"], encoding="utf-8")
    options = "--data", tmp_path / "data.txt", "--length", 16, "--batch-size", 2, "--steps", 4
    options += "--device", device.type, "--no-compile"
    return lambda out, *more: isoshard_command("train", *options, "--out", tmp_path / out, *more)


def write_run(folder, digests, batches, **options):
    folder.mkdir()
    settings.write(folder, options | {"out": folder})
    lines = [
        json.dumps({"step": step, "loss": 1.0, "digest": digest, "batch": batch})
        for step, (digest, batch) in enumerate(zip(digests, batches, strict=False), 1)
    ]
    (folder / "log.jsonl").write_text("\n".join([*lines, '{"step": 9, "dig']))
    return folder


@pytest.mark.parametrize(
    ("digests", "batches", "status", "finding"),
    [
        ("abc", "xyz", 0, "agree in steps 1 to 3"),
        ("ab", "xyz", 0, "agree in steps 1 to 2.\nOnly .*a goes on, to step 3"),
        ("aBC", "xyZ", 1, "part at step 2: the weights differ first, on the same data"),
        ("aBC", "xYZ", 1, "part at step 2: the data differ first"),
        ("abc", "xyZ", 1, "part at step 3: the data differ first"),
        ("Abc", [None] * 3, 1, "part at step 1: the weights differ, and no digest of the batch"),
    ],
)
def test_diff(digests, batches, status, finding, isoshard_command, tmp_path, capsys):
    a = write_run(tmp_path / "a", "abc", "xyz", lr=1, seed=0)
    b = write_run(tmp_path / "b", digests, batches, lr=2, seed=0, note="\x1b[2J")
    (b / settings.NAME).write_text((b / settings.NAME).read_text().replace(torch.__version__, "1"))
    assert isoshard_command("diff", a, b) == status
    printed = capsys.readouterr().out
    assert re.search(finding, printed)
    assert printed.partition("Settings and versions that differ:\n")[2].splitlines() == [
        "  lr: 1 vs 2",
        f"  versions.torch: {torch.__version__} vs 1",
        r"  note: unset vs \x1b[2J",
    ]


def test_diff_says_which_steps_it_could_not_compare(isoshard_command, tmp_path, capsys):
    a, b = write_run(tmp_path / "a", "abc", "xyz"), write_run(tmp_path / "b", [None, "B"], "xy")
    assert isoshard_command("diff", a, b) == 1
    assert "Steps before 2 can't be compared" in capsys.readouterr().out


def test_nothing_to_compare(isoshard_command, tmp_path, capsys):
    run, old = write_run(tmp_path / "run", "abc", "xyz"), tmp_path / "old"
    old.mkdir()
    (old / "log.jsonl").write_bytes(b'{"step": 1, "loss": 2.0, "norm": 1.0, "lr": 0.1}\n\xff\n[]\n')
    for arguments, reason in [
        (("diff", run, old), "has no digests to compare"),
        (("diff", old, old), "has no digests to compare"),
        (("diff", tmp_path / "missing", run), "is not a run's folder"),
        (("verify", old), "has no digests to compare"),
        (("verify", run), "isoshard.Rerun in place of isoshard.Run"),
    ]:
        assert isoshard_command(*arguments) == 2
        assert reason in capsys.readouterr().err


def test_a_run_verifies_on_other_layouts(train, isoshard_command, tmp_path, capfd):
    layout = "--ranks", 2, "--pipeline", 2, "--audit-every", 2, "--save-every", 2, "--keep", 2
    assert train("run", *layout) == train("plain") == 0
    run = tmp_path / "run"
    assert isoshard_command("diff", run, tmp_path / "plain") == 0
    before = {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}
    assert isoshard_command("verify", run) == 0
    assert "Steps 3 to 4 repeat bit for bit" in capfd.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))} == before

    moved = Path(shutil.copytree(run, tmp_path / "moved"))
    text = (moved / settings.NAME).read_text()
    (moved / settings.NAME).write_text(text.replace(torch.__version__, "1.0"))
    assert isoshard_command("verify", moved) == 2
    assert re.search(r"Can't tell.* torch: 1.0 vs", capfd.readouterr().err)
    (tmp_path / "data.txt").write_text(topics["calls"], encoding="utf-8")
    assert "Step 3 does not repeat: the data" in isoshard_command("verify", run)
    (tmp_path / "data.txt").unlink()
    assert isoshard_command("verify", run) == 2


def test_a_resumed_run_is_redone_from_its_last_change(train, isoshard_command, tmp_path, capfd):
    options = "--save-every", 1, "--keep", 9, "--resume", "--warmup", 0
    (tmp_path / "more.txt").write_text(topics["calls"], encoding="utf-8")
    assert train("run", *options, "--steps", 2) == 0
    options += "--data", tmp_path / "more.txt"
    assert train("run", *options, "--change-data") == 0
    assert train("run", *options, "--log-every", 3) == 0
    assert isoshard_command("verify", tmp_path / "run") == 0
    assert "Steps 3 to 4 repeat bit for bit" in capfd.readouterr().out
    assert isoshard_command("verify", tmp_path / "run", "--from", 1) == 2


def test_a_fault_is_found_by_an_audit_or_afterwards(train, isoshard_command, tmp_path, monkeypatch):
    compute, left = Loss.__call__, [0]

    def faulty(*args):
        loss, terms = compute(*args)
        left[0] -= 1
        return (loss * 1.001 if left[0] == 0 else loss), terms

    monkeypatch.setattr(Loss, "__call__", faulty)
    left[0] = 4  # in step 2
    assert train("spoiled") == 0
    assert "Step 2 does not repeat: the weights" in isoshard_command("verify", tmp_path / "spoiled")
    left[0] = 4
    assert "The audit failed" in train("audited", "--audit-every", 2)
    assert len((tmp_path / "audited" / "log.jsonl").read_text().splitlines()) == 1
    memory.remove_snapshots(tmp_path / "audited")
    assert "--audit-every needs --exact" in train("refused", "--audit-every", 1, "--no-exact")
