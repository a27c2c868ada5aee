"""Real weights on the first rank and `meta` on the others, as RL frameworks start."""

import weakref

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import Rich, assert_equal
from support.models import build, data
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from transformers import MixtralConfig, MixtralForCausalLM

import isoshard
from isoshard.runtime.device import leave_meta
from isoshard.runtime.errors import MismatchError


def on_first_rank(make, real=0):
    if dist.get_rank() == real:
        return build(make)
    with torch.device("meta"):
        return make()


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    sizes |= {"vocab_size": 11, "num_hidden_layers": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(num_local_experts=2, tie_word_embeddings=True, **sizes))


def loss_of(model, tokens):
    return model(tokens, labels=tokens).loss


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 3])
def test_shard_is_the_broadcast(stage):
    model, plain = isoshard.shard(on_first_rank(Rich), stage=stage), build(Rich)
    assert_equal(isoshard.full_state_dict(model), dict(plain.state_dict()))
    assert_equal(model.eval()(data(0)), plain.eval()(data(0)))


@pytest.mark.ranks(2)
def test_fsdp2s_recipe(rank, device):
    model, plain = on_first_rank(mixtral), build(mixtral)
    state = {key: 2 * value for key, value in model.state_dict().items()}
    plain.load_state_dict({key: 2 * value for key, value in plain.state_dict().items()})
    for module in (*model.model.layers, model):
        isoshard.fully_shard(module)
    model.to_empty(device=device) if rank else model.to(device)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else state, options=options)
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    tokens = torch.arange(8).view(2, 4)
    assert_equal(loss_of(model, tokens), loss_of(plain, tokens))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "layout",
    [{"tensor": 2, "context": 2}, {"replicate": 2, "experts": True}, {"pipeline": 2, "tensor": 2}],
)
def test_every_layout(layout):
    model, plain = isoshard.parallelize(on_first_rank(mixtral), **layout), build(mixtral)
    assert_equal(isoshard.full_state_dict(model), dict(plain.state_dict()))
    tokens = torch.arange(8).view(1, 8)
    (loss,) = isoshard.forward_backward(model, [tokens], loss_of)
    torch.testing.assert_close(loss, loss_of(plain, tokens), check_device=False)


@pytest.mark.ranks(4, device="cpu")
@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
def test_other_ranks_never_hold_the_whole_model(axis, monkeypatch):
    storages, counts = weakref.WeakSet(), [0]

    def count(tensor, device):
        leave_meta(tensor, device)
        if not tensor.is_meta:
            storages.add(tensor.untyped_storage())
        counts.append(len(storages))

    monkeypatch.setattr("isoshard.parallel.root.leave_meta", count)
    model = on_first_rank(lambda: nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(16))))
    plan = dict.fromkeys(map(str, range(16)), "colwise_gather_output") if axis == "tensor" else None
    isoshard.parallelize(model, plan=plan, **{axis: 4})
    assert max(counts) <= 8


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{}, {"tensor": 2}])
def test_the_first_rank_must_have_the_values(layout):
    model = on_first_rank(mixtral, real=1)
    with pytest.raises(MismatchError, match=r"rank 0 has .* on meta"):
        isoshard.parallelize(model, **layout)
    assert type(model.lm_head.weight) is nn.Parameter
