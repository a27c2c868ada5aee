"""Weights for rollout processes. The last ranks play those, and use only the channel."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import Rich, assert_equal
from support.memory import peak_of
from support.models import Stack, build
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import MixtralConfig, MixtralForCausalLM

import isoshard
from isoshard.runtime.errors import PeerError
from isoshard.transport import pair


def connect(folder, trainers, **options):
    store, rollouts = dist.FileStore(str(folder / "store"), -1), dist.get_world_size() - trainers
    return isoshard.WeightChannel(
        store, dist.get_rank(), trainers=trainers, rollouts=rollouts, **options
    )


@pytest.fixture(autouse=True)
def tiny_buckets(monkeypatch):
    monkeypatch.setattr("isoshard.checkpoint.channel._LEAST_BYTES", 0)


def mesh_of(**sizes):
    """The first ranks. All make it."""
    ranks = torch.arange(torch.Size(sizes.values()).numel(), device="cpu")
    return DeviceMesh(isoshard.init().type, ranks.view(*sizes.values()), mesh_dim_names=(*sizes,))


def tensors_of(model):
    return {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}


def blank(weights, dtype=None):
    return {name: torch.full_like(value, 77, dtype=dtype) for name, value in weights.items()}


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_local_experts": 2, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(num_hidden_layers=2, **sizes, **heads))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("trainers", "stage", "nbytes"), [(3, 3, 1 << 20), (2, 3, 40), (2, 0, 0)])
def test_each_gets_the_slices_that_it_asks_for(trainers, stage, nbytes, rank, tmp_path):
    mesh, channel = mesh_of(shard=trainers), connect(tmp_path, trainers)
    if rank < trainers:
        model = isoshard.shard(build(Rich), mesh=mesh, stage=stage)
        if rank:
            model.counting.scale.zero_()  # buffers are the first rank's
        for _ in range(2):
            isoshard.stream_weights(model, to=channel, bucket_bytes=nbytes)
        return
    expected = tensors_of(build(Rich))
    channel.receive(received := blank(expected))
    assert_equal(received, expected)
    up, fused = expected["blocks.1.up.weight"], torch.zeros(9, 7, dtype=torch.bfloat16)
    columns, row, column = torch.zeros(rank, 13).T, torch.zeros(7), torch.zeros(13)
    channel.receive(
        [
            ("blocks.1.up.weight", fused[:6], slice(rank, rank + 6)),
            ("blocks.1.up.weight", fused[6:], slice(-3, None)),
            ("blocks.1.up.weight", columns, (slice(None), slice(1, 1 + rank))),
            ("blocks.1.up.weight", row, -rank),
            ("blocks.1.up.weight", column, (..., rank)),
        ]
    )
    assert_equal(fused, torch.cat([up[rank : rank + 6], up[-3:]]).bfloat16())
    assert_equal([columns, row, column], [up[:, 1 : 1 + rank], up[-rank], up[:, rank]])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["tensor", "pipeline", "experts", "FSDP2", "lora"])
def test_any_layout_to_dtensors_in_the_format_of_files(layout, rank, tmp_path):
    def make():
        if layout != "lora":
            return mixtral()
        import peft

        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(mixtral(), config)

    mesh = mesh_of(**{layout if layout in ("tensor", "pipeline") else "shard": 2})
    theirs, channel = DeviceMesh(mesh.device_type, [2, 3]), connect(tmp_path, 2)
    if rank < 2:
        model = build(make)
        if layout == "tensor":
            isoshard.tensor_parallel(model, mesh=mesh)
        elif layout == "pipeline":
            isoshard.pipeline_parallel(model, mesh=mesh)
        elif layout == "experts":
            isoshard.expert_parallel(model, mesh=mesh)
        (fully_shard if layout == "FSDP2" else isoshard.shard)(model, mesh=mesh)
        isoshard.stream_weights(model, to=channel, original_format=True, bucket_bytes=2000)
        if layout == "lora":
            with pytest.raises(ValueError, match="Pass merge_lora=True"):
                isoshard.stream_weights(model, to=channel)
        dist.barrier()
        return
    expected = dict(isoshard.stream_weights(build(make), original_format=True))
    received = {
        name: distribute_tensor(value, theirs, [Shard(value.ndim - 1)], src_data_rank=None)
        for name, value in blank(expected).items()
    }
    channel.receive(received)
    if layout == "lora":
        with pytest.raises(PeerError, match="closed it"):  # a trainer that refuses says so
            channel.receive({})
    dist.barrier()
    assert_equal({name: value.full_tensor() for name, value in received.items()}, expected)


@pytest.mark.ranks(3)
def test_only_the_slices_travel_through_one_bucket(rank, tmp_path, monkeypatch):
    nbytes, moved, transfer = 1 << 16, [], pair.Pair.transfer
    mesh, channel = mesh_of(shard=2), connect(tmp_path, 2, device="cpu")

    def count(self, pieces, limit):
        moved.extend(view.numel() * dtype.itemsize for view, dtype in pieces)
        return transfer(self, pieces, limit)

    monkeypatch.setattr(pair.Pair, "transfer", count)
    model = isoshard.shard(nn.Linear(1024, 512), mesh=mesh) if rank < 2 else None
    half = torch.empty(512, 512, dtype=torch.bfloat16)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        if rank < 2:
            isoshard.stream_weights(model, to=channel, bucket_bytes=nbytes)
        else:
            channel.receive([("weight", half, (slice(None), slice(512)))])
    assert sum(moved) == (half.nbytes // 2 if rank < 2 else half.nbytes)
    assert not half.is_cpu or 0 < peak_of(profile) <= nbytes + 1024


@pytest.mark.ranks(4)
def test_a_bad_request_is_refused_on_both_sides_and_harms_nobody(rank, tmp_path):
    mesh, channel, expected = mesh_of(shard=2), connect(tmp_path, 2), tensors_of(build(Stack))
    model = isoshard.shard(build(Stack), mesh=mesh) if rank < 2 else None
    for request, message in (
        (("stem.wieght", torch.ones(7, 7)), r"rank 2 asks for `stem.wieght`.*are `stem.weight`"),
        (("stem.weight", torch.ones(6, 7)), r"shape \[6, 7\]. It has shape \[7, 7\]"),
        (("stem.bias", torch.ones(4), slice(5, 9)), r"shape \[4\]. It has shape \[7\]"),
        (("stem.bias", torch.ones(7, 1), (slice(7), slice(1))), r"It has shape \[7\]"),
        (("stem.bias", torch.ones(7, dtype=torch.int8)), "no cast can make"),
        (("stem.weight", torch.ones(7), 7), r"It has shape \[7, 7\], and the index is \(7,\)"),
        (("stem.bias", torch.ones(4), slice(0, 7, 2)), "slices with no step"),
        (("stem.bias", torch.ones(7, device="meta")), "not on the meta device"),
    ):
        received = blank(expected)
        if rank == 3:
            channel.receive(received)
            assert_equal(received, expected)
            continue
        with pytest.raises(ValueError, match=message):
            if rank < 2:
                isoshard.stream_weights(model, to=channel)
            else:
                channel.receive([*received.items(), request])
        assert_equal(received, blank(expected))
    if rank < 2:
        with pytest.raises(RuntimeError, match="not for that side"):
            channel.receive({})
    with pytest.raises(TypeError, match="no dtype or dst"):
        isoshard.stream_weights(build(Stack), to=channel, dtype=torch.bfloat16)


@pytest.mark.ranks(2)
def test_all_of_the_models_ranks_must_be_trainers(tmp_path):
    model, channel = isoshard.shard(build(Stack)), connect(tmp_path, 1)
    with pytest.raises(ValueError, match="on ranks 0-1, and the channel's trainers are rank 0"):
        isoshard.stream_weights(model, to=channel)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("trainers", "lost"), [(1, 0), (2, 2)])
def test_a_process_that_fails_halfway_is_named(trainers, lost, rank, tmp_path, monkeypatch):
    mesh, expected = mesh_of(shard=trainers), tensors_of(build(Stack))
    model = isoshard.shard(build(Stack), mesh=mesh) if rank < trainers else None

    def update(channel):
        if model is not None:
            isoshard.stream_weights(model, to=channel, bucket_bytes=256)
        else:
            channel.receive(received := blank(expected))
            assert_equal(received, expected)

    channel = connect(tmp_path, trainers)
    if rank == lost:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(pair.Pair, "_wait", lambda self, work: 1 / 0)
            update(channel)
    elif (rank < trainers) == (lost < trainers):
        update(channel)  # the other rollout is served
    else:
        with pytest.raises(PeerError, match=f"rank {lost} has died"):
            update(channel)
    update(connect(tmp_path, trainers))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rollout_that_is_killed_or_stuck(fate, tmp_path):
    def join(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        return isoshard.WeightChannel(store, rank, trainers=1, rollouts=1, device="cpu")

    if not (child := os.fork()):
        try:
            channel = join(1)
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        channel = join(0)
        os.kill(child, fate)
        if fate == signal.SIGSTOP:  # only now, since connecting may be slow
            channel._pairs[1]._job.timeout = timedelta(seconds=0.2)
        with pytest.raises(PeerError, match="rank 1 has died, closed it, or not answered"):
            isoshard.stream_weights(build(Stack), to=channel)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accelerated", [False, True])
def test_a_transfer_under_way_ends_when_the_peer_is_gone(accelerated, rank, tmp_path, monkeypatch):
    class Stuck:
        def wait(self, timeout):
            time.sleep(timeout.total_seconds())

        def is_completed(self):
            time.sleep(0.01)
            return False

    channel = connect(tmp_path, 1, device="cpu")
    dist.barrier()
    if rank:
        channel.close()
        return
    monkeypatch.setattr(pair, "runs_ahead", lambda device: accelerated)
    monkeypatch.setattr(pair, "TICK_SECONDS", 0.01)
    with pytest.raises(PeerError):
        channel._pairs[1]._wait(Stuck())
