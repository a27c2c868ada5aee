"""What a model's code does beside returning values reaches the other stages, or is refused."""

import contextlib
import ctypes
import random
from functools import partial

import numpy as np
import pytest
import torch
from support import parallel
from support.pipelines import Chain, Link, chain_loss, divided, train_both
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard

CHECKPOINT = partial(checkpoint, use_reentrant=False)


def on_each_layout(make, loss_fn=chain_loss):
    """With tied ends or interleaving, a rank runs `loss_fn` several times for each item."""
    for tied, schedule in (False, "1f1b"), (True, "1f1b"), (False, "interleaved"):
        train_both(*(pair := divided(partial(make, tied), schedule=schedule)), loss_fn)
        torch.testing.assert_close(*(dict(m.named_buffers()) for m in pair), rtol=0, atol=0)


class Noisy(Chain):
    def __init__(self, tied):
        super().__init__(tied)
        self.own = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)

    def forward(self, tokens):
        x = self.embed(tokens)
        x += torch.rand((), generator=self.own[0], device="cpu")
        x = x * self.own[1].random() + self.own[2].random() + (noise := torch.randn_like(x))
        for block in self.blocks:
            x = block(x)
        return self.head(x - noise)


class Counting(Chain):
    def __init__(self, tied):
        super().__init__(tied)
        self.calls, self.ends, self.is_ready, self.setups = 0, 0, False, []
        self.register_buffer("seen", torch.zeros(()))
        self.blocks[4].register_buffer("load", torch.zeros(()), persistent=False)
        self.blocks[4].register_forward_hook(self.note)

    @staticmethod
    def note(block, inputs, output):
        block.load.data.add_(output.detach().mean())

    def forward(self, tokens):
        if not self.is_ready:
            self.is_ready = True
            self.setups.append(None)
        self.calls += 1
        self.seen += tokens.numel()
        self.logits = super().forward(tokens)
        self.ends += 1
        return self.logits * self.calls / (self.seen * len(self.setups) + self.ends)


class Editing(Link):
    def forward(self, x, state, scale, generator):
        state["depth"] += 1
        state["inputs"].append(x * 2)
        shift = torch.rand((), generator=generator, device="cpu") + state["inputs"][0]
        return super().forward(x) * state["depth"] * scale.mul_(0.9).clone() + shift, state


class Edited(Chain):
    def __init__(self, tied):
        super().__init__(tied)
        self.blocks = nn.ModuleList(Editing(16, 16) for _ in range(6))

    def forward(self, tokens):
        x = self.embed(tokens)
        state = first = {"depth": 0, "inputs": []}
        shared = x.new_ones(()), torch.Generator().manual_seed(0)
        for block in self.blocks:
            x, state = block(x, state, *shared)
        return self.head(x + first["inputs"][-1])


class Conditioned(Link):
    def forward(self, x, condition):
        return super().forward(x * condition), x.square().mean()


class Skipping(Chain):
    """Its own code computes before the blocks, between them and after, as a DiT's does."""

    def __init__(self, tied):
        super().__init__(tied)
        self.blocks = nn.ModuleList(Conditioned(16, 16) for _ in range(6))

    def forward(self, tokens):
        x = self.embed(tokens)
        condition, total = x.sin() * 0.7, 0
        condition.register_hook(lambda gradient: gradient if gradient is None else 3 * gradient)
        for block in self.blocks:
            branch, penalty = block(x, condition)
            x, total = x + branch, total + penalty
        return self.head(x + condition) * total


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("make", [Noisy, Counting, Edited, Skipping])
def test_generators_counters_edited_arguments_and_skips(make):
    on_each_layout(make)


class Recording(Link):
    """From its fourth call on, which is in the second step."""

    def forward(self, x):
        self.calls += torch._C._current_graph_task_id() == -1
        y = super().forward(x)
        if self.calls > self.warm_up:
            self.record(self, y)
        return y


def recording(record, tied=False, warm_up=3, **options):
    model = Chain(tied, **options)
    model.blocks[0] = block = Recording(16, 16)
    block.record, block.warm_up, block.calls, block.kept, block.history = record, warm_up, 0, 0, []
    block.register_buffer("stored", torch.zeros(()))
    return model


