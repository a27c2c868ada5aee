import errno
import threading

import pytest
import torch
import torch.distributed as dist

from isoshard.runtime.errors import MismatchError, PeerError
from isoshard.transport import Group


def check_values(group):
    index, indices = group.index, list(range(group.size))
    assert group.any(index == group.size - 1) and not group.any(False)
    assert group.highest([index, -index]) == [group.size - 1, 0]
    assert group.highest([]) == []
    assert group.table(index, 7) == [indices, [7] * group.size]
    assert group.gather("x" * 3000 * index) == ["x" * 3000 * each for each in indices]
    for root in indices:
        assert group.broadcast({"from": index}, root) == {"from": root}
        assert group.gather_to(index, root) == (indices if index == root else [])


@pytest.mark.ranks(1, 3)
def test_values_reach_the_ranks_that_ask(world_size):
    check_values(Group.of(range(world_size)))


def test_a_process_alone_needs_no_process_group():
    check_values(Group.alone().background())
    assert not dist.is_initialized()


@pytest.mark.ranks(2)
def test_a_thread_has_a_group_of_its_own(rank):
    group, found = Group.of(range(2)), []
    background = group.background()
    thread = threading.Thread(target=lambda: found.extend(background.gather(rank)))
    if rank == 0:
        thread.start()
    assert group.gather(-rank) == [0, -1]
    if rank == 1:
        thread.start()
    thread.join()
    assert found == [0, 1]


@pytest.mark.ranks(3)
def test_the_first_difference_is_found(rank):
    group = Group.of(range(3))
    assert group.first_difference(["a", "b"]) is None
    found = group.first_difference(["a", "b", "c"] if rank < 2 else ["a", "x", "y"])
    assert found == "where rank 0 has b, rank 2 has x"
    assert group.first_difference(["a"] * (rank + 1)) == "where rank 0 has nothing, rank 1 has a"
    with pytest.raises(MismatchError, match="differ"):
        group.require_equal(rank, "They differ.")


@pytest.mark.ranks(3)
def test_an_error_in_a_block_is_raised_on_all_ranks(rank):
    for error, options, kind, text in [
        (ValueError("bad"), {}, ValueError, "bad"),
        (KeyError("k"), {}, RuntimeError, "KeyError: 'k'"),
        (OSError(errno.ENOENT, "No file", "f"), {}, FileNotFoundError, "[Errno 2] No file: 'f'"),
        (OSError("bad"), {"kinds": [TypeError], "otherwise": PeerError}, PeerError, "OSError: bad"),
    ]:
        with pytest.raises(Exception) as caught, Group.of(range(3)).agreed(**options):
            if rank:
                raise error
        if rank:
            assert caught.value is error
        else:
            assert (caught.type, str(caught.value)) == (kind, f"{text} (on ranks 1-2)")


@pytest.mark.ranks(2)
def test_a_tensor_in_a_value_arrives_on_the_receivers_device(rank, device, monkeypatch):
    group = Group.of(range(2))
    monkeypatch.setattr("isoshard.transport.watchdog.runs_ahead", lambda its: its == device)
    monkeypatch.setattr("isoshard.transport.group.current_device", lambda: [device, "meta"][rank])
    found = group.broadcast({"lr": torch.tensor(0.5)})["lr"]
    assert found.is_meta if rank else (found.device, found.item()) == (device, 0.5)
