"""`tensor_parallel` gives the one-process loss and gradients."""

import copy
import gc
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import models
from support.models import build, data
from support.parallel import (
    PLAN,
    VOCABULARY,
    FusedAttention,
    Transformer,
    assert_alike,
    assert_close,
    assert_gradients,
    assert_weights,
    backward,
    everyone,
    loss,
    tokens,
    twins,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.parallel import collectives
from isoshard.runtime import marks

either_way = pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
PAIR = {"up": "colwise", "down": "rowwise"}


def converted(make=Transformer, plan=PLAN, sequence=False):
    model, plain = twins(make)
    return isoshard.tensor_parallel(model, plan=plan, sequence_parallel=sequence), plain


def vector_loss(model, item, length):
    return model(data(item, (length, 7)).double()).square().sum()


@pytest.mark.ranks(1, 2, 3, 4)
@either_way
def test_a_transformer_of_awkward_sizes(sequence, world_size):
    model, plain = converted(sequence=sequence)
    weight = model.blocks[0].attention.q.weight
    assert (weight.shape, marks.local(weight).shape) == ((48, 10), (48 // world_size, 10))
    assert model.head.weight is model.embed.weight
    assert_weights(model, plain)
    assert_alike(model, plain)
    with torch.inference_mode():
        assert_close(model(tokens(0)), plain(tokens(0)))


@pytest.mark.ranks(3)
def test_every_transport(transport):
    assert_alike(*converted(sequence=True))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("style", ["packed_colwise", (48, 24, 24)], ids=["inferred", "given"])
@pytest.mark.usefixtures("like_nccl")
def test_a_fused_projection_with_unequal_sections(style):
    plan = {"qkv": style, "out": "rowwise"}
    model, plain = converted(partial(Transformer, attention=FusedAttention), plan)
    assert_weights(model, plain)
    assert_alike(model, plain)


@pytest.mark.ranks(3)
@either_way
def test_layers_without_a_partner_take_and_give_whole_tensors(sequence):
    plan = {"q": "colwise", "down": "rowwise_split_input", "blocks.1.mlp.gate_up": "colwise"}
    assert_alike(*converted(plan=plan | {"head": "colwise"}, sequence=sequence))

    def untied():
        model = Transformer()
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return model

    plan = {"embed": "embedding_colwise", "head": "rowwise", "out": "rowwise"}
    assert_alike(*converted(untied, plan, sequence))


class Odd(models.Block):
    """Parameters that act on split features, on whole ones, on both, and on nothing."""

    def __init__(self):
        super().__init__()
        self.slope, self.gate, self.unused = nn.PReLU(), nn.Linear(7, 1), nn.Linear(7, 7)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        x = self.norm(x)
        hidden = self.slope(self.up(x * self.scale)) * self.scale * self.gate(x)
        output = self.down(hidden + self.slope.weight)
        output += x
        return output


@pytest.mark.ranks(2)
@either_way
@pytest.mark.parametrize("frozen", [[], ["stem", "up", "norm"]], ids=["all", "some"])
@pytest.mark.usefixtures("like_nccl")
def test_parameters_get_their_gradient_whatever_they_see(sequence, frozen):
    model, plain = converted(lambda: models.Stack(block=Odd).double(), PAIR, sequence)
    for name, param in (*model.named_parameters(), *plain.named_parameters()):
        param.requires_grad_(not set(name.split(".")) & set(frozen))
    assert_alike(model, plain, loss=vector_loss)


@pytest.mark.ranks(2)
def test_first_and_second_derivatives_with_respect_to_the_input():
    def make():
        layers = nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7), nn.Linear(7, 5), nn.PReLU()
        return nn.Sequential(*layers, nn.Linear(5, 3)).double()

    def penalty(model, item, length):
        x = data(item, (length, 7)).double().requires_grad_()
        (slope,) = torch.autograd.grad(model.forward(x).square().sum(), x, create_graph=True)
        return slope.square().sum()

    plan = {"0": "colwise", "2": "rowwise", "3": "colwise", "5": "rowwise"}
    assert_alike(*converted(make, plan), loss=penalty)


@pytest.mark.ranks(2)
@either_way
def test_a_region_costs_one_collective_of_activations_each_way(sequence, monkeypatch):
    model, _ = converted(partial(Transformer, blocks=1), PLAN | {"embed": "replicate"}, sequence)
    backward(model, 0)
    calls = []
    for name in "all_reduce", "all_gather", "reduce_scatter":
        call = getattr(collectives, name)

        def logged(tensor, *args, name=name, call=call):
            calls.extend([name] * (tensor.ndim == 3))
            return call(tensor, *args)

        monkeypatch.setattr(collectives, name, logged)
    backward(model, 0)
    expected = ["all_gather"] * 6 + ["reduce_scatter"] * 4 if sequence else ["all_reduce"] * 4
    assert sorted(calls) == expected


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, *args):
        return checkpoint(self.inner, *args, use_reentrant=self.reentrant)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.between, self.after = (nn.Dropout(0.5) for _ in range(3))
        self.up, self.down = nn.Linear(7, 64), nn.Linear(64, 7)

    def forward(self, x):
        return self.after(self.down(self.between(self.up(self.before(x)))))


class NoisyBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp, self.outside = nn.LayerNorm(7), Noisy(), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.outside(self.mlp(self.norm(x)) + 1)


@pytest.mark.ranks(2)
@either_way
def test_dropout_agrees_where_replicated_and_differs_where_split(sequence, rank):
    model, _ = converted(lambda: models.Stack(block=NoisyBlock), PAIR, sequence)
    masks = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout):
            seen = masks.setdefault(name.split(".")[-1], [])
            module.register_forward_hook(lambda m, x, y, s=seen: s.append(str((y == 0).tolist())))
    torch.manual_seed(rank)
    for _ in range(2):
        model(data(0, (16, 7)))
    first, second = everyone().gather(masks)
    for name in masks:
        split = name == "between" or (name == "outside" and sequence)
        assert len({*first[name], *second[name]}) == (12 if split else 6), name


