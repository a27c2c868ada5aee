"""`context_parallel(slices=n)` gives the same bits on any rank count that divides n."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support.models import build
from support.parallel import assert_close, hugging_face, tokens, whole
from support.pipelines import MIXTURE

import isoshard
from isoshard.runtime.errors import ExactnessWarning

# No part is a whole number of vectors.
SIZES = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 6, "hidden_size": 36}


@pytest.fixture(autouse=True)
def no_doubts():
    with warnings.catch_warnings(action="error", category=ExactnessWarning):
        yield


def packed_loss(model, item):
    """Two examples a row, which end elsewhere in each item. Item 9 is too short to split."""
    batch = tokens(item, length=3 if item == 9 else 27 + item)
    index = torch.arange(batch.shape[1])
    positions = torch.stack([index % (17 + item), index % 21])
    return model(input_ids=batch, position_ids=positions, labels=batch, use_cache=False).loss


def outcome(model):
    steps = [
        isoshard.forward_backward(model, items, packed_loss, seed=0) for items in ([0, 1, 2], [9])
    ]
    found = {"losses": torch.stack([*steps[0], *steps[1]])}
    for name, param in model.named_parameters():
        if param.requires_grad:
            found[name] = whole(param, param.grad).clone()
    return found


def assert_same_bits(first, *others):
    assert others
    for other in others:
        assert [key for key in first if not torch.equal(first[key], other[key])] == []


def on_each_rank_count(plain, strips, counts, **settings):
    options = {"context_slices": strips, "exact": True, **settings}
    return [
        outcome(isoshard.parallelize(copy.deepcopy(plain), context=n, **options)) for n in counts
    ]


@pytest.mark.ranks(3)
def test_three_ranks_and_the_one_process_values():
    plain = build(hugging_face("qwen3_moe", **SIZES, **MIXTURE, tie_word_embeddings=True))
    found = on_each_rank_count(plain, 6, (1, 3)) + on_each_rank_count(
        plain, 6, (1, 3), experts=True
    )
    assert_same_bits(*found)
    for key, expected in outcome(isoshard.shard(plain)).items():
        assert_close(found[0][key], expected, key)


@pytest.mark.ranks(4)
def test_experts_on_replicas_and_in_small_groups():
    plain = build(hugging_face("qwen3_moe", **SIZES, **MIXTURE, num_hidden_layers=1))
    found = on_each_rank_count(plain, 4, [1])
    found += on_each_rank_count(plain, 4, [2], experts=True, replicate=2)
    for size in 2, 1:
        model = copy.deepcopy(plain)
        isoshard.context_parallel(model, mesh=isoshard.mesh(context=2), slices=4)
        with pytest.warns(ExactnessWarning, match="size") if size == 1 else nullcontext():
            isoshard.shard(isoshard.expert_parallel(model, size=size), exact=True)
        found.append(outcome(model))
    assert_same_bits(*found[:-1])
    torch.testing.assert_close(found[-1], found[0])


@pytest.mark.ranks(4)
def test_lora_with_dropout_and_checkpoints_in_bf16():
    import peft

    def make():
        config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False)
        model = peft.get_peft_model(hugging_face("gemma2", **SIZES, sliding_window=5)(), config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    precision = isoshard.Precision(compute=torch.bfloat16)
    assert_same_bits(*on_each_rank_count(build(make), 4, (1, 2, 4), precision=precision))


@pytest.mark.ranks(4)
def test_with_the_slices_of_tensor_parallelism():
    plain = build(hugging_face("qwen3", **SIZES, num_hidden_layers=1))
    found = [on_each_rank_count(plain, 2, (1, 2), tensor=tensor, slices=2) for tensor in (1, 2)]
    assert_same_bits(*found[0], *found[1])


def trained(**layout):
    """The losses and the weights of two steps, on all ranks."""
    model = build(hugging_face("qwen3_moe", **SIZES, **MIXTURE))
    isoshard.parallelize(model, context_slices=4, exact=True, **layout)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for step in range(2):
        items = range(3 * step, 3 * step + 3)
        losses += isoshard.forward_backward(model, items, packed_loss, seed=step)
        losses.append(isoshard.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": torch.stack(losses).cpu(), **isoshard.full_state_dict(model)}


def test_a_mixture_on_one_rank_and_on_eight():
    layout = {"pipeline": 2, "context": 2, "experts": True}
    alone = isoshard.spawn(trained, 1, threads=1)[0]
    split = isoshard.spawn(partial(trained, **layout), 8, threads=1)[0]
    assert alone.keys() == split.keys() and len(alone) > 20
    assert_same_bits(alone, split)


@pytest.mark.ranks(2)
def test_slices_that_cannot_be_met():
    model = hugging_face("llama")()
    with pytest.raises(ValueError, match="2 context-parallel ranks can't divide slices=3"):
        isoshard.context_parallel(model, slices=3)
    with pytest.raises(ValueError, match="context_slices must be a multiple of the 2"):
        isoshard.parallelize(model, context=2, context_slices=3)
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2), sequence_parallel=True)
    with pytest.warns(ExactnessWarning, match="sequence_parallel"):
        isoshard.context_parallel(model, slices=2)
