"""`forward_backward(audit=True)`."""

import functools
import itertools
import pickle
import random

import pytest
import torch
from support import pipelines
from support.graphs import install_graphs
from support.models import Stack, Tied, build, data, manual_seed
from support.parallel import hugging_face
from support.parity import ADAMW, SGD, sharded
from support.pipelines import Chain, chain_loss, language_loss
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime import marks
from isoshard.runtime.absent import Absent
from isoshard.runtime.seeding import generator_states
from isoshard.sharding.core.gradients import Gradients

pytestmark = pytest.mark.filterwarnings("ignore:exact=True")

LLAMA = hugging_face("llama", attention_dropout=0.1)
MIXTURE = hugging_face("qwen3_moe", **pipelines.MIXTURE)
MIXED = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)


def loss_of(model, item):
    return model(data(item))


class Stateful(Stack):
    """Its passes change buffers, attributes and generators, and its loss depends on them."""

    def __init__(self):
        super().__init__(2)
        self.norm, self.dropout = nn.BatchNorm1d(7), nn.Dropout(0.3)
        self.register_buffer("scale", torch.ones(()))
        self.calls, self.generator, self.seen = 0, random.Random(3), []

    def forward(self, x):
        self.calls += 1
        self.scale = self.scale * 1.01
        self.seen.append(x.sum())
        noise = self.generator.random() + random.random() + self.calls
        x = checkpoint(self.trunk, self.dropout(self.norm(x)), use_reentrant=True)
        return self.head(x).square().mean() * self.scale * noise


def flip(param, *, calls):
    """Flip the lowest bit of one element of the gradient, in these backward passes."""
    count = itertools.count()

    def hook(gradient):
        if calls == "all" or next(count) in calls:
            gradient = gradient.clone()
            marks.local(gradient).view(-1)[-1:].view(torch.uint8)[0] ^= 1
        return gradient

    return param.register_hook(hook)


def history(model, loss_fn, audits, *, items=5, seed=0, **options):
    optimizer, record = ADAMW(model.parameters()), []
    for step, audit in enumerate(audits):
        batch = range(10 * step, 10 * step + items)
        record.append(
            isoshard.forward_backward(model, batch, loss_fn, seed=seed, audit=audit, **options)
        )
        if step % 2 == 0:  # so that some audits find gradients that are already there
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(list(itertools.chain(*record))).tolist(), isoshard.digest(model)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("calls", "items"),
    [([0], 3), ([1], 7), ("all", 3), ([0], 1), ("all", 1)],
    ids=["redoing", "its-own", "always", "lone", "lone-always"],
)
def test_one_flipped_bit_names_its_rank_and_nothing_is_applied(calls, items, rank):
    model = sharded(Tied, exact=True)
    optimizer, before = SGD(model.parameters()), isoshard.digest(model)
    # A lone item is rank 0's, and rank 2 redoes it.
    for culprit in range(3) if items > 1 else [0, 2]:
        with flip(model.blocks[1].up.weight, calls=calls if rank == culprit else []):
            with pytest.raises(isoshard.AuditError, match=f"rank {culprit} computed") as caught:
                isoshard.forward_backward(model, range(items), loss_of, seed=1, audit=True)
        assert pickle.loads(pickle.dumps(caught.value)).suspects == (culprit,)
        optimizer.step()
        assert isoshard.digest(model) == before
    plain = sharded(Tied, exact=True)
    assert history(model, loss_of, [False, True]) == history(plain, loss_of, [False, False])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("calls", "suspects"), [([0], (1,)), ([1], (1,)), ("all", ())])
def test_two_ranks_can_name_only_a_fault_that_does_not_repeat(calls, suspects, rank):
    model = sharded(Tied)
    flip(model.temperature, calls=calls if rank == 1 else [])
    with pytest.raises(isoshard.AuditError) as caught:
        isoshard.forward_backward(model, range(2), loss_of, seed=1, audit=True)
    assert caught.value.suspects == suspects


