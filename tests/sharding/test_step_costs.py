"""What a step of several micro-batches costs: casts, passes over gradients and pinned memory."""

import ctypes
import importlib
import mmap
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.models import build, data
from support.parity import whole
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isoshard
from isoshard import Precision
from isoshard.layout import cuts
from isoshard.quant import wire
from isoshard.sharding.core import pinned, sums
from isoshard.sharding.core.settings import Config
from isoshard.sharding.module.managed import state_of

BF16 = Precision(compute=torch.bfloat16)
WIDTH = 64


@pytest.fixture(autouse=True)
def matrices_travel_alone(monkeypatch):
    monkeypatch.setattr(cuts, "ALONE_BYTES", 1024)


def layers():
    return build(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))))


def loss(model, item):
    return model(data(item, (2, WIDTH))).float().square().mean()


class Kernels(TorchDispatchMode):
    """For each storage, the names of the operators that have read or written it."""

    def __init__(self):
        super().__init__()
        self._uses = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented
        if not (func.is_view or "empty" in func.__name__ or "compatible" in func.__name__):
            tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            self._uses += [(func.overloadpacket.__name__, t.untyped_storage()) for t in tensors]
        return func(*args, **(kwargs or {}))

    def on(self, tensor):
        storage = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
        return Counter(name for name, used in self._uses if used is storage)


def reads_of_a_shard(model, items):
    """By a cast, or by an encoder, which may not be made of torch's operators."""
    torch.optim.SGD(model.parameters()).step()
    shard, encode = model[1].weight.to_local(), mock.patch.object(wire, "encode", wraps=wire.encode)
    with Kernels() as kernels, encode as encoded:
        isoshard.forward_backward(model, range(items), loss)
    encodings = [call.args[0].data_ptr() for call in encoded.call_args_list]
    return encodings.count(shard.data_ptr()) or kernels.on(shard).total()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", [BF16, Precision(gather_format="fp8")], ids=["bf16", "fp8"])
def test_a_shard_is_cast_once_a_step(precision):
    model = isoshard.shard(layers(), precision=precision, transport="collective", bucket_bytes=0)
    ranks = torch.distributed.get_world_size()
    one_round = reads_of_a_shard(model, ranks)  # it keeps nothing, and casts again in backward
    assert one_round == 2
    assert [reads_of_a_shard(model, n * ranks) for n in (2, 4)] == [1, 1]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.weight = 2, nn.Parameter(torch.randn(2, WIDTH, WIDTH))

    def forward(self, hidden, index, weights):
        return torch.einsum("ti,tkio,tk->to", hidden, self.weight[index], weights)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Experts()

    def forward(self, x):
        return self.experts(x, torch.tensor([[0], [1]]), x[:, :1])


@pytest.mark.ranks(2)
def test_experts_are_cast_once_a_step_at_any_stage():
    model = isoshard.expert_parallel(build(Mixture), experts="experts")
    isoshard.shard(model, precision=BF16, stage=1)
    with Kernels() as kernels:
        isoshard.forward_backward(model, range(6), loss)
    assert kernels.on(model.experts.weight) == {"_to_copy": 1}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("transport", ["auto", "p2p", "collective"])
def test_every_step_uses_its_own_weights(transport, request):
    if transport == "collective" and torch.distributed.get_world_size() > 1:
        request.getfixturevalue("like_nccl")
    options = {"precision": BF16, "exact": True, "transport": transport, "bucket_bytes": 0}
    model, plain = isoshard.shard(layers(), **options), layers()
    for _ in range(3):
        isoshard.forward_backward(model, range(7), loss)
        narrow = layers()
        narrow.load_state_dict(plain.state_dict())
        narrow.bfloat16().register_forward_pre_hook(lambda _, x: x[0].bfloat16())
        totals = [torch.zeros_like(param) for param in plain.parameters()]
        for item in range(7):
            gradients = torch.autograd.grad(loss(narrow, item), list(narrow.parameters()))
            torch._foreach_add_(totals, gradients)
        for param, twin, total in zip(model.parameters(), plain.parameters(), totals, strict=True):
            assert torch.equal(whole(param.grad), total)
            state_of(param).local.data.sub_(param.grad.to_local())  # no version counter sees it
            twin.data.sub_(total)
        model.zero_grad()


