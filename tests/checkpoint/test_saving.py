"""What goes into `save` comes out of `load`, on any layout."""

import json
import random
import threading
import warnings
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from support.checkpoints import (
    Rich,
    assert_equal,
    copy_of_state,
    on_first,
    on_meta,
    split_by_hand,
    train,
)
from support.models import Stack, Tied, build, data
from support.parity import ADAMW, SGD
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from isoshard.checkpoint import CheckpointError, PerRank, streaming, tensorfile


def pair(seed=0, optimizer=ADAMW, **options):
    model = build(Rich, seed)
    if options:
        isoshard.shard(model, **{"exact": True, "bucket_bytes": 0, **options})
    return model, optimizer(model.parameters())


def stored_bytes(folder):
    files = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    return [sum(tensor.nbytes for tensor in file.values()) for file in files]


def test_saved_on_two_ranks_and_resumed_on_three_gives_the_same_bits(tmp_path, device):
    def run(steps, resume):
        torch.set_default_device(isoshard.init())
        model = isoshard.shard(on_meta(Rich) if resume else build(Rich), exact=True)
        optimizer = ADAMW(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
        if resume:
            schedule.load_state_dict(isoshard.load(tmp_path, model, optimizer)["schedule"])
        for step in steps:
            train(model, optimizer, [step])
            schedule.step()
        isoshard.save(tmp_path, model, optimizer, extra={"schedule": schedule.state_dict()})

    alike = {"threads": torch.get_num_threads(), "device": device.type}
    isoshard.spawn(run, 2, range(3), False, **alike)
    isoshard.spawn(run, 3, range(3, 6), True, **alike)
    resumed, its_optimizer = pair(seed=1)
    isoshard.load(tmp_path, resumed, its_optimizer)
    model, optimizer = pair()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    for step in range(6):
        train(model, optimizer, [step])
        schedule.step()
    assert_equal(resumed.state_dict(), model.state_dict())
    assert_equal(its_optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ((1, 3, "auto"), (2, 2, "p2p")),
        ((2, 3, "collective"), (1, 0, "auto")),
        ((1, 0, "p2p"), (1, 1, "auto")),
        ((2, 1, "auto"), (1, 3, "collective")),
    ],
    ids=str,
)
def test_any_mesh_and_stage_to_any_other(saved, loaded, tmp_path, monkeypatch):
    def on(layout, seed):
        replicate, stage, transport = layout
        return pair(seed, mesh=isoshard.mesh(replicate=replicate), stage=stage, transport=transport)

    monkeypatch.setattr(tensorfile, "BLOCK_BYTES", 100)
    (first, optimizer), (second, its_optimizer) = on(saved, 0), on(loaded, 1)
    train(first, optimizer, range(2))
    train(second, its_optimizer, [9])  # whatever that has cached must not outlive the load
    first.counting.calls = 8
    isoshard.save(tmp_path, first, optimizer)
    assert isoshard.load(tmp_path, second, its_optimizer) is None
    train(first, optimizer, [2])
    train(second, its_optimizer, [2])
    assert_equal(second.state_dict(), first.state_dict())
    assert_equal(its_optimizer.state_dict(), optimizer.state_dict())
    assert second.head.weight is second.embed.weight


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.usefixtures("like_nccl")
def test_a_sharded_optimizer_resumes_on_another_mesh_and_as_a_plain_one(kind, tmp_path):
    def make(seed, **options):
        model = isoshard.shard(build(Tied, seed), exact=True, **options)
        return model, isoshard.ShardedOptimizer(model.parameters(), kind, lr=0.01)

    first, second = make(0), make(1, mesh=isoshard.mesh(replicate=2), stage=1)
    train(*first, range(2))
    isoshard.save(tmp_path, *first)
    plain = build(Tied, 2)
    runs = [second, (plain, kind(plain.parameters()))]
    for run in runs:
        isoshard.load(tmp_path, *run)
    for run in first, *runs:
        train(*run, range(2, 4))
        assert_equal(run[0].state_dict(), first[0].state_dict())


