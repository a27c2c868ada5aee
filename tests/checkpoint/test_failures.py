"""Kills, full disks, damaged files and bad arguments lose nothing."""

import contextlib
import errno
import itertools
import json
import os
import resource
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.checkpoints import assert_equal, copy_of_state, on_first, on_meta, train
from support.forking import fork
from support.models import Stack, build, data
from support.parity import ADAMW, SGD
from torch import nn

import isoshard
from isoshard.checkpoint import CheckpointError, committing, folder, manifest, tensorfile
from isoshard.runtime.errors import MismatchError, PeerError
from isoshard.testing import RankError
from isoshard.transport import Group

# What Python's audit hooks call the operations that touch a folder.
OPERATIONS = ("open", "os.mkdir", "os.remove", "os.rename")


def version(number):
    model = nn.Linear(40, 6)
    for param in model.parameters():  # the same values on any device
        param.data.copy_(data(number, param.shape))
    optimizer = SGD(model.parameters())
    optimizer.state[model.weight]["momentum_buffer"] = model.weight.detach() + 1
    return model, optimizer


def loaded_version(path):
    model, optimizer = version(99)
    number = isoshard.load(path, model, optimizer)
    assert_equal(
        [model.state_dict(), optimizer.state_dict()], [x.state_dict() for x in version(number)]
    )
    return number


def die_at(moment, path):
    """Be killed before this process's nth operation on `path`, or halfway through a file."""
    count, write = itertools.count(), tensorfile.FileWriter.write

    def step():
        if next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(lambda e, args: e in OPERATIONS and str(path) in str(args[0]) and step())
    tensorfile.FileWriter.write = lambda *args: (step(), write(*args))


@pytest.mark.ranks(1, device="cpu")
def test_a_kill_at_every_step_of_an_overwrite_leaves_the_old_or_the_new(tmp_path):
    dist.destroy_process_group()  # a CPU rank is only a process that is safe to fork
    seen = []
    for moment in itertools.count():
        isoshard.save(tmp_path, *version(0), extra=0)
        assert len(list(tmp_path.iterdir())) == 3
        if not (child := fork()):
            try:
                die_at(moment, tmp_path)
                isoshard.save(tmp_path, *version(1), extra=1)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        seen.append(loaded_version(tmp_path))
        if not killed:
            break
    assert seen == sorted(seen) and seen.count(0) > 10 and seen.count(1) > 3


@pytest.mark.parametrize(
    ("victim", "function", "blocking", "survivor"),
    [
        (1, "write", True, 0),
        (1, "write", False, 0),
        (0, "commit", False, 1),
    ],
)
def test_a_rank_is_killed_during_a_save(victim, function, blocking, survivor, tmp_path):
    def run():
        owner = tensorfile.FileWriter if function == "write" else committing
        original = getattr(owner, function)
        if dist.get_rank() == victim:
            setattr(
                owner, function, lambda *a: (original(*a), os.kill(os.getpid(), signal.SIGKILL))
            )
        future = isoshard.save(tmp_path, *version(1), extra=1, blocking=blocking)
        future.result()

    isoshard.save(tmp_path, *version(0), extra=0)
    with pytest.raises(RankError, match=f"Rank {victim} was killed by SIGKILL"):
        isoshard.spawn(run, 2)
    assert loaded_version(tmp_path) == survivor


@pytest.mark.ranks(2)
def test_a_peer_that_is_stuck_in_a_background_save_is_reported(tmp_path, rank, monkeypatch):
    isoshard.save(tmp_path, *version(0), extra=0, blocking=False).result()
    dist.barrier()
    link = Group.of((0, 1)).background()._tree.links[1 - rank]
    monkeypatch.setattr(link, "_job", SimpleNamespace(timeout=timedelta(seconds=0.2)))
    released = threading.Event()
    if rank:
        monkeypatch.setattr(tensorfile.FileWriter, "write", lambda *args: released.wait(200))
    future = isoshard.save(tmp_path, *version(1), extra=1, blocking=False)
    on_first(future.exception)
    released.set()
    with pytest.raises(PeerError, match="lost during a background save"):
        future.result()
    assert loaded_version(tmp_path) == 0


