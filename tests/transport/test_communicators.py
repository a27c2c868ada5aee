"""Which process groups `shard` opens, and which it leaves alone."""

import pytest
import torch
import torch.distributed as dist
from support.models import Stack
from support.parity import backward, build, sharded
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import isoshard
from isoshard.runtime import c10d
from isoshard.runtime.device import current_job


@pytest.mark.ranks(2)
def test_offload_leaves_the_users_group_alone(device):
    # On CPU ranks, a group that serves only an accelerator stands in for NCCL's.
    group = dist.new_group(backend="cuda:gloo" if device.type == "cpu" else None)
    mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=("shard",))
    model, plain = sharded(Stack, mesh=mesh, offload=True), build(Stack)
    assert not c10d.takes_host_tensors(group)
    for each in model, plain:
        backward(each, 0)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert param.device_mesh == mesh
        # DTensor caches results by mesh, and can't tell ours from the user's.
        layout = {"shape": param.shape, "stride": param.stride()}
        theirs = DTensor.from_local(param.grad.to_local(), mesh, param.placements, **layout)
        theirs.detach().clone().mul(2).norm()
        assert torch.equal(param.full_tensor(), expected.cpu())
        assert torch.equal(param.detach().clone().mul(2).full_tensor(), 2 * expected.cpu())
        torch.testing.assert_close(param.grad.full_tensor(), expected.grad.cpu())
        torch.testing.assert_close(param.grad.norm().item(), expected.grad.norm().item())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sizes", [{}, {"replicate": 2}, {"tensor": 2}])
def test_no_communicator_opens_after_shard(sizes, like_nccl, tmp_path):
    torch.manual_seed(0)
    mesh = isoshard.mesh(**sizes)
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model.register_parameter("unsplit", nn.Parameter(torch.ones(4, 4)))
    if "tensor" in sizes:
        isoshard.tensor_parallel(model, mesh=mesh, plan={"0": "colwise", "1": "rowwise"})
    isoshard.shard(model, mesh=mesh)
    if "tensor" in sizes:  # the layers' own opens in the first pass
        model(torch.ones(2, 8))
    opened = current_job().process_groups()
    model(torch.ones(2, 8)).sum().backward()
    isoshard.clip_grad_norm_(model.parameters(), 1.0)
    if "tensor" not in sizes:
        isoshard.ShardedOptimizer(model.parameters(), torch.optim.Muon).step()
    isoshard.full_state_dict(model)
    isoshard.export(tmp_path / "model", model)
    assert current_job().process_groups() == opened
