"""A dead or stuck rank is named on all the others."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from support.forking import fork
from support.models import Stack
from support.parity import backward, sharded

import isoshard
from isoshard.runtime.errors import PeerError
from isoshard.transport import links


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def dawdle(*_):
    time.sleep(600)


def train_until(fault, transport, one_host, folder):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    isoshard.init()
    if not one_host:
        links.host_identity = lambda: ("host", rank)
    if fault is dawdle:
        dist.barrier()
        isoshard.init(timeout=5)
    model = sharded(Stack, transport=transport, mesh=isoshard.mesh(replicate=ranks // 2))
    backward(model, 0)
    if rank == ranks - 1:
        model.blocks[1].register_full_backward_hook(fault)
    with pytest.raises(PeerError) as caught:
        backward(model, 0)
    (folder / "partial").with_suffix(f".{rank}").write_text(str(caught.value))
    (folder / "partial").with_suffix(f".{rank}").rename(folder / f"{rank}.txt")


def in_a_child(fault, transport, one_host, folder):
    """`spawn` ends all ranks when one dies, so each rank does its work in a child of its own."""
    if (child := fork()) == 0:
        try:
            train_until(fault, transport, one_host, folder)
        finally:
            os._exit(0)
    try:
        while len(list(folder.glob("*.txt"))) < int(os.environ["WORLD_SIZE"]) - 1:
            time.sleep(0.05)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def messages(ranks, fault, transport, one_host, folder):
    isoshard.spawn(
        in_a_child, ranks, fault, transport, one_host, folder, process_group=False, timeout=100
    )
    return [(folder / f"{rank}.txt").read_text() for rank in range(ranks - 1)]


@pytest.mark.parametrize(
    ("transport", "one_host"), [("shared", True), ("p2p", False), ("collective", False)]
)
def test_a_killed_rank_is_named_long_before_the_timeout(transport, one_host, tmp_path):
    for message in messages(4, die, transport, one_host, tmp_path):
        assert message.startswith("Lost rank 3:")


@pytest.mark.parametrize(("transport", "one_host"), [("shared", True), ("p2p", False)])
def test_a_stuck_rank_is_named_at_the_timeout_with_its_line(transport, one_host, tmp_path):
    (message,) = messages(2, dawdle, transport, one_host, tmp_path)
    assert "5 s for a stuck peer: rank 1 is at" in message
    assert "in dawdle()" in message
