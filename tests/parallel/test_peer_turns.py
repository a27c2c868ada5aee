"""Ranks that share a batch need the same turns, whichever experts their own tokens reach."""

import pytest
import torch
from support.models import build
from support.parallel import assert_close, everyone, hugging_face, whole

import isoshard
from isoshard.sharding.core.schedule import Scheduler

MIXTURE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
# Each peer reaches both experts in a steady batch. In the skewed one, only the second peer does.
STEADY, SKEWED = [1, 2, 1, 2, 1, 2, 1, 2], [2, 2, 2, 2, 2, 1, 2, 2]


def make():
    """Odd tokens go to one expert, and even ones to the other."""
    options = {"experts_implementation": "eager", "norm_topk_prob": False, **MIXTURE}
    model = hugging_face("qwen3_moe", **options)()
    with torch.no_grad():
        model.model.embed_tokens.weight[1:3, 0] = torch.tensor([9.0, -9.0])
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, 0] = torch.tensor([1.0, -1.0])
    return model


def loss(model, item):
    batch = torch.tensor([item])
    return model(input_ids=batch, labels=batch, use_cache=False).loss


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "layout",
    [
        {"context": 2},
        {"context": 2, "context_slices": 2, "exact": True, "experts": True},
        {"tensor": 2, "sequence_parallel": True},
    ],
    ids=["context", "slices", "sequence"],
)
def test_a_peer_whose_graph_changes_alone(layout, monkeypatch):
    """The last step has no micro-batch for the second pair of peers."""
    model, plain = build(make), build(make)
    isoshard.parallelize(model, transport="collective", bucket_bytes=0, **layout)
    needs, need = [], Scheduler.need
    monkeypatch.setattr(Scheduler, "need", lambda s, turn: (needs.append(turn), need(s, turn)))
    for items in *[[STEADY, STEADY]] * 3, [SKEWED, STEADY], [SKEWED]:
        model.zero_grad()
        isoshard.forward_backward(model, items, loss)
    first, second, third, fourth = everyone().gather(needs)
    assert first == second and third == fourth
    loss(plain, SKEWED).backward()
    for (name, param), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(whole(param, param.grad), expected.grad, name)
