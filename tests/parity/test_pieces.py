import math

import pytest
import torch
import torch.distributed as dist
from support.parallel import slice_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import isoshard
from isoshard.parity.inputs import Forwards, Inputs
from isoshard.parity.pieces import distance
from isoshard.parity.record import Key, RecordWriter, RunRecord
from isoshard.runtime.marks import Slicing

WHOLE = torch.arange(18.0).view(3, 6).bfloat16()
LAYOUTS = {
    "uneven and empty shards": (Shard(0), Shard(0)),
    "two dimensions": (Shard(0), Shard(1)),
    "hybrid": (Replicate(), Shard(1)),
}


def write_pieces(folder):
    mesh, writer = init_device_mesh("cpu", (2, 2)), RecordWriter(folder, dist.get_rank())
    row, column = mesh.get_coordinate()
    tensors = {name: distribute_tensor(WHOLE, mesh, at) for name, at in LAYOUTS.items()}
    tensors["sum"] = DTensor.from_local(WHOLE * (2 - 3 * row), mesh, (Partial(), Replicate()))
    tensors["mean"] = DTensor.from_local(WHOLE * 2 * row, mesh, (Partial("avg"), Replicate()))
    tensors["transposed"] = WHOLE.T.contiguous().T
    fused = Slicing(1, (2 * row, 2 * row + 1), (((0, 1), (2, 4)), ((1, 2), (4, 6))))
    tensors["slice"] = slice_of(WHOLE, fused)
    model = torch.nn.ParameterList([slice_of(WHOLE, fused)])
    tensors["sharded slice"] = isoshard.shard(model, mesh=isoshard.mesh(tensor=2))[0]
    tensors["apart"] = WHOLE + 2 * column
    for name, tensor in tensors.items():
        writer.tensor(Key(0, "initial", name), tensor, tensor)
    writer.stepped(1, Forwards(), settings={}, batches=0, replayed=False)


def test_pieces_are_put_together(tmp_path):
    isoshard.spawn(write_pieces, 4, tmp_path)
    record = RunRecord(tmp_path, 4)
    wholes = {name: record.whole(Key(0, "initial", name)) for name in record.shapes}
    apart = wholes.pop("apart")
    assert torch.equal(apart.values, WHOLE + 1)
    assert (apart.copies, apart.spread) == (4, pytest.approx(2 * math.sqrt(18)))
    assert len(wholes) == 8
    for name, whole in wholes.items():
        assert torch.equal(whole.values, WHOLE), name
        assert whole.spread == 0, name


def test_only_nans_and_infinities_that_both_have_are_forgiven():
    odd = torch.tensor([math.nan, -math.inf, 1.0])
    assert distance(odd, odd.clone()) == 0
    assert distance(odd, odd + 2) == 2
    assert distance(odd, odd.nan_to_num()) == math.inf


def test_the_digest_of_data_ignores_how_it_is_cut():
    def passes(*batches):
        inputs, model = Inputs(), torch.nn.Identity()
        for batch in batches:
            inputs.before(model)
            inputs.after(model, ((), {"tokens": batch}), batch)
        return inputs.take()

    tokens = torch.arange(24).view(4, 6)
    for cut in tokens.chunk(2, 0)[::-1], tokens.chunk(3, 1), (tokens, tokens):
        assert passes(*cut).same_data(passes(tokens))
    for other in [tokens[:2]] * 2, [tokens + 1], [tokens, tokens[:1]]:
        assert not passes(*other).same_data(passes(tokens))
