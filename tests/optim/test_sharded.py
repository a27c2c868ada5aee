"""`ShardedOptimizer` on sharded models gives the bits of the plain optimizer in one process."""

import copy
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import parity
from support.models import Tied
from support.optimizers import (
    MATRICES,
    ODD,
    Bag,
    Lamb,
    Normalized,
    assert_same_bits,
    assert_same_state,
    backward,
    train,
)
from torch import nn, optim
from torch.distributed.tensor import DTensor

import isoshard
from isoshard import ShardedOptimizer
from isoshard.optim import kinds, owners
from isoshard.runtime.errors import MismatchError, PeerError

FUSED = [
    partial(optim.AdamW, lr=0.1, betas=(0.3, 0.9), fused=True),
    partial(optim.Adam, lr=0.1, amsgrad=True, weight_decay=0.1, maximize=True, fused=True),
    partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, fused=True),
    partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.5, fused=True),
]
ADAMW, _, FUSED_SGD, _ = FUSED


def both(kind, make=Bag, **options):
    model, plain = isoshard.shard(make(), **{"exact": True, **options}), make()
    return model, ShardedOptimizer(model.parameters(), kind), plain, kind(plain.parameters())


def check(kind, make=Bag, **options):
    model, optimizer, plain, stock = both(kind, make, **options)
    train(model, optimizer)
    train(plain, stock)
    assert_same_bits(model, plain)
    last = dist.get_world_size() - 1
    optimizer.consolidate_state_dict(to=last)
    if dist.get_rank() == last:
        assert_same_state(optimizer.state_dict(), stock.state_dict())
    return model, optimizer


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_elementwise_optimizer(dtype):
    for kind in sorted(kinds.ELEMENTWISE, key=repr):
        decay = {} if kind is optim.Rprop else {"weight_decay": 0.1}
        check(partial(kind, lr=0.05, **decay), partial(Bag, dtype=dtype))


@pytest.mark.ranks(2, 3)
def test_fused_kernels_on_odd_shapes(device):
    for kind in FUSED if device.type == "cpu" else FUSED[:3]:  # Adagrad is fused on CPU only
        # In bfloat16, torch 2.13's fused SGD leaves its momentum uninitialised on CPU.
        for dtype in (torch.float32, torch.float64 if kind is FUSED_SGD else torch.bfloat16):
            model, optimizer = check(kind, partial(Bag, dtype=dtype))
            assert all(optimizer.state[param] for param in model.parameters())  # no owners


@pytest.mark.ranks(2)
def test_fused_adam_on_aligned_shards_skips_the_wrapped_step():
    for kind in FUSED[:2]:
        model, optimizer, plain, stock = both(kind, partial(Bag, [(4, 16), (32,), (2, 16)]))
        calls = []
        optimizer.optim.register_step_pre_hook(lambda *_, calls=calls: calls.append(1))
        for step, skip in enumerate([{1}, {0, 1}, set(), {2}, set()]):
            train(model, optimizer, [step], skip=skip)
            train(plain, stock, [step], skip=skip)
        assert_same_bits(model, plain)
        assert len(calls) == 2  # those that made state


@pytest.mark.ranks(3)
def test_fused_kernels_on_every_short_length():
    check(FUSED_SGD, partial(Bag, [(length,) for length in range(1, 70)]))


@pytest.mark.ranks(2, threads=2, device="cpu")
def test_threads_divide_a_shard_elsewhere_than_the_whole():
    for kind, dtype in [(FUSED_SGD, torch.float32), (partial(optim.SGD, lr=0.1), torch.bfloat16)]:
        check(kind, partial(Bag, [(331, 257)], dtype))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [FUSED_SGD, optim.Adafactor], ids=["fused", "whole"])
@pytest.mark.parametrize("stage", [0, 3])
def test_weights_that_are_not_contiguous(kind, stage):
    def make():
        bag = Bag([(7, 9), (16, 6), (5, 3, 3, 3)])
        for weight in bag.weights[:2]:
            weight.data = weight.data.t().contiguous().t()
        bag.weights[2].data = bag.weights[2].data.to(memory_format=torch.channels_last)
        return bag

    check(kind, make, stage=stage)


