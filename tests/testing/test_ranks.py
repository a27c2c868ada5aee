"""What a passing test sees on its ranks."""

import logging
import os
import random
import unittest
import warnings
import weakref

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import isoshard
from isoshard.testing import DistributedTest

on_this_process = {"tests": 0, "setups": 0}


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.ranks(1, 3, 2)
@pytest.mark.parametrize("scale", [1, 5])
def test_the_group_is_ready(scale, rank, world_size, device, request):
    total = torch.tensor((rank + 1) * scale, device=device)
    dist.all_reduce(total)
    assert total == scale * world_size * (world_size + 1) // 2
    assert request.node.name.endswith(f"[{scale}-ranks{world_size}]")
    assert isoshard.init() == device
    assert everyone(os.environ["RANK"]) == [str(each) for each in range(world_size)]


def test_the_fixtures_work_without_ranks(rank, world_size, device):
    assert (rank, world_size, torch.ones(1, device=device).item()) == (0, 1, 1)


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 2)])
def test_a_parameter_can_carry_the_mark(size):
    assert dist.get_world_size() == size


@pytest.mark.ranks(2)
def test_tmp_path_is_one_new_folder(tmp_path, rank):
    (tmp_path / str(rank)).touch()
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.ranks(2, threads=2, device="cpu")
def test_pytests_own_tools_work(capfd, caplog, rank):
    with pytest.raises(ZeroDivisionError):
        rank / 0
    with pytest.warns(UserWarning, match="careful"):
        warnings.warn("careful", stacklevel=1)
    print("from", rank)
    logging.getLogger().warning("logged")
    assert (capfd.readouterr().out, caplog.messages) == (f"from {rank}\n", ["logged"])
    assert torch.get_num_threads() == 2


@pytest.mark.ranks(2)
@settings(derandomize=True, max_examples=5, deadline=None, database=None)
@given(st.integers())
def test_a_seeded_property_test_draws_alike_on_all_ranks(value):
    assert everyone(value) == [value, value]


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("turn", range(3))
def test_nothing_leaks_into_the_next_test(turn, rank, tmp_path):
    found = {
        "draws": (torch.rand(()).item(), np.random.rand(), random.random()),
        "tensor": (torch.empty(0).dtype, torch.empty(0).device, torch.is_grad_enabled()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "place": (os.environ.get("LEFT_BEHIND"), os.getcwd()),
        "key": dist.group.WORLD.get_group_store().check(["left behind"]),
        "groups": dist.get_pg_count(),
        "earlier group": on_this_process.get("group", lambda: None)(),
    }
    assert on_this_process.setdefault("found", found) == found
    assert len(set(everyone(found["draws"]))) == 2

    dist.group.WORLD.get_group_store().set("left behind", "1")
    cycle = [dist.new_group()]
    cycle.append(cycle)
    on_this_process["group"] = weakref.ref(cycle[0])
    os.environ["LEFT_BEHIND"] = "1"
    os.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("turn", range(2))
def test_dtensor_does_not_answer_with_an_earlier_tests_mesh(turn, device):
    mesh = init_device_mesh(device.type, (2,))
    doubled = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]) * 2
    assert doubled.device_mesh is mesh
    assert doubled.full_tensor().tolist() == [0, 2, 4, 6]


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("turn", range(2))
def test_a_test_may_replace_the_group(turn, rank):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    assert everyone(rank) == [0, 1]


@pytest.fixture(scope="module")
def expensive():
    on_this_process["setups"] += 1
    os.environ["SET_FOR_THE_MODULE"] = "1"
    yield
    del os.environ["SET_FOR_THE_MODULE"]


@pytest.mark.ranks(1, 3, 2)
def test_a_module_fixture_is_set_up_once_on_each_rank(expensive):
    assert (on_this_process["setups"], os.environ["SET_FOR_THE_MODULE"]) == (1, "1")


@pytest.fixture(scope="module")
def group():
    return dist.new_group()


@pytest.mark.ranks(2, 3, 1)
def test_a_module_fixture_that_uses_the_group_is_set_up_for_each_test(group, world_size, device):
    total = torch.ones((), device=device)
    dist.all_reduce(total, group=group)
    assert total == world_size


class TestClassStyle(DistributedTest):
    world_size = (1, 2)
    backend = "gloo"

    def test_each_test_has_new_processes(self, world_size):
        on_this_process["tests"] += 1
        assert on_this_process["tests"] == 1
        assert (self.world_size, dist.get_backend()) == (world_size, "gloo")

    @pytest.mark.ranks(3, fresh=False)
    def test_a_mark_overrides_the_class(self):
        assert dist.get_world_size() == 3


@pytest.mark.ranks(2)
class TestUnittest(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def test_runs_on_ranks(self):
        self.assertEqual(everyone(self.rank), [0, 1])


THREADS = []


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("rows", [2, 4, 6, 8])
def test_no_group_lives_on_in_torchs_caches(rows):
    """A Gloo group has three threads."""
    THREADS.append(psutil.Process().num_threads())
    assert THREADS[-1] < THREADS[0] + 3
    model = isoshard.shard(torch.nn.Linear(2, rows), transport="collective")
    model(torch.ones(2)).sum().backward()
    torch.optim.SGD(model.parameters(), weight_decay=0.1).step()
    model.weight.detach().full_tensor()