@pytest.mark.ranks(2)
def test_zero_under_ddp_is_saved_without_consolidating(tmp_path, rank):
    def make(seed):
        model = DistributedDataParallel(build(Stack, seed))
        return model, isoshard.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)

    def step(model, optimizer):
        model(data(rank)).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second, plain = make(0), make(1), build(Stack, 2)
    step(*first)
    isoshard.save(tmp_path, *first)
    isoshard.load(tmp_path, *second)
    isoshard.load(tmp_path, plain, stock := torch.optim.Adam(plain.parameters()))
    first[1].consolidate_state_dict(to=0)
    if rank == 0:
        assert_equal(stock.state_dict()["state"], first[1].state_dict()["state"])
    step(*first)
    step(*second)
    assert_equal(second[0].state_dict(), first[0].state_dict())


@pytest.mark.ranks(2)
def test_memory_beyond_a_ranks_share(tmp_path, monkeypatch):
    class Watch(TorchDispatchMode):
        """The most bytes that tensors made inside the block hold at once."""

        def __init__(self):
            super().__init__()
            self.made, self.peak = weakref.WeakSet(), 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            real = type(result) is torch.Tensor and not result.is_meta
            if real and func._schema.returns[0].alias_info is None:
                self.made.add(result.untyped_storage())
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self.made))
            return result

    def peak(call, *args):
        with Watch() as watch:
            call(tmp_path, *args)
        return watch.peak

    monkeypatch.setattr(streaming, "BUCKET_BYTES", 0)
    monkeypatch.setattr(tensorfile, "BLOCK_BYTES", 1 << 14)
    model = isoshard.shard(nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(12))))
    optimizer, unit = SGD(model.parameters()), 256 * 256 * 4
    model(torch.ones(256)).sum().backward()
    optimizer.step()
    assert peak(isoshard.save, model, optimizer) < unit / 2
    assert peak(isoshard.load, model) < unit / 2
    assert 6 * unit <= peak(isoshard.load, model, optimizer) <= 7 * unit
    assert unit <= peak(isoshard.export, model) < 4 * unit


def fused(seed):
    layers = {"qkv": nn.Linear(5, 14), "out": nn.Linear(9, 5), "norm": nn.LayerNorm(5)}
    model = nn.ModuleDict(layers)
    for param in model.parameters():
        param.data = data(seed + param.numel(), param.shape)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("saved", "loaded"), [(2, 4), (4, 1), (1, 2)])
@pytest.mark.usefixtures("like_nccl")
def test_across_tensor_parallel_sizes(saved, loaded, tmp_path):
    def spread(model, size):
        mesh = isoshard.mesh(tensor=size)
        ranks = mesh["tensor"].mesh.tolist()
        if size > 1:
            split_by_hand(model.qkv, "weight", 0, ranks, [8, 3, 3])
            split_by_hand(model.qkv, "bias", 0, ranks, [8, 3, 3])
            split_by_hand(model.out, "weight", 1, ranks, [5, 4])
        return isoshard.shard(model, mesh=mesh) if size < 4 else model

    def step(model, optimizer):
        for param in model.parameters():
            param.grad = param.detach().sin()
        optimizer.step()

    models = [spread(fused(0), saved), spread(on_meta(partial(fused, 1)), loaded), fused(0)]
    first, second, plain = runs = [(model, SGD(model.parameters())) for model in models]
    step(*first)
    isoshard.save(tmp_path / "save", *first)
    isoshard.load(tmp_path / "save", *second)
    for run in (*runs, plain):
        step(*run)
    assert models[1].qkv.weight.shape == (14, 5)
    assert_equal(isoshard.full_state_dict(models[1]), isoshard.full_state_dict(models[0]))
    torch.testing.assert_close(isoshard.full_state_dict(models[1]), models[2].cpu().state_dict())
    isoshard.export(tmp_path / "export", models[1])
    exported = safetensors.torch.load_file(tmp_path / "export" / "model.safetensors")
    assert_equal(exported, isoshard.full_state_dict(models[0]))