def with_records(model, item):
    block = model.blocks[0]
    block.history.clear()
    loss = chain_loss(model, item) * block.calls
    return loss + torch.as_tensor(block.kept).sum() + block.stored + sum(block.history)


@pytest.mark.ranks(2)
def test_a_loss_that_a_block_stores_after_a_warm_up():
    for record in (
        lambda block, y: setattr(block, "kept", y.square().mean()),
        lambda block, y: setattr(block, "kept", y.mean().item()),
        lambda block, y: setattr(block, "unused", (y.square(), lambda: None)[0]),
        lambda block, y: setattr(block, "stored", y.detach().mean()),
        lambda block, y: block.stored.add_(y.detach().mean()),
        lambda block, y: block.history.append(block.weight.square().sum()),
    ):
        on_each_layout(partial(recording, record), with_records)
    stores = partial(recording, lambda block, y: setattr(block, "kept", y.mean()), warm_up=0)
    on_each_layout(partial(stores, run=CHECKPOINT), with_records)


@pytest.mark.ranks(2)
def test_a_block_that_writes_to_the_model():
    def make(tied):
        model = recording(lambda _, y: setattr(model, "penalty", y.mean()), tied)
        model.penalty = 0
        return model

    on_each_layout(make, lambda model, item: chain_loss(model, item) + model.penalty)


@pytest.mark.ranks(2)
def test_hooks_closures_and_items_that_loss_fn_edits():
    def loss_fn(model, item):
        seen = []
        with model.blocks[1].register_forward_hook(lambda *call: seen.append(call[2].mean())):
            loss = chain_loss(model, item.pop("number"))
        return loss * scale + sum(seen)

    def counting(model, item):
        nonlocal scale
        scale += torch.rand((), generator=generator, device="cpu").item()
        return loss_fn(model, item)

    model, plain = divided(partial(Chain, tied=True), schedule="interleaved")
    found = []
    for each in model, plain:
        scale, generator = 1, torch.Generator().manual_seed(0)
        losses = isoshard.forward_backward(each, [{"number": n} for n in range(4)], counting)
        gradient = each.blocks[0].weight.grad if torch.distributed.get_rank() == 0 else None
        found.append((losses, scale, gradient))
    torch.testing.assert_close(*found, rtol=0, atol=0)


class Elsewhere:
    losses = []  # noqa: RUF012


@contextlib.contextmanager
def collecting():
    Elsewhere.losses = losses = []
    try:
        yield losses
    finally:
        Elsewhere.losses = []


def with_collected(model, item):
    with collecting() as losses:
        return chain_loss(model, item) + sum(each.mean() for each in losses)


def with_global(model, item):
    Elsewhere.losses.clear()
    return chain_loss(model, item) + sum(each.mean() for each in Elsewhere.losses)


def clearing_late(model, item):
    loss = chain_loss(model, item) + sum(model.blocks[0].history)
    model.blocks[0].history.clear()
    return loss


@pytest.mark.ranks(2)
def test_what_cannot_travel_is_refused_in_the_step_in_which_it_begins():
    leaves = "`blocks.0` leaves a tensor with a gradient"
    for record, loss_fn, cause in [
        (lambda block, y: setattr(block, "kept", y), with_records, "needs `blocks.0.kept`"),
        (lambda block, y: Elsewhere.losses.append(y), with_global, leaves),
        (lambda block, y: Elsewhere.losses.append(y.exp().sum()), with_global, leaves),
        (lambda block, y: Elsewhere.losses.append(block.bias * 2), with_global, leaves),
        (lambda block, y: Elsewhere.losses.append(y.exp()), with_collected, leaves),
        (lambda block, y: block.history.append(y.mean()), clearing_late, "`blocks.0.history"),
    ]:
        for tied in False, True:
            model, _ = divided(partial(recording, record, tied))
            isoshard.forward_backward(model, range(3), loss_fn)
            with pytest.raises(RuntimeError, match=cause):
                isoshard.forward_backward(model, range(3), loss_fn)


class Late(Chain):
    """The code before the blocks uses what the code after them has changed."""

    def __init__(self, tied, read, write):
        super().__init__(tied)
        self.read, self.write, self.calls, self.noise = read, write, 0, torch.Generator()
        self.register_buffer("memory", torch.zeros(()))
        self.position_embedding = nn.Parameter(torch.ones(16))

    def forward(self, tokens):
        x = self.embed(tokens) + self.read(self)
        for block in self.blocks:
            x = block(x)
        self.write(self, x)
        return self.head(x)


