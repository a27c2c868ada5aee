"""Saves and exports on imitations of NFS, Lustre and mounted buckets."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import assert_equal
from support.models import Stack, build

import isoshard
from isoshard.checkpoint import CheckpointError, folder, huggingface, tensorfile

LINKS = {"link": errno.EPERM, "symlink": errno.EPERM}
# The calls that each file system lacks, with their errors.
MOUNTS = {
    "local": {},
    "gcsfuse": {"link": errno.ENOSYS},
    "no links": LINKS,
    "mountpoint": {**LINKS, "replace": errno.ENOSYS},
    "mountpoint without deletes": {**LINKS, "replace": errno.ENOSYS, "unlink": errno.EPERM},
}


def mount(patch, name):
    def refusing(code):
        def call(*args, **kwargs):
            raise OSError(code, os.strerror(code))

        return call

    for call, code in MOUNTS[name].items():
        patch.setattr(os, call, refusing(code))


@pytest.fixture(autouse=True)
def unsynced(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@contextlib.contextmanager
def before_each_change(action):
    """Call `action` before each change to a folder, and while each new file is still empty."""
    inside = []

    def preceded(call):
        def step(*args, **kwargs):
            if not inside:
                inside.append(True)
                action()
                inside.clear()
            return call(*args, **kwargs)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "unlink", "link", "symlink", "rmdir", "fsync":
            patch.setattr(os, name, preceded(getattr(os, name)))
        patch.setattr(shutil, "copyfileobj", preceded(shutil.copyfileobj))
        patch.setattr(tensorfile.FileWriter, "write", preceded(tensorfile.FileWriter.write))
        yield


def states_during(write, path):
    """Copies of each state in which a kill could leave the folder."""
    states = []

    def look():
        state = {}
        for parent, folders, files in os.walk(path):
            for each in (Path(parent, name) for name in folders + files):
                if each.is_symlink():
                    state[each] = each.readlink()
                else:
                    state[each] = None if each.is_dir() else each.read_bytes()
        if state not in states:
            states.append(state)

    with before_each_change(look):
        write()
    look()
    return states


def restored(state, path, copy):
    copy.mkdir()
    for each, content in state.items():
        each = copy / each.relative_to(path)
        if content is None:
            each.mkdir()
        elif isinstance(content, Path):
            each.symlink_to(content)
        else:
            each.write_bytes(content)
    return copy


def small(number):
    return build(lambda: torch.nn.Linear(3, 2), number)


def save(path, number):
    isoshard.save(path, small(number), extra=number)


def loaded(path):
    number = isoshard.load(path, model := small(99))
    assert_equal(model.state_dict(), small(number).state_dict())
    return number


@pytest.mark.parametrize("first", ["local", "mountpoint"])
@pytest.mark.parametrize("name", ["mountpoint", "mountpoint without deletes"])
def test_without_renames_a_kill_leaves_the_old_checkpoint_or_the_new(first, name, tmp_path):
    path, ages = tmp_path / "run", []
    with pytest.MonkeyPatch.context() as patch:
        mount(patch, first)
        save(path, 0)
        mount(patch, name)
        states = states_during(lambda: save(path, 1), path)
    for index, state in enumerate(states):
        copy = restored(state, path, tmp_path / str(index))
        assert (copy / "manifest.json").exists()
        ages.append(loaded(copy))
        save(copy, 2)  # as after a download to a disk
        assert loaded(copy) == 2 and len(list(copy.glob("*.safetensors"))) == 1
    assert ages == sorted(ages) and {*ages} == {0, 1}
    assert len(list(path.glob("*.safetensors"))) == (2 if "without" in name else 1)


@pytest.mark.parametrize("name", ["local", "mountpoint"])
@pytest.mark.parametrize("finishes", [True, False])
def test_a_second_job_that_no_lock_stops_loses_no_checkpoint(name, finishes, tmp_path, monkeypatch):
    def second_job():
        if next(count) == moment:
            with contextlib.suppress(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
                if not finishes:
                    patch.setattr(tensorfile.FileWriter, "write", interrupt)
                save(tmp_path, 2)

    def interrupt(*args):
        raise KeyboardInterrupt

    mount(monkeypatch, name)
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    for moment in itertools.count():
        save(tmp_path, 0)
        count, possible = itertools.count(), {1}
        try:
            with before_each_change(second_job):
                save(tmp_path, 1)
        except CheckpointError as error:
            assert "Another process" in str(error)
            possible = {0}
        if next(count) <= moment:
            break
        assert loaded(tmp_path) in ({1, 2} if finishes else possible)
    assert moment > 10


@pytest.mark.parametrize("first", ["local", "mountpoint"])
@pytest.mark.parametrize("name", ["local", "mountpoint"])
def test_a_checkpoint_that_is_copied_over_markers_counts(first, name, tmp_path):
    for path, number, where in ("other", 2, name), ("run", 0, first), ("run", 1, "mountpoint"):
        with pytest.MonkeyPatch.context() as patch:
            mount(patch, where)
            patch.setattr(folder.secrets, "randbits", lambda bits, step=9 - 4 * number: step)
            save(tmp_path / path, number)  # "run" gets the higher numbers
    shutil.copytree(tmp_path / "other", tmp_path / "run", dirs_exist_ok=True)
    assert loaded(tmp_path / "run") == 2
    save(tmp_path / "run", 3)
    assert loaded(tmp_path / "run") == 3 and len(list(tmp_path.glob("run/*.safetensors"))) == 1


def test_a_later_export_of_other_weights_is_not_passed_over(tmp_path):
    model = small(0)
    optimizer = torch.optim.SGD(model.parameters())
    isoshard.export(tmp_path, small(1))
    os.utime(tmp_path / "model.safetensors", (0, 0))
    isoshard.save(tmp_path, model, optimizer, extra=0)
    assert loaded(tmp_path) == 0
    isoshard.export(tmp_path, model, dtype=torch.bfloat16)
    assert loaded(tmp_path) == 0
    isoshard.export(tmp_path, small(1))
    with pytest.raises(CheckpointError, match="a later export with other weights"):
        loaded(tmp_path)
    assert loaded(tmp_path / "manifest.json") == isoshard.load(tmp_path, model, optimizer) == 0


def test_the_lock_is_one_that_nfs_sends_to_its_server(tmp_path, monkeypatch):
    def flock_of_nfs(file, operation):
        writable = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if writable and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            flock(file, operation)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", flock_of_nfs)
    with folder.claimed(tmp_path), pytest.raises(CheckpointError, match="Another process"):
        isoshard.export(tmp_path, small(0))
    assert not os.listdir(tmp_path)


def test_lustre_without_locks(tmp_path, monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    save(tmp_path, 1)
    assert loaded(tmp_path) == 1 and len(os.listdir(tmp_path)) == 2


@pytest.mark.ranks(2)
def test_a_rank_that_remembers_a_failed_look_up(tmp_path, rank, monkeypatch):
    """As an NFS client does, until it makes that name or opens its parent."""

    def looking_up(call, forgets=None):
        def step(path, *args, **kwargs):
            if isinstance(path, int):
                return call(path, *args, **kwargs)
            if forgets == "itself":
                absent.discard(Path(path))
            if absent & {Path(path), *Path(path).parents}:
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
            if forgets == "children":
                absent.difference_update([each for each in absent if each.parent == Path(path)])
            return call(path, *args, **kwargs)

        return step

    absent = {tmp_path / "a", tmp_path / "b", tmp_path / "d" / "manifest.json"}
    model = isoshard.shard(build(Stack))
    if rank:
        monkeypatch.setattr(os, "stat", looking_up(os.stat))
        monkeypatch.setattr(os, "mkdir", looking_up(os.mkdir, "itself"))
        monkeypatch.setattr(os, "open", looking_up(os.open, "children"))
        monkeypatch.setattr(os, "listdir", looking_up(os.listdir, "children"))
    isoshard.save(tmp_path / "a" / "run", model)
    isoshard.save(tmp_path / "d", model)
    isoshard.export(tmp_path / "b" / "model", model)
    dist.barrier()
    for name in "b/model", "a/run", "d":
        isoshard.load(tmp_path / name, other := build(Stack, 1))
        assert_equal(other.state_dict(), build(Stack).state_dict())


def export(path, number, limit, patch):
    def write_config(home, *args, **kwargs):
        (home / "config.json").write_text(json.dumps({"architectures": number}))

    patch.setattr(huggingface, "write_config", write_config)
    isoshard.export(path, small(number), max_file_bytes=limit)


@pytest.mark.parametrize("name", ["local", "gcsfuse", "no links", "mountpoint"])
@pytest.mark.parametrize("limits", [(9, 9), (9, 999), (999, 9), (999, 999)])
def test_a_kill_leaves_the_old_export_or_the_new(name, limits, tmp_path, monkeypatch):
    path, ages = tmp_path / "out", []
    with pytest.MonkeyPatch.context() as patch:
        mount(patch, name)
        export(path, 0, limits[0], patch)
        states = states_during(lambda: export(path, 1, limits[1], patch), path)
    copies = [restored(state, path, tmp_path / str(n)) for n, state in enumerate(states)]
    mount(monkeypatch, name)
    for copy in copies:
        isoshard.load(copy, model := small(99))
        ages.append(int(torch.equal(model.weight, small(1).weight)))
        assert_equal(model.state_dict(), small(ages[-1]).state_dict())
        # What another program sees. Without links, it may find no weights for a moment.
        if (entry := huggingface.entry_of(copy)) is None or not entry.stat().st_size:
            assert "symlink" in MOUNTS[name]
        else:
            isoshard.load(entry, model := small(99))
            age = json.loads((copy / "config.json").read_text())["architectures"]
            assert_equal(model.state_dict(), small(age).state_dict())
        export(copy, 1, limits[1], monkeypatch)
        assert sorted(os.listdir(copy)) == sorted(os.listdir(path))
        assert not any(each.is_symlink() for each in copy.iterdir())
    assert ages == sorted(ages) and {*ages} == {0, 1}
    assert len(os.listdir(path)) == {9: 4, 999: 2}[limits[1]]


def test_a_bucket_without_deletes_takes_one_export_and_no_seeks(tmp_path, monkeypatch):
    def in_order(writer, key, tensor):
        assert key == writer.order[len(written)]
        written.append(write(writer, key, tensor))

    model, written, write = torch.nn.BatchNorm1d(3), [], tensorfile.FileWriter.write
    mount(monkeypatch, "mountpoint without deletes")
    monkeypatch.setattr(tensorfile.FileWriter, "write", in_order)
    isoshard.export(tmp_path, model)
    assert list(tmp_path.rglob("*.safetensors")) == [tmp_path / "model.safetensors"]
    with pytest.raises(FileExistsError, match="can't replace"):
        isoshard.export(tmp_path, torch.nn.BatchNorm1d(4))
    isoshard.load(tmp_path, model)
    assert len(written) == len(model.state_dict())


@pytest.mark.parametrize("name", ["local", "no links"])
def test_a_killed_first_export_is_absent_or_whole(name, tmp_path, monkeypatch):
    mount(monkeypatch, name)
    path, whole = tmp_path / "out", 0
    for index, state in enumerate(states_during(lambda: export(path, 1, 9, monkeypatch), path)):
        copy = restored(state, path, tmp_path / str(index))
        assert not any(each.is_symlink() for each in copy.iterdir())
        if huggingface.entry_of(copy):
            isoshard.load(copy, model := small(99))
            assert_equal(model.state_dict(), small(1).state_dict())
            assert (copy / "config.json").exists()
            whole += 1
        export(copy, 1, 9, monkeypatch)
        assert sorted(os.listdir(copy)) == sorted(os.listdir(path))
    assert whole