def test_files_reach_the_disk_before_the_manifest_does(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, Path.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(Path, "replace", lambda *args: (events.append("commit"), replace(*args)))
    path = tmp_path / "new" / "save"
    isoshard.save(path, *version(0))
    *before, commit, after = events
    assert set(before) >= {p.stat().st_ino for p in (tmp_path, path.parent, path, *path.iterdir())}
    assert (before[-1], commit, after) == (path.stat().st_ino, "commit", path.stat().st_ino)


@contextlib.contextmanager
def file_size_limit(nbytes):
    """The kernel cuts a write short and then refuses it, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("full", "limit", "file"), [(1, 400, "00001.safetensors"), (0, 2000, "manifest.json")]
)
def test_a_full_disk_is_reported_on_every_rank(full, limit, file, blocking, tmp_path, rank, caplog):
    # Ranks first meet for background saves through the job's store, which may be a file too.
    isoshard.save(tmp_path, *version(0), extra=0, blocking=False).result()
    before = set(tmp_path.iterdir())
    with file_size_limit(limit) if rank == full else contextlib.nullcontext():
        with pytest.raises(OSError, match=file) as caught:
            isoshard.save(tmp_path, *version(1), extra="x" * 3000, blocking=blocking).result()
    assert caught.value.errno == errno.EFBIG
    assert (f"The save to {tmp_path} failed" in caplog.text) != blocking
    assert loaded_version(tmp_path) == 0
    assert set(tmp_path.iterdir()) == before


@pytest.mark.ranks(2)
def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    isoshard.export(tmp_path, build(Stack))
    model = isoshard.shard(build(Stack, 1), transport="p2p")  # shared memory is a file too
    dict(isoshard.stream_weights(model))  # and so is what a backend makes when it connects
    with file_size_limit(2500), pytest.raises(OSError, match="File too large"):
        isoshard.export(tmp_path, model)
    isoshard.load(tmp_path, model)
    assert_equal(model.state_dict(), build(Stack).state_dict())
    assert os.listdir(tmp_path) == ["model.safetensors"]


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def rewrite(path, change):
    """Edit a manifest, and give it the right checksum again."""
    content = json.loads(change(path.read_text()))
    path.write_text(json.dumps({**content, "sha256": manifest.digest(content)}))


DAMAGE = {
    "missing": (lambda file, _: file.unlink(), "{file} is missing"),
    "truncated": (lambda file, _: os.truncate(file, 900), "{file} is damaged: it has 900 bytes"),
    "flipped": (lambda file, _: flip(file, -1), "{file} is damaged: bytes"),
    "header": (lambda file, _: flip(file, 50), "{file} is damaged"),
    "manifest": (
        lambda _, path: path.write_text(path.read_text().replace("0.01", "0.03")),
        "manifest.json is damaged: its checksum is wrong",
    ),
    "cut manifest": (lambda _, path: os.truncate(path, 500), "manifest.json is damaged"),
    "newer": (
        lambda _, path: path.write_text('{"format": "isoshard", "version": 99}'),
        "format version 99.*Upgrade isoshard",
    ),
    "outside": (
        lambda file, path: rewrite(path, lambda text: text.replace(file.name, f"../{file.name}")),
        "outside its folder",
    ),
    "renamed": (
        lambda file, path: rewrite(path, lambda text: text.replace("/exp_avg_sq", "/other")),
        "is damaged: it lacks '.*other",
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_on_every_rank_before_anything_changes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorfile, "BLOCK_BYTES", 256)
    model = isoshard.shard(build(Stack))
    optimizer = ADAMW(model.parameters())
    train(model, optimizer, [0])
    isoshard.save(tmp_path, model, optimizer)
    train(model, optimizer, [1])
    before = copy_of_state(model)
    (file,), (damage, message) = tmp_path.glob("*-optimizer-00001.*"), DAMAGE[kind]
    on_first(lambda: damage(file, tmp_path / "manifest.json"))
    with pytest.raises(CheckpointError, match=message.format(file=file.name)):
        isoshard.load(tmp_path, model, optimizer)
    assert_equal(model.state_dict(), before)
    assert all(state["step"] == 2 for state in optimizer.state.values())
    isoshard.save(tmp_path, model, extra="mended")
    assert isoshard.load(tmp_path, model) == "mended"


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    isoshard.save(tmp_path, model, extra=1.5)
    for path in tmp_path.iterdir():
        for position in range(len(path.read_bytes().rstrip(b"\n"))):
            flip(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                isoshard.load(tmp_path, model)
            flip(path, position)


@pytest.mark.ranks(2)
def test_a_model_or_optimizer_that_does_not_fit_is_named_first(tmp_path):
    model = build(Stack)
    groups = [{"params": model.blocks.parameters()}, {"params": model.head.parameters(), "lr": 1}]
    isoshard.save(tmp_path, model, ADAMW(groups))
    wider = build(Stack, 1)
    wider.head = nn.Linear(7, 3)
    other = isoshard.shard(build(Stack, 1))
    for arguments, message in [
        ([isoshard.shard(wider)], r"`head.weight` has shape \[3, 7\] in this model, and \[2, 7\]"),
        ([Stack(4)], r"lacks `blocks\.3\.norm\.weight`, .* and 3 more"),
        ([Stack(2)], r"has `blocks\.2\..*which the model lacks"),
        ([other, SGD(other.parameters())], "saved from AdamW, and can't be loaded into SGD"),
        ([other, ADAMW(other.parameters())], "saved with different hyperparameters"),
        ([other, ADAMW(other.stem.parameters())], "has none of this optimizer's parameters"),
    ]:
        before = copy_of_state(arguments[0])
        with pytest.raises(CheckpointError, match=message):
            isoshard.load(tmp_path, *arguments)
        assert_equal(arguments[0].state_dict(), before)
    with pytest.warns(match="did not have `model/stem.weight`, `model/stem.bias`, which"):
        isoshard.load(tmp_path, other, ADAMW([*other.head.parameters(), *other.stem.parameters()]))


@pytest.mark.ranks(2)
def test_one_ranks_mistake_is_raised_on_all(tmp_path, rank):
    model = isoshard.shard(build(Stack))
    with pytest.raises(TypeError, match=r"extra\['a'\]\[1\], a range"):
        isoshard.save(tmp_path, model, extra={"a": [0, range(2) if rank else 1]})
    with pytest.raises(CheckpointError, match="don't all see the same folder"):
        isoshard.save(tmp_path / str(rank), model)
    with pytest.raises(CheckpointError, match="don't all see the same folder"):
        (tmp_path / "1").mkdir(exist_ok=True)
        isoshard.save(tmp_path / str(rank), model)
    with pytest.raises(MismatchError, match="different models, optimizers or options"):
        isoshard.save(tmp_path, model, blocking=bool(rank))
    with pytest.raises(MismatchError, match=r"(?s)save.*load"):
        (isoshard.load if rank else isoshard.save)(tmp_path, model)
    for name in "01":
        isoshard.save(tmp_path / name, model)
    with pytest.raises(MismatchError, match="see different checkpoints"):
        isoshard.load(tmp_path / str(rank), model)
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        isoshard.load(tmp_path / str(rank * 2), model)


def test_bad_arguments_are_refused_and_the_folder_is_kept(tmp_path):
    model, optimizer = version(0)
    isoshard.save(tmp_path, model, optimizer, extra=0)
    loop = []
    loop.append(loop)
    for call, error, message in [
        (lambda: isoshard.save(model, tmp_path), TypeError, "first argument is a folder"),
        (lambda: isoshard.save("s3://bucket/run", model), ValueError, "mounted folder"),
        (lambda: isoshard.save(tmp_path, model.state_dict()), TypeError, "takes a torch Module"),
        (lambda: isoshard.save(tmp_path, {"a/b": model}), ValueError, "without '/'"),
        (lambda: isoshard.save(tmp_path, Stack(), optimizer), ValueError, "in none of the models"),
        (lambda: isoshard.save(tmp_path, on_meta(Stack)), ValueError, "on the meta device"),
        (lambda: isoshard.save(tmp_path, nn.LazyLinear(2)), ValueError, "lazy module"),
        (lambda: isoshard.save(tmp_path, model, extra=loop), ValueError, "contains itself"),
        (lambda: isoshard.load(__file__, model), CheckpointError, "neither"),
        (lambda: isoshard.export(tmp_path, model, dtype="bf16"), TypeError, "torch.dtype"),
        (lambda: isoshard.stream_weights(model, dst=1), ValueError, "number of a rank"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with folder.claimed(tmp_path), pytest.raises(CheckpointError, match="Another process"):
        isoshard.save(tmp_path, *version(1))
    assert loaded_version(tmp_path) == 0


@pytest.mark.parametrize(
    "text", ['{"name": "a web app"}', '{"runs": [{"format": "isoshard"}]}', 'uses "isoshard"']
)
def test_another_programs_manifest_is_not_overwritten(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(FileExistsError, match="isoshard did not write"):
        isoshard.save(tmp_path, *version(0))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"manifest.json": text}


def test_a_users_copy_of_one_of_our_files_stays(tmp_path):
    isoshard.save(tmp_path, *version(0))
    (ours,) = tmp_path.glob("*weights*")
    ours.with_suffix(".best.safetensors").hardlink_to(ours)
    isoshard.save(tmp_path, *version(1))
    assert ours.with_suffix(".best.safetensors").exists() and not ours.exists()
