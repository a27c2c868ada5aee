"""Pipelines with clipping, optimizers, checkpoints and the other axes."""

import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from support import parallel, pipelines
from support.models import build
from support.parity import ADAMW
from support.pipelines import Chain, chain_loss, divided, language_loss

import isoshard
from isoshard.runtime.absent import Absent

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SAME_BITS = {"rtol": 0, "atol": 0, "check_device": False}


def train(model, optimizer, steps, loss_fn=chain_loss):
    seen = []
    for step in steps:
        seen += isoshard.forward_backward(model, range(3 * step, 3 * step + 3), loss_fn, seed=step)
        seen.append(isoshard.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def assert_same_state(model, plain):
    torch.testing.assert_close(isoshard.full_state_dict(model), plain.state_dict(), **SAME_BITS)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adafactor])
def test_clipping_optimizers_and_checkpoints_on_any_layout(kind, world_size, tmp_path):
    make, options = partial(Chain, tied=True), {"exact": True} if world_size > 2 else None
    plain = build(make)
    expected = train(plain, kind(plain.parameters()), range(4))
    mesh, found = isoshard.mesh(pipeline=2), []
    with torch.device("meta"):
        empty = make()
    for step, model in enumerate(
        [
            divided(make, mesh=mesh, shard=options)[0],
            isoshard.shard(build(make, 1), exact=True),
            isoshard.shard(isoshard.pipeline_parallel(empty), exact=True),
            divided(make, mesh=mesh, schedule="interleaved", shard=options)[0],
        ]
    ):
        is_stock = kind is torch.optim.Adagrad and step % 2 == 0
        params = model.parameters()
        optimizer = kind(params) if is_stock else isoshard.ShardedOptimizer(params, kind)
        if step:
            isoshard.load(tmp_path, model, optimizer)
        found += train(model, optimizer, [step])
        isoshard.save(tmp_path, model, optimizer)
    torch.testing.assert_close(found, expected, **SAME_BITS)
    assert_same_state(model, plain)


@pytest.mark.ranks(2)
def test_weights_in_and_out(tmp_path, rank):
    import peft

    def make():
        base = parallel.hugging_face("llama", tie_word_embeddings=True)()
        return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))

    model, plain = isoshard.pipeline_parallel(build(make, 1)), build(make)
    isoshard.load_full_state_dict(model, plain.state_dict() if rank == 0 else None)
    assert_same_state(model, plain)
    streams = (dict(isoshard.stream_weights(each, merge_lora=True)) for each in (model, plain))
    torch.testing.assert_close(*streams, **SAME_BITS)
    for adapter, name in (None, "model"), ("default", "adapter_model"):
        for each, folder in (model, "ours"), (plain, "plain"):
            isoshard.export(tmp_path / name / folder, each, adapter=adapter)
        files = (load_file(tmp_path / name / f / f"{name}.safetensors") for f in ("ours", "plain"))
        torch.testing.assert_close(*files, **SAME_BITS)
    with torch.device("meta"):
        empty = parallel.hugging_face("llama", tie_word_embeddings=True)()
    isoshard.load(tmp_path / "model" / "ours", isoshard.pipeline_parallel(empty))
    with torch.no_grad():
        found = isoshard.forward_backward(empty, [0], language_loss)
        torch.testing.assert_close(found, [language_loss(plain, 0).cpu()])


@pytest.mark.ranks(8)
def test_a_mixture_has_the_bits_of_one_rank_on_every_axis_at_once(tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 16, "num_hidden_layers": 4}
    make = parallel.hugging_face("qwen3_moe", **sizes, **pipelines.MIXTURE)

    def convert(mesh, **options):
        model = isoshard.expert_parallel(isoshard.tensor_parallel(build(make), mesh=mesh, slices=2))
        model = isoshard.shard(isoshard.pipeline_parallel(model, **options), exact=True)
        return model, isoshard.ShardedOptimizer(model.parameters(), ADAMW)

    alone = isoshard.mesh(replicate=8, shard=1)["shard", "tensor"]
    one, optimizer = convert(alone)
    expected = train(one, optimizer, range(4), language_loss)
    first, optimizer = convert(isoshard.mesh(pipeline=2, tensor=2, shard=2))
    found = train(first, optimizer, range(2), language_loss)
    isoshard.save(tmp_path, first, optimizer)
    second, optimizer = convert(isoshard.mesh(pipeline=2, shard=4), schedule="interleaved")
    isoshard.load(tmp_path, second, optimizer)
    found += train(second, optimizer, range(2, 4), language_loss)
    torch.testing.assert_close(found, expected, **SAME_BITS)
    torch.testing.assert_close(*map(isoshard.full_state_dict, (second, one)), **SAME_BITS)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "settings"), [("qwen3_moe", pipelines.MIXTURE), ("gemma4_text", pipelines.GEMMA_4)]
)
def test_context_ranks_have_the_bits_of_one_rank(name, settings):
    make = parallel.hugging_face(name, num_hidden_layers=4, **settings)

    def loss_fn(model, item):
        tokens = parallel.tokens(item, length=9 + item)
        return model(input_ids=tokens, labels=tokens).loss

    one = isoshard.parallelize(build(make), context_slices=2, exact=True)
    expected = train(one, ADAMW(one.parameters()), range(2), loss_fn)
    layout = {"pipeline": 2, "context": 2, "context_slices": 2, "schedule": "interleaved"}
    model = isoshard.parallelize(build(make), **layout, experts=name == "qwen3_moe", exact=True)
    found = train(model, ADAMW(model.parameters()), range(2), loss_fn)
    torch.testing.assert_close(found, expected, **SAME_BITS)
    torch.testing.assert_close(*map(isoshard.full_state_dict, (model, one)), **SAME_BITS)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("name", "settings"), [("qwen3_moe", pipelines.MIXTURE), ("gemma4_text", pipelines.GEMMA_4)]
)
@pytest.mark.parametrize(
    "layout",
    [{"context": 2}, {"tensor": 2}, {"tensor": 2, "sequence_parallel": True}],
    ids=["context", "tensor", "sequence"],
)
def test_stages_that_split_tokens_or_features(name, settings, layout):
    make = parallel.hugging_face(name, num_hidden_layers=4, **settings)
    model, plain = isoshard.parallelize(build(make), pipeline=2, **layout), build(make)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be checked")
        for each in model, plain:
            isoshard.forward_backward(each, range(2), language_loss, seed=0)
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        if not isinstance(param, Absent):
            torch.testing.assert_close(param.grad.full_tensor(), expected.grad, **CLOSE)

    def logits(model, item):
        tokens = parallel.tokens(item, length=8)
        return model(input_ids=tokens, labels=tokens, use_cache=False)[:2]

    with torch.no_grad():
        found = [isoshard.forward_backward(each, [0], logits) for each in (model, plain)]
    torch.testing.assert_close(*found, **CLOSE)


def test_check_compares_a_pipeline_with_one_process():
    def script(scale):
        isoshard.init()
        model = isoshard.pipeline_parallel(build(partial(Chain, tied=True)))
        if scale != 1 and torch.distributed.get_rank() == 1:
            model.blocks[5].weight.register_hook(lambda gradient: gradient * scale)
        train(model, ADAMW(model.parameters()), range(3))

    assert isoshard.check(partial(script, 1), ranks=2).identical
    report = isoshard.check(partial(script, 1.1), ranks=2, steps=1)
    assert not report.ok and "blocks.5.weight" in str(report)
