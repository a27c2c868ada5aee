import warnings

import pytest
import torch
import torch.distributed as dist
from support.fp8 import noise

from isoshard import comm
from isoshard.parallel import collectives
from isoshard.quant import Float8CurrentScalingQuantizer, MXFP8Quantizer
from isoshard.runtime.errors import MismatchError
from isoshard.transport.shared import Shared

FP8, MX = Float8CurrentScalingQuantizer(), MXFP8Quantizer()


def values(rank, shape=(6, 12, 3)):
    """Integers, so that sums are exact, in memory that is not contiguous."""
    return (noise(*shape[::-1], seed=rank) * 4).round().permute(*reversed(range(len(shape))))


def result(call, *args, async_op, **kwargs):
    tensor, handle = call(*args, async_op=async_op, **kwargs)
    assert (handle is not None) == async_op
    if async_op:
        handle.wait()
    return tensor


def assert_same_bytes(actual, expected):
    assert type(actual) is type(expected)
    for name, value in vars(expected).items():
        found = getattr(actual, name)
        assert torch.equal(found, value) if isinstance(value, torch.Tensor) else found == value


@pytest.mark.ranks(1, 3)
def test_collectives_on_any_dimension(transport, rank, world_size):
    x, everyones = values(rank), [values(peer) for peer in range(world_size)]
    for async_op in False, True:
        for call in comm.allreduce, comm.symmetric_all_reduce:
            assert torch.equal(result(call, x, async_op=async_op), sum(everyones))
            assert result(call, torch.tensor(2), async_op=async_op) == 2 * world_size
        first = result(comm.gather_along_first_dim, x.requires_grad_(), async_op=async_op)
        assert torch.equal(first, torch.cat(everyones)) and not first.requires_grad
        for dim in 0, 1, -1:
            gathered = result(comm.gather_along_dim, x, dim=dim, async_op=async_op)
            assert torch.equal(gathered, torch.cat(everyones, dim))
            part = result(comm.reduce_scatter_along_dim, x, dim=dim, async_op=async_op)
            assert torch.equal(part, sum(everyones).chunk(world_size, dim)[rank])
        empty = result(comm.gather_along_dim, x[:0], dim=1, async_op=async_op)
        assert empty.shape == (0, 12 * world_size, 3)
    assert torch.equal(x, values(rank))


@pytest.mark.ranks(4)
def test_subgroups(rank):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    gathered, _ = comm.gather_along_dim(torch.tensor([rank]), group)
    assert gathered.tolist() == [rank % 2, rank % 2 + 2]
    with pytest.raises(TypeError, match="a process group that has this rank"):
        comm.allreduce(gathered, dist.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.ranks(2)
def test_handles_return_before_the_peer_has_started(rank):
    x, host = values(rank), dist.new_group(backend="gloo")
    calls = [comm.allreduce, comm.gather_along_dim, comm.reduce_scatter_along_dim] * 2
    calls.append(comm.symmetric_all_reduce)
    expected = [result(call, x, async_op=True) for call in calls]
    if rank == 1:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=host)
    started = [call(x, async_op=True) for call in calls]
    if rank == 0:
        dist.all_reduce(torch.zeros(1, device="cpu"), group=host)
    for (tensor, handle), wanted in zip(reversed(started), reversed(expected), strict=True):
        handle.wait()
        assert torch.equal(tensor, wanted)


@pytest.mark.ranks(2, device="cpu")
def test_symmetric_all_reduce_uses_shared_memory(monkeypatch):
    used, all_reduce = [], Shared.all_reduce
    monkeypatch.setattr(Shared, "all_reduce", lambda *args: used.append(1) or all_reduce(*args))
    assert result(comm.symmetric_all_reduce, torch.ones(1), async_op=True) == 2
    assert used == [1]


