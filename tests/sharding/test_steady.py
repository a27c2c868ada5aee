"""What a steady step leaves out, and that a step which departs from the earlier ones is right."""

import importlib
import itertools
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.models import Block, Routed, Stack, build, data
from support.parity import assert_same_gradients, assert_trains_alike, backward, sharded
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import c10d
from isoshard.sharding.core.param import ParamState
from isoshard.sharding.module import saved
from isoshard.transport import Group

STEADY = 4  # steps, after which the next is steady


def test_launches_and_agreements_of_a_steady_step(monkeypatch):
    """The short version of `benchmarks/host_calls.py`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    compare, engines = importlib.import_module("host_calls").compare, ["isoshard, exact"]
    with torch.device("cpu"):
        tables = [compare("llama-8b", blocks=blocks, engines=engines) for blocks in (2, 3)]
    for blocks, table in zip((2, 3), tables, strict=True):
        calls, _, launches, agreements = table[engines[0]]
        # Two gathers and a reduction a block. The embedding and the head go in four pieces each.
        assert launches == 3 * blocks + 12
        assert agreements == 7
        assert not calls["saved.py: _pack"] and not calls["saved.py: _unpack"]


@pytest.mark.ranks(2)
def test_compressed_gradients_take_one_launch_a_bucket(like_nccl):
    precision = isoshard.Precision(reduce_format="fp8")
    make = lambda: nn.Sequential(*(Block(32, 128) for _ in range(3)))  # noqa: E731
    models = [sharded(make, precision=precision, transport=each) for each in ("collective", "p2p")]
    with mock.patch.object(c10d, "all_to_all", wraps=c10d.all_to_all) as launch:
        for model in models:
            model(data(torch.distributed.get_rank(), (2, 32))).sum().backward()
    assert launch.call_count == 3
    for first, second in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(first.grad.to_local(), second.grad.to_local())


@pytest.mark.ranks(2, device="cpu")
def test_large_gradients_leave_uncopied_and_are_waited_for_as_one_launch(monkeypatch):
    """As in NCCL, nothing starts until the coalescing ends, and only its work can be waited for."""
    queued, launches, start = [], [], torch.distributed.all_to_all_single

    def end(group, device):
        launches.append([source.data_ptr() for _, source in queued])
        works = [start(*queued.pop(0), group=group, async_op=True) for _ in launches[-1]]
        return mock.Mock(wait=lambda: [work.wait() for work in works])

    monkeypatch.setattr(cuts, "ALONE_BYTES", 128)
    make, addresses = lambda: nn.Sequential(Block(32, 128)), []
    model, plain = sharded(make, exact=True, transport="collective"), build(make)
    model[0].up.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    coalescing = {
        "_get_backend": lambda *_: mock.Mock(supports_coalescing=True),
        "_start_coalescing": lambda *_: queued.clear(),
        "_end_coalescing": end,
    }
    with (
        mock.patch.multiple(torch.distributed.ProcessGroup, **coalescing),
        mock.patch.object(torch.distributed, "all_to_all_single", lambda *x, **_: queued.append(x)),
    ):
        for each in model, plain:
            isoshard.forward_backward(each, range(2), lambda m, i: m(data(i, (2, 32))).sum())
    assert_same_gradients(model, plain, exact=True)
    assert list(map(len, launches)) == [3] and addresses[0] in launches[0]


def agreements_in(call):
    spy = mock.patch.object(Group, "start_maximum", autospec=True, side_effect=Group.start_maximum)
    with spy as agree:
        call()
    return agree.call_count


@pytest.mark.ranks(3)
@pytest.mark.parametrize("items", [3, 4])
def test_ranks_that_differ_in_the_same_way_are_steady(items, like_nccl):
    """One skips a block, and with four items two have nothing to do in the second round."""

    def step(model):
        def loss(model, item):
            return model(data(item), [0, 2] if item == 1 else [0, 1, 2])

        return lambda: isoshard.forward_backward(model, range(items), loss)

    steps = [step(sharded(Routed, exact=exact, transport="collective")) for exact in (True, False)]
    for each in steps * STEADY:
        each()
    exact, inexact = map(agreements_in, steps)
    assert exact == inexact


@pytest.mark.ranks(2)
def test_a_head_in_a_pass_of_its_own_is_steady_too():
    """As with a fused loss: the model's output does not lead to the weights that it saves."""

    def loss(model, item):
        taken = []
        with model.head.register_forward_pre_hook(lambda _, x: taken.append(*x) or x[0].detach()):
            model(data(item))
        return model.head(taken[0]).sum()

    def step(model):
        return lambda: isoshard.forward_backward(model, range(2), loss)

    models = [sharded(Stack, exact=exact, transport="collective") for exact in (True, False)]
    plain = build(Stack)
    for model in [*models, plain] * STEADY:
        step(model)()
    with mock.patch.object(saved, "_unpack", wraps=saved._unpack) as unpack:
        exact, inexact = (agreements_in(step(model)) for model in models)
    step(plain)()
    assert_same_gradients(models[0], plain, exact=True)
    assert exact == inexact
    assert unpack.call_count == 2 * 2  # the inputs of the stem and the head, and none of a block's


