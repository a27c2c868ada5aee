"""Which accelerator a rank takes, on a pretend host."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from torch.testing._internal.distributed.fake_pg import FakeStore

import isoshard
from isoshard.runtime.device import VISIBLE_DEVICES
from isoshard.runtime.seeding import seeded

SRUN = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "6", "SLURM_LOCALID": "1"}


def on_a_host(function, count, **variables):
    """The result of `function(driver)` in a new process that has only these launcher variables."""

    def run():
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", *VISIBLE_DEVICES):
            os.environ.pop(name, None)
        os.environ.update(variables)
        dist.Backend.default_device_backend_map["cuda"] = "fake"
        warnings.simplefilter("error", UserWarning)
        return function(accelerator.install(count))

    return isoshard.spawn(run, 1, device="cpu", process_group=False)[0]


def adopt(driver, chosen=None, bound=None, holds_the_model=None):
    if holds_the_model is not None:  # `model.to(index)`, which selects no device
        driver.current_device_index()
        driver.allocated[holds_the_model] = 512
    if chosen is not None:
        driver.set_device_index(chosen)
    dist.init_process_group("fake", store=FakeStore(), rank=6, world_size=8)
    if bound is not None:
        dist.group.WORLD.bound_device_id = torch.device("cuda", bound)
    return isoshard.init().index, driver.index


@pytest.mark.parametrize(
    ("count", "variables", "options", "expected"),
    [
        (4, {"LOCAL_RANK": "3"}, {}, 3),
        (4, {"LOCAL_RANK": "3"}, {"chosen": 1}, 1),
        (4, {"LOCAL_RANK": "3"}, {"chosen": 1, "bound": 2}, 2),
        (4, SRUN, {}, 1),
        (4, SRUN | {"WORLD_SIZE": "8"}, {}, 1),
        (4, {}, {}, 2),
        (4, {"LOCAL_RANK": "3"}, {"holds_the_model": 3}, 3),
        (4, {}, {"holds_the_model": 2}, 2),
        (1, {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "3"}, {}, 0),
    ],
)
def test_an_adopted_group_selects_a_device(count, variables, options, expected):
    found = on_a_host(lambda driver: adopt(driver, **options), count, **variables)
    assert found == (expected, expected)


def test_a_rank_that_may_have_forgotten_to_choose_is_warned():
    def run(driver):
        with pytest.warns(UserWarning, match="Local rank 3 computes on cuda:0"):
            return adopt(driver, chosen=0)

    assert on_a_host(run, 4, LOCAL_RANK="3") == (0, 0)


def test_a_rank_without_a_device_is_refused():
    with pytest.raises(RuntimeError, match="Local rank 1 needs a cuda device of its own"):
        on_a_host(adopt, 1, LOCAL_RANK="1")


def test_running_alone_keeps_the_device_that_was_chosen():
    def run(driver):
        driver.set_device_index(2)
        return isoshard.init(), os.environ.get("NCCL_SOCKET_IFNAME")

    # The interface is the user's too: NCCL may have to reach an inference server.
    assert on_a_host(run, 4) == (torch.device("cuda", 2), os.environ.get("NCCL_SOCKET_IFNAME"))


def test_init_takes_the_device_that_it_is_given():
    def run(driver):
        with pytest.raises(RuntimeError, match="There is no cuda:4: this process sees 4"):
            isoshard.init(device="cuda:4")
        return isoshard.init(device="cuda:2"), driver.index

    assert on_a_host(run, 4) == (torch.device("cuda", 2), 2)


def test_a_cpu_rank_leaves_the_accelerator_alone():
    def run(driver):
        torch.cuda.get_rng_state = driver.current_device_index
        with seeded(1):
            return isoshard.init(device="cpu").type, driver.started_in

    assert on_a_host(run, 1) == ("cpu", None)
