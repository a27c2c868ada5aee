"""`linear_cross_entropy` against torch's loss of the whole logits."""

import copy
import functools
import itertools
import math
import warnings
from dataclasses import replace

import pytest
import torch
from support.memory import peak_of
from support.models import build
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.nn import linear_cross_entropy, token_log_probs
from isoshard.parallel import linear_loss, logits
from isoshard.runtime import internals
from isoshard.train.llama import TENSOR_PLAN, Llama
from isoshard.train.shapes import SHAPES

CAPPED = {"logit_scale": 0.7, "softcap": 3.0}


def chunks_of(tokens, monkeypatch, *, classes, itemsize):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", tokens * classes)
    monkeypatch.setattr(linear_loss, "CHUNK_BYTES", tokens * itemsize)


def as_on_an_accelerator(monkeypatch, *, compiled):
    """Tokens are masked and padded, and with `compiled` the kernels go through inductor."""
    monkeypatch.setattr(logits, "on_host", lambda tensor: False)
    if not compiled:
        for module, name in KERNELS:
            monkeypatch.setattr(module, name, getattr(module, name).__wrapped__)


KERNELS = (logits, "summarize"), (logits, "differentiate"), (linear_loss, "_scale_and_cast")


def plain_loss(hidden, head, target, logit_scale=1, softcap=None, **options):
    products = head(hidden).flatten(0, -2)
    wide = products.to(torch.promote_types(products.dtype, torch.float32)) * logit_scale
    if softcap is not None:
        wide = softcap * torch.tanh(wide / softcap)
    loss = F.cross_entropy(wide, target.flatten(), **options)
    return loss.view_as(target) if loss.ndim else loss


def log_probs(hidden, head, target, **options):
    return torch.stack(token_log_probs(hidden, head, target, entropy=True, **options), -1)


def plain_log_probs(hidden, head, target, temperature=1, logit_scale=1, softcap=None):
    wide = head(hidden).to(torch.promote_types(hidden.dtype, torch.float32)) * logit_scale
    if softcap is not None:
        wide = softcap * torch.tanh(wide / softcap)
    policy = torch.distributions.Categorical(logits=wide / temperature)
    both = torch.stack([policy.log_prob(target.clamp_min(0)), policy.entropy()], -1)
    return both.where(target.unsqueeze(-1) != -100, 0)


def targets(classes, *shape, seed=0):
    torch.manual_seed(seed)
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.3, -100)


def results(loss_of, hidden, head, target, **options):
    loss = loss_of(hidden, head, target, **options)
    inputs = [t for t in (hidden, *head.parameters()) if t.requires_grad]
    weights = torch.linspace(0.5, 2, loss.numel(), dtype=loss.dtype).view_as(loss)
    return loss, *(torch.autograd.grad(loss, inputs, weights, retain_graph=True) for _ in range(2))


@pytest.mark.parametrize("padded", [False, True])
def test_the_loss_and_gradients_are_torchs(padded, monkeypatch):
    chunks_of(4, monkeypatch, classes=11, itemsize=8)
    monkeypatch.setattr(logits, "_HOST_TILE", 3 * 11)
    if padded:
        as_on_an_accelerator(monkeypatch, compiled=False)
    hidden = (5 * torch.randn(3, 7, 5, dtype=torch.float64)).requires_grad_()
    for reduction, options, (bias, trained), target in itertools.product(
        ["mean", "sum", "none"],
        [{}, {"label_smoothing": 0.2, **CAPPED}, {"logit_scale": 4}, {"softcap": 2}],
        [(False, True), (True, True), (True, False)],
        [targets(11, 3, 7), torch.full((3, 7), -100)],
    ):
        head = nn.Linear(5, 11, bias, dtype=torch.float64).requires_grad_(trained)
        ours, theirs = (
            results(each, hidden, head, target, reduction=reduction, **options)
            for each in (linear_cross_entropy, plain_loss)
        )
        torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)
        torch.testing.assert_close(ours[1:], theirs[1:])


