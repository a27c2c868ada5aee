import os
import weakref

import numpy as np
import pytest
import torch
from support.memory import peak_of
from support.models import Tied
from support.parity import all_transports, assert_trains_alike

from isoshard.transport import Buffer, Group, Landing, Pool, links, open_transport
from isoshard.transport.p2p import PointToPoint
from isoshard.transport.shared import Shared

CPU = torch.device("cpu")


def values(rank, numel, dtype=torch.float32):
    return (torch.arange(numel) % 7 + 10 * rank).to(dtype)


@pytest.mark.ranks(1, 3)
@all_transports
def test_transfers_of_growing_size_may_be_awaited_in_any_order(transport, rank, world_size, device):
    carrier, checks = open_transport(transport, range(world_size), device, "test"), []
    for numel in 1, 5, 70_000, 3:
        parts = [values(rank, numel), values(rank, 3, torch.bfloat16)]
        wholes = [part.new_empty(len(part) * world_size) for part in parts]
        expected = [
            torch.cat([values(r, len(part), part.dtype) for r in range(world_size)])
            for part in parts
        ]
        checks.append((carrier.gather(wholes, parts), wholes, expected))
        total = values(rank, numel)
        expected = sum(values(r, numel) for r in range(world_size))
        checks.append((carrier.all_reduce(total), total, expected))
        addends = []
        handle = carrier.scatter(
            [values(rank, numel * world_size)],
            lambda found, addends=addends: addends.extend(term.clone() for term in found[0]),
            Landing(Pool(), ordered=True),
        )
        expected = [
            values(r, numel * world_size).chunk(world_size)[rank] for r in range(world_size)
        ]
        checks.append((handle, addends, expected))
    for handle, found, expected in reversed(checks):
        handle.wait()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ranks(2, device="cpu")