@pytest.mark.ranks(2)
@either_way
def test_a_model_without_dropout_leaves_the_generator_alone(sequence):
    model, _ = converted(sequence=sequence)
    torch.manual_seed(0)
    expected = torch.rand(4), torch.rand(4, device="cpu")
    torch.manual_seed(0)
    backward(model, 0)
    assert all(map(torch.equal, (torch.rand(4), torch.rand(4, device="cpu")), expected))


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("in_use", [False, True])
def test_an_accelerators_generator_is_forked_only_if_it_is_in_use(in_use, rank, monkeypatch):
    model, _ = converted()
    generator = torch.Generator().manual_seed(rank)
    accelerator = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: in_use,
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
        manual_seed=generator.manual_seed,
    )
    seeds = []
    model.blocks[0].mlp.down.register_forward_pre_hook(
        lambda *_: seeds.append(generator.initial_seed())
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: accelerator)
    model(tokens(0))
    assert (seeds != [rank], generator.initial_seed()) == ((True, 0) if in_use else (False, rank))
    assert len(set(everyone().gather(seeds[0]))) == 2


@pytest.mark.ranks(2)
@either_way
@pytest.mark.parametrize("reentrant", [False, True], ids=["saved", "reentrant"])
@pytest.mark.usefixtures("like_nccl")
def test_checkpoints_anywhere_change_no_gradient(sequence, reentrant):
    def gradients(*paths):
        model = build(lambda: models.Stack(block=NoisyBlock).double())
        for path in paths:
            for index in range(3):
                name = f"blocks.{index}{path}"
                model.set_submodule(name, Checkpointed(model.get_submodule(name), reentrant))
        plan = {"up": "colwise", "down": "rowwise"}
        isoshard.tensor_parallel(model, plan=plan, sequence_parallel=sequence)
        for length in 7, 1, 8:
            vector_loss(model, length, length).backward()
        return [param.grad for param in model.parameters()]

    expected = gradients()
    for paths in [""], [".mlp"], [".norm", ".mlp.between"], [".mlp", ""]:
        torch.testing.assert_close(gradients(*paths), expected)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("like_nccl")
def test_logits_can_stay_split_for_the_loss():
    model, plain = converted(plan=PLAN | {"head": "colwise_split_output"})
    logits, target = model(tokens(0)), tokens(1)
    assert logits.shape[-1] <= 8
    isoshard.nn.cross_entropy(logits, target).backward()
    F.cross_entropy(plain(tokens(0)).flatten(0, 1), target.flatten()).backward()
    assert_gradients(model, plain)


@pytest.mark.ranks(2, device="cpu")  # on an accelerator it is a device assertion, as in torch
def test_tokens_outside_the_vocabulary_fail_on_every_rank():
    model, _ = converted()
    for token in -1, VOCABULARY:
        with pytest.raises(IndexError):
            model(torch.tensor([[0, token]]))


@pytest.mark.ranks(2)
def test_it_starts_from_the_first_ranks_weights(rank):
    model = isoshard.tensor_parallel(build(Transformer, seed=rank), plan=PLAN)
    assert_weights(model, build(Transformer))


@pytest.mark.ranks(2)
def test_a_copy_is_a_model_of_its_own_and_deleting_one_frees_it():
    model, plain = converted(sequence=True)
    twin, weight = copy.deepcopy(model), weakref.ref(model.blocks[0].mlp.down.weight)
    gc.collect()  # Only the cycles of a pass are under test, and not those of setting up.
    gc.disable()
    try:
        backward(model, 0)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert_alike(twin, plain)


@pytest.mark.ranks(2)
def test_a_model_on_meta_gets_the_values_of_one_process():
    with torch.device("meta"):
        model, plain = (models.Stack().double() for _ in range(2))
    isoshard.tensor_parallel(model, plan=PAIR)
    isoshard.materialize(model)
    isoshard.materialize(plain)
    assert_weights(model, plain)
    assert_alike(model, plain, loss=vector_loss)


@pytest.mark.ranks(2, fresh=True)
def test_compiled():
    model, plain = converted(partial(Transformer, blocks=1), sequence=True)
    loss(torch.compile(model, backend="aot_eager"), 0).backward()
    backward(plain, 0)
    assert_gradients(model, plain)