@pytest.mark.ranks(2)
def test_elementwise_optimizers_see_plain_shards_and_send_nothing(monkeypatch):
    model, optimizer, _, _ = both(optim.AdamW)
    backward(model, 0)
    monkeypatch.setattr(isoshard.transport.Group, "start_maximum", None)
    optimizer.step()
    for param, given in zip(
        model.parameters(), optimizer.optim.param_groups[0]["params"], strict=True
    ):
        assert type(given) is torch.Tensor
        assert given.data_ptr() == param.to_local().data_ptr()
        assert given.grad is None  # or zero_grad would free nothing
        assert optimizer.state[param]["exp_avg"].shape == given.shape


@pytest.mark.ranks(1, 3)
def test_optimizers_that_need_whole_tensors():
    check(optim.Muon, partial(Bag, MATRICES))
    check(optim.Adafactor, partial(Bag, [shape for shape in ODD if 0 not in shape]))
    check(Lamb)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("replicate", "stage", "transport"), [(1, 0, "p2p"), (2, 3, "auto"), (2, 1, "collective")]
)
@pytest.mark.usefixtures("like_nccl")
def test_layouts(replicate, stage, transport):
    mesh = isoshard.mesh(replicate=replicate)
    for kind in (Lamb, FUSED_SGD):
        check(kind, mesh=mesh, stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [FUSED_SGD, Lamb], ids=["fused", "whole"])
@pytest.mark.usefixtures("like_nccl")
def test_offloaded_shards_are_clipped_and_stepped_on_the_host(kind):
    model, plain = isoshard.shard(Bag(), exact=True, offload=True, reduce="sum"), Bag()
    optimizer = ShardedOptimizer(model.parameters(), kind)
    host = Bag().cpu()
    stock = kind(host.parameters())
    for step in range(2):
        model(2 * step + dist.get_rank()).backward()
        plain.load_state_dict(host.state_dict())
        plain.zero_grad()
        (plain(2 * step) + plain(2 * step + 1)).backward()
        for param, twin in zip(host.parameters(), plain.parameters(), strict=True):
            param.grad = twin.grad.cpu()
        for each, stepper in (model, optimizer), (host, stock):
            isoshard.clip_grad_norm_(each.parameters(), 1.0)
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close(isoshard.full_state_dict(model), host.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("like_nccl")
def test_complex_weights_go_to_their_owners():
    class Complex(Bag):
        def forward(self, item):
            return super().forward(item).real

    check(partial(optim.SGD, lr=0.1, momentum=0.9), partial(Complex, MATRICES, torch.complex64))


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("like_nccl")
def test_a_real_model():
    for kind in (ADAMW, optim.Adafactor):

        def make(params, kind=kind):
            params = list(params)
            return (
                ShardedOptimizer(params, kind) if isinstance(params[0], DTensor) else kind(params)
            )

        parity.assert_trains_alike(Tied, train={"optimizer": make})


@pytest.mark.ranks(2)
def test_owners_are_balanced_and_hold_few_whole_tensors_at_once(monkeypatch):
    monkeypatch.setattr(owners, "ROUND_BYTES", 2 * 32 * 32 * 4)
    made, peaks = [], []

    class Watched(Lamb):
        def step(self):
            made.append(self)
            params = {p for each in made for group in each.param_groups for p in group["params"]}
            peaks.append(sum(p.untyped_storage().nbytes() >= 32 * 32 * 4 for p in params))
            super().step()

    model, optimizer = check(
        lambda p: Watched(p) if isinstance(p, list) else Lamb(p), partial(Bag, [(32, 32)] * 12)
    )
    assert max(peaks) == 2
    assert sum(param in optimizer.state for param in model.parameters()) == 6
    assert optimizer.param_groups[0]["count"] == 3


@pytest.mark.ranks(3)
def test_an_optimizer_that_couples_tensors_gets_them_all():
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="Normalized updates each tensor from"):
        _, optimizer = check(Normalized)
    assert optimizer.param_groups[0]["norm"] > 0
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.ranks(2)
def test_an_optimizer_that_cannot_be_tried_gets_all_tensors():
    class Picky(Normalized):
        def step(self):
            assert len(self.param_groups[0]["params"][0]) > 4
            super().step()

    with pytest.warns(UserWarning, match="fails on the small tensors"):
        check(Picky, partial(Bag, [(9, 5), (8, 5)]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [ADAMW, Lamb], ids=["fused", "whole"])
@pytest.mark.usefixtures("like_nccl")
def test_late_groups_schedules_and_missing_gradients(kind, monkeypatch):
    monkeypatch.setattr(owners, "ROUND_BYTES", 200)
    models = isoshard.shard(Bag(), exact=True), Bag()
    for model, make in zip(
        models, (partial(ShardedOptimizer, optimizer_class=kind), kind), strict=True
    ):
        named = list(model.named_parameters())
        optimizer = make([{"params": named[:1]}, {"params": named[1:4], "lr": 0.03}])
        train(model, optimizer, [0], skip={1})
        model.zero_grad()
        optimizer.add_param_group({"params": named[4:], "lr": 0.02})
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in (1, 2, 3):
            model.weights[0].requires_grad_(step != 2)
            train(model, optimizer, [step], skip={step + 2})
            schedule.step()
    assert_same_bits(*models)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [FUSED[3], Lamb], ids=["fused", "whole"])
