"""The short version of benchmarks/survival.py, and how a job with restarts ends."""

import os
import random
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.launch.failure import RankError

SURVIVAL = Path(__file__).parents[2] / "benchmarks" / "survival.py"


@pytest.fixture
def memory(tmp_path, monkeypatch):
    (folder := tmp_path / "memory").mkdir()
    monkeypatch.setenv("ISOSHARD_SNAPSHOTS", str(folder))
    return folder


def test_random_kills_and_stops_of_ranks(tmp_path, memory):
    soak = runpy.run_path(str(SURVIVAL))
    faults = soak["random_faults"](soak["Spawned"].KINDS, 8, seed=0)
    counts, wrong = soak["soak"](soak["Spawned"](tmp_path, memory), faults)
    assert (counts.total(), wrong) == (8, [])


def test_torchrun_goes_on_without_a_silent_host_and_takes_it_back(tmp_path, memory):
    soak = runpy.run_path(str(SURVIVAL))
    job = soak["Elastic"](tmp_path, memory, (1, 1), namespaces=False, silence=2)
    _, wrong = soak["soak"](job, [("stop a host", "step", random.Random(0))])
    assert wrong == []
    sizes = "".join(line.split()[1] for line in (tmp_path / "steps").read_text().splitlines())
    assert "21" in sizes
    assert sizes.endswith("2")


def loop(folder, before_step):
    model = isoshard.shard(torch.nn.Linear(3, 3))
    with isoshard.Run(folder, model, snapshot_seconds=0) as run:
        for step in run.steps(10**6):
            before_step(step)


def test_a_job_that_gives_up_leaves_no_snapshot(tmp_path, memory):
    def fail(step):
        if step == 3:
            raise ValueError(f"{len(list(memory.rglob('*.slot')))} slots")

    with pytest.raises(RankError, match="4 slots"):
        isoshard.spawn(loop, 2, tmp_path / "out", fail, device="cpu", max_restarts=1)
    assert list(memory.iterdir()) == []


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launcher_saves_and_does_not_restart(tmp_path, memory, signum, capfd):
    def signal_launcher(step):
        if step == 1 and dist.get_rank() == 0:
            os.kill(launcher, signum)

    launcher, received = os.getpid(), []
    previous = signal.signal(signum, lambda number, _: received.append(number))
    try:
        with pytest.raises(RankError, match=f"SystemExit: {128 + signum}"):
            isoshard.spawn(loop, 2, tmp_path, signal_launcher, device="cpu", max_restarts=1)
    finally:
        signal.signal(signum, previous)
    assert received == [signum]
    assert (tmp_path / "checkpoint" / "manifest.json").exists()
    assert "Restart" not in capfd.readouterr().err
    assert list(memory.iterdir()) == []