def test_one_process_repeats_its_own_first_item():
    model, outside = build(Stateful), torch.ones((), requires_grad=True)

    def loss_fn(model, item):
        return loss_of(model, item) * outside

    for leaf in (model.head.bias, model.stem.weight, outside):
        with flip(leaf, calls=[1]), pytest.raises(isoshard.AuditError, match="on rank 0"):
            isoshard.forward_backward(model, range(2), loss_fn, audit=True)
        assert all(each.grad is None for each in (*model.parameters(), outside))
        assert model.calls == model.norm.num_batches_tracked == 0
    gradients = []
    for audit in (False, True):
        isoshard.forward_backward(build(Stack), range(2), loss_fn, audit=audit)
        gradients.append(outside.grad.clone())
        outside.grad = None
    assert gradients[0] == gradients[1]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "options",
    [
        {"exact": True},
        {"stage": 0, "transport": "p2p"},
        {"stage": 2, "seed": None, "transport": "collective"},
    ],
    ids=["exact", "replicated", "unseeded"],
)
def test_an_audit_changes_nothing(options, rank):
    settings, found = dict(options), []
    seed = settings.pop("seed", 0)
    for audits in ([False] * 5, [True, False, False, True, True]):
        model, logged = build(Stateful), []
        isoshard.shard(model, **settings)
        manual_seed(rank), random.seed(rank), model.generator.seed(rank)
        noise = torch.Generator().manual_seed(rank)

        def loss_fn(model, item, logged=logged, noise=noise):
            logged.append(item)
            return loss_of(model, item) * torch.rand((), generator=noise, device="cpu")

        record = history(model, loss_fn, audits, items=6, seed=seed)
        buffers = [buffer.tolist() for buffer in model.buffers()]
        state = model.calls, torch.stack(model.seen).tolist(), logged, generator_states()
        found.append((record, buffers, state))
    assert found[0] == found[1]


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make", "loss_fn", "layout", "suspects"),
    [
        (LLAMA, language_loss, {"replicate": 2, "offload": True, "precision": MIXED}, (3,)),
        (MIXTURE, language_loss, {"pipeline": 2, "experts": True}, (3,)),
        (LLAMA, language_loss, {"tensor": 2, "sequence_parallel": True}, (3,)),
        (hugging_face("llama"), language_loss, {"context": 2}, (3,)),
        (functools.partial(Chain, tied=True), chain_loss, {"pipeline": 4}, ()),
        (Chain, chain_loss, {"pipeline": 2, "schedule": "interleaved"}, (3,)),
    ],
    ids=["hybrid", "mixture", "tensor", "context", "one-line", "interleaved"],
)
def test_every_layout(make, loss_fn, layout, suspects, rank):
    found = []
    for audits in ([False] * 2, [True, False]):
        model = isoshard.parallelize(build(make), exact=True, **layout)
        found.append(history(model, loss_fn, audits, items=3 if layout.get("tensor") else 4))
    assert found[0] == found[1]
    held = [p for p in model.parameters() if not isinstance(p, Absent) and not marks.split_of(p)]
    flip(held[-1], calls=[1] if rank == 3 else [])
    with pytest.raises(isoshard.AuditError) as caught:
        isoshard.forward_backward(model, range(4), loss_fn, audit=True)
    assert caught.value.suspects == suspects
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.ranks(3)
def test_a_rank_that_always_miscomputes_its_experts_is_named(rank):
    found = []
    for audits in ([False] * 3, [True, False, True]):
        model = isoshard.parallelize(build(MIXTURE), exact=True, experts=True)
        found.append(history(model, language_loss, audits))
    assert found[0] == found[1]
    activation = model.model.layers[0].mlp.experts.act_fn
    activation.forward = lambda x: nn.functional.silu(x) * (1.01 if rank == 1 else 1)
    with pytest.raises(isoshard.AuditError, match="rank 1 computed"):
        isoshard.forward_backward(model, range(3), language_loss, seed=0, audit=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_gradients_from_before_a_failed_audit_are_not_applied_either(stage, rank):
    model = sharded(Tied, stage=stage)
    optimizer, before = ADAMW(model.parameters()), isoshard.digest(model)
    with isoshard.no_sync(model):
        loss_of(model, rank).backward()
        with flip(model.temperature, calls="all" if rank else []):
            with pytest.raises(isoshard.AuditError):
                isoshard.forward_backward(model, range(5), loss_of, seed=0, audit=True)
    optimizer.step()
    assert isoshard.digest(model) == before


@pytest.mark.ranks(2)
def test_slices_that_are_not_sharded(rank):
    found = []
    for audits in ([False] * 2, [True] * 2):
        model = isoshard.tensor_parallel(build(LLAMA))
        found.append(history(model, language_loss, audits, items=2))
    assert found[0] == found[1]
    flip(marks.local(model.model.layers[0].mlp.up_proj.weight), calls=[1] if rank else [])
    with pytest.raises(isoshard.AuditError, match="different gradients on rank 1"):
        isoshard.forward_backward(model, range(2), language_loss, seed=0, audit=True)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.ranks(2)
def test_it_costs_one_more_item_and_no_reduction(monkeypatch):
    model, counts = sharded(Tied, exact=True), []
    calls, reductions, reduce = itertools.count(), itertools.count(), Gradients.reduce
    monkeypatch.setattr(Gradients, "reduce", lambda *a, **k: (next(reductions), reduce(*a, **k))[1])
    model.register_forward_hook(lambda model, args, output: (next(calls), output)[1])
    for audit in (False, False, True, False, True):
        start = next(calls), next(reductions)
        isoshard.forward_backward(model, range(6), loss_of, seed=0, audit=audit)
        counts.append((next(calls) - start[0] - 1, next(reductions) - start[1] - 1))
    assert counts[1:] == [(passes, counts[1][1]) for passes in (3, 4, 3, 4)]


@pytest.mark.ranks(2)
def test_audits_between_replays(device, monkeypatch):
    install_graphs(device, monkeypatch)

    def loss_fn(model, item):
        assert item.device.type == device.type
        return model(item)

    found = []
    for every in (100, 6):
        model = sharded(Stack, transport="collective", exact=True)
        optimizer = SGD(model.parameters())
        for step in range(1, 9):
            batch = [data(10 * step + index).cpu() for index in range(4)]
            audit = step % every == 0
            isoshard.forward_backward(model, batch, loss_fn, seed=step, graph=True, audit=audit)
            optimizer.step()
            optimizer.zero_grad()
        found.append(isoshard.digest(model))
    assert found[0] == found[1]


@pytest.mark.ranks(2)
def test_a_compiled_step_stays_compiled():
    def skewed(graph, inputs):
        """A compiler whose bits are not the eager ones."""
        return lambda *args: [y * 1.5 if y.requires_grad else y for y in graph(*args)]

    def loss_fn(model, item):
        return model(item).exp()

    step, found = torch.compile(isoshard.forward_backward, backend=skewed), []
    for call, audit in ((isoshard.forward_backward, False), (step, False), (step, True)):
        model = sharded(functools.partial(Stack, 1), exact=True)
        call(model, [data(0), data(1)], loss_fn, audit=audit)
        SGD(model.parameters()).step()
        found.append(isoshard.digest(model))
    assert found[0] != found[1] == found[2]


@pytest.mark.ranks(2)
def test_refusals(rank, device):
    model = sharded(Tied)
    with torch.no_grad(), pytest.raises(ValueError, match="compares gradients"):
        isoshard.forward_backward(model, range(2), loss_of, audit=True)
    if rank:
        model.gate.bias.register_post_accumulate_grad_hook(print)
    with pytest.raises(ValueError, match=r"post-accumulate hook of `gate\.bias`"):
        isoshard.forward_backward(model, range(2), loss_of, audit=True)
    model = isoshard.parallelize(build(MIXTURE), experts=True)
    with pytest.raises(ValueError, match="Under expert parallelism, pass exact=True"):
        isoshard.forward_backward(model, range(2), language_loss, audit=True)
    model = isoshard.parallelize(build(MIXTURE), experts=True, exact=True)
    with torch.autocast(device.type), pytest.raises(ValueError, match="would change the bits"):
        isoshard.forward_backward(model, range(2), language_loss, audit=True)