def test_parameters_that_get_new_memory(kind, device):
    if kind is not Lamb:  # Adagrad, which makes its state at once, is fused on CPU only
        kind = partial(kind, fused=device.type == "cpu")
    model, plain = isoshard.shard(Bag(), exact=True), Bag().double()
    optimizer, stock = ShardedOptimizer(model.parameters(), kind), kind(plain.parameters())
    model.double()
    train(model, optimizer, [0])
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train(model, optimizer, [1])
    train(plain, stock, [0, 1])
    assert_same_bits(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("kind", [ADAMW, Lamb], ids=["fused", "whole"])
def test_the_optimizer_does_not_keep_memory_that_the_model_has_left(kind, stage):
    model, optimizer, plain, stock = both(kind, stage=stage, transport="collective")
    train(model, optimizer, [0])
    memory = [weakref.ref(param.to_local().untyped_storage()) for param in model.parameters()]
    state = {param: dict(entries) for param, entries in optimizer.state.items()}
    model.double()
    assert not any(each() is not None for each in memory)
    for param, entries in state.items():  # RL trainers offload these by hand at this point
        assert all(optimizer.state[param][key] is value for key, value in entries.items())
    model.float()
    train(model, optimizer, [1])
    train(plain, stock, [0, 1])
    assert_same_bits(model, plain)


@pytest.mark.ranks(1, 2)
def test_whole_gradients_are_aligned_as_in_one_process():
    class Aligned(Lamb):
        def step(self):
            assert all(p.grad.data_ptr() % 64 == 0 for p in self.param_groups[0]["params"])

    model = isoshard.shard(Bag(MATRICES), stage=0)
    optimizer = ShardedOptimizer(model.parameters(), Aligned)
    train(model, optimizer)
    backward(model, 0)
    for param in model.parameters():  # as if it lay in a bucket
        local = torch.zeros(param.numel() + 1)[1:].view(param.shape)
        param.grad = DTensor.from_local(local, param.device_mesh, param.placements)
    optimizer.step()


@pytest.mark.ranks(2)
def test_an_optimizer_made_on_meta():
    with torch.device("meta"):
        model = isoshard.shard(nn.Linear(5, 3, bias=False))
    optimizer = ShardedOptimizer(model.parameters(), Lamb)
    isoshard.materialize(model)
    before = parity.whole(model.weight)
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    expected = before - 0.01 * before.norm() / 15**0.5
    torch.testing.assert_close(parity.whole(model.weight), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [ADAMW, Lamb], ids=["fused", "whole"])
def test_state_dicts_load_from_one_process(kind):
    model, optimizer, plain, stock = both(kind)
    train(plain, stock, [0], skip={2})
    stock.param_groups[0]["lr"] = 0.07
    train(model, optimizer, [5])
    optimizer.load_state_dict(stock.state_dict())
    with isoshard.gathered(model, write=True), torch.no_grad():
        for mine, theirs in zip(model.weights, plain.weights, strict=True):
            mine.copy_(theirs)
    if kind is Lamb:  # torch's loader would round the master copies
        assert all(x["master"].dtype == torch.float64 for x in optimizer.state.values())
    train(model, optimizer, [1])
    train(plain, stock, [1])
    assert_same_bits(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sharded_state_dicts_pass_to_and_from_stock_optimizers(dtype):
    model, optimizer, plain, reference = both(optim.AdamW, partial(Bag, dtype=dtype))
    stock = optim.AdamW(model.parameters())
    train(model, stock, [0])
    optimizer.load_state_dict(stock.state_dict())
    train(model, optimizer, [1])
    train(plain, reference, [0, 1])
    assert_same_bits(model, plain)
    if dtype is torch.float32:
        stock.load_state_dict(optimizer.state_dict())
        train(model, stock, [2])
        train(plain, reference, [2])
        assert_same_bits(model, plain)


@pytest.mark.ranks(2)
def test_an_overflow_on_one_rank_makes_all_skip_the_step(rank, device):
    model, optimizer, plain, stock = both(ADAMW, reduce="sum")
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0)
    for overflows in (True, False):
        scaler.scale(model(rank)).backward()
        if overflows and rank == 1:
            model.weights[0].grad.to_local()[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    train(plain, stock, [0])
    assert scaler.get_scale() == 2.0
    assert_same_bits(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [optim.SGD, Lamb])
def test_gradients_kept_back_are_stepped_and_cleared(kind, rank):
    model, optimizer, plain, stock = both(kind, exact=False, reduce="sum")
    with isoshard.no_sync(model):
        model(9).backward()
    optimizer.zero_grad()
    with isoshard.no_sync(model):
        model(rank).backward()
    optimizer.step()
    train(plain, stock, [0])
    assert_same_bits(model, plain)


@pytest.mark.ranks(2)
def test_ignored_parameters_are_each_ranks_own(rank):
    model = Bag([(4,), (3,)])
    isoshard.shard(model, ignore=[model.weights[1]])
    optimizer = ShardedOptimizer(model.parameters(), optim.SGD, lr=1.0)
    model(rank).backward()
    expected = model.weights[1] - model.weights[1].grad
    optimizer.step()
    assert torch.equal(model.weights[1], expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [ADAMW, Lamb], ids=["fused", "whole"])
def test_a_step_at_the_wrong_time_raises(kind):
    model, optimizer, _, _ = both(kind)
    with isoshard.microbatches(model, range(2)) as share:
        optimizer.zero_grad()
        for item in share:
            model(item).backward()
            for call in (optimizer.step, optimizer.zero_grad):
                with pytest.raises(RuntimeError, match="microbatches"):
                    call()
    with isoshard.gathered(model), pytest.raises(RuntimeError, match="gathered"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [ADAMW, Lamb], ids=["fused", "whole"])
def test_a_graph_from_before_the_step_is_refused(kind):
    model = isoshard.shard(nn.Linear(4, 4))
    optimizer = ShardedOptimizer(model.parameters(), kind)
    x = torch.ones(4, requires_grad=True)
    model(x).sum().backward()
    optimizer.step()
    stale = model(x).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()


@pytest.mark.ranks(2)
def test_parameters_from_before_shard_are_refused():
    model = Bag()
    params = list(model.parameters())
    early = ShardedOptimizer(params, optim.SGD)
    isoshard.shard(model)
    for use in (early.step, lambda: ShardedOptimizer(params, optim.SGD)):
        with pytest.raises(RuntimeError, match="after calling shard"):
            use()


@pytest.mark.ranks(2)
def test_an_error_on_the_owner_is_raised_on_every_rank(rank):
    model = isoshard.shard(Bag([(4, 4), (4,)]))
    with pytest.raises(ValueError, match="2D"):
        ShardedOptimizer(model.parameters(), optim.Muon)

    class Fails(optim.SGD):
        def step(self):
            if any(p.ndim == 1 for p in self.param_groups[0]["params"]):
                raise ZeroDivisionError("oops")

    optimizer = ShardedOptimizer(model.parameters(), Fails)
    with pytest.raises([PeerError, ZeroDivisionError][rank], match="oops"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_ranks_in_different_calls_are_told(rank):
    model, optimizer, _, _ = both(Lamb)
    with pytest.raises(MismatchError, match=r"optimizer\.step"):
        optimizer.step() if rank else model(0)
