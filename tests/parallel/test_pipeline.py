"""A model that is divided between pipeline stages trains as a plain loop does."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
from support import parallel, pipelines
from support.models import build, data
from support.pipelines import Chain, divided, language_loss, train_both
from support.traffic import count, turns
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime.absent import Absent
from isoshard.runtime.errors import PeerError

SCHEDULES = "1f1b", "interleaved"


def language_model(name, **settings):
    return parallel.hugging_face(name, num_hidden_layers=4, **settings)


def sequential():
    def block():
        return [nn.Linear(7, 7), nn.BatchNorm1d(7), nn.ReLU(inplace=True), nn.Dropout(0.2)]

    first = nn.BatchNorm1d(7, affine=False), nn.Dropout(0.1)
    return nn.Sequential(*first, *block(), *block(), *block(), nn.Linear(7, 1), nn.Tanh())


@pytest.mark.ranks(1, 2, 3)
def test_a_sequential_with_dropout_and_batch_norm():
    for schedule in SCHEDULES:
        model, plain = divided(sequential, schedule=schedule)
        train_both(model, plain, lambda model, item: model(data(item)).sum(), items=(5, 1, 0, 2))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {}),
        ("gemma3_text", {"sliding_window": 3, "sliding_window_pattern": 2}),
        ("qwen3_moe", pipelines.MIXTURE),
        ("gemma4_text", pipelines.GEMMA_4),
    ],
)
def test_unedited_language_models(name, settings):
    for schedule in SCHEDULES:
        train_both(*divided(language_model(name, **settings), schedule=schedule), language_loss)


@pytest.mark.ranks(2)
def test_lora_checkpointing_and_evaluation():
    import peft

    def make():
        model = language_model("llama", tie_word_embeddings=True)()
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.2))

    model, plain = divided(make, shard={"exact": True})
    train_both(model, plain, language_loss)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            found = isoshard.forward_backward(model.eval(), range(3), language_loss)
            assert found == [language_loss(plain.eval(), item).cpu() for item in range(3)]
    assert all(param.grad is None for param in model.parameters())
    with torch.no_grad(), pytest.raises((TypeError, PeerError), match="use_cache=False"):
        isoshard.forward_backward(model, [0], lambda model, item: model(parallel.tokens(item)))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.usefixtures("like_nccl")
def test_exact_with_sharded_stages(stage):
    """Five items leave a rank idle in the last round, and one item leaves it idle throughout."""
    mesh, schedule = isoshard.mesh(pipeline=2), SCHEDULES[stage % 2]
    make = partial(Chain, tied=stage > 1, run=partial(checkpoint, use_reentrant=False))
    options = {"stage": stage, "exact": True, "bucket_bytes": 0}
    train_both(*divided(make, mesh=mesh, schedule=schedule, shard=options), items=(5, 1, 4))


@pytest.mark.ranks(4)
def test_default_sums_and_bf16_compute():
    mesh = isoshard.mesh(pipeline=2)
    for stage in 1, 3:
        options = {"mesh": mesh, "schedule": "interleaved", "shard": {"stage": stage}}
        train_both(*divided(partial(Chain, tied=True), **options), exact=False)
    make = language_model("llama", tie_word_embeddings=True)
    options = {"exact": True, "precision": isoshard.Precision(compute=torch.bfloat16)}
    model, plain = divided(make, mesh=mesh, shard=options)
    train_both(model, isoshard.shard(plain, **options), language_loss)


@pytest.mark.ranks(2)
def test_a_rank_allocates_only_its_own_weights(rank):
    with torch.device("meta"):
        model, plain = Chain(), Chain()
    isoshard.shard(isoshard.pipeline_parallel(model, split=[1, 5]))
    for each in model, plain:
        isoshard.materialize(each, seed=3)
    held = {n.rpartition(".")[0] for n, p in model.named_parameters() if not isinstance(p, Absent)}
    assert held == [{"embed", "blocks.0"}, {"head", *(f"blocks.{i}" for i in range(1, 6))}][rank]
    train_both(model, plain, exact=False)


@pytest.mark.ranks(3)
def test_activations_are_bounded_by_the_stages(rank):
    model, _ = divided(Chain, split=[2, 2, 2])
    alive, most = weakref.WeakSet(), []

    def note(module, inputs, output):
        alive.add(output.untyped_storage())
        most.append(len(alive))

    model.blocks[2 * rank].register_forward_hook(note)
    gc.disable()  # an accelerator's memory can't wait for the cycle collector
    try:
        isoshard.forward_backward(model, range(12), pipelines.chain_loss)
    finally:
        gc.enable()
    assert max(most) == 3 - rank


@pytest.mark.ranks(4)
def test_weights_are_gathered_once_a_step_unless_the_stage_frees_them():
    def gathers(stage, items):
        options = {"stage": stage, "transport": "p2p", "bucket_bytes": 0}
        model, _ = divided(Chain, mesh=isoshard.mesh(pipeline=2), shard=options)
        isoshard.forward_backward(model, range(items), pipelines.chain_loss)
        with turns() as taken:
            isoshard.forward_backward(model, range(items), pipelines.chain_loss)
        return count(taken, "gather")

    assert gathers(2, 8) == gathers(2, 2) > 0
    assert gathers(3, 8) > 2 * gathers(3, 2)


@pytest.mark.ranks(2)
def test_copies_conversions_hooks_and_compiled_blocks():
    model, plain = divided(partial(Chain, tied=True), shard={"exact": True})
    model, plain = copy.deepcopy(model).double(), plain.double()
    for each in model, plain:
        each.embed.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1) * 2)
        each.blocks[4].compile(backend="eager")
    train_both(model, plain)


@pytest.mark.ranks(1, 3)
def test_the_same_loop_serves_a_model_with_no_pipeline():
    train_both(isoshard.shard(build(Chain), exact=True), build(Chain), items=(4, 1))
    model = isoshard.shard(build(Chain))
    found = isoshard.forward_backward(model, "ab", lambda m, x: (pipelines.chain_loss(m, 0), x))
    assert [name for _, name in found] == ["a", "b"]