@pytest.mark.parametrize("padded", [False, True])
def test_log_probs_and_entropies_are_torchs(padded, monkeypatch):
    chunks_of(4, monkeypatch, classes=11, itemsize=8)
    if padded:
        as_on_an_accelerator(monkeypatch, compiled=False)
    hidden = (5 * torch.randn(3, 7, 5, dtype=torch.float64)).requires_grad_()
    head = nn.Linear(5, 11, dtype=torch.float64)
    for options, target in itertools.product(
        [{}, {"temperature": 0.6}, {"temperature": 1.5, **CAPPED}],
        [targets(11, 3, 7), torch.full((3, 7), -100)],
    ):
        arguments = hidden, head, target
        theirs = results(plain_log_probs, *arguments, **options)
        torch.testing.assert_close(results(log_probs, *arguments, **options), theirs)
        torch.testing.assert_close(token_log_probs(*arguments, **options), theirs[0][..., 0])
    with pytest.raises(ValueError, match="temperature must be positive"):
        token_log_probs(*arguments, temperature=0)


def test_compiled_entropies(monkeypatch):
    chunks_of(8, monkeypatch, classes=37, itemsize=4)
    as_on_an_accelerator(monkeypatch, compiled=True)
    arguments = torch.randn(19, 16, requires_grad=True), nn.Linear(16, 37), targets(37, 19)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch.compile failed")
        ours = results(log_probs, *arguments, temperature=0.7)
    torch.testing.assert_close(ours, results(plain_log_probs, *arguments, temperature=0.7))


@pytest.mark.parametrize("padded", [False, True])
def test_ignored_tokens_and_masked_classes_add_nothing(padded, monkeypatch):
    if padded:
        as_on_an_accelerator(monkeypatch, compiled=False)
    hidden, head, target = torch.randn(4, 5), nn.Linear(5, 7), torch.tensor([0, 3, 2, 3])
    head.bias.data[4:] = -math.inf
    theirs = results(plain_loss, hidden.requires_grad_(), head, target, ignore_index=3)
    hidden.data[target == 3] = math.nan
    for place in target, target.cpu():
        ours = results(linear_cross_entropy, hidden, head, place, ignore_index=3)
        torch.testing.assert_close(ours, theirs)


def test_compiled_kernels_serve_every_length_and_value(monkeypatch):
    chunks_of(8, monkeypatch, classes=37, itemsize=2)
    as_on_an_accelerator(monkeypatch, compiled=True)
    head, stance = nn.Linear(16, 37, dtype=torch.bfloat16), "default"
    for tokens, cap, reduction in (19, 3.0, "mean"), (3, 5.0, "sum"), (40, 2.0, "none"):
        hidden = torch.randn(tokens, 16, dtype=torch.bfloat16, requires_grad=True)
        options = {"label_smoothing": 1 / tokens, "logit_scale": cap / 4, "softcap": cap}
        arguments = hidden, head, targets(37, tokens)
        with warnings.catch_warnings(), torch.compiler.set_stance(stance):
            warnings.filterwarnings("error", "torch.compile failed")
            ours = results(linear_cross_entropy, *arguments, reduction=reduction, **options)
        theirs = results(plain_loss, *arguments, reduction=reduction, **options)
        torch.testing.assert_close(ours[0], theirs[0])
        for mine, expected in zip(ours[1] + ours[2], theirs[1] + theirs[2], strict=True):
            assert (mine - expected).norm() < 0.01 * expected.norm()
        stance = "fail_on_recompile"


def test_without_a_compiler_it_runs_eagerly_and_says_why(monkeypatch):
    def broken(*args):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: broken)
    as_on_an_accelerator(monkeypatch, compiled=False)
    for name in "summarize", "differentiate":
        monkeypatch.setattr(logits, name, logits._by_rows(getattr(logits, name)))
    arguments = torch.randn(9, 5, requires_grad=True), nn.Linear(5, 11), targets(11, 9)
    with pytest.warns(UserWarning, match="slower: no compiler"):
        ours = results(linear_cross_entropy, *arguments)
    torch.testing.assert_close(ours, results(plain_loss, *arguments))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_an_accelerator_is_never_waited_for(reduction, monkeypatch):
    """Fake tensors raise when a value is read, or a shape depends on one."""
    as_on_an_accelerator(monkeypatch, compiled=True)
    with FakeTensorMode():
        head = nn.Linear(2048, 20000, dtype=torch.bfloat16)
        hidden = torch.empty(5000, 2048, dtype=torch.bfloat16, requires_grad=True)
        target = torch.zeros(5000, dtype=torch.int64)
        options = {"reduction": reduction, "label_smoothing": 0.1, **CAPPED}
        _, gradients, _ = results(linear_cross_entropy, hidden, head, target, **options)
    assert [each.shape for each in gradients] == [(5000, 2048), (20000, 2048), (20000,)]