def count(model, x):
    model.calls += 1


def draw(model, *_):
    return torch.rand((), generator=model.noise, device="cpu")


@pytest.mark.ranks(2)
def test_state_that_an_item_leaves_for_the_next():
    for read, write, name in [
        (lambda m: m.calls, count, "calls"),
        (lambda m: m.calls * m.position_embedding, count, "calls"),
        (lambda m: m.memory, lambda m, x: setattr(m, "memory", x.detach().mean()), "memory"),
        (lambda m: m.memory, lambda m, x: m.memory.add_(1), "memory"),
        (draw, draw, "noise"),
    ]:
        for tied in False, True:
            model, _ = divided(partial(Late, tied, read, write))
            with pytest.raises(RuntimeError, match=f"after the blocks changes `{name}"):
                isoshard.forward_backward(model, range(2), chain_loss)
    for read, write in (lambda m: m.calls, count), (draw, draw):
        train_both(*divided(partial(Late, False, read, write)), items=(1, 1, 1))


@pytest.mark.ranks(2)
def test_what_one_item_does_in_a_later_step_is_found_in_that_step():
    def once(model, item):
        model.write = count if item == 11 else lambda model, x: setattr(model, "calls", 0)
        return chain_loss(model, item)

    def leaking(model, item):
        model.blocks[0].warm_up = 0 if item == 11 else 99
        return with_global(model, item)

    leak = partial(recording, lambda block, y: Elsewhere.losses.append(y.exp()))
    for make, loss_fn, cause in [
        (partial(Late, False, lambda m: m.calls, None), once, "saw another"),
        (leak, leaking, "leaves a tensor"),
    ]:
        model, _ = divided(make)
        for _ in range(2):
            isoshard.forward_backward(model, range(5), loss_fn)
        with pytest.raises(RuntimeError, match=cause):
            isoshard.forward_backward(model, range(10, 15), loss_fn)


@pytest.mark.ranks(2)
def test_statistics_that_a_checkpoint_updates_out_of_order():
    def make():
        model = Chain(run=CHECKPOINT)
        nn.utils.parametrizations.spectral_norm(model.blocks[0])
        return model

    model, plain = divided(make)
    train_both(model, plain, items=(1,))
    with pytest.raises(RuntimeError, match=r"updates the buffers of `blocks\.0"):
        isoshard.forward_backward(model, range(3), chain_loss)


class Doubling(torch.autograd.Function):
    """Like Triton's launcher, it gives a kernel the addresses of tensors."""

    @staticmethod
    def forward(ctx, x):
        x, y = x.cpu().contiguous(), torch.empty(x.shape, device="cpu")
        assert x.data_ptr()
        ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)
        return 2 * y.to(isoshard.init())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Kernel(nn.Module):
    def __init__(self, weighted=True):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16)) if weighted else None

    def forward(self, x):
        scale = 0.5 if self.weight is None else Doubling.apply(self.weight)
        return Doubling.apply(x).tanh() * scale


class WithKernels(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.head, self.rotary = nn.Linear(16, parallel.VOCABULARY), Kernel(weighted=False)
        self.embed, self.embed_norm = nn.Embedding(parallel.VOCABULARY, 16), Kernel()
        self.blocks = nn.ModuleList(Kernel(weighted=index % 3 != 1) for index in range(8))
        self.final_norm = Kernel()
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed_norm(Doubling.apply(self.embed(tokens)))
        table = self.rotary(x.detach())
        for block in self.blocks:
            x = Doubling.apply(block(x)) + table
        return self.head(Doubling.apply(self.final_norm(x)))


@pytest.mark.ranks(2)
def test_kernels_get_real_memory_before_in_between_and_after_the_blocks():
    on_each_layout(WithKernels)
    read = lambda model: Doubling.apply(model.position_embedding)  # noqa: E731
    model, _ = divided(partial(Late, False, read, lambda *_: None))
    with pytest.raises(RuntimeError, match="needs `position_embedding`"):
        isoshard.forward_backward(model, range(2), chain_loss)