@pytest.mark.ranks(1, 2)
def test_casts_last_only_while_they_are_of_use():
    def kept(model, items=4):
        with isoshard.microbatches(model, range(items)) as share:
            for item in share:
                loss(model, item)
                casts = [state_of(layer.weight).casts for layer in model]
                storages = [[weakref.ref(t) for t in (each or {}).values()] for each in casts]
                del casts
        assert not any(state_of(layer.weight).casts for layer in model)
        if torch.distributed.get_world_size() == 1:  # Gloo's thread lets go in its own time
            assert not any(reference() is not None for each in storages for reference in each)
        return list(map(bool, storages))

    model = isoshard.shard(layers(), precision=BF16, transport="collective")
    model[0].requires_grad_(False)
    assert kept(model) == [False, True, True]
    assert not any(kept(model, torch.distributed.get_world_size()))
    with torch.no_grad():
        assert not any(kept(model))
    assert not any(kept(isoshard.shard(layers(), precision=BF16, transport="collective", stage=2)))
    with pytest.raises(ZeroDivisionError):
        isoshard.forward_backward(model, range(4), lambda *call: loss(*call).item() / 0)
    assert state_of(model[1].weight).casts is None
    assert kept(model) == [False, True, True]


@pytest.mark.ranks(2, device="cpu")
def test_no_rank_keeps_a_cast_of_all_of_common_memory():
    model = isoshard.shard(layers(), precision=BF16, transport="shared")
    with isoshard.microbatches(model, range(4)) as share:
        for item in share:
            loss(model, item).backward()
            assert not state_of(model[1].weight).casts


@pytest.mark.ranks(1)
def test_an_edit_inside_the_block_leaves_no_stale_cast():
    def edit(module, _):
        module.weight.data.zero_()

    model = isoshard.shard(layers(), precision=BF16)
    with isoshard.microbatches(model, range(2)), torch.no_grad():
        before = loss(model, 0)
        with model[1].register_forward_pre_hook(edit), pytest.raises(RuntimeError, match="written"):
            loss(model, 0)
        assert loss(model, 0) == before
    with isoshard.microbatches(model, range(2)), torch.no_grad():
        loss(model, 0)
        state_of(model[1].weight).plain.zero_()
        edited = loss(model, 0)
    assert edited == loss(model, 0) != before


@pytest.mark.ranks(1)
@pytest.mark.parametrize("huge", [False, True])
def test_on_one_rank_a_gradient_goes_into_its_total_in_one_pass(huge, monkeypatch):
    if huge:
        monkeypatch.setattr(cuts, "HUGE_BYTES", 2 * WIDTH * WIDTH - 1)
    model, gradients = isoshard.shard(layers(), precision=BF16, exact=True), []
    model[1].weight.register_hook(lambda each: gradients.append(each.untyped_storage()))
    with Kernels() as kernels:
        isoshard.forward_backward(model, range(4), loss)
    assert kernels.on(model[1].weight.grad) == {"copy_": 1, "add_": 3}
    uses = [kernels.on(torch.empty(0).set_(each)) for each in gradients]
    assert uses == [{"copy_": 1}, {"add_": 1}, {"add_": 1}, {"add_": 1}]


def test_the_host_widens_a_large_gradient_in_pieces(monkeypatch):
    monkeypatch.setattr(sums, "HOST_PIECE", 128)
    total, term = torch.randn(1003, device="cpu"), torch.randn(1003, device="cpu").bfloat16()
    expected = total + term / 4
    with Kernels() as kernels:
        sums.add_each(total, [term], 0.25, False)
    assert torch.equal(total, expected) and kernels.on(total) == {"add_": 8}


