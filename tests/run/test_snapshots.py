"""Snapshots in host memory: which one a run resumes from, and what it leaves behind."""

import math
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import on_first
from support.runs import crash, log_of, on_hosts, train

import isoshard
from isoshard.checkpoint import CheckpointError, saving, tensorfile
from isoshard.run import log, memory, saves, slots, snapshots


def slots_at(root, step):
    paths = sorted(root.rglob("*.slot"))
    return [path for path in paths if (slots.read_record(path) or {}).get("step") == step]


def flip(path):
    content = bytearray(path.read_bytes())
    content[20] ^= 1
    path.write_bytes(content)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_run_resumes_from_memory_and_leaves_nothing_there(tmp_path, host_memory, stage):
    options = {"save_every": 2, "trainable_only": True, "stage": stage}
    crash(tmp_path / "broken", 3, **options)
    (place,) = host_memory.iterdir()
    assert place.stat().st_mode & 0o777 == 0o700 and len(list(place.glob("*.slot"))) == 4
    records = map(slots.read_record, slots_at(place, 3))
    key = slots.key_of("model/0.weight")
    rows = [row for each in records for row in each["rows"] if row[0] == key]
    assert sum(math.prod(row[4::2]) for row in rows) == 35  # Replicas share the work.
    assert train(tmp_path / "broken", stage=3 - stage) == 3
    train(tmp_path / "whole")
    assert log_of(tmp_path / "broken") == log_of(tmp_path / "whole")
    assert not list(host_memory.iterdir())


def test_hosts_leave_and_return(tmp_path, device):
    def on(hosts, function):
        return isoshard.spawn(on_hosts, len(hosts), tmp_path, hosts, function, device=device.type)

    out = tmp_path / "out"
    on("aabc", lambda: [train(tmp_path / "whole"), crash(out, 2)])
    on("bc", lambda: crash(out, 4))  # Each lacks a part, and only b has a's.
    shutil.rmtree(tmp_path / "c")
    # a returns with old snapshots, and c with none.
    assert on("cab", lambda: train(out, stage=1)) == [4] * 3
    assert not [path for host in "abc" for path in (tmp_path / host).iterdir()]
    assert log_of(out) == log_of(tmp_path / "whole")


@pytest.mark.ranks(3)
def test_a_damaged_copy_gives_way_to_the_other_then_to_the_one_before_then_to_disk(tmp_path):
    damages = {
        "copy": (6, lambda: [flip(path) for path in slots_at(tmp_path / "a", 6)]),
        "data": (5, lambda: [flip(p) for p in slots_at(tmp_path, 6) if "-1-" in p.name]),
        "record": (5, lambda: [flip(slots.record_of(p)) for p in slots_at(tmp_path, 6)]),
        "hosts": (4, lambda: [shutil.rmtree(tmp_path / host) for host in "ab"]),
    }
    train(tmp_path / "whole", 7)
    for name, (start, damage) in damages.items():
        on_hosts(tmp_path, "abc", crash, tmp_path / name, 6, total=7, save_every=4)
        on_first(damage)
        assert on_hosts(tmp_path, "abc", train, tmp_path / name, 7) == start
        assert log_of(tmp_path / name) == log_of(tmp_path / "whole")


@pytest.mark.ranks(2)
def test_a_kill_inside_a_snapshot_leaves_the_one_before(tmp_path, rank, monkeypatch):
    def commit(self, held, step, *args):
        if (step, rank) == (4, 1):
            held[rank].data[:64] = 0
        else:
            original(self, held, step, *args)

    original = snapshots.Snapshots._commit
    monkeypatch.setattr(snapshots.Snapshots, "_commit", commit)
    crash(tmp_path / "out", 4)
    crash(tmp_path / "out", 3)  # and again, before any snapshot of its own
    assert train(tmp_path / "out") == 3


@pytest.mark.ranks(2)
def test_no_other_run_uses_them(tmp_path, host_memory):
    out, aside = tmp_path / "out", tmp_path / "aside"
    crash(out, 3)
    on_first(lambda: shutil.copytree(host_memory, aside, symlinks=True))
    on_first(lambda: shutil.copytree(out, tmp_path / "copy"))
    assert train(tmp_path / "copy") == 0
    # A new run in the folder gets as far, and then a host returns with the old run's snapshots.
    crash(out, 4, resume=False, snapshot_seconds=math.inf)
    on_first(lambda: [shutil.copy(path, memory.snapshots_of(out)) for path in aside.glob("*/*-*")])
    assert train(out) == 0
    crash(out, 3)
    on_first(lambda: shutil.rmtree(out))
    assert train(out) == 0


@pytest.mark.ranks(2)
def test_they_dont_undo_going_back_to_a_kept_checkpoint(tmp_path):
    def go_back():
        shutil.rmtree(tmp_path / "checkpoint")
        (tmp_path / "checkpoint-2").rename(tmp_path / "checkpoint")

    def finish_saves(run):
        run._saves.finish()
        if run.step == 5:
            raise KeyError

    with pytest.raises(KeyError):
        train(tmp_path, during=finish_saves, save_every=2, keep=2, snapshot_seconds=0)
    on_first(go_back)
    assert train(tmp_path) == 2


@pytest.mark.ranks(2)
def test_they_dont_undo_putting_in_another_checkpoint(tmp_path):
    def replace():
        shutil.rmtree(tmp_path / "out" / "checkpoint")
        (tmp_path / "other" / "checkpoint").rename(tmp_path / "out" / "checkpoint")

    train(tmp_path / "other", 3, save_every=3, settings={"lr": 2})
    crash(tmp_path / "out", 5, save_every=3)
    on_first(replace)
    assert train(tmp_path / "out", settings={"lr": 2}) == 3


