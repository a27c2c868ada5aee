"""Steps in CUDA graphs. CPU ranks have a stand-in, and an accelerator's ranks the real thing."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.graphs import install_graphs
from support.models import Block, Stack, Tied, build, data
from support.parity import ADAMW, STATELESS, sharded
from torch import nn

import isoshard
from isoshard.layout import cuts
from isoshard.sharding import graphs as replaying
from isoshard.sharding.graphs import WARM_STEPS
from isoshard.sharding.module.managed import state_of

MIXED = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)
FP8 = isoshard.Precision(matmul_format="fp8", matmul_min_features=16)


@pytest.fixture(autouse=True)
def matrices_travel_alone(monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 64)


@pytest.fixture
def graphs(device, monkeypatch):
    return install_graphs(device, monkeypatch)


class Dropping(Stack):
    def __init__(self):
        super().__init__(2)
        self.unused, self.dropout = nn.Linear(7, 7), nn.Dropout(0.3)
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.shift, self.factors = torch.zeros(()), {"loss": 1.0}
        self.config, self.activation = SimpleNamespace(power=2), nn.Tanh()

    def forward(self, x):
        x = self.head(self.dropout(self.trunk(self.activation(self.dropout(x))))) + self.shift
        return x.pow(self.config.power).mean() * self.scale * self.factors["loss"]


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(7, 16), nn.Linear(16, 32), nn.Dropout(0.3), nn.Linear(32, 16))

    def forward(self, x):
        return super().forward(x).square().mean()


def loss(model, item):
    return model(item["x"]).float()


def batch(step, items, rows=4):
    return [{"x": data(step * items + index, (rows, 7)).cpu()} for index in range(items)]


def on_device(items):
    return [{"x": item["x"].to(torch.get_default_device())} for item in items]


def local_values(model, losses):
    params = list(model.parameters())
    gradients = [None if param.grad is None else param.grad.to_local() for param in params]
    return losses, gradients, [param.to_local() for param in params]


def train_both(steps, make=Dropping, *, items=3, seed=0, between=None, **options):
    """One model with graph=True and one without, which must have the same bits."""
    models = [sharded(make, transport="collective", **options) for _ in range(2)]
    optimizers = [ADAMW(model.parameters()) for model in models]
    for step in range(steps):
        found = []
        for model, optimizer, graph in zip(models, optimizers, (True, False), strict=True):
            arguments = {"batches": batch(step, items), "loss_fn": loss}
            arguments |= (between and between(model, step)) or {}
            if not graph:
                arguments["batches"] = on_device(arguments["batches"])
            torch.manual_seed(step)
            each = None if seed is None else seed + step
            losses = isoshard.forward_backward(model, **arguments, seed=each, graph=graph)
            isoshard.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            found.append(local_values(model, losses))
        torch.testing.assert_close(*found, rtol=0, atol=0)
        del found
        for optimizer in optimizers:
            optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [
        {"exact": True},
        {"exact": True, "precision": MIXED, "items": 4},
        {"stage": 1, "seed": None},
        {"stage": 0, "exact": True, "items": 1},
        {"precision": FP8, "make": Wide},
    ],
    ids=["exact", "casts", "unseeded", "idle", "fp8"],
)
@pytest.mark.filterwarnings("ignore:exact=True")
def test_replays_give_the_eager_bits(options, graphs):
    train_both(WARM_STEPS + 3, **options)
    assert graphs.replays() == 3


@pytest.mark.ranks(1)
def test_one_rank_replays_too(graphs):
    train_both(WARM_STEPS + 2, Tied, items=2)
    assert graphs.replays() == 2


@pytest.mark.ranks(2, device="cpu")
def test_a_device_without_graphs_runs_eagerly():
    train_both(WARM_STEPS + 1)


def doubled(model, item):
    return 2 * loss(model, item)


def accumulate_first(model):
    isoshard.forward_backward(model, on_device(batch(9, 2)), loss, seed=9)


def change_on_one_rank(model):
    model.dropout.p = 0.3 if dist.get_rank() else 0.5


CHANGES = {
    "shape": lambda model: {"batches": batch(9, 3, rows=5)},
    "count": lambda model: {"batches": batch(9, 4)},
    "function": lambda model: {"loss_fn": doubled},
    "mode": lambda model: model.eval() and None,
    "frozen": lambda model: model.stem.requires_grad_(False) and None,
    "buffer": lambda model: setattr(model, "scale", model.scale * 2),
    "tensor": lambda model: setattr(model, "shift", model.shift + 1),
    "dict": lambda model: model.factors.update(loss=3.0),
    "config": lambda model: setattr(model.config, "power", 4),
    "module": lambda model: setattr(model, "activation", nn.Sigmoid()),
    "hook": lambda model: model.stem.bias.register_hook(torch.neg) and None,
    "converted": lambda model: model.double().float() and None,
    "gradients": accumulate_first,
    "one rank": change_on_one_rank,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_step_that_differs_runs_eagerly(change, graphs, monkeypatch):
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    train_both(3, between=lambda model, step: step == 2 and CHANGES[change](model))
    assert graphs.replays() == 1


@pytest.mark.ranks(1)
def test_a_loss_may_edit_its_item_and_enclose_a_variable(graphs, monkeypatch):
    def weighted(model, item):
        item["x"] = item.pop("x") / 2
        return loss(model, item) * weight

    def between(model, step):
        nonlocal weight
        weight = 1 if step < 3 else 2
        return {"loss_fn": weighted}

    weight = None
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    train_both(4, between=between)
    assert graphs.replays() == 2


@pytest.mark.ranks(1)
def test_a_graph_makes_its_own_casts_under_autocast(graphs, device, monkeypatch):
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    models = [sharded(Stack) for _ in range(2)]
    for step in range(3):
        found = []
        for model, graph in zip(models, (True, False), strict=True):
            items = on_device(batch(step, 1))
            with torch.autocast(device.type, torch.bfloat16):
                loss(model, items[0])  # fills the cache
                found.append(isoshard.forward_backward(model, items, loss, graph=graph))
            STATELESS(model.parameters()).step(), model.zero_grad()
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert graphs.replays() == 2


@pytest.mark.ranks(2)
def test_a_graph_outlives_eager_steps_and_is_replaced_when_they_last(graphs, monkeypatch):
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    replays = []

    def between(model, step):
        replays.append(graphs.replays())
        return {"batches": batch(step, 3, rows=5 if step in (2, 4, 5) else 4)}

    train_both(6, between=between)
    assert replays[1::2] == [0, 1, 1, 2, 2, 3]


@pytest.mark.ranks(2)
def test_a_replay_overwrites_no_gradient_or_loss_that_is_kept(graphs, monkeypatch):
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    model, kept = sharded(Dropping, transport="collective"), []
    for step in range(5):
        losses = isoshard.forward_backward(model, batch(step, 2), loss, graph=True)
        kept.append((losses[0], losses[0].clone()))
        if step == 2:
            kept.append((model.stem.weight.grad.to_local(), model.stem.weight.grad.to_local() + 0))
        model.zero_grad()
    assert graphs.replays() == 3 and all(torch.equal(*pair) for pair in kept)


@pytest.mark.ranks(1)
def test_a_warning_says_why_nothing_is_replayed(monkeypatch):
    monkeypatch.setattr(replaying, "PATIENCE", 5)
    model = sharded(Dropping)
    with pytest.warns(UserWarning, match="none of the last 5 steps, since loss_fn is a new"):
        for step in range(5):
            isoshard.forward_backward(model, batch(step, 1), partial(loss), graph=True)
            model.zero_grad()


@pytest.mark.ranks(2)
def test_what_cannot_be_captured_is_refused_by_name():
    outside = torch.ones((), requires_grad=True)

    def refused(match, model=None, items=None, loss_fn=loss):
        model = sharded(Dropping) if model is None else model
        with pytest.raises(RuntimeError, match=f"can't be captured in a CUDA graph: .*{match}"):
            isoshard.forward_backward(model, items or batch(0, 2), loss_fn, graph=True)
        model.zero_grad()

    refused("not sharded", build(Dropping))
    refused("offload=True", sharded(Dropping, offload=True))
    refused("tensor and context", sharded(Dropping, mesh=isoshard.mesh(tensor=2)))
    refused("has no tensor", items=[0, 1])
    refused("holds a range", items=[(torch.ones(1), range(2))])
    refused("random numbers on the host", loss_fn=lambda *call: loss(*call) * random.random())
    refused(r"shape \[\] gets a gradient", loss_fn=lambda *call: loss(*call) * outside)
    model = sharded(Dropping, transport="collective")
    with isoshard.gathered(model):
        refused("kept whole between passes", model)
    model.head.bias.register_post_accumulate_grad_hook(print)
    refused("post-accumulate hook of `head.bias`", model)
    model = build(lambda: nn.Sequential(Block(), Block()))
    refused("pipeline", isoshard.parallelize(model, pipeline=2))


@pytest.mark.ranks(1, fresh=True)
def test_a_read_on_the_host_is_named(graphs, monkeypatch):
    def reading(model, item):
        return loss(model, item) * item["x"].sum().item()

    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    model = sharded(Dropping)
    with pytest.raises(RuntimeError, match=r"was capturing a CUDA graph.*`\.item\(\)`"):
        for step in range(2):
            isoshard.forward_backward(model, batch(step, 1), reading, graph=True)
            model.zero_grad()


def own_step(model, optimizer, items):
    optimizer.zero_grad()
    losses = []
    with isoshard.microbatches(model, items) as share:
        for item in share:
            losses.append(loss(model, item))
            losses[-1].backward()
    optimizer.step()
    return [each.detach() for each in losses]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.filterwarnings("ignore:exact=True")
def test_a_users_own_graph_of_a_whole_step(stage, graphs):
    options = {"transport": "collective", "exact": True, "precision": MIXED, "stage": stage}
    model, eager = sharded(Stack, **options), sharded(Stack, **options)
    optimizers = [STATELESS(each.parameters()) for each in (model, eager)]
    static, graph = on_device(batch(0, 3)), graphs.new()
    for step in range(7):
        items = on_device(batch(step, 3))
        for place, item in zip(static, items, strict=True):
            place["x"].copy_(item["x"])
        if step == 2:
            state_of(model.stem.weight).accumulator.metadata["old"] = True
            with graphs.capture(graph):
                captured = own_step(model, optimizers[0], static)
            # The old node would have run on the stream from before the capture.
            assert not state_of(model.stem.weight).accumulator.metadata
        if step in (0, 1, 4):
            losses = own_step(model, optimizers[0], static)
        else:
            graph.replay()
            losses = captured
        expected = own_step(eager, optimizers[1], items)
        found = [local_values(*each)[::2] for each in ((model, losses), (eager, expected))]
        torch.testing.assert_close(*found, rtol=0, atol=0)
        if step == 4:
            gradient = model.stem.bias.grad.to_local()
            copy = gradient.clone()
    assert torch.equal(gradient, copy)  # an eager step's memory is not the graph's


@pytest.mark.ranks(2)
def test_what_a_users_own_graph_cannot_hold_is_refused_by_name(graphs):
    model, x = sharded(Stack, transport="collective"), data(0)

    def refused(match, step):
        with pytest.raises(RuntimeError, match=f"can't be captured in a CUDA graph: .*{match}"):
            with graphs.capture(graphs.new()):
                x.add_(0), step()

    refused("has not run yet", lambda: model(x))
    model(x).backward()
    refused("seed", lambda: isoshard.microbatches(model, [x], seed=0).__enter__())
    refused("graph=True", lambda: isoshard.forward_backward(model, [x], loss, graph=True))
    with isoshard.no_sync(model):
        refused("no_sync", lambda: model(x))


@pytest.mark.ranks(2, fresh=True)
def test_graphs_are_reset_before_their_communicators_end(graphs, monkeypatch):
    def shutdown(group, original=dist.ProcessGroup.shutdown):
        assert resets, "NCCL would wait for the graph for ever"
        original(group)

    resets, reset = [], graphs.new.reset
    monkeypatch.setattr(graphs.new, "reset", lambda graph: resets.append(0) or reset(graph))
    monkeypatch.setattr(dist.ProcessGroup, "shutdown", shutdown)
    monkeypatch.setattr(replaying, "WARM_STEPS", 1)
    model = sharded(Dropping, transport="collective")
    for step in range(2):
        isoshard.forward_backward(model, batch(step, 2), loss, graph=True)
        model.zero_grad()
    dist.barrier()
    dist.destroy_process_group()
    assert resets