@pytest.mark.ranks(2)
def test_bad_arguments(rank):
    with pytest.raises(ValueError, match="2 ranks can't divide dimension 2"):
        comm.reduce_scatter_along_dim(values(rank), dim=-1)
    with pytest.raises(IndexError, match="has no dimension 3"):
        comm.gather_along_dim(values(rank), dim=3)
    with pytest.raises(TypeError, match="Expected a tensor"):
        comm.allreduce([1.0])
    with pytest.raises(TypeError, match="must be a quantizer"):
        comm.gather_along_first_dim(values(rank), quantizer="fp8")


@pytest.mark.ranks(2, device="cpu")
def test_shared_memory_notices_unequal_sizes(rank):
    with pytest.raises(MismatchError, match="equal sizes"):
        comm.allreduce(torch.ones(1 + rank))


def shards(world_size, shape, dtype=torch.float32):
    return [(noise(*shape, seed=r) * 3**r).to(dtype) for r in range(world_size)]


@pytest.mark.ranks(2, 3)
def test_a_quantized_gather_gives_the_bytes_of_the_whole(rank, world_size, monkeypatch):
    sent, gather = [], collectives.all_gather
    monkeypatch.setattr(collectives, "all_gather", lambda x, *a: sent.append(x) or gather(x, *a))
    cases = [
        (FP8, (5, 7), torch.float32),
        (Float8CurrentScalingQuantizer("e5m2", force_pow_2_scales=True), (9,), torch.bfloat16),
        (MX, (32, 64), torch.float32),
        (MXFP8Quantizer("e5m2", rowwise=False), (4, 8, 32), torch.float16),
        (MXFP8Quantizer(columnwise=False, scale_rounding="floor"), (64, 32), torch.bfloat16),
    ]
    for quantizer, shape, dtype in cases:
        parts = shards(world_size, shape, dtype)
        for async_op in False, True:
            call = comm.gather_along_first_dim
            gathered = result(call, parts[rank], quantizer=quantizer, async_op=async_op)
            assert_same_bytes(gathered, quantizer(torch.cat(parts)))
    assert {x.dtype for x in sent if x.numel() > 1} == {torch.uint8}


@pytest.mark.ranks(2)
def test_one_ranks_nan_sets_the_scale_of_all(rank):
    parts = shards(2, (3, 4))
    parts[1][0, 0] = torch.nan
    gathered, _ = comm.gather_along_first_dim(parts[rank], quantizer=FP8)
    assert_same_bytes(gathered, FP8(torch.cat(parts)))


@pytest.mark.ranks(3)
def test_gathering_what_is_already_quantized(rank):
    parts = shards(3, (32, 32), torch.bfloat16)
    gathered, _ = comm.gather_along_first_dim(FP8(parts[rank]))
    assert_same_bytes(gathered, FP8(torch.cat([FP8(part).dequantize() for part in parts])))
    amax = torch.tensor(1000.0)
    gathered, _ = comm.gather_along_first_dim(FP8(parts[rank], amax=amax))
    assert_same_bytes(gathered, FP8(torch.cat(parts), amax=amax))
    gathered, _ = comm.gather_along_first_dim(MX(parts[rank]))
    assert_same_bytes(gathered, MX(torch.cat(parts)))
    gathered, _ = comm.gather_along_first_dim(MX(parts[rank]), quantizer=FP8)
    assert_same_bytes(gathered, FP8(MX(torch.cat(parts)).dequantize()))


@pytest.mark.ranks(2)
def test_parts_that_cut_through_blocks_are_gathered_densely(rank):
    parts = shards(2, (16, 32))
    with pytest.warns(UserWarning, match="^Cannot quantize input tensor for MXFP8"):
        gathered, _ = comm.gather_along_first_dim(parts[rank], quantizer=MX)
    assert_same_bytes(gathered, MX(torch.cat(parts)))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(ValueError, match=r"shape \(10, 32\)"):
            comm.gather_along_first_dim(parts[rank][:5], quantizer=MX)