DEPARTURES = {
    "reversed": lambda model, x: model(x, [2, 1, 0]),
    "skipped": lambda model, x: model(x, [0, 2]),
    "repeated": lambda model, x: model(x, [0, 1, 2, 0]),
    "two passes": lambda model, x: model(x, [0, 1, 2]) + model(x.flip(0), [0, 1, 2]),
    "a part first": lambda model, x: model(model.blocks[2](x), [0, 1, 2]),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("departure", DEPARTURES)
def test_one_rank_departs_from_steady_steps_with_the_same_bits(departure, like_nccl):
    def work(model, item):
        step, rank = divmod(item, 3)
        departs = step >= STEADY and rank == step % 2
        loss = DEPARTURES[departure](model, data(item)) if departs else model(data(item), [0, 1, 2])
        loss.backward()

    train = {"steps": STEADY + 2, "items": 3}
    assert_trains_alike(Routed, work, transport="collective", train=train)


class Twice(Stack):
    """It runs its last block before the others too, and only the loss may use that."""

    def forward(self, x):
        return self.blocks[2](x).sum(), super().forward(x)


@pytest.mark.ranks(3)
def test_a_loss_may_start_to_use_another_call_of_a_unit(like_nccl):
    def work(model, item):
        early, loss = model(data(item))
        (loss + early if item == 3 * STEADY else loss).backward()

    train = {"steps": STEADY + 1, "items": 3}
    assert_trains_alike(Twice, work, transport="collective", train=train)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, is_open):
        ctx.is_open = is_open
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.is_open else None, None


class Gated(Block):
    """Its graph, as far as it can be seen, doesn't show whether its bias gets a gradient."""

    is_open, reentrant = True, False

    def forward(self, x):
        if self.reentrant:
            return checkpoint(self.hidden, x, use_reentrant=True)
        return self.up(self.norm(x)) @ self.down.weight.T + Gate.apply(self.down.bias, self.is_open)

    def hidden(self, x):
        return self.up(self.norm(x)) @ self.down.weight.T + (self.down.bias if self.is_open else 0)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_gradient_may_stay_away_without_notice(reentrant, like_nccl, monkeypatch):
    def work(model, item):
        model.blocks[1].is_open = item != 3 * STEADY
        backward(model, item)

    monkeypatch.setattr(Gated, "reentrant", reentrant)
    train = {"steps": STEADY + 1, "items": 3}
    assert_trains_alike(partial(Stack, block=Gated), work, transport="collective", train=train)


@pytest.mark.ranks(2)
def test_compiled_blocks_are_steady_without_compiling_again():
    torch.compiler.reset()
    model, plain = sharded(Stack, transport="p2p"), build(Stack)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    for _ in range(STEADY):
        backward(model, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        with mock.patch.object(saved, "_unpack", wraps=saved._unpack) as unpack:
            alive, loss = whole_weights_alive(model, lambda: model(data(0)))
            loss.backward()
    for _ in range(STEADY + 1):
        backward(plain, 0)
    assert_same_gradients(model, plain)
    assert not unpack.called and not alive


class Penalised(Block):
    """Once told to, it leaves a loss in an attribute, which its output does not lead to."""

    penalty = None

    def forward(self, x):
        if self.penalty is not None:
            self.penalty = (x @ self.up.weight.T).square().mean()
        return super().forward(x)


def whole_weights_alive(model, loss):
    """How many blocks' whole weights have memory after the forward pass, and the loss."""
    storages, set_values = [], ParamState.set_values

    def note(state, whole):
        if state.name.endswith("up.weight"):
            storages.append(weakref.ref(whole.untyped_storage()))
        set_values(state, whole)

    with mock.patch.object(ParamState, "set_values", note):
        result = loss()
    assert len(storages) == len(model.blocks)
    return sum(each() is not None and each().nbytes() > 0 for each in storages), result


@pytest.mark.ranks(2)
@pytest.mark.parametrize("alone", [8, 1 << 19])
def test_weights_are_freed_without_hooks_and_one_unit_keeps_them_at_most(alone, monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", alone)
    make = partial(Stack, 4, Penalised)
    model, plain = sharded(make, transport="p2p"), build(make)
    packs, alive = [], []

    def loss(model):
        return model(data(0)) + sum(block.penalty or 0 for block in model.blocks)

    for step in range(STEADY + 3):
        for block in itertools.chain(model.blocks, plain.blocks):
            block.penalty = None if step < STEADY else 0
        with mock.patch.object(saved, "_unpack", wraps=saved._unpack) as unpack:
            count, result = whole_weights_alive(model, partial(loss, model))
            result.backward()
        loss(plain).backward()
        packs.append(unpack.called), alive.append(count)
        assert_same_gradients(model, plain)
    assert packs == [True, True, False, False, True, True, True]
    assert alive == [0, 0, 0, 0, 1, 0, 0]


@pytest.mark.ranks(2)
def test_a_steady_pass_still_refuses_what_has_been_modified():
    model = sharded(Stack, transport="collective")
    for _ in range(STEADY):
        backward(model, 0)
    loss = model(data(0))
    with torch.no_grad():
        model.blocks[1].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    model.zero_grad()
    loss = model(x := data(0))
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_a_users_hooks_see_a_steady_pass_and_none_of_its_weights():
    model, plain, seen = sharded(Stack, transport="collective"), build(Stack), []
    for step in range(STEADY + 1):
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t)
        if step == STEADY:
            with hooks:
                backward(model, 0)
        else:
            backward(model, 0)
        backward(plain, 0)
    assert_same_gradients(model, plain)
    assert seen and not any(isinstance(each._base, nn.Parameter) for each in seen)
