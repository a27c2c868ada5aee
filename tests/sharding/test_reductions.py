"""How gradients travel: narrow, in pieces, summed in one pass, and beside the compute stream."""

import contextlib
import importlib
import operator
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.models import Stack, Tied, build, data
from support.parity import all_transports, assert_same, assert_trains_alike, sharded
from support.streams import Races
from torch import nn
from torch._inductor import metrics
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.layout import cuts
from isoshard.runtime import streams
from isoshard.sharding.core import sums
from isoshard.sharding.core.scatter import Scatter
from isoshard.sharding.module.managed import managed_param
from isoshard.train.shapes import SHAPES
from isoshard.transport.collective import CollectiveTransport

pytestmark = pytest.mark.usefixtures("collectives_like_nccl")

MIXED = isoshard.Precision(compute=torch.bfloat16, reduce=torch.float32)


@contextlib.contextmanager
def sent():
    """The dtype and bytes of each tensor that reductions send."""
    found, outgoing = [], Scatter._outgoing

    def recording(*args):
        found.append(((whole := outgoing(*args)).dtype, whole.nbytes))
        return whole

    with mock.patch.object(Scatter, "_outgoing", recording):
        yield found


def in_pieces(monkeypatch):
    for name, value in {"ALONE_BYTES": 8, "HUGE_BYTES": 128, "PIECE_BYTES": 64}.items():
        monkeypatch.setattr(cuts, name, value)
    monkeypatch.setattr(cuts, "ALIGNMENT", 8)


def accumulate(model, items):
    with isoshard.microbatches(model, range(items), seed=0) as share:
        for item in share:
            model(data(item)).backward()


def assert_sums_of_bf16_gradients(model, items, exact):
    plain = build(Stack).bfloat16()
    totals = [torch.zeros(param.shape) for param in plain.parameters()]
    for item in range(items):
        gradients = torch.autograd.grad(plain(data(item).bfloat16()), list(plain.parameters()))
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
    for (name, param), total in zip(model.named_parameters(), totals, strict=True):
        assert_same(param.grad, total, name, exact)


@pytest.mark.ranks(4)
@all_transports
@pytest.mark.parametrize("pieces", [False, True])
def test_bf16_gradients_travel_as_bf16_and_add_up_in_fp32(transport, pieces, monkeypatch):
    if pieces:
        in_pieces(monkeypatch)
    monkeypatch.setattr(
        CollectiveTransport, "prefers_sums", False
    )  # ranks that share a GPU are not one host
    for exact, replicate in (True, 1), (False, 1), (True, 2), (True, 4), (False, 2):
        mesh = isoshard.mesh(replicate=replicate)
        model = sharded(Stack, precision=MIXED, exact=exact, transport=transport, mesh=mesh)
        with sent() as found:
            accumulate(model, 7)
        assert_sums_of_bf16_gradients(model, 7, exact)
        sums_cross = not exact and replicate > 1
        assert {dtype for dtype, _ in found} == {torch.bfloat16, *[torch.float32] * sums_cross}
        assert not pieces or max(nbytes for _, nbytes in found) <= cuts.HUGE_BYTES


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("exact", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_between_hosts_the_backend_adds_unless_the_order_matters(exact, dtype, monkeypatch):
    in_pieces(monkeypatch)
    monkeypatch.setattr(isoshard.transport.Group.of(range(3)), "on_one_host", False)
    model = sharded(Stack, precision=MIXED, exact=exact, transport="collective")
    with sent() as found:
        accumulate(model, 6)
    assert_sums_of_bf16_gradients(model, 6, exact)
    assert {each for each, _ in found} == {dtype}


class Repeated(nn.Module):
    """`inner` gets a gradient for each value, before its bucket is complete."""

    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Linear(1, 2), nn.Linear(1, 2, bias=False)

    def forward(self, values):
        zero = 0 * self.first(torch.ones(1, dtype=torch.bfloat16))[:1]
        return sum(checkpoint(self.inner, zero + v, use_reentrant=True).sum() for v in values)


@pytest.mark.ranks(2)
@all_transports
def test_a_sum_that_one_rank_has_is_not_rounded_to_bf16(transport, rank):
    model = isoshard.shard(Repeated(), precision=MIXED, reduce="sum", transport=transport)
    for twice in None, 0, 1, None:
        model([256.0, 1.0] if rank == twice else [2.0]).backward()
        total = 4.0 if twice is None else 259.0  # in bf16, 256 + 1 is 256
        assert model.inner.weight.grad.full_tensor().tolist() == [[total]] * 2
        model.zero_grad()


@pytest.mark.ranks(3)
@all_transports
@pytest.mark.parametrize("exact", [False, True])
def test_pieces_give_the_one_process_result(transport, exact, monkeypatch):
    in_pieces(monkeypatch)
    for stage in 0, 3:
        assert_trains_alike(Tied, stage=stage, bits=exact, transport=transport, train={"items": 5})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("exact", "packed"), [(False, False), (True, True)])