@pytest.mark.ranks(2)
def test_saving_changes_nothing_and_fresh_state_stays_fresh(tmp_path):
    model, optimizer = pair(stage=3)
    model(data(0)).backward()
    before, gradient = copy_of_state(model), model.gate.weight.grad.clone()
    generator = torch.get_rng_state()
    isoshard.save(tmp_path, model, optimizer)
    assert_equal(model.state_dict(), before)
    assert_equal((model.gate.weight.grad, torch.get_rng_state()), (gradient, generator))
    assert not optimizer.state
    optimizer.step()
    isoshard.load(tmp_path, model, optimizer)
    assert not optimizer.state
    assert_equal(model.state_dict(), before)


@pytest.mark.ranks(2)
def test_state_follows_names_and_survives_freezing(tmp_path):
    model, optimizer = pair(stage=3)
    train(model, optimizer, [0])
    model.gate.requires_grad_(False)
    train(model, optimizer, [1])
    optimizer.param_groups[0]["lr"] = 0.5
    isoshard.save(tmp_path, model, optimizer)
    other, backwards = pair(1, lambda params: ADAMW(list(params)[::-1]), stage=2)
    other.gate.requires_grad_(False)
    isoshard.load(tmp_path, other, backwards)
    for mine, theirs in zip(other.parameters(), model.parameters(), strict=True):
        assert_equal(backwards.state.get(mine, {}), optimizer.state.get(theirs, {}))
    assert backwards.state[other.gate.weight]["step"] == 1
    assert other.unused.weight not in backwards.state
    assert backwards.param_groups[0]["lr"] == 0.5


def test_extra_keeps_types_and_values(tmp_path):
    extra = {
        "json": [None, True, 1, 2**80, -0.0, 0.1, "é\ud800\n", {"tensor": "not one"}, [], {}],
        "floats": (float("inf"), float("-inf"), float("nan")),
        "keys": {3: "a", (1, "b"): b"\0\xff", None: b"", "per_rank": 1},
        "other": [{1, 2}, Counter([3, 3]), torch.bfloat16, np.float32(2), np.arange(6)[::-2]],
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "tensors": [
            torch.tensor(True),
            torch.zeros(0, 4),
            torch.rand(3, 4).T,
            torch.rand(3, dtype=torch.complex128).conj(),
            torch.tensor(2 + 1j),
            torch.rand(5).bfloat16()[::2],
            torch.ones(1).expand(3),
            torch.eye(3).to_sparse(),
        ],
    }
    isoshard.save(tmp_path, {}, extra=extra)
    assert_equal(isoshard.load(tmp_path, {}), extra)
    for whole in (7, [1, (2,)], {1: 2}, {}):
        isoshard.save(tmp_path, {}, extra=whole)
        assert_equal(isoshard.load(tmp_path, {}), whole)


@pytest.mark.ranks(3)
def test_per_rank_values_return_to_their_rank_or_as_a_list(tmp_path, rank):
    def extra(rank):
        own = {"only": 1} if rank == 1 else {}
        return {
            "step": 5,
            "data": {"at": rank},
            "rng": data(rank),
            "one": [1, True, 1][rank],
            **own,
        }

    model = isoshard.shard(build(Rich))
    model.counting.scale += rank
    model.counting.calls = rank
    before = copy_of_state(model)
    isoshard.save(tmp_path, model, extra=extra(rank))
    model = isoshard.shard(build(Rich, 1))
    assert_equal(isoshard.load(tmp_path, model), extra(rank))
    assert_equal(model.state_dict(), before)
    smaller = isoshard.shard(build(Rich, 1), mesh=isoshard.mesh(replicate=3)["shard"])
    lists = {key: PerRank(extra(r).get(key) for r in range(3)) for key in extra(1) if key != "step"}
    assert_equal(isoshard.load(tmp_path, smaller), {"step": 5, **lists})
    assert_equal(smaller.counting.state_dict(), build(Rich).counting.state_dict())