@pytest.mark.ranks(2)
def test_ctrl_c_and_a_changed_model_leave_them(tmp_path):
    def interrupt(run):
        if run.step == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, during=interrupt, snapshot_seconds=0)
    with pytest.raises(CheckpointError, match=r"To do without it, remove .*lineage"):
        isoshard.Run(tmp_path, torch.nn.Linear(2, 2))
    assert train(tmp_path) >= 2  # On an accelerator, the last line may not have been logged.


@pytest.mark.ranks(1)
def test_a_save_counts_only_once_it_is_on_disk(tmp_path, monkeypatch):
    def write_file(*args):
        assert ended.wait(30)
        return original(*args)

    original, ended, now = saving._write_file, threading.Event(), [0]
    monkeypatch.setattr(saving, "_write_file", write_file)
    for module in saves, snapshots:
        clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=int)
        monkeypatch.setattr(module, "time", clock)
    with isoshard.Run(tmp_path, torch.nn.Linear(2, 2), save_every=38) as run:
        for step in run.steps(60):
            run._snapshots._work.result()
            now[0] += 1
            if step == 59:
                taken = run._snapshots._taken
                ended.set()
    assert taken == 1


@pytest.mark.ranks(1)
def test_only_those_of_finished_runs_are_swept(tmp_path, host_memory):
    for name in "gone", "broken":
        crash(tmp_path / name, 1)
    shutil.rmtree(tmp_path / "gone")
    with memory.in_use(memory.snapshots_of("elsewhere"), tmp_path / "in another container"):
        train(tmp_path / "other", 1)
    expected = map(memory.snapshots_of, [tmp_path / "broken", "elsewhere"])
    assert {*host_memory.iterdir()} == {*expected}
    memory.remove_snapshots(tmp_path / "broken")
    assert train(tmp_path / "broken", 2) == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "lack", ["free memory", "there", "No space", "not this user's alone", "No such"]
)
def test_a_host_without_room_gets_a_notice(tmp_path, rank, monkeypatch, lack):
    def full(*args):
        raise OSError(28, "No space left on device")

    host = tmp_path / f"host-{rank}"
    monkeypatch.setenv(memory.VARIABLE, str(host))
    if rank == 0 or lack != "No such":
        host.mkdir()
    if rank == 1 and lack == "free memory":
        monkeypatch.setattr(memory, "room", int)
    elif rank == 1 and lack == "there":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=8000))
    elif rank == 1 and lack == "No space":
        monkeypatch.setattr(os, "posix_fallocate", full)
    elif rank == 1 and lack != "No such":
        memory.snapshots_of(tmp_path / "out").symlink_to(tmp_path / "memory")
    said = []
    crash(tmp_path / "out", 4, say=said.append)
    assert len(log_of(tmp_path / "out")) == 4 and not list(tmp_path.rglob("*.slot"))
    if rank == 0:
        (notice,) = said
        assert "without snapshots" in notice and "On rank 1" in notice and lack in notice


@pytest.mark.ranks(2)
def test_the_last_whole_one_outlives_a_lack_of_room(tmp_path, monkeypatch):
    crash(tmp_path, 3)
    monkeypatch.setattr(memory, "room", int)
    crash(tmp_path, 5)
    assert train(tmp_path) == 3


@pytest.mark.ranks(2)
def test_the_steps_thread_reads_no_tensor_for_a_snapshot(tmp_path, monkeypatch):
    """On an accelerator, that would wait for the device."""

    def fingerprint(tensor):
        readers.add((threading.current_thread().name, tensor.device.type))
        return original(tensor)

    original, readers = tensorfile.fingerprint, set()
    monkeypatch.setattr(tensorfile, "fingerprint", fingerprint)
    train(tmp_path, 2, snapshot_seconds=0)
    assert readers == {("isoshard-snapshot", "cpu")}


@pytest.mark.ranks(1)
def test_behind_a_device_the_log_is_a_step_late_and_limits_the_snapshot(tmp_path, monkeypatch):
    class Event:
        """Of a device that finishes nothing until the host waits."""

        def __init__(self, device):
            self.step = 0

        def record(self):
            self.step += 1

        def query(self):
            return False

        def synchronize(self):
            awaited.append(self.step)

    awaited = []
    with monkeypatch.context() as patch:
        patch.setattr(log, "torch", SimpleNamespace(Event=Event))
        patch.setattr(log, "streams", SimpleNamespace(has_streams=bool))
        crash(tmp_path, 4)
    assert awaited == [1, 2, 3] and len(log_of(tmp_path)) == 3
    assert train(tmp_path) == 3


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("cost", "shortest", "longest"), [(0.1, 45, 58), (2, 200, 210)])
def test_the_pace_follows_time_and_cost(tmp_path, monkeypatch, cost, shortest, longest):
    def commit(self, held, step, *args):
        steps.append(step)

    def tick(run):
        run._snapshots._work.result()
        now[0] += 1

    now, steps = [0], []
    clock = SimpleNamespace(monotonic=lambda: now[0], thread_time=int)
    monkeypatch.setattr(snapshots, "time", clock)
    monkeypatch.setattr(snapshots._DeviceTimer, "seconds", lambda self: cost)
    monkeypatch.setattr(snapshots.Snapshots, "_commit", commit)
    with isoshard.Run(tmp_path, torch.nn.Linear(2, 2)) as run:
        for _ in run.steps(420):
            tick(run)
    assert steps[0] < 60 and shortest <= steps[2] - steps[1] <= longest
