"""The stand-in for NCCL catches what Gloo forgives."""

import pytest
import torch
import torch.distributed as dist
from support.models import Tied
from support.nccl import Device
from support.parity import assert_trains_alike

pytestmark = pytest.mark.ranks(2, device="cpu")


def start(rank):
    whole, part = torch.zeros(2), torch.tensor([rank + 1.0])
    return whole, part, dist.all_gather(list(whole.split(1)), part, async_op=True)


def test_outputs_are_poison_and_inputs_untouchable_until_the_wait(rank):
    with Device().installed() as stand_in:
        whole, part, work = start(rank)
        assert whole.isnan().all()
        work.wait()
        assert whole.tolist() == [1, 2]
        for misuse, message in [
            (lambda whole, part: part.zero_(), "reused"),
            (lambda whole, part: whole.zero_(), "reused"),
            (lambda whole, part: part.untyped_storage().resize_(0), "emptied"),
        ]:
            whole, part, work = start(rank)
            misuse(whole, part)
            with pytest.raises(AssertionError, match=message):
                work.wait()
        with pytest.raises(TypeError, match="not supported"):
            dist.broadcast(torch.zeros(1, dtype=torch.int16), 0)
        work = start(rank)[2]
    with pytest.raises(AssertionError, match="never waited for"):
        stand_in.check()
    work.wait()
    stand_in.check()


def test_all_groups_share_one_launch_order(rank):
    groups = [dist.new_group(), dist.new_group()][:: -1 if rank else 1]
    with Device().installed() as stand_in:
        for work in [dist.all_reduce(torch.ones(1), group=g, async_op=True) for g in groups]:
            work.wait()
    with pytest.raises(AssertionError, match="different orders"):
        stand_in.check()


def test_the_fixture_trains_as_one_process_does(like_nccl):
    assert_trains_alike(Tied)