def test_the_bytes_that_a_step_moves(monkeypatch):
    """The short version of `benchmarks/device_model.py --items 4`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setattr(cuts, "ALONE_BYTES", 1 << 19)
    benchmark = importlib.import_module("device_model")
    shape = replace(benchmark.MODELS["llama-1b"], blocks=1)
    with benchmark.one_rank_of(1, tiny=False) as mesh:
        elements = sum(param.numel() for param in benchmark.Llama(shape).parameters())
        plain, ours = (benchmark.measure(each, shape, mesh, 1, 4) for each in ("plain", "exact"))
    # One cast, one copy into the total, and three additions.
    assert (ours.moved - plain.moved) / elements == pytest.approx(6 + 6 + 3 * 10, rel=1e-3)
    assert ours.kernels - plain.kernels <= 75
    # Clipping reads the gradients for their norm, and then reads and writes them.
    kernels, trips = benchmark.clipping(shape, 1)
    assert kernels < 300 and trips < 3.3


@pytest.mark.ranks(3)
@pytest.mark.parametrize("items", [0, 2, 4])
def test_results_go_from_device_to_device(items, like_nccl, device, monkeypatch):
    def results(item):
        tensors = [torch.arange(item) > 0, torch.full((2, 3), item + 1j).t().conj()]
        return torch.tensor(item, dtype=torch.float16), {"item": item, "tensors": tensors}

    model = isoshard.shard(layers(), transport="collective")
    with torch.no_grad(), mock.patch.object(torch.Tensor, "__reduce_ex__", None):
        found = isoshard.forward_backward(model, range(items), lambda _, item: results(item))
    torch.testing.assert_close(found, list(map(results, range(items))), rtol=0, atol=0)


class Driver:
    """Stands for an accelerator's runtime, which pins whole pages."""

    def __init__(self, monkeypatch):
        self.ranges, self.calls, self.error = {}, 0, 0
        module = SimpleNamespace(cudart=lambda: self, synchronize=lambda _: None)
        stand_in = SimpleNamespace(**vars(torch) | {"get_device_module": lambda _: module})
        monkeypatch.setattr(pinned, "torch", stand_in)

    def cudaHostRegister(self, address, nbytes, flags):
        assert address % mmap.PAGESIZE == 0
        self.calls += 1
        self.ranges[address] = cuts.round_up(nbytes, mmap.PAGESIZE)
        return self.error

    def cudaHostUnregister(self, address):
        ctypes.string_at(address, 1)  # it must still be mapped
        del self.ranges[address]


@pytest.mark.ranks(2, device="cpu")
def test_offload_pins_only_its_own_bytes(monkeypatch):
    def make():
        return build(lambda: nn.Sequential(*(nn.Linear(260, 260, bias=False) for _ in range(3))))

    driver, plain = Driver(monkeypatch), make()
    monkeypatch.setattr(Config, "offloads", True)
    model = isoshard.shard(make(), offload=True, exact=True, transport="p2p")
    for each in model, plain:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            isoshard.forward_backward(
                each, range(4), lambda m, i: m(data(i, (260,))).square().sum()
            )
            optimizer.step()
    torch.testing.assert_close(isoshard.full_state_dict(model), plain.state_dict(), rtol=0, atol=0)
    sizes = {
        t.to_local().data_ptr(): t.to_local().nbytes
        for p in model.parameters()
        for t in (p, p.grad)
    }
    assert sizes.keys() == driver.ranges.keys()
    assert sum(driver.ranges.values()) < 1.05 * sum(sizes.values())
    assert driver.calls == len(sizes)  # steps after the first pin nothing
    del model
    assert not driver.ranges


def test_memory_that_cannot_be_pinned_is_refused(monkeypatch):
    Driver(monkeypatch).error = 2
    with pytest.raises(RuntimeError, match="could not pin 4,000,000 more bytes"):
        pinned.pinned_zeros(10**6, torch.float32, torch.device("cpu"))
