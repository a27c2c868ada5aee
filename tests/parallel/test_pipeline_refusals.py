"""What a pipeline can't compute is refused on all ranks, and a stage that fails is named."""

import pickle
import re
import sys
from functools import partial

import pytest
import torch
from support import parallel
from support.models import build
from support.pipelines import Chain, chain_loss, divided, train_both
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime.errors import MismatchError, PeerError


class Dense(Chain):
    def forward(self, tokens):
        outputs = [self.embed(tokens)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        return self.head(outputs[2] + outputs[-1])


class Looped(Chain):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in [*self.blocks] * 2:
            x = block(x)
        return self.head(x)


class Misnamed(Chain):
    def __init__(self):
        super().__init__()
        self.embed_again = nn.LayerNorm(parallel.VOCABULARY)

    def forward(self, tokens):
        return self.embed_again(super().forward(tokens))


def with_decay(model, item):
    return chain_loss(model, item) + sum(param.square().sum() for param in model.parameters())


def with_backward(model, item):
    (loss := chain_loss(model, item)).backward(retain_graph=True)
    return loss


def with_stranger(model, item):
    return chain_loss(model, item) * nn.Parameter(torch.ones(()))


@pytest.mark.ranks(2)
def test_data_flow_that_cannot_be_divided():
    reentrant = partial(Chain, run=partial(checkpoint, use_reentrant=True))
    scale = torch.ones((), requires_grad=True)
    for make, loss_fn, cause in [
        (Dense, chain_loss, "needs the output of `blocks.1`"),
        (Looped, chain_loss, "`blocks.0` was called after `blocks.5`"),
        (Misnamed, chain_loss, "`embed_again` is on stage 0, but stage 1 calls it"),
        (Chain, lambda m, i: chain_loss(m, i) * scale, "not in the pipeline"),
        (Chain, lambda m, i: (chain_loss(m, i), lambda: None), "can't be sent"),
        (Chain, with_decay, "needs `embed.weight`"),
        (Chain, lambda m, i: chain_loss(m, i) + chain_loss(m, i + 1), "Call the model once"),
        (Chain, with_backward, "without calling backward"),
        (Chain, with_stranger, "not in the pipeline"),
        (Chain, lambda m, i: m(parallel.tokens(i)), "one element"),
        (reentrant, chain_loss, "use_reentrant=False"),
    ]:
        model, _ = divided(make, split=[3, 3])
        for _ in range(2):
            with pytest.raises((RuntimeError, TypeError), match=cause):
                isoshard.forward_backward(model, range(3), loss_fn)


@pytest.mark.ranks(2)
def test_nothing_takes_one_stage_for_the_whole_model():
    model, _ = divided(Chain)
    isoshard.forward_backward(model, range(2), chain_loss)
    for use in (
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        lambda: sum(param.grad.norm() for param in model.parameters()).item(),
        lambda: pickle.dumps(model.state_dict()),
    ):
        with pytest.raises(RuntimeError, match="another pipeline stage has"):
            use()
    with pytest.raises(RuntimeError, match=r"only isoshard\.forward_backward"):
        chain_loss(model, 0)
    with pytest.raises(RuntimeError, match=r"Use isoshard\.save"):
        isoshard.ShardedOptimizer(model.parameters(), torch.optim.Adam).state_dict()
    model.head.scale = nn.Parameter(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"`head\.scale` was added"):
        isoshard.forward_backward(model, range(2), chain_loss)


@pytest.mark.ranks(4)
def test_bad_arguments(rank):
    mesh = isoshard.mesh(pipeline=2)
    shared = build(Chain)
    shared.blocks[4].weight = shared.blocks[1].weight
    for model, options, cause in [
        (Chain(), {"split": [1, 2]}, "has 6 blocks, so it needs 2 positive numbers"),
        (Chain(), {"schedule": "gpipe"}, "'1f1b' or 'interleaved'"),
        (Chain(), {"mesh": None, "schedule": "interleaved"}, "needs from 8"),
        (nn.Linear(2, 2), {}, "found no blocks"),
        (shared, {}, "they are one weight"),
        (isoshard.shard(Chain()), {}, "before shard"),
    ]:
        with pytest.raises(ValueError, match=cause):
            isoshard.pipeline_parallel(model, **{"mesh": mesh, **options})
    model, _ = divided(Chain, mesh=mesh)
    with pytest.raises(ValueError, match=r"Call isoshard\.shard"):
        isoshard.forward_backward(model, range(2), chain_loss)
    with pytest.raises(ValueError, match="belongs to one pipeline stage"):
        isoshard.shard(model, mesh=isoshard.mesh())
    isoshard.shard(model)
    with pytest.raises(MismatchError, match="different batches"):
        isoshard.forward_backward(model, [rank // 2], chain_loss)
    teacher = isoshard.shard(build(Chain).requires_grad_(False))
    with pytest.raises((ValueError, PeerError), match="Shard that model on the pipeline's mesh"):
        isoshard.forward_backward(
            model, range(2), lambda m, i: chain_loss(m, i) * chain_loss(teacher, i)
        )


@pytest.mark.ranks(4)
@pytest.mark.usefixtures("like_nccl")
def test_a_stage_that_raises_is_named_on_all_ranks_and_training_goes_on(rank):
    def fail(*_):
        calls.append(None)
        if rank == culprit and len(calls) == 2:
            raise KeyError("planted")

    options = {"exact": True, "bucket_bytes": 0}
    model, plain = divided(Chain, mesh=isoshard.mesh(pipeline=2), split=[3, 3], shard=options)
    for culprit, register, where in [
        (3, model.blocks[4].register_forward_hook, "forward pass of micro-batch 3, on .* stage 1"),
        (
            0,
            model.blocks[1].register_full_backward_hook,
            "backward .* micro-batch 2, on .* stage 0",
        ),
    ]:
        calls, kind = [], KeyError if rank == culprit else PeerError
        with register(fail), pytest.raises(kind, match=f"(?s)(?=.*planted)(?=.*{where})"):
            isoshard.forward_backward(model, range(8), chain_loss)
        model.zero_grad()
    train_both(model, plain)


def test_a_stage_that_dies_is_named():
    def run():
        model, _ = divided(Chain, split=[2, 2, 2])
        model.blocks[2].register_forward_hook(lambda *_: rank == 1 and sys.exit())
        rank = torch.distributed.get_rank()
        try:
            isoshard.forward_backward(model, range(4), chain_loss)
        except SystemExit:  # a kill would make `spawn` end the others before they report
            return None
        except PeerError as error:
            return str(error), *error.__notes__

    for message, note in isoshard.spawn(run, 3, device="cpu")[::2]:
        assert re.search("[Rr]ank 1", message)
        assert "stage 1 on rank 1" in note