def test_one_host_shares_memory_and_leaves_no_file_behind(rank, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    carrier = open_transport("auto", [0, 1], CPU, "test")
    assert type(carrier) is Shared
    descriptors = len(os.listdir("/proc/self/fd"))
    memory = torch.empty(0, dtype=torch.uint8).set_(carrier.common_memory(2))
    memory[rank] = 5 + rank
    carrier.group.maximum(np.zeros(1))
    assert memory.tolist() == [5, 6]
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert not os.listdir(tmp_path)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reason", ["hosts", "path"])
def test_ranks_that_cannot_link_agree_and_train_over_gloo(reason, rank, tmp_path, monkeypatch):
    if reason == "hosts":
        monkeypatch.setattr(links, "host_identity", lambda: str(rank))
    elif rank == 1:
        (folder := tmp_path / ("long" * 40)).mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert type(open_transport("auto", range(3), CPU, "test")) is PointToPoint
    with pytest.raises(ValueError, match="transport='auto'"):
        open_transport("shared", range(3), CPU, "test")
    assert_trains_alike(Tied)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("size", [3, 5000])
def test_the_channel_combines_records_started_ahead(size, rank):
    channel = Group.of(range(3))
    first = channel.start_maximum(np.full(size, rank))
    assert channel.maximum(np.array([-rank, rank * 2])).tolist() == [0, 4]
    assert first().tolist() == [2] * size
    assert channel.all_equal("same") and not channel.all_equal(rank // 2)


def test_the_pool_reuses_only_what_nothing_refers_to():
    pool = Pool()
    view = pool.take(1 << 16, torch.float32, CPU)[5:]
    address = view.untyped_storage().data_ptr()
    other = pool.take(1 << 16, torch.float32, CPU)
    assert other.data_ptr() != address
    del view
    assert pool.take(1 << 16, torch.float32, CPU).data_ptr() == address


def test_the_pool_does_not_keep_a_buffer_for_every_size():
    pool = Pool()
    sizes = range(70_000, 90_000, 1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        for size in [*sizes, *sizes]:
            assert pool.take(size, torch.uint8, CPU).untyped_storage().nbytes() == size
    assert peak_of(profile) == max(sizes)


def test_a_buffer_keeps_its_views_and_frees_its_memory_unless_it_is_in_use():
    buffer = Buffer(Pool(), 6, torch.float32, CPU, [((2, 2), (2, 1), 2)], [((6,), (1,), 0)])
    first = buffer.take()
    buffer.give_back(first)
    assert first.storage.nbytes() == 0
    second = buffer.take()
    assert second.views[0][0] is first.views[0][0]
    second.views[1][0].copy_(torch.arange(6))
    kept = second.views[0][0].t()
    buffer.give_back(second)
    buffer.take().views[1][0].zero_()
    assert second.storage.nbytes() == 24 and kept.tolist() == [[2, 4], [3, 5]]


@pytest.mark.ranks(2)
@all_transports
def test_a_lone_element_may_have_any_stride(transport, rank, device):
    carrier = open_transport(transport, range(2), device, "test")
    part, whole = torch.tensor([[0, rank + 1, 0]])[:, 1], torch.zeros(2, dtype=torch.long)
    carrier.gather([whole], [part]).wait()
    carrier.broadcast(part)
    assert whole.tolist() == [1, 2] and part.item() == 1


@pytest.mark.ranks(3)
@all_transports
def test_addends_may_land_in_blanks(transport, rank, device):
    carrier, blank, found = open_transport(transport, range(3), device, "test"), torch.ones(4), []
    landing = Landing(Pool(), blanks=[blank])
    carrier.scatter([values(rank, 12)], lambda addends: found.extend(addends[0]), landing).wait()
    assert (found[0] is blank) == (transport != "shared")
    assert torch.equal(sum(found), sum(values(r, 12) for r in range(3)).chunk(3)[rank])


@pytest.mark.ranks(2, device="cpu")
def test_shared_memory_lets_go_of_what_it_scatters_at_once():
    whole = torch.ones(4)
    memory = weakref.ref(whole.untyped_storage())
    carrier = open_transport("shared", range(2), CPU, "test")
    handle = carrier.scatter([whole], lambda addends: None, Landing(Pool()))
    del whole
    assert memory() is None
    handle.wait()


@pytest.mark.ranks(2)
@all_transports
def test_every_call_takes_the_dtypes_that_nccl_lacks(transport, rank, device, like_nccl):
    carrier = open_transport(transport, range(2), device, "test")
    for dtype in torch.complex64, torch.int16, torch.uint32, torch.float8_e4m3fn:
        exact = torch.complex64 if dtype.is_complex else torch.float32
        first, second = (
            torch.arange(4.0) * (1 + 2j if dtype.is_complex else 1) + r for r in (0, 1)
        )
        mine, whole = (first, second)[rank].to(dtype), torch.empty(8, dtype=dtype)
        total, copy, theirs, addends = mine.clone(), mine.clone(), mine.clone(), []
        carrier.gather([whole], [mine]).wait()
        carrier.all_reduce(total).wait()
        carrier.broadcast(copy, 1)
        carrier.exchange({1 - rank: [mine]}, {1 - rank: [theirs]}).wait()
        keep = lambda found: addends.extend(x.to(exact, copy=True) for x in found[0])  # noqa: B023, E731
        carrier.scatter([mine], keep, Landing(Pool())).wait()
        assert torch.equal(whole.to(exact), torch.cat([first, second]))
        assert torch.equal(total.to(exact), first + second)
        assert torch.equal(copy.to(exact), second)
        assert torch.equal(theirs.to(exact), (second, first)[rank])
        assert torch.equal(sum(addends), (first + second).chunk(2)[rank])


@pytest.mark.ranks(1, 3)
@all_transports
def test_an_exchange_has_uneven_sizes_and_may_leave_ranks_out(transport, rank, world_size, device):
    def letter(source, target):
        """Nothing from rank 2 to rank 0, and otherwise more for each pair."""
        if (source, target) == (2, 0):
            return []
        numel = source + 3 * target
        return [
            values(source, numel),
            values(source, 6, torch.complex64).view(2, 3).t().conj() * 1j,
            values(source, 100_000 * numel),
            values(source, 4, torch.bfloat16).cpu(),
            values(source, 2),
        ]

    carrier, ranks = open_transport(transport, range(world_size), device, "test"), range(world_size)
    note = torch.full([3], rank)
    first = carrier.exchange({1: [note]} if rank == 2 else {}, {2: [note]} if rank == 1 else {})
    expected = {peer: letter(peer, rank) for peer in ranks}
    found = {peer: list(map(torch.zeros_like, expected[peer])) for peer in ranks}
    carrier.exchange({peer: letter(rank, peer) for peer in ranks}, found).wait()
    first.wait()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert note.tolist() == [2 if rank else 0] * 3


@pytest.mark.ranks(3)
def test_the_first_exchange_may_leave_a_rank_out(rank, device, like_nccl):
    carrier, note = open_transport("auto", range(3), device, "test"), torch.full([3], rank)
    carrier.exchange({1: [note]} if rank == 2 else {}, {2: [note]} if rank == 1 else {}).wait()
    assert note.tolist() == [2 if rank else 0] * 3
