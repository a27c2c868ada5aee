"""Experts that owners can't compute as one process does are refused, and the others are not."""

import pytest
import torch
from support.miniatures import miniature
from support.models import build, data
from support.parity import assert_same_gradients
from torch import nn

import isoshard

WIDTH, COUNT = 8, 6
LOSSES, SCHEDULE = [], {"started": False}


class Experts(nn.Module):
    def __init__(self, trait):
        super().__init__()
        self.w = nn.Parameter(torch.randn(COUNT, WIDTH, WIDTH) / 2)
        self.trait, self.step, self.penalty, self.stats, self.scale = trait, 0, 0.0, {}, 1.0
        self.register_buffer("seen", torch.zeros(()))
        self.bound = self.product

    def product(self, rows, expert):
        return rows @ self.w[expert]

    def forward(self, hidden, index, weights, *, gain=1):
        total, trait = 0, self.trait
        limits = {"capacity": 8, "large capacity": 100, "factor": 2 * index.numel() // len(self.w)}
        if trait == "flat":
            self.w.view(-1)
        for expert in range(len(self.w)):
            tokens, slots = (each[: limits.get(trait)] for each in torch.where(index == expert))
            y = (self.bound if trait == "bound" else self.product)(hidden[tokens], expert)
            y = self.change(y.tanh() * self.scale, expert)
            routing = weights[tokens, slots, None] ** (2 if trait == "squared" else 1)
            inside = {"bf16 inside": torch.bfloat16, "fp16 inside": torch.float16}.get(trait)
            y = y.to(inside) * routing.to(inside) if inside else y * routing
            zeros = hidden.new_zeros(len(hidden), y.shape[1])
            total = total + zeros.index_add(0, tokens, y.to(hidden.dtype))
        if trait == "identity":
            total = total + hidden * (weights * (index == len(self.w))).sum(1, keepdim=True)
        if trait == "clipped gradient" and total.requires_grad:
            total.register_hook(lambda gradient: gradient.clamp(-100, 100))
        if bound := {"clamped sum": 10, "loosely clamped sum": 65000}.get(trait):
            total = total.clamp(-bound, bound)
        return total * gain

    def change(self, y, expert):
        match self.trait:
            case "constant":
                return y * (1.01 if expert == COUNT - 1 else 1)
            case "schedule" if SCHEDULE["started"]:
                return y * expert
            case "centred":
                return y - y.mean(0)
            case "scaled gradient":
                return y.detach() + (y - y.detach()) * (expert + 1)
            case "mode" if self.training:
                return y * 2
            case "clamped outputs":
                return y.clamp(-0.5, 0.5)
            case "narrow":
                return y[:, :3]
            case "attribute":
                self.penalty = self.penalty + y.square().sum()
            case "warm-up" if self.step > 1:
                self.penalty = y.square().sum()
            case "statistics":
                self.stats[expert] = len(y)
            case "buffer":
                self.seen += len(y)
            case "global":
                LOSSES.append(y.sum())
        return y


class Mixture(nn.Module):
    def __init__(self, trait):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, COUNT), Experts(trait)

    def forward(self, x):
        weights, index = self.router(x).softmax(-1).topk(2)
        LOSSES.clear()
        return self.experts(x, index, weights).square().sum() + self.experts.penalty + sum(LOSSES)


class Net(nn.Module):
    """Its layers have one class, and only the second has the trait."""

    def __init__(self, trait):
        super().__init__()
        self.layers = nn.ModuleList([Mixture(None), Mixture(trait)])

    def forward(self, x):
        return sum(layer(x) for layer in self.layers) / 100


def both(trait, **options):
    make = lambda: Net(trait)  # noqa: E731
    return isoshard.parallelize(build(make), experts=Experts, **options), build(make)


def step(model, tokens=5):
    model(data(0, (tokens, WIDTH))).backward()


def refused(why):
    return pytest.raises(RuntimeError, match=f"can't divide `layers.1.experts`: .*{why}")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_refusals_come_by_name_on_a_batch_that_shows_nothing(dtype, rank):
    for trait, why in [
        ("capacity", "depends on the other tokens"),
        ("factor", "depends on the other tokens"),
        ("centred", "depends on the other tokens"),
        ("constant", "is not the sum"),
        ("squared", "is not the sum"),
        ("scaled gradient", "is not the sum"),
        ("clamped sum", "is not the sum.*large"),
        ("loosely clamped sum", "is not the sum.*large"),
        ("clipped gradient", "is not the sum.*large"),
        ("attribute", "writes to `penalty`"),
        ("statistics", "writes to `stats`"),
        ("buffer", "writes to `_buffers`"),
    ]:
        model, _ = both(trait, precision=isoshard.Precision(compute=dtype), exact=bool(dtype))
        with refused(why):
            step(model, tokens=rank)
        assert not model.layers[1].experts.stats and not model.layers[1].experts.seen
        model.zero_grad()


