"""Nothing is read from a peer, or unpickled, unless it has the job's key."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist

from isoshard.parallel.pipeline.line import Line, Message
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


def test_only_whole_messages_of_this_meeting_are_unsealed():
    store = dist.HashStore()
    sender, receiver, stranger = keys.Key(store), keys.Key(store), keys.Key(dist.HashStore())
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
