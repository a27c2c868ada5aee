"""Nothing is read from a peer, or unpickled, unless it has the job's key."""

import os
import pickle
import tempfile

import pytest
import torch
import torch.distributed as dist

from isoshard.parallel.pipeline.line import Line, Message
from isoshard.runtime import stores
from isoshard.transport import Group, keys, links


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_link_needs_the_same_secret_at_both_ends(hosts, rank, monkeypatch):
    monkeypatch.setattr(links, "host_identity", lambda: str(rank % hosts))
    os.environ[keys.VARIABLE] = str(rank)
    with pytest.raises(PermissionError, match="ISOSHARD_SECRET differs"):
        Group.of([0, 1])
    os.environ[keys.VARIABLE] = "same"
    assert Group.of([0, 1]).gather(rank) == [0, 1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hosts", [1, 2])
def test_on_one_host_a_link_needs_the_users_file(hosts, rank, tmp_path, monkeypatch):
    del os.environ[stores.VARIABLE]  # as under torchrun
    monkeypatch.setattr(links, "host_identity", lambda: str(rank % hosts))
    (tmp_path / str(rank)).mkdir()
    os.environ["HOME"] = str(tmp_path / str(rank))
    with pytest.raises(PermissionError, match="home folders"):
        Group((0, 1), background=True)
    if hosts == 2:  # now the launcher says so too
        os.environ["LOCAL_WORLD_SIZE"] = "1"
    else:
        os.environ["HOME"] = str(tmp_path)
    assert Group((0, 1), background=True).gather(rank) == [0, 1]


def test_the_store_alone_gives_no_key_to_hosts_that_share_the_file(tmp_path, monkeypatch):
    def keys_in(home):
        home.mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(home))
        return keys.LinkKeys(store)

    store = dist.HashStore()
    one, same, other = (keys_in(tmp_path / name) for name in "aab")
    shared = one.for_peer(same.tag).sign(b"")
    assert shared == same.for_peer(one.tag).sign(b"")
    assert shared not in {other.for_peer(each.tag).sign(b"") for each in (one, other)}


def test_a_secret_that_others_can_read_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = keys.user_secret()
    (path,) = tmp_path.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600 and keys.user_secret() == first
    path.chmod(0o644)
    assert keys.user_secret() == keys.user_secret() != first
    for path in tmp_path.iterdir():
        path.chmod(0o644)
    with pytest.raises(PermissionError, match="same random ISOSHARD_SECRET"):
        keys.user_secret()


def test_only_whole_messages_of_this_meeting_are_unsealed():
    link, sender, stranger = keys.SigningKey(), keys.SigningKey(), keys.SigningKey()
    receiver = link.unwrap(link.wrap(sender))
    assert stranger.unwrap(link.wrap(sender)).sign(b"") != sender.sign(b"")
    joined = sender.seal(b"one") + sender.seal(b"") + sender.seal(b"three")
    assert list(receiver.unseal(joined)) == [b"one", b"", b"three"]
    changed = [joined[:at] + bytes([byte ^ 1]) + joined[at + 1 :] for at, byte in enumerate(joined)]
    for bad in [*changed, joined[:-1], joined + b"x", stranger.seal(b"one")]:
        with pytest.raises(PermissionError):
            list(receiver.unseal(bad))


@pytest.mark.ranks(2)
def test_an_unsigned_pickle_is_not_loaded(rank, monkeypatch):
    group, line = Group.of([0, 1]), Line((0, 1))
    monkeypatch.setattr(group, "dumps", pickle.dumps)
    with pytest.raises(PermissionError):
        group.broadcast("value")
    if rank == 0:
        line.send(1, Message("note"))
        line.finish()
    else:
        with pytest.raises(PermissionError):
            line.receive(0)
    dist.all_reduce(torch.ones(1))