@pytest.mark.ranks(2)
def test_ignored_parameters_keep_each_ranks_values(tmp_path, rank):
    def make(seed, **options):
        model = build(Stack, seed)
        return isoshard.shard(model, ignore=[model.head], **options)

    model, other = make(rank), make(7)
    optimizer, its_optimizer = SGD(model.parameters()), SGD(other.parameters())
    if rank:  # as an expert that only this rank has used
        optimizer.state[model.head.bias]["momentum_buffer"] = torch.ones(2)
    isoshard.save(tmp_path, model, optimizer)
    isoshard.load(tmp_path, other, its_optimizer)
    assert_equal(other.head.state_dict(), build(Stack, rank).head.state_dict())
    assert_equal(its_optimizer.state_dict(), optimizer.state_dict())
    alone = make(7, mesh=isoshard.mesh(replicate=2)["shard"])
    with pytest.raises(CheckpointError, match=r"`head.bias` differed between the 2 ranks"):
        isoshard.load(tmp_path, alone)
    isoshard.load(tmp_path, alone, strict=False)
    assert_equal(alone.head.state_dict(), build(Stack, 0).head.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrap", [DistributedDataParallel, partial(isoshard.shard, stage=0)])
def test_replicas_are_written_once_and_share_the_work(wrap, tmp_path):
    model = wrap(build(Stack))
    isoshard.save(tmp_path, model)
    sizes = stored_bytes(tmp_path)
    assert sum(sizes) == sum(param.numel() * 4 for param in model.parameters())
    assert len(sizes) == 2 and min(sizes) > 0.9 * max(sizes)
    other = isoshard.shard(build(Stack, 1))
    isoshard.load(tmp_path, other)
    assert_equal(other.state_dict(), build(Stack).state_dict())


def test_wrappers_leave_no_trace_in_names(tmp_path):
    model = build(Stack)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    model = torch.compile(model, backend="eager")
    optimizer = SGD(model.parameters())
    isoshard.save(tmp_path, model, optimizer)
    plain = build(Stack, 1)
    isoshard.load(tmp_path, plain, SGD(plain.parameters()))
    assert_equal(plain.state_dict(), build(Stack).state_dict())
    assert_equal(dict(isoshard.stream_weights(model)), plain.state_dict())


@pytest.mark.ranks(2)
def test_several_models_and_optimizers(tmp_path):
    def make(seed):
        (actor, first), (critic, second) = pair(seed, stage=3), pair(seed + 1, SGD, stage=0)
        return {"actor": actor, "critic": critic}, {"adam": first, "sgd": second}

    (models, optimizers), (others, theirs) = make(0), make(2)
    for model, optimizer in zip(models.values(), optimizers.values(), strict=True):
        train(model, optimizer, [0])
    isoshard.save(tmp_path, models, optimizers)
    with pytest.raises(CheckpointError, match=r"keys from \['actor', 'critic'\]"):
        isoshard.load(tmp_path, others["actor"])
    isoshard.load(tmp_path, {"critic": others["actor"]})
    assert_equal(others["actor"].state_dict(), models["critic"].state_dict())
    isoshard.load(tmp_path, others, theirs)
    loaded = {**others, **theirs}
    for name, each in {**models, **optimizers}.items():
        assert_equal(loaded[name].state_dict(), each.state_dict())


@pytest.mark.ranks(2)
def test_trainable_only(tmp_path):
    def make(model):
        model.blocks.requires_grad_(False)
        return isoshard.shard(model)

    model = make(build(Stack))
    optimizer = SGD(model.parameters())
    train(model, optimizer, [0])
    model.stem.requires_grad_(False)  # it has been trained, and so must be kept
    isoshard.save(tmp_path, model, optimizer, trainable_only=True)
    assert sum(stored_bytes(tmp_path)) == 2 * 4 * (8 * 7 + 8 * 2)
    other = make(build(Stack))
    isoshard.load(tmp_path, other)
    assert_equal(other.state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="Load the base model's weights first"):
        isoshard.load(tmp_path, make(on_meta(Stack)))
    with pytest.raises(CheckpointError, match=r"lacks `blocks\.0\.norm\.weight`"):
        isoshard.load(tmp_path, build(Stack))


@pytest.mark.ranks(2)
def test_trainable_only_needs_its_own_base(tmp_path):
    def make(seed):
        model = build(lambda: nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2)), seed)
        model[0].requires_grad_(False)
        return model

    run, batch = tmp_path / "run", torch.ones(1, 5)
    isoshard.save(run, isoshard.shard(make(0)), trainable_only=True)
    with warnings.catch_warnings(action="error"):
        for model in make(0).half(), isoshard.shard(make(0).bfloat16().float(), stage=0):
            isoshard.load(run, model)
        isoshard.load(run, model := make(1), strict=False)
        model(batch)
    for model in make(1), isoshard.shard(make(1)):
        with warnings.catch_warnings(action="ignore"):
            isoshard.load(run, model)
        for use in isoshard.save, isoshard.export:
            with pytest.raises(CheckpointError, match=r"other values of `0\.weight`"):
                use(tmp_path / "out", model)
        with pytest.raises(CheckpointError, match="Load its base"):
            model(batch)
        isoshard.load_full_state_dict(model, make(0)[:1].state_dict(), strict=False)
        assert_equal(model(batch), make(0)(batch))


