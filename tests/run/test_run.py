"""`Run` on disk: resuming, the log, saves and signals."""

import errno
import math
import os
import re
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.runs import CrashError, crash, log_of, train

import isoshard
from isoshard.checkpoint import CheckpointError, saving
from isoshard.run import leader, settings
from isoshard.runtime.errors import MismatchError
from isoshard.transport import Group

pytestmark = pytest.mark.ranks(2)


def test_a_run_resumes_from_its_save_with_all_its_state(tmp_path):
    options = {"save_every": 2, "keep": 2, "snapshot_seconds": math.inf, "settings": {"size": 8}}
    crash(tmp_path / "broken", 5, **options)
    assert len(log_of(tmp_path / "broken")) == 5
    assert train(tmp_path / "broken", 7, stage=1, **options) == 4
    assert train(tmp_path / "whole", 7) == 0
    assert (log := log_of(tmp_path / "broken")) == log_of(tmp_path / "whole")
    assert [*log[-1]] == ["step", "loss", "rows", "digest", "batch"]
    assert len({line[key] for line in log for key in ("digest", "batch")}) == 14
    kept = sorted(path.name for path in (tmp_path / "broken").glob("checkpoint*"))
    assert kept == ["checkpoint", "checkpoint-6", "checkpoint-7"]
    assert settings.read(tmp_path / "broken")["size"] == 8


def test_the_log_has_the_digest_after_the_step(tmp_path, device):
    model = isoshard.shard(torch.nn.Linear(3, 2, device=device))
    with isoshard.Run(tmp_path, model) as run:
        for _ in run.steps(1):
            run.log(values=(values := torch.ones(2, device=device)))
            values += 1
            torch.nn.init.zeros_(model.bias)
            run.log(bias=model.bias)
            torch.nn.init.ones_(model.weight)
    line = {"step": 1, "values": [1, 1], "bias": [0, 0], "digest": isoshard.digest(model)}
    assert log_of(tmp_path) == [line]


@pytest.mark.parametrize("source", [{"save_every": 1, "snapshot_seconds": math.inf}, {}])
def test_other_settings_are_refused_and_change_nothing(tmp_path, source):
    crash(tmp_path, 2, settings={"lr": 1, "data": Path("a")}, **source)
    before = log_of(tmp_path), settings.read(tmp_path)
    for other in {"lr": 2, "data": Path("a")}, {"data": Path("a")}:
        with pytest.raises(CheckpointError, match="was trained with lr 1, not"):
            train(tmp_path, settings=other)
    assert (log_of(tmp_path), settings.read(tmp_path)) == before
    assert train(tmp_path, settings={"lr": 2}, identity={"lr": 1, "data": "a"}) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, host_memory, rank, number):
    def send(run):
        if (run.step, rank) == (2, 1):
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    with pytest.raises(SystemExit, match=str(128 + number)):
        train(tmp_path / "out", during=send, snapshot_seconds=0)
    assert signal.getsignal(number) == before and not list(host_memory.iterdir())
    assert train(tmp_path / "out") == 3


@pytest.mark.filterwarnings("ignore:This (DataLoader will create|process .* is multi-threaded)")
def test_a_signal_that_also_ends_a_loaders_worker_saves(tmp_path):
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))

    def send(run):
        next(batches)
        worker = batches._workers[0].pid
        os.kill(os.getpid(), signal.SIGUSR1)
        os.kill(worker, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)

    with pytest.raises(SystemExit):
        train(tmp_path, during=send)
    batches._shutdown_workers()
    assert train(tmp_path) == 1


def test_training_goes_on_during_a_save_whose_failure_is_raised(tmp_path, rank, monkeypatch):
    def write_file(*args):
        assert stepped.wait(30)
        if rank == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args)

    def note(run):
        if run.step == 3:
            stepped.set()
            if fails:
                raise CrashError

    original, stepped = saving._write_file, threading.Event()
    monkeypatch.setattr(saving, "_write_file", write_file)
    fails = False
    with pytest.raises(OSError, match="No space"):
        train(tmp_path / "a", during=note, save_every=2)
    stepped.clear()
    fails = True
    with pytest.raises(CrashError) as raised:
        train(tmp_path / "b", during=note, save_every=2)
    assert "No space" in raised.value.__notes__[0]


