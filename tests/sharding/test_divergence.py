"""Ranks that do different things get the right gradient, or one clear error, and never hang."""

import random
from functools import partial

import pytest
import torch
from support.models import Block, Routed, Stack, build, data
from support.parity import (
    assert_same_gradients,
    assert_trains_alike,
    backward,
    both_transports,
    sharded,
    train_both,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime.errors import MismatchError, PeerError

pytestmark = [both_transports, pytest.mark.usefixtures("collectives_like_nccl")]


def skipping(model, item):
    model(data(item), [index for index in range(3) if item >> index & 1]).backward()


def any_order(model, item):
    choose = random.Random(item)
    model(data(item), choose.choices(range(3), k=choose.randrange(5))).backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("work", [skipping, any_order])
@pytest.mark.parametrize("bucket_bytes", [0, 1 << 20])
def test_ranks_may_skip_repeat_and_reorder_units_and_stay_exact(work, bucket_bytes, transport):
    train = {"steps": 5, "items": 5}
    assert_trains_alike(Routed, work, transport=transport, bucket_bytes=bucket_bytes, train=train)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("exact", [False, True])
def test_different_units_in_a_plain_loop(exact, transport, rank):
    model, plain = sharded(Routed, transport=transport, reduce="sum", exact=exact), build(Routed)
    for step in range(8):
        for each in model, plain:
            each.zero_grad()
        any_order(model, 3 * step + rank)
        for item in range(3 * step, 3 * step + 3):
            any_order(plain, item)
        assert_same_gradients(model, plain, exact)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_uneven_numbers_of_passes(stage, transport, rank):
    model, plain = sharded(Stack, stage=stage, transport=transport, reduce="sum"), build(Stack)
    work = [[], [1, 2, 3], [4]]
    for _ in range(2):
        with isoshard.uneven(model):
            with torch.no_grad():
                for _ in range(3 - rank):
                    model(data(0))
            for item in work[rank]:
                backward(model, item)
        for item in range(1, 5):
            backward(plain, item)
    assert_same_gradients(model, plain)


@pytest.mark.ranks(3)
def test_a_policy_a_reference_and_a_critic_side_by_side(transport):
    def make(wrap):
        parts = [wrap(build(Stack, seed)) for seed in range(3)]
        parts[1].requires_grad_(False)
        return nn.ModuleList(parts)

    def work(models, item):
        policy, reference, critic = models
        with torch.no_grad():
            for _ in range(item % 4):  # a rollout
                policy(data(item))
        if item % 3:
            (policy(data(item)) - reference(data(item))).square().backward()
        if item % 2:
            critic(data(item)).backward()

    wrap = partial(isoshard.shard, exact=True, transport=transport, bucket_bytes=0)
    train_both(make(wrap), make(lambda model: model), work, items=7)


@pytest.mark.ranks(3)
def test_collect_gives_values_in_item_order(transport):
    model = sharded(Stack, transport=transport)
    with isoshard.microbatches(model, range(7)) as share:
        values = [(item, model(data(item))) for item in share]
    found, plain = isoshard.collect(model, values), build(Stack)
    assert found == [(item, plain(data(item))) for item in range(7)]


@pytest.mark.ranks(2)
def test_a_rank_may_leave_its_share_early(transport, rank):
    model, plain = sharded(Stack, transport=transport, exact=True), build(Stack)
    with isoshard.microbatches(model, range(6)) as share:
        for item in share:
            backward(model, item)
            if rank == 0:
                break
    for item in 0, 1, 3, 5:
        backward(plain, item)
    assert_same_gradients(model, plain, exact=True)


@pytest.mark.ranks(2)
def test_microbatches_restores_the_generators_and_refuses_different_batches(transport, rank):
    model = sharded(Stack, transport=transport)
    before = torch.get_rng_state(), random.getstate()
    with isoshard.microbatches(model, range(4), seed=3) as share:
        assert len({(torch.rand(()).item(), random.random()) for _ in share}) == 2
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    for batches, seed, message in [
        ([{"x": data(rank).cpu()}], 0, "different batches.*DistributedSampler"),
        (range(2 + rank), 0, "different numbers"),
        (range(2), rank, "different seeds"),
    ]:
        with pytest.raises(MismatchError, match=message):
            with isoshard.microbatches(model, batches, seed=seed):
                pass


@pytest.mark.ranks(3)
def test_a_real_mismatch_says_who_is_in_which_call(transport, rank):
    model = sharded(Stack, transport=transport, exact=True)
    message = "rank 0 is in full_state_dict; ranks 1-2 are in a forward pass"
    with pytest.raises(MismatchError, match=message):
        isoshard.full_state_dict(model) if rank == 0 else model(data(0))
    loss = model(data(0))
    with pytest.raises(
        MismatchError, match="ranks 0, 2 are in a backward pass; rank 1 is in a for"
    ):
        model(data(0)) if rank == 1 else loss.backward()
    train_both(model, build(Stack))


def fail_in(model, direction):
    def fail(*_):
        raise KeyError("planted")

    block = model.blocks[1]
    if direction == "forward":
        return block.up.register_forward_hook(fail)
    return block.up.register_full_backward_hook(fail)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("who", ["all", "one"])
def test_an_exception_leaves_the_next_step_clean(who, in_block, direction, transport, rank):
    model, plain = sharded(Stack, transport=transport, exact=True), build(Stack)
    train_both(model, plain, steps=1)
    guilty = who == "all" or rank == 1
    hook = fail_in(model, direction) if guilty else None
    with pytest.raises(KeyError if guilty else PeerError):
        if in_block:
            with isoshard.microbatches(model, range(4)) as share:
                for item in share:
                    backward(model, item)
        else:
            backward(model, rank)
    if hook:
        hook.remove()
    model.zero_grad()
    train_both(model, plain)


class Grown(nn.Module):
    """A random tree of blocks with random ties, freezing and checkpoints."""

    def __init__(self, choose, depth=0):
        super().__init__()
        self.own = Block(hidden=choose.choice([1, 5]))
        self.scale = nn.Parameter(torch.tensor(0.5))
        width = choose.randint(0 if depth else 2, 3 - depth) if depth < 2 else 0
        self.parts = nn.ModuleList(Grown(choose, depth + 1) for _ in range(width))
        self.recompute = choose.random() < 0.25

    def forward(self, x, path):
        choose = random.Random(path)
        for _ in range(choose.randint(0, 3) if self.parts else 0):
            part, path = choose.choice(self.parts), choose.random()
            x = checkpoint(part, x, path, use_reentrant=False) if self.recompute else part(x, path)
        return self.own(x) * self.scale if choose.random() < 0.8 else x


def grow(seed):
    choose = random.Random(seed)
    model = Grown(choose)
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for _ in range(choose.randint(0, 2)):
        choose.choice(blocks).norm.weight = choose.choice(blocks).down.bias
        choose.choice(blocks).norm = choose.choice(blocks).norm
        choose.choice(blocks).up.requires_grad_(False)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("seed", range(10))
def test_random_models_units_and_control_flow(seed, transport):
    choose = random.Random(seed)
    model = isoshard.shard(
        build(partial(grow, seed)),
        units=lambda module: choose.random() < 0.3,
        mesh=isoshard.mesh(replicate=choose.choice([1, 1, 2])),
        stage=choose.choice([0, 1, 2, 3, 3, 3]),
        bucket_bytes=choose.choice([0, 600]),
        exact=(exact := seed % 3 > 0),
        transport=transport,
    )

    def work(model, item):
        if item % 5:
            model(data(item).requires_grad_(), item % 7).square().mean().backward()

    train_both(model, build(partial(grow, seed)), work, items=choose.randint(3, 9), exact=exact)


@pytest.mark.ranks(2)
def test_a_rank_may_skip_the_sharded_part_of_a_replicated_model(rank, transport):
    model, plain = build(Routed), build(Routed)
    isoshard.shard(model.blocks[0], transport=transport)
    isoshard.shard(model, stage=0)
    with torch.no_grad():
        assert torch.equal(model(data(0), range(rank)), plain(data(0), range(rank)))
        if rank == 0:  # a replicated part is still this rank's alone
            model.head(data(0))
    model(data(0), range(rank)).backward()
    for each in range(2):
        (plain(data(0), range(each)) / 2).backward()
    assert_same_gradients(model, plain)