@pytest.mark.ranks(2)
def test_channels_last_and_another_dtype(tmp_path, monkeypatch):
    def make(seed, dtype):
        model = build(lambda: nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5)), seed)
        return model.to(dtype, memory_format=torch.channels_last)

    monkeypatch.setattr(tensorfile, "BLOCK_BYTES", 64)
    isoshard.save(tmp_path, isoshard.shard(make(0, torch.float32)))
    other = isoshard.shard(make(1, torch.bfloat16))
    isoshard.load(tmp_path, other)
    assert_equal(other.state_dict(), make(0, torch.bfloat16).state_dict())
    assert_equal(dict(isoshard.stream_weights(other)), make(0, torch.bfloat16).state_dict())


@pytest.mark.ranks(1, 2)
def test_a_background_save_holds_the_values_of_its_call(tmp_path, monkeypatch):
    released, write = threading.Event(), tensorfile.FileWriter.write
    monkeypatch.setattr(tensorfile.FileWriter, "write", lambda *a: released.wait(60) and write(*a))
    model, optimizer = pair(stage=3)
    train(model, optimizer, [0])
    before, extra = copy_of_state(model), {"seen": [1], "tensor": torch.zeros(2)}
    future = isoshard.save(tmp_path, model, optimizer, extra=extra, blocking=False)
    train(model, optimizer, [1, 2])
    extra["seen"].append(2)
    extra["tensor"] += 1
    assert not future.done() and not (tmp_path / "manifest.json").exists()
    dist.barrier()
    released.set()
    assert_equal(isoshard.load(tmp_path, model, optimizer), {"seen": [1], "tensor": torch.zeros(2)})
    assert future.result() is None
    assert_equal(model.state_dict(), before)
    assert optimizer.state[model.gate.weight]["step"] == 1


def test_a_background_save_outlives_the_script_and_its_process_group(tmp_path, device):
    def run():
        released, write = threading.Event(), tensorfile.FileWriter.write
        tensorfile.FileWriter.write = lambda *args: released.wait(60) and write(*args)
        isoshard.save(tmp_path, isoshard.shard(build(Stack)), extra=3, blocking=False)
        dist.destroy_process_group()
        released.set()

    isoshard.spawn(run, 2, device=device.type)
    assert isoshard.load(tmp_path, build(Stack)) == 3


@pytest.mark.ranks(2)
def test_overwriting_removes_the_old_files_and_no_others(tmp_path):
    on_first((tmp_path / "notes.safetensors").touch)
    model, optimizer = pair(stage=3)
    for step in range(3):
        isoshard.save(tmp_path, model, optimizer, extra=step, blocking=bool(step))
    listed = json.loads((tmp_path / "manifest.json").read_text())["files"]
    assert {p.name for p in tmp_path.iterdir()} == {*listed, "manifest.json", "notes.safetensors"}
    assert isoshard.load(tmp_path, model) == 2