@pytest.mark.ranks(2)
def test_what_shows_later_is_refused_before_it_changes_a_gradient(rank):
    model, plain = both("large capacity")
    step(model), step(plain)
    assert_same_gradients(model, plain)
    with refused("depends on the other tokens"):
        step(model, tokens=400 * rank)
    model.zero_grad()

    model, plain = both("warm-up")
    for number in range(2):
        for each in model, plain:
            each.layers[1].experts.step, each.layers[1].experts.scale = number, 2.0 + number
            step(each)
    assert_same_gradients(model, plain)
    for name, value, why in [
        ("scale", torch.tensor(1.0 + rank), "differ between ranks"),
        ("trait", "constant", "is not the sum"),
        ("trait", "warm-up", "writes to `penalty`"),
    ]:
        vars(model.layers[1].experts).update({"step": 2 * (name == "trait"), name: value})
        with refused(why):
            step(model)
        model.zero_grad()

    model, _ = both("global")
    with refused("a loss uses a tensor that it computes and does not return"):
        step(model)
    model.zero_grad()


@pytest.mark.ranks(2)
def test_neither_a_slot_with_no_expert_nor_a_keyword_is_lost():
    x, index = data(0, (2, WIDTH)), torch.tensor([[0, COUNT], [5, 1]])
    inputs = x, index.to(x.device), x[:, :2]
    model, plain = both("identity")
    torch.testing.assert_close(model.layers[0].experts(*inputs), plain.layers[0].experts(*inputs))
    with pytest.raises(ValueError, match=r"top_k_weights\) alone"):
        model.layers[0].experts(*inputs, gain=2)
    step(model)
    with refused("is not the sum"):
        model.layers[1].experts(*inputs)
    model.zero_grad()


@pytest.mark.ranks(2)
def test_a_change_outside_the_module_is_found_by_the_next_probe(monkeypatch):
    monkeypatch.setattr("isoshard.parallel.expert._CHECKS_BETWEEN_PROBES", 2)
    model, _ = both("schedule")
    step(model)
    monkeypatch.setitem(SCHEDULE, "started", True)
    with refused("is not the sum"):
        step(model)
    model.zero_grad()


@pytest.mark.ranks(2)
def test_steady_steps_run_no_probe_and_owners_take_the_callers_mode(rank, monkeypatch):
    model, plain = both("mode")
    step(model)
    with monkeypatch.context() as patch:
        patch.setattr("isoshard.parallel.expert.probe", None)
        step(model, tokens=9)
    x = data(0, (9, WIDTH))
    with isoshard.uneven(model), torch.no_grad():
        if rank == 0:
            torch.testing.assert_close(model.eval()(x), plain.eval()(x))


@pytest.mark.ranks(2)
def test_a_capacity_that_only_the_whole_sequence_reaches():
    """Both experts get all 256 tokens, of which an owner sees at most half at a time."""
    model = build(lambda: miniature("qwen3_moe", num_experts=2, experts_implementation="eager"))
    experts = model.model.layers[0].mlp.experts
    del experts.act_fn
    experts.act_fn = lambda x: x * (torch.arange(len(x), device=x.device) < 200)[:, None]
    isoshard.context_parallel(model, mesh=isoshard.mesh(context=2), slices=4)
    isoshard.shard(isoshard.expert_parallel(model))
    with pytest.raises(RuntimeError, match=r"layers\.0\.mlp\.experts`: a token's result depends"):
        model(torch.arange(256, device=model.device)[None], use_cache=False)
    model.zero_grad()


@pytest.mark.ranks(3)
def test_plain_sums_pass(rank):
    """The first batch leaves an owner with no rows."""
    for trait in None, "flat", "narrow", "bound", "clamped outputs", "bf16 inside", "fp16 inside":
        model, plain = both(trait)
        for tokens in 1, 40:
            step(model, tokens), step(plain, tokens)
        tolerance = {"rtol": 0.05, "atol": 0.01} if "inside" in str(trait) else {}
        for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(got.grad.full_tensor(), expected.grad, **tolerance)
    with torch.device("meta"):
        model = Net("flat")
    isoshard.parallelize(
        model, experts=Experts, precision=isoshard.Precision(compute=torch.bfloat16)
    )
    model.to_empty(device=plain.layers[0].router.bias.device).load_state_dict(plain.state_dict())
    x = data(0, (40, WIDTH))
    torch.testing.assert_close(model(x).float(), plain(x), rtol=0.05, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 2}),
        ("qwen2_moe", {}),
    ],
)
def test_transformers_experts_are_probed_too(kind, settings):
    model, plain = (build(lambda: miniature(kind, **settings)) for _ in range(2))
    isoshard.parallelize(model, experts=True)
    batch = torch.arange(1, 10, device=plain.device)[None]
    losses = [each(batch, labels=batch, use_cache=False).loss for each in (model, plain)]
    torch.testing.assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(model, plain)
    name, experts = next((n, m) for n, m in model.named_modules() if n.endswith(".experts"))
    del experts.act_fn
    experts.act_fn = lambda x: x - x.mean(0)
    with pytest.raises(RuntimeError, match=f"`{name}`: a token's result depends on the other"):
        model(batch, use_cache=False)
    model.zero_grad()