def test_a_grad_scaler_and_state_that_differs_between_ranks(tmp_path, rank, device):
    model = torch.nn.Linear(3, 2)
    for total, scale in (1, 8.0), (2, 2.0):
        scaler, mine = torch.amp.GradScaler(device.type, scale), {"row": rank * total}
        with isoshard.Run(tmp_path, model, state={"s": scaler, "m": mine}, save_every=1) as run:
            assert len(list(run.steps(total))) == 1
    assert (scaler.get_scale(), mine) == (8.0, {"row": rank})


def test_mistakes_are_named(tmp_path):
    model = torch.nn.Linear(3, 2)
    for options, words in [
        ({"save_every": 0}, "positive integer"),
        ({"snapshot_seconds": math.nan}, "0 or more"),
        ({"state": {"position": 3}}, "can't change in place"),
        ({"state": {"average": model}}, "as `model`"),
        ({"settings": {"rank": dist.get_rank()}}, "different options"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
            isoshard.Run(tmp_path, model, **options)
    with pytest.raises(RuntimeError, match="Enter the run"):
        next(isoshard.Run(tmp_path, model).steps(1))
    with isoshard.Run(tmp_path, model, save_every=1) as run:
        for _ in run.steps(1):
            with pytest.raises(ValueError, match="its own 'step'"):
                run.log(step=1)
        with pytest.raises(RuntimeError, match="inside"):
            run.log(loss=1)
    with pytest.raises(FileExistsError, match="earlier run"):
        isoshard.Run(tmp_path, model, resume=False)
    with pytest.raises(CheckpointError, match=re.escape("has no state['new']")):
        isoshard.Run(tmp_path, model, state={"new": {}})
    isoshard.save(tmp_path / "checkpoint", model)
    with pytest.raises(CheckpointError, match="No run saved"):
        isoshard.Run(tmp_path, model)


def test_a_second_job_is_refused_and_a_restart_takes_over(tmp_path, host_memory, monkeypatch):
    def start_another(run):
        run._snapshots._work.result()
        if run.step == 2:
            dist.barrier()
            before = sorted(host_memory.rglob("*.slot"))
            with pytest.raises(CheckpointError, match="Another job is running"):
                train(tmp_path, resume=False)
            assert sorted(host_memory.rglob("*.slot")) == before
        if run.step == 4:
            monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
            crash(tmp_path, 5)

    with pytest.raises(CheckpointError, match="Another job has taken over"):
        train(tmp_path, during=start_another, snapshot_seconds=0)
    assert train(tmp_path) == 5 and [line["step"] for line in log_of(tmp_path)] == [*range(1, 7)]


def test_leaving_the_loop(tmp_path, device, rank):
    model, said = isoshard.shard(torch.nn.Linear(3, 2, device=device)), []
    with isoshard.Run(tmp_path, model, save_every=2, say=said.append) as run:
        for step in run.steps(9):
            if step == 3:
                break
    assert rank or "nothing after step 2 is saved" in said[-1]
    with isoshard.Run(tmp_path, model) as run, pytest.raises(SystemExit):
        for _ in run.steps(9):
            os.kill(os.getpid(), signal.SIGUSR1)
    with pytest.raises(MismatchError, match="the end of a Run"):
        with isoshard.Run(tmp_path, model) as run:
            for _ in run.steps(9):
                if rank == 1:
                    break


def test_ranks_keep_meeting_while_the_first_works(monkeypatch):
    def meet(group, flag):
        result = original(group, flag)
        meetings.release()
        return result

    def work():
        return [meetings.acquire(timeout=30) for _ in range(3)]

    original, meetings, ranks = Group.any, threading.Semaphore(0), Group.world()
    monkeypatch.setattr(Group, "any", meet)
    monkeypatch.setattr(leader, "_HEARTBEAT_SECONDS", 0.01)
    assert leader.on_first_rank(ranks, work) == [True] * 3
