"""Our own groups: who must take part, and which addresses they use."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import isoshard
from isoshard.runtime import c10d, network
from isoshard.runtime.device import current_job
from isoshard.runtime.job import close_job, meet
from isoshard.transport import Group, links, open_transport


@pytest.mark.parametrize("earlier", [(), (0,), (1,), (0, 1), (1, 2), (0, 1, 2)])
def test_a_meeting_ignores_those_who_came_to_the_last_attempt(earlier):
    store, ranks = dist.HashStore(), [0, 1, 2]

    def attend(rank, entry, seconds):
        with contextlib.suppress(dist.DistStoreError):
            return meet(store, ranks, rank, timedelta(seconds=seconds), f"{entry} {rank}")

    with ThreadPoolExecutor(3) as pool:
        for part, _ in filter(None, pool.map(lambda rank: attend(rank, "old", 0.1), earlier)):
            part.set("address", "old")
        # The first rank comes last, so that the others find what the last attempt left.
        others = [pool.submit(attend, rank, "new", 60) for rank in (2, 1)]
        with pytest.raises(TimeoutError):
            others[0].result(0.1)
        found = [attend(0, "new", 60), *(each.result() for each in others)]
    for part, entries in found:
        assert entries == ["new 0", "new 1", "new 2"] and not part.check(["address"])


@pytest.mark.parametrize("claimed", [(0, 1, 1), (0, 1, 3)])
def test_a_rank_that_no_process_claims_is_named(claimed):
    store = dist.HashStore()

    def attend(rank):
        with pytest.raises(RuntimeError, match=r"none as rank 2\. Give each a RANK"):
            meet(store, range(3), rank, timedelta(seconds=60))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(attend, claimed))


@pytest.mark.ranks(2)
def test_a_model_that_outlives_its_job_blames_no_peer():
    model = isoshard.shard(torch.nn.Linear(2, 2))
    dist.barrier()
    close_job()  # as a new default group does
    with pytest.raises(RuntimeError, match=r"was destroyed\. Shard the model again"):
        model(torch.ones(2))


@pytest.mark.ranks(2)
def test_groups_made_again_in_one_store_read_no_old_address(rank, device):
    """As after a restart by torchrun, under a default group that the user made."""
    for attempt in range(2):
        carrier, total = open_transport("collective", [0, 1], device, "test"), torch.ones(1)
        carrier.all_reduce(total).wait()
        assert total.item() == 2
        store = carrier._process_group.get_group_store()
        assert store.add(f"visits of rank {rank}", 1) == 1, attempt
        dist.barrier()
        close_job()
        dist.destroy_process_group(carrier._process_group)


@pytest.mark.ranks(2)
def test_a_longer_timeout_reaches_the_groups_that_exist(device):
    groups = dist.group.WORLD, current_job().process_group([0, 1], "test")
    isoshard.init(timeout=(day := timedelta(days=1)))
    assert all(c10d.group_timeout(group, device) >= day for group in groups)


@pytest.mark.ranks(3)
def test_a_subgroup_needs_only_its_members_under_a_bound_device(rank, device):
    dist.group.WORLD.bound_device_id = bound = torch.device(device.type, device.index or 0)
    split = mock.patch("torch.distributed.distributed_c10d._get_split_source")
    with split as source:
        if rank < 2:
            total = torch.ones(1)
            dist.all_reduce(total, group=current_job().process_group([0, 1], "test"))
            assert total.item() == 2
    assert not source.called and dist.group.WORLD.bound_device_id == bound
    dist.group.WORLD.bound_device_id = None


@pytest.mark.ranks(2)
def test_hosts_agree_without_looking_up_their_own_names(rank, monkeypatch):
    isoshard.init()
    monkeypatch.setattr(links, "host_identity", lambda: str(rank))
    monkeypatch.setattr(dist.ProcessGroupGloo, "create_default_device", None)
    del os.environ["GLOO_SOCKET_IFNAME"]
    assert Group.of([0, 1]).gather(rank) == [0, 1]


def test_the_host_of_the_store_takes_the_address_that_leads_to_its_peer(monkeypatch):
    routes = {"master": "127.0.0.1", "192.0.2.2": "192.0.2.1"}
    monkeypatch.setattr(network, "_source_address", routes.get)
    mine = network.own_address("master")
    assert network.reachable(mine, [mine, "192.0.2.2"]) == "192.0.2.1"
    assert network.reachable(mine, [mine, mine]) == mine
    assert network.reachable("192.0.2.2", [mine, "192.0.2.2"]) == "192.0.2.2"


def test_no_gloo_group_of_ours_listens_at_the_hosts_name():
    def interfaces():
        """As srun starts two hosts. Gloo looks up the name only if it is given no interface."""
        del os.environ["LOCAL_WORLD_SIZE"]
        loopback, seen = os.environ.pop(network.INTERFACE), []
        make = dist.distributed_c10d._new_process_group_helper

        def spy(*args, **kwargs):
            seen.append(os.getenv(network.INTERFACE) == loopback)
            return make(*args, **kwargs)

        dist.distributed_c10d._new_process_group_helper = spy
        isoshard.init()
        del os.environ[network.INTERFACE]  # as under a group that the user made
        open_transport("p2p", (0, 1), torch.device("cpu"), "pipeline").exchange({}, {}).wait()
        return seen, network.INTERFACE in os.environ

    found = isoshard.spawn(interfaces, 2, device="cpu", process_group=False)
    assert found == [([True, True], False)] * 2
