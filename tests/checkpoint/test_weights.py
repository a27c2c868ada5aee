"""Whole weights in and out, and torch's own distributed checkpoint."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import Rich, assert_equal, copy_of_state, on_meta, train
from support.models import Stack, Tied, build, data
from support.parity import ADAMW, both_transports
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import isoshard
from isoshard.checkpoint import CheckpointError, streaming
from isoshard.runtime.errors import MismatchError


def tensors_of(model):
    return {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("meta", [False, True])
def test_a_full_state_dict_from_the_first_rank_alone(meta, rank, world_size):
    source = build(Rich)
    source.counting.calls = 4
    mesh = isoshard.mesh(replicate=min(world_size, 2))
    model = isoshard.shard(on_meta(Rich) if meta else build(Rich, 1), mesh=mesh)
    isoshard.load_full_state_dict(model, None if rank else source.state_dict())
    assert_equal(model.state_dict(), source.state_dict())
    assert_equal(model.eval()(data(0)), source.eval()(data(0)))
    assert model.head.weight is model.embed.weight


class Masked(nn.Linear):
    """Nothing but its constructor knows the mask."""

    def __init__(self, dtype=torch.bool):
        super().__init__(3, 3)
        self.register_buffer("mask", torch.eye(3).to(dtype), persistent=False)


@pytest.mark.ranks(2)
def test_non_persistent_buffers_come_along(rank):
    source = build(Masked)
    model = isoshard.shard(on_meta(Masked))
    isoshard.load_full_state_dict(model, None if rank else source)
    assert_equal(model.mask, source.mask)
    plain = on_meta(Masked) if rank else build(Masked, 1)
    isoshard.load_full_state_dict(plain, {} if rank else source.state_dict())
    assert_equal((plain.mask, plain.state_dict()), (source.mask, source.state_dict()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_buffer_that_nothing_fills_is_never_left_zero(dtype, tmp_path):
    isoshard.save(tmp_path, build(Masked))
    model = isoshard.shard(on_meta(lambda: Masked(dtype)))
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"no `mask`.*reset_parameters"):
            isoshard.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="still on the meta device"):
        model(torch.ones(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: None, TypeError, "first rank must pass a state dict"),
        (lambda state: {**state, "spare": torch.ones(1)}, CheckpointError, "has `spare`"),
        (lambda state: {**state, "gate.bias": torch.ones(2)}, CheckpointError, r"shape \[1\]"),
        (lambda state: {**state, "gate.bias": 3}, CheckpointError, "not an ordinary tensor"),
        (lambda state: {**state, "head.weight": torch.ones(11, 7)}, CheckpointError, "are tied"),
        (lambda state: on_meta(Tied).state_dict(), ValueError, "on the meta device"),
    ],
    ids=["none", "spare", "shape", "number", "untied", "meta"],
)
def test_a_bad_state_dict_is_named_on_every_rank(change, error, message, rank):
    model = isoshard.shard(build(Tied, 1))
    with pytest.raises(error, match=message):
        isoshard.load_full_state_dict(model, None if rank else change(build(Tied).state_dict()))
    assert_equal(model.state_dict(), build(Tied, 1).state_dict())


@pytest.mark.ranks(2)
def test_loading_is_refused_while_peers_may_read_the_weights(tmp_path):
    model = isoshard.shard(build(Stack))
    isoshard.save(tmp_path, model)
    for block in isoshard.gathered(model), isoshard.gathered(model, write=True):
        with block, pytest.raises(RuntimeError, match="inside `gathered`"):
            isoshard.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="microbatches"):
        with isoshard.microbatches(model, [0, 1]):
            isoshard.load_full_state_dict(model, build(Stack, 1))
    assert_equal(isoshard.full_state_dict(model), build(Stack).state_dict())


@pytest.mark.ranks(2)
def test_a_graph_from_before_a_load_is_refused(tmp_path):
    model = isoshard.shard(build(Stack))
    isoshard.save(tmp_path, build(Stack, 1))
    loss = model(data(0))
    isoshard.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


@pytest.mark.ranks(3)
@both_transports
@pytest.mark.parametrize("stage", [0, 3])
def test_streamed_tensors_are_whole_and_stay_right(stage, transport, rank):
    model = isoshard.shard(build(Rich), stage=stage, transport=transport)
    model.counting.scale += rank
    kept = dict(isoshard.stream_weights(model, bucket_bytes=700))
    halved = dict(isoshard.stream_weights(model, dtype=torch.bfloat16, dst=1))
    train(model, ADAMW(model.parameters()), [0])
    dict(isoshard.stream_weights(model))
    assert_equal(kept, tensors_of(build(Rich)))
    assert_equal(halved, tensors_of(build(Rich).bfloat16()) if rank == 1 else {})
    assert all(type(t) is torch.Tensor and not t.requires_grad for t in kept.values())
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in kept.values())


@pytest.mark.ranks(2)
def test_streaming_and_export_hold_one_bucket_at_a_time(tmp_path, monkeypatch):
    model, buckets, wholes = isoshard.shard(build(Stack)), [], streaming.wholes

    def counted(ranks, asked):
        buckets.append(sum(tensor.numel() * 4 for tensor, _ in asked))
        return wholes(ranks, asked)

    monkeypatch.setattr(streaming, "wholes", counted)
    weights = isoshard.stream_weights(model, bucket_bytes=500)
    next(weights)
    assert len(buckets) == 1
    list(weights)
    assert max(buckets) <= 500 and len(buckets) < len(list(model.parameters())) / 2
    streamed = buckets.copy()
    monkeypatch.setattr(streaming, "BUCKET_BYTES", 500)
    isoshard.export(tmp_path, model)
    assert buckets == streamed * 2
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_equal(loaded, build(Stack).state_dict())


@pytest.mark.ranks(2)
def test_a_consumer_that_stops_early_causes_no_hang(rank):
    model = isoshard.shard(build(Stack))
    for _ in isoshard.stream_weights(model, dst=0, bucket_bytes=0):
        break
    assert_equal(model(data(0)), build(Stack)(data(0)))
    with pytest.raises(MismatchError, match=r"stream_weights \(bucket 1\)"):
        for _ in isoshard.stream_weights(model, bucket_bytes=0):
            if rank:
                break
        isoshard.full_state_dict(model)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("like_nccl")
@pytest.mark.parametrize("offload", [False, True])
def test_complex_and_offloaded_weights_go_in_and_out(offload, tmp_path, rank):
    def make(seed):
        model = build(lambda: nn.Linear(9, 5, dtype=torch.complex64), seed)
        model.register_buffer("phase", torch.full((3,), 1j * seed))
        return model

    expected = make(0).state_dict()
    model, other = (isoshard.shard(make(seed), offload=offload) for seed in (1, 2))
    isoshard.load_full_state_dict(model, None if rank else expected)
    isoshard.save(tmp_path, model)
    isoshard.load(tmp_path, other)
    assert_equal(isoshard.full_state_dict(other), expected)
    assert_equal(dict(isoshard.stream_weights(other)), expected)


@pytest.mark.ranks(2)
def test_every_call_works_in_inference_mode_and_training_goes_on(tmp_path):
    model, plain = isoshard.shard(build(Rich), exact=True), build(Rich)
    blank = isoshard.shard(on_meta(Rich), exact=True)
    runs = [(each, ADAMW(each.parameters())) for each in (model, plain, blank)]
    for run in runs[:2]:
        train(*run, [0])
    with torch.inference_mode():
        assert_equal(full := isoshard.full_state_dict(model), plain.state_dict())
        assert_equal(dict(isoshard.stream_weights(model)), tensors_of(plain))
        isoshard.export(tmp_path / "export", model)
        isoshard.save(tmp_path / "save", *runs[0])
        isoshard.load(tmp_path / "export", model)
        isoshard.load_full_state_dict(model, full)
        isoshard.load(tmp_path / "save", *runs[2])
    for run in runs:
        train(*run, [1])
    assert_equal([model.state_dict(), blank.state_dict()], [plain.state_dict()] * 2)


def test_a_model_that_was_made_in_inference_mode_loads(tmp_path):
    isoshard.save(tmp_path, build(Stack))
    with torch.inference_mode():
        model = build(Stack, 1).double()
    isoshard.load(tmp_path, model)
    assert_equal(model.state_dict(), build(Stack).double().state_dict())


@pytest.mark.ranks(1)
def test_a_plain_model_needs_no_process_group(tmp_path):
    torch.distributed.destroy_process_group()
    model, other = build(Rich), build(Rich, 1)
    isoshard.export(tmp_path, model, max_file_bytes=300)
    isoshard.load(tmp_path, other)
    assert_equal(dict(isoshard.stream_weights(other)), tensors_of(model))
    assert not torch.distributed.is_initialized()


def stock_save(path, model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def stock_load(path, model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def fsdp2(model):
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("first", "second", "save", "load"),
    [
        (fsdp2, isoshard.shard, stock_save, stock_load),
        (isoshard.shard, fsdp2, stock_save, stock_load),
        (isoshard.shard, lambda model: isoshard.shard(model, stage=0), stock_save, stock_load),
        (fsdp2, isoshard.shard, isoshard.save, isoshard.load),
        (isoshard.shard, fsdp2, isoshard.save, isoshard.load),
    ],
    ids=["stock-from-fsdp2", "stock-to-fsdp2", "stock", "ours-from-fsdp2", "ours-to-fsdp2"],
)
def test_with_fsdp2_and_torchs_checkpoint(first, second, save, load, tmp_path, rank):
    def step(model, optimizer):
        model(data(rank)).backward()
        optimizer.step()
        optimizer.zero_grad()

    models = first(build(Stack)), second(build(Stack, 1))
    saved, loaded = [(model, ADAMW(model.parameters())) for model in models]
    step(*saved)
    save(tmp_path, *saved)
    load(tmp_path, *loaded)
    assert_equal([each.state_dict() for each in loaded], [each.state_dict() for each in saved])
    step(*saved)
    step(*loaded)
    torch.testing.assert_close(*map(copy_of_state, models))
    if save is stock_save:
        with pytest.raises(CheckpointError, match=r"pickles.*checkpoint\.load"):
            isoshard.load(tmp_path, *loaded)


@pytest.mark.ranks(2)
def test_a_step_inside_a_stream_is_refused():
    model, other = isoshard.shard(build(Stack)), build(Stack)
    for _ in isoshard.stream_weights(model, bucket_bytes=0):
        torch.optim.SGD(other.parameters()).step()
    with pytest.raises(RuntimeError, match="would mix old and new weights"):
        for _ in isoshard.stream_weights(model, bucket_bytes=0):
            torch.optim.SGD(model.parameters()).step()
