"""The short version of benchmarks/survival.py, and how a job with restarts ends."""

import os
import random
import re
import runpy
import signal
import socket
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.launch.failure import RankError
from isoshard.launch.launcher import Launcher
from isoshard.runtime.device import current_job
from isoshard.transport import links


@pytest.fixture
def memory(tmp_path, monkeypatch):
    (folder := tmp_path / "memory").mkdir()
    monkeypatch.setenv("ISOSHARD_SNAPSHOTS", str(folder))
    return folder


@pytest.fixture
def survival(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("survival")


def test_random_kills_and_stops_of_ranks(survival, tmp_path, memory):
    faults = survival.random_faults(survival.Spawned.KINDS, 5, seed=0)
    counts, wrong = survival.soak(survival.Spawned(tmp_path, memory), faults)
    assert (counts.total(), wrong) == (5, [])


def test_torchrun_goes_on_without_a_silent_host_and_takes_it_back(survival, tmp_path, memory):
    """On loopback, since not every host lets a user make namespaces."""
    job = survival.Elastic(tmp_path, memory, workers=(1, 1, 1), namespaces=False)
    _, wrong = survival.soak(job, [("stop a host", "save", random.Random(0))])
    assert wrong == []
    sizes = "".join(str(ranks) for _, ranks, _ in survival.rows(tmp_path / "steps"))
    assert re.fullmatch("3.*2.*3", sizes)


WORKER = """
import os, isoshard, torch, torch.distributed as dist

def work():
    isoshard.init(device="cpu")
    attempt, device = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), os.environ["LOCAL_RANK"]
    place = f"{dist.get_rank()} of {dist.get_world_size()}"
    os.write(1, f"ran {attempt}: {device} as {place}\\n".encode())
    dist.barrier()
    if attempt == 0:
        raise isoshard.AuditError("flipped", [0])
    if device == "1":
        raise torch.AcceleratorError("uncorrectable ECC error")

isoshard.elastic(work)
"""


def test_torchrun_leaves_out_a_suspect_and_a_device_that_keeps_failing(survival, tmp_path):
    (script := tmp_path / "worker.py").write_text(WORKER)
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    flags = {"nproc-per-node": 3, "max-restarts": 3, "local-addr": "127.0.0.1"}
    flags |= {"rdzv-backend": "c10d", "rdzv-endpoint": f"127.0.0.1:{store.port}"}
    flags |= {"rdzv-conf": "is_host=0"}
    variables = {"TMPDIR": str(tmp_path), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    worker, log = partial(runpy.run_path, str(script)), tmp_path / "log"
    main = partial(survival.be_torchrun, flags, variables, None, log, worker)
    with Launcher.current() as launcher, closing(launcher.start(0, main)) as agent:
        agent.wait(survival.PATIENCE_SECONDS)
    assert agent.exitcode == 0, log.read_text()
    assert sorted(re.findall("ran (.*)", log.read_text())) == [
        *("0: 0 as 0 of 3", "0: 1 as 1 of 3", "0: 2 as 2 of 3"),
        *("1: 1 as 0 of 2", "1: 2 as 1 of 2"),
        *("2: 1 as 0 of 2", "2: 2 as 1 of 2"),
        "3: 2 as 0 of 1",
    ]
    assert "Worker 1 waits idle, because it failed twice in a row." in log.read_text()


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


def test_an_interrupted_job_can_be_resumed(tmp_path, memory):
    def interrupt(step):
        if step == 3:
            os.kill(launcher, signal.SIGINT)

    launcher = os.getpid()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            isoshard.spawn(loop, 1, tmp_path / "out", interrupt, device="cpu", max_restarts=1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert list(memory.rglob("*.record"))


def test_a_rank_that_is_killed_while_it_connects_leaves_no_socket(tmp_path, memory, monkeypatch):
    def connect():
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            socket.socket.listen = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        links.can_listen(current_job())

    monkeypatch.setenv("TMPDIR", str(memory))
    isoshard.spawn(connect, 1, device="cpu", max_restarts=1)
    assert list(memory.iterdir()) == []


def test_a_second_run_of_the_same_ranks_is_no_restart(tmp_path):
    def twice():
        model = isoshard.shard(torch.nn.Linear(3, 3))
        for _ in range(2):
            with isoshard.Run(tmp_path, model, save_every=1, resume=False) as run:
                list(run.steps(1))

    with pytest.raises(RankError, match="holds an earlier run"):
        isoshard.spawn(twice, 1, device="cpu", max_restarts=1)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launcher_saves_and_does_not_restart(tmp_path, memory, signum, capfd):
    def signal_launcher(step):
        if step == 1 and dist.get_rank() == 0:
            os.kill(os.getppid(), signum)  # Slurm signals the fork server too.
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