def test_no_pieces_where_they_would_save_no_memory(exact, packed, monkeypatch):
    in_pieces(monkeypatch)
    monkeypatch.setattr(cuts, "ALONE_BYTES", 1 << 20 if packed else 8)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(2)))
    isoshard.shard(model, transport="collective", exact=exact)
    with sent() as found:
        model(torch.ones(16)).sum().backward()
    assert [nbytes for _, nbytes in found] == ([2048] if packed else [1024, 1024])


class Untied(Tied):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(7, 11, bias=False)


@pytest.mark.ranks(2)
def test_a_huge_head_is_reduced_at_once_and_a_huge_embedding_is_not_kept(monkeypatch, like_nccl):
    monkeypatch.setattr(cuts, "HUGE_BYTES", 300)
    model, _ = assert_trains_alike(Untied, transport="collective")
    embed, head = (managed_param(each.weight).bucket for each in (model.embed, model.head))
    seen = []

    def look(*_):
        seen.append((embed.state.name, head.state.name, head.gradients.is_open))

    model.embed.register_forward_hook(lambda _, x, y: y.register_hook(look) and None)
    loss = model(data(0))
    look(), loss.backward()
    assert seen == [("SHARDED", "UNSHARDED", False), ("SHARDED", "SHARDED", True)]


def test_a_step_asks_less_of_the_device_than_fsdp2s(monkeypatch):
    """The short version of benchmarks/device_model.py."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    compare = importlib.import_module("device_model").compare
    shape = replace(SHAPES["llama-8b"], blocks=1)
    with torch.device("cpu"):  # its fake ranks are on the CPU
        few, many = (compare(shape, ranks, 64) for ranks in (4, 8))
    assert many["default"] == pytest.approx(many["exact"], rel=1e-3)
    assert few["exact"][1] >= many["exact"][1]  # kernels don't grow with the ranks
    peak, _, moved, sent = map(operator.truediv, many["exact"], many["FSDP2"])
    assert peak < 0.95 and moved < 0.5 and sent < 0.76


def test_the_fused_sum_is_one_kernel_with_the_bits_of_a_loop(monkeypatch):
    monkeypatch.setattr(sums, "FUSED_ROWS", 16)
    rows = data(0, (32, 1003)).mul(9).exp().bfloat16()
    fused, looped = torch.empty(1003), torch.empty(1003)
    metrics.reset()
    with torch.compiler.config.patch(force_disable_caches=True), warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile failed")
        sums.add_fused(fused, rows, 0.25, True)
    sums.add_each(looped, rows, 0.25, True)
    assert torch.equal(fused, looped)
    assert metrics.generated_kernel_count == 2  # onto a blank total, and onto the sum so far


def races_in_a_step(**options):
    with Races().installed() as races:
        model = sharded(Stack, transport="collective", **options)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with races:
            for _ in range(2):
                accumulate(model, 7)
                optimizer.step()
                optimizer.zero_grad()
    return races


@pytest.mark.ranks(4, device="cpu")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(("stage", "replicate"), [(3, 1), (3, 2), (0, 1)])
def test_side_streams_wait_wherever_they_must(stage, replicate, exact, monkeypatch):
    in_pieces(monkeypatch)
    mesh = isoshard.mesh(replicate=replicate)
    for precision in MIXED, isoshard.Precision():
        races = races_in_a_step(stage=stage, mesh=mesh, exact=exact, precision=precision)
        assert not races.found
        owner_adds = exact or (stage == 3 and precision is MIXED)
        assert ("add_rows_.default" in races.on_side) == owner_adds


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("missing", ["join", "fork", "keeping"])
def test_the_pretend_streams_notice_a_missing_wait(missing, monkeypatch):
    class Deaf(streams.Side):
        def __init__(self, device):
            super().__init__(device)
            if missing == "fork":
                self._stream.wait_stream = lambda _: None
            elif missing == "join":
                self.join = lambda: None
            else:
                self.is_separate = False

    monkeypatch.setattr(streams, "Side", Deaf)
    assert races_in_a_step(precision=isoshard.Precision() if missing == "keeping" else MIXED).found