class WideProducts(internals.DispatchMode):
    """Stands in for `addmm(out_dtype=)`, which only accelerators have."""

    def __init__(self):
        super().__init__()
        self.betas = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.addmm.dtype_out:
            return op(*args, **kwargs or {})
        total, left, right, dtype = args
        self.betas.append(kwargs.get("beta", 1))
        return torch.addmm(total, left.to(dtype), right.to(dtype), **kwargs)


def test_the_products_add_up_the_weights_gradient_themselves(monkeypatch):
    chunks_of(4, monkeypatch, classes=11, itemsize=2)
    as_on_an_accelerator(monkeypatch, compiled=False)
    probe = functools.cache(linear_loss._widens_products.__wrapped__)
    monkeypatch.setattr(linear_loss, "_widens_products", probe)
    head, target = nn.Linear(5, 11, dtype=torch.bfloat16), targets(11, 10)
    hidden = torch.randn(10, 5, dtype=torch.bfloat16)
    with WideProducts() as mode:
        loss = linear_cross_entropy(hidden, head, target)
    assert mode.betas == [1, 0, 1, 1]  # the probe, and three chunks
    (ours,) = torch.autograd.grad(loss, head.weight)
    (theirs,) = torch.autograd.grad(plain_loss(hidden, head, target), head.weight)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_the_plain_loss(autocast, monkeypatch, device):
    chunks_of(2, monkeypatch, classes=16, itemsize=2)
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
    monkeypatch.setattr(logits, "_HOST_TILE", 4 * 4096)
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
    chunks_of(2, monkeypatch, classes=11, itemsize=8)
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
            isoshard.shard(model, exact=tensor == 1, transport="p2p")
        for where, options in (
            ("inside", {}),
            ("outside", {"reduction": "sum", "label_smoothing": 0.1, **CAPPED}),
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
        ours = gradients(model, log_probs, "outside", temperature=0.7)
        theirs = gradients(plain, plain_log_probs, "outside", temperature=0.7)
        torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=1e-8, check_device=False)


@pytest.mark.ranks(4)
def test_padded_chunks_with_cut_classes_and_tokens(monkeypatch):
    chunks_of(2, monkeypatch, classes=11, itemsize=8)
    as_on_an_accelerator(monkeypatch, compiled=False)
    mesh = isoshard.mesh(tensor=2, context=2)
    model, plain = build(Model).double(), build(Model).double()
    isoshard.tensor_parallel(model, mesh=mesh, plan=TENSOR_PLAN | {"lm_head": "colwise"})
    isoshard.context_parallel(model, mesh=mesh)
    for options in CAPPED, {"reduction": "none", "label_smoothing": 0.1}:
        ours = gradients(model, linear_cross_entropy, "outside", **options)
        theirs = gradients(plain, plain_loss, "outside", **options)
        torch.testing.assert_close(ours, theirs, atol=1e-12, rtol=1e-8, check_device=False)


@pytest.mark.ranks(2)
def test_a_rank_whose_classes_are_all_masked():
    model = build(lambda: nn.Sequential(nn.Linear(4, 6)))
    model[0].bias.data[3:] = -math.inf
    hidden, target = torch.ones(3, 4, requires_grad=True), torch.tensor([0, 1, 2])
    plain = copy.deepcopy(model[0]).requires_grad_(False)
    isoshard.tensor_parallel(model, plan={"0": "colwise"}).requires_grad_(False)
    unmasked = nn.Linear(4, 3).requires_grad_(False)
    unmasked.load_state_dict({key: value[:3] for key, value in plain.state_dict().items()})
    for ours, theirs in (linear_cross_entropy, plain_loss), (log_probs, plain_log_probs):
        expected = results(theirs, hidden, unmasked, target)
        torch.testing.assert_close(results(ours, hidden, model[0], target), expected)
        torch.testing.assert_close(results(ours, hidden, plain, target), expected)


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
    for name, value in ("softcap", 0), ("logit_scale", math.nan):
        with pytest.raises(ValueError, match=f"{name} must be positive"):
            linear_cross_entropy(hidden, head, target, **{name: value})
    with torch.device("cpu"), pytest.raises((IndexError, RuntimeError), match="out of"):
        linear_cross_entropy(hidden.cpu(), nn.Linear(4, 5), target.cpu())
