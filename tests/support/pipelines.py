"""Training through `forward_backward`, beside a plain loop."""

import torch
from support import parallel
from support.models import build, manual_seed
from support.parity import ADAMW, STATELESS, assert_same, pairs
from torch import nn

import isoshard
from isoshard.runtime.absent import Absent

MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURE |= {"output_router_logits": True, "router_aux_loss_coef": 0.1}
# The last two layers use the keys and values of the first two, and each has an input of its own.
GEMMA_4 = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= {"vocab_size_per_layer_input": parallel.VOCABULARY, "hidden_size_per_layer_input": 4}
GEMMA_4 |= {"head_dim": 8, "global_head_dim": 8, "sliding_window": 3}


class Link(nn.Linear):
    def forward(self, x):
        return (x + super().forward(x)).tanh()


class Chain(nn.Module):
    def __init__(self, tied=False, run=lambda block, x: block(x)):
        super().__init__()
        self.embed, self.run = nn.Embedding(parallel.VOCABULARY, 16), run
        self.blocks = nn.ModuleList(Link(16, 16) for _ in range(6))
        self.head = nn.Linear(16, parallel.VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)


def chain_loss(model, item):
    return parallel.loss(model, item, length=3 + item % 4)


def language_loss(model, item):
    """Lengths change from item to item, and odd items are padded."""
    tokens = parallel.tokens(item, length=5 + item % 3)
    mask = torch.ones_like(tokens)
    mask[0, -1] = 1 - item % 2
    return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def divided(make, shard=None, **options):
    model = isoshard.pipeline_parallel(build(make), **options)
    return model if shard is None else isoshard.shard(model, **shard), build(make)


def plain_loop(model, batch, loss_fn, seed):
    if any(hasattr(param, "to_local") for param in model.parameters()):
        return isoshard.forward_backward(model, batch, loss_fn, seed=seed)
    losses = []
    for index, item in enumerate(batch):
        manual_seed(seed * 1_000_003 + index)
        (loss := loss_fn(model, item)).backward()
        losses.append(loss.detach())
    return losses


def train_both(model, plain, loss_fn=chain_loss, *, items=(3, 4), exact=True):
    """One step for each number of `items`. Losses, gradients, weights and buffers must agree."""
    optimizers = [(ADAMW if exact else STATELESS)(each.parameters()) for each in (model, plain)]
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    for step, size in enumerate(items):
        batch = range(10 * step, 10 * step + size)
        found = isoshard.forward_backward(model, batch, loss_fn, seed=step)
        torch.testing.assert_close(found, plain_loop(plain, batch, loss_fn, step), **tolerance)
        for name, param, expected in pairs(model, plain):
            gradient = None if expected.grad is None else parallel.whole(expected, expected.grad)
            if not isinstance(param, Absent):
                assert (param.grad is None) == (gradient is None), name
                if gradient is not None:
                    assert_same(param.grad, gradient, f"the gradient of {name}", exact)
        for each in optimizers:
            each.step()
            each.zero_grad()
    states = map(isoshard.full_state_dict, (model, plain))
    torch.testing.assert_close(*states, **tolerance)
