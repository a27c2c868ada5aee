"""`to_host` and `to_device`."""

import functools
import gc
import weakref

import pytest
import torch
from support.checkpoints import Rich, assert_equal, train
from support.models import build, data
from torch import nn

import isoshard
from isoshard.runtime import marks

OPTIMIZERS = {
    "stock": torch.optim.AdamW,
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sharded": lambda params: isoshard.ShardedOptimizer(params, torch.optim.AdamW, fused=True),
    "whole": lambda params: isoshard.ShardedOptimizer(params, torch.optim.Adafactor),
}


def started(make, kind, **options):
    model = build(make)
    isoshard.shard(model, ignore=getattr(model, "unused", ()), **options)
    return model, OPTIMIZERS[kind](model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in OPTIMIZERS] + [("stock", {"stage": 1}), ("stock", {"offload": True})],
)
def test_training_goes_on_with_the_same_bits(kind, options, tmp_path):
    results = []
    for moves in False, True:
        model, optimizer = started(Rich, kind, **options)
        for step in range(3):
            train(model.eval(), optimizer, [step])
            model(data(step)).backward()  # these gradients count in the next step
            if moves:
                expected = dict(isoshard.stream_weights(model))
                for _ in range(2):
                    isoshard.to_host(model, optimizer)
                assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
                assert_equal(dict(isoshard.stream_weights(model)), expected)
                isoshard.save(tmp_path / str(step), model, optimizer)
                isoshard.to_device(model, optimizer)
        results.append(isoshard.full_state_dict(model))
    assert_equal(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["stock", "sharded"])
def test_nothing_runs_on_the_host(kind):
    model, optimizer = started(Rich, kind)
    model(data(0)).backward()
    loss, before = model(data(1)), isoshard.full_state_dict(model)
    isoshard.to_host(model, optimizer)
    target = torch.zeros(4, dtype=torch.int64)
    for use in (
        lambda: model(data(0)),
        lambda: model.blocks[0](data(0)),
        lambda: isoshard.nn.token_log_probs(data(0), model.head, target),
        optimizer.step,
        loss.backward,
    ):
        with pytest.raises(RuntimeError, match=r"moved to the CPU.*isoshard.to_device"):
            use()
    isoshard.to_device(model, optimizer)
    assert_equal(isoshard.full_state_dict(model), before)
    with pytest.raises(RuntimeError, match="inside `microbatches`"):
        with isoshard.microbatches(model, []):
            isoshard.to_host(model, optimizer)
    with pytest.raises(ValueError, match="not sharded"):
        isoshard.to_host(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="then its optimizers"):
        isoshard.to_host(model, model)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", ["stock", "sharded"])
def test_the_old_memory_is_freed(kind, device):
    def make():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

    def allocated():
        return 0 if device.type == "cpu" else torch.accelerator.memory_allocated()

    for _ in range(2):  # the first leaves the kernels' workspaces
        model = optimizer = None
        gc.collect()
        before = allocated()
        model, optimizer = started(make, kind, bucket_bytes=0)
        model(torch.ones(2, 512)).sum().backward()
        optimizer.step()
    tensors = [each for param in model.parameters() for each in (param.detach(), param.grad)]
    storages = [weakref.ref(marks.local(each).untyped_storage()) for each in tensors]
    nbytes, held = 2 * sum(marks.local(each).nbytes for each in tensors), allocated()
    del tensors
    isoshard.to_host(model, optimizer)
    assert not any(storage() for storage in storages)
    if device.type != "cpu":
        assert held - before >= nbytes  # with AdamW's two moments
        assert allocated() - before < 1 << 14  # step counts, and placeholders of one element
        isoshard.to_device(model, optimizer)
        assert allocated() - before >= nbytes
