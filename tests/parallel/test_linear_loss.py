"""`linear_cross_entropy` against torch's loss of the whole logits."""

import itertools
from dataclasses import replace

import pytest
import torch
from support.memory import peak_of
from support.models import build
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.cli.llama import TENSOR_PLAN, Llama
from isoshard.cli.shapes import SHAPES
from isoshard.nn import linear_cross_entropy
from isoshard.parallel import linear_loss


def plain_loss(hidden, head, target, **options):
    logits = head(hidden).flatten(0, -2)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(wide, target.flatten(), **options)
    return loss.view_as(target) if loss.ndim else loss


def targets(classes, *shape, seed=0):
    torch.manual_seed(seed)
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def results(loss_of, hidden, head, target, **options):
    loss = loss_of(hidden, head, target, **options)
    inputs = [t for t in (hidden, *head.parameters()) if t.requires_grad]
    weights = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view_as(loss)
    return loss, *(torch.autograd.grad(loss, inputs, weights, retain_graph=True) for _ in range(2))


def test_the_loss_and_gradients_are_torchs(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", 4 * 11)
    hidden = (5 * torch.randn(3, 7, 5, dtype=torch.float64)).requires_grad_()
    for reduction, smoothing, bias, trained, target in itertools.product(
        ["mean", "sum", "none"],
        [0, 0.2],
        [False, True],
        [False, True],
        [targets(11, 3, 7), torch.full((3, 7), -100)],
    ):
        head = nn.Linear(5, 11, bias, dtype=torch.float64).requires_grad_(trained)
        ours, theirs = (
            results(each, hidden, head, target, reduction=reduction, label_smoothing=smoothing)
            for each in (linear_cross_entropy, plain_loss)
        )
        torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)
        if not ours[0].isnan().any():
            torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_the_plain_loss(autocast, monkeypatch, device):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", 2 * 16)
    target, head, hidden = targets(16, 600), nn.Linear(8, 16), torch.randn(600, 8)
    exact, errors = results(plain_loss, hidden.requires_grad_(), head, target), []
    if not autocast:
        hidden, head = hidden.bfloat16(), head.bfloat16()
    for each in linear_cross_entropy, plain_loss:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss, gradients, _ = results(each, hidden, head, target)
        torch.testing.assert_close(loss, exact[0], atol=0.01, rtol=0)
        errors.append([(a - b).norm() for a, b in zip(gradients, exact[1], strict=True)])
    assert all(0 < ours < 2 * theirs for ours, theirs in zip(*errors, strict=True))


def test_memory_is_one_chunk_and_the_gradients(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", 64 * 4096)
    with torch.device("cpu"):
        hidden, head, peaks = torch.randn(512, 64, requires_grad=True), nn.Linear(64, 4096), []
        for each in linear_cross_entropy, plain_loss:
            with torch.profiler.profile(profile_memory=True) as profile:
                each(hidden, head, torch.arange(512)).backward()
            peaks.append(peak_of(profile))
    assert peaks[0] < 1.3 * (4 * 64 * 4096 + head.weight.nbytes) < peaks[1] / 5


class Model(Llama):
    def __init__(self):
        super().__init__(replace(SHAPES["small"], vocabulary=11, width=16, hidden=8, blocks=1))
        self.lm_head = nn.Linear(16, 11)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens, loss_of=None):
        hidden = self.norm(self.layers[0](self.embed_tokens(tokens)))
        return hidden if loss_of is None else loss_of(hidden)


def gradients(model, loss_of, where, **options):
    """Three micro-batches, of which one counts a single token."""
    batches = [
        targets(11, 2, 5, seed=0),
        torch.tensor([[-100, 3, -100]]),
        targets(11, 1, 9, seed=1),
    ]
    losses = []
    with isoshard.microbatches(model, batches) as share:
        for target in share:

            def loss(hidden, target=target):
                return loss_of(hidden, model.lm_head, target, **options)

            tokens = target.flip(1).abs() % 11
            if where == "inside":
                value = model(tokens, loss)
            elif where == "checkpointed":
                value = checkpoint(model, tokens, loss, use_reentrant=False)
            else:
                value = loss(model(tokens))
            value.square().sum().backward()
            losses.append(value)
    before = isoshard.full_state_dict(model)
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    model.zero_grad()
    after = isoshard.full_state_dict(model)
    return isoshard.collect(model, losses), {key: after[key] - before[key] for key in before}


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("error::isoshard.runtime.errors.ExactnessWarning")
def test_every_layout(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", 2 * 11)
    seen, run = [], linear_loss._Head.run
    monkeypatch.setattr(
        linear_loss._Head, "run", lambda h, i, *a: seen.append(len(i[0])) or run(h, i, *a)
    )
    for tensor, context, sharded in (1, 1, True), (2, 1, True), (2, 2, True), (2, 2, False):
        mesh = isoshard.mesh(tensor=tensor, context=context)
        model, plain = build(Model).double(), build(Model).double()
        isoshard.tensor_parallel(model, mesh=mesh, plan=TENSOR_PLAN | {"lm_head": "colwise"})
        isoshard.context_parallel(model, mesh=mesh)
        if sharded:
            isoshard.shard(model, exact=True, transport="p2p")
        for where, options in (
            ("inside", {}),
            ("outside", {"reduction": "sum", "label_smoothing": 0.1}),
            ("checkpointed", {"reduction": "none"}),
        ):
            seen.clear()
            ours = gradients(model, linear_cross_entropy, where, **options)
            assert max(seen, default=0) <= 10 // context
            if tensor == context == 1:
                theirs = gradients(plain, linear_cross_entropy, where, **options)
                torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_device=False)
            else:
                theirs = gradients(plain, plain_loss, where, **options)
                torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=1e-8, check_device=False)


@pytest.mark.ranks(2)
def test_a_head_of_its_own_precision_and_refusals():
    hidden, target = torch.ones(3, 4), torch.tensor([0, 1, 5])
    head = build(lambda: nn.Linear(4, 6))
    expected = plain_loss(hidden.bfloat16(), build(lambda: nn.Linear(4, 6)).bfloat16(), target)
    isoshard.shard(
        head, precision=isoshard.Precision(compute=torch.bfloat16, output=torch.bfloat16)
    )
    torch.testing.assert_close(linear_cross_entropy(hidden, head, target), expected)
    by_rows = isoshard.tensor_parallel(nn.Sequential(nn.Linear(4, 6)), plan={"0": "rowwise"})[0]
    for args, error, message in (
        ((nn.Sequential(nn.Linear(4, 6)), target), TypeError, "plain nn.Linear"),
        ((torch.distributed.fsdp.fully_shard(nn.Linear(4, 6)), target), TypeError, "DTensor"),
        ((by_rows, target), ValueError, "cut by classes"),
        ((head, target[:2]), ValueError, r"target of shape \[3\]"),
    ):
        with pytest.raises(error, match=message):
            linear_cross_entropy(hidden, *args)
    with torch.device("cpu"), pytest.raises((IndexError, RuntimeError), match="out of"):
        linear_cross_entropy(hidden.cpu(), nn.Linear(4, 5), target.cpu())
