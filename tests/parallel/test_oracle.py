"""A converted model is checked against the unconverted one, and the check leaves no trace."""

import dataclasses
from functools import partial

import pytest
import torch
from support import models
from support.models import data
from support.parallel import Attention, assert_alike, assert_gradients, twins
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.parallel import isolation, oracle
from isoshard.runtime.errors import ConversionError

pytestmark = [pytest.mark.ranks(2), pytest.mark.filterwarnings("error:.*could not be checked")]
PAIR = {"up": "colwise", "down": "rowwise"}
HEADS = dict.fromkeys("qkv", "colwise") | {"out": "rowwise"}
either_way = pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])


class Between(nn.Module):
    def __init__(self, code, hidden=8):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(7, hidden), nn.Linear(hidden, 7), code
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.down(self.code(self, self.up(x)))


class Around(nn.Module):
    def __init__(self, code, inner=lambda _, x: x.tanh()):
        super().__init__()
        self.mlp, self.code = Between(inner), code

    def forward(self, x):
        return x + self.mlp(self.code(x))


def converted(block, **options):
    model, plain = twins(lambda: nn.Sequential(nn.Linear(7, 7), block(), block()).double())
    return isoshard.tensor_parallel(model, plan=PAIR, **options), plain


def loss(model, item, length):
    return model(data(item, (2, length, 7)).double()).square().mean()


@pytest.mark.parametrize("options", [{}, {"slices": 2}, {"sequence_parallel": True}], ids=str)
def test_code_that_mixes_split_features_is_refused(options):
    for code in [
        lambda _, x: x.softmax(-1),
        lambda _, x: F.layer_norm(x, x.shape[-1:]),
        lambda _, x: F.dropout(x, 0.5, _.training).cumsum(-1),
        lambda _, x: x / x.shape[-1],
        lambda _, x: F.dropout(x, 0.5, _.training).flip(-1) if _.training else x,
        lambda _, x: (x + torch.randn_like(x)).softmax(-1),
        lambda _, x: x + _.gate * x.softmax(-1),
    ]:
        model, _ = converted(partial(Around, torch.tanh, code), **options)
        for param in model[1].parameters():  # so that no value shows anything
            nn.init.zeros_(param)
        for _ in range(2):
            with pytest.raises(ConversionError, match=r"first in the input of `1\.mlp\.down`"):
                loss(model, 0, 5)


def test_a_wide_norm_in_bf16_is_refused_though_it_is_nearly_right():
    model = Between(lambda _, x: F.rms_norm(x, x.shape[-1:]), hidden=8192).bfloat16()
    with pytest.raises(ConversionError, match="the input of `down`"):
        isoshard.tensor_parallel(model, plan=PAIR)(data(0, (3, 7)).bfloat16())


def test_mixing_that_only_gradients_or_buffers_show_is_refused():
    def straight_through(module, x):
        return x.sign() + (soft := x.softmax(-1)) - soft.detach()

    def track(module, x):
        module.largest = x.detach().amax()
        return x

    for code, where in (straight_through, "output's gradient of `1.up`"), (track, "attributes"):
        with pytest.raises(ConversionError, match=where):
            loss(converted(partial(Between, code))[0], 0, 5)


def test_a_shape_error_names_its_module():
    model, _ = converted(partial(Around, torch.tanh, lambda _, x: x.view(2, 5, 8)))
    with pytest.raises(ConversionError, match=r"`1\.mlp` runs in one process, but not once"):
        loss(model, 0, 5)
    with pytest.raises(RuntimeError, match=r"^shape .* is invalid"):  # as it is in one process
        loss(model, 0, 4)


def test_a_block_that_mixes_split_tokens_is_refused():
    for code in [
        lambda x: F.pad(x, (0, 0, 1, -1)),  # only one token is beside the cut
        lambda x: x + torch.arange(x.shape[1], device=x.device)[:, None] / 10,
        lambda x: x - x.mean(1, keepdim=True),
    ]:
        model, _ = converted(partial(Around, code), sequence_parallel=True)
        with pytest.raises(ConversionError, match=r"the input of `1\.mlp`, inside `1`"):
            loss(model, 0, 300)


def test_a_change_after_the_first_call_is_found(monkeypatch):
    monkeypatch.setattr(oracle, "INTERVAL", 2)
    model, _ = converted(partial(Between, lambda _, x: x))
    loss(model, 0, 5)
    model[2].code = lambda _, x: x.softmax(-1)
    with pytest.raises(ConversionError, match=r"`2\.down`"):
        for item in range(3):
            loss(model, item, 5)


@either_way
def test_a_new_branch_is_found_in_the_next_call(sequence):
    model, _ = converted(partial(Around, torch.tanh), sequence_parallel=sequence)
    for item in range(4):
        loss(model, item, 5)
    model[2].mlp.code = lambda _, x: x.tanh().softmax(-1)
    loss(model, 0, 5)
    with pytest.raises(ConversionError, match=r"`2\.mlp\.down`"):
        loss(model, 0, 5)


@dataclasses.dataclass(slots=True)
class Schedule:
    steps: int = 0

    def __call__(self):
        self.steps += 1
        return self.steps


class Stateful(Between):
    def __init__(self):
        super().__init__(None)
        self.calls, self.seen, self.norm = 0, [], nn.BatchNorm1d(2)
        self.held, self.frozen = [{"a": Schedule()}], nn.Parameter(torch.zeros(()), False)
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        shift = torch.rand((), generator=self.noise, device="cpu").item()
        shift += self.held[0]["a"]() + self.frozen.data.add_(1).item()
        return self.down(self.up(self.norm(x.transpose(0, 1)).transpose(0, 1) + shift))


@either_way
def test_the_check_leaves_no_trace(sequence):
    def block():
        return nn.Sequential(Stateful())

    (model, plain), hooked = converted(block, sequence_parallel=sequence), []
    model[1][0].down.register_forward_hook(lambda *_: hooked.append(0))
    state = torch.get_rng_state()
    assert_alike(model, plain, lengths=(5, 6), loss=loss)
    assert (model[1][0].calls, model[1][0].seen, len(hooked)) == (2, [1, 2], 2)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert torch.equal(torch.get_rng_state(), state)


class Accumulating(Between):
    def __init__(self):
        super().__init__(lambda _, x: x.tanh())
        self.register_buffer("total", torch.zeros(9))
        self.plain = torch.zeros(9)

    def forward(self, x, cache):
        for state in self.total, self.plain, cache.states[0][1:]:
            state.add_(1)
        return super().forward(x)


class States:
    def __init__(self):
        self.states = [torch.zeros(9), torch.zeros(9)]


def test_the_check_leaves_no_trace_in_large_buffers_and_caches(monkeypatch):
    monkeypatch.setattr(isolation, "_LARGEST", 8)
    model, cache = isoshard.tensor_parallel(Accumulating(), plan=PAIR), States()
    model(data(0), cache)
    sums = [each.sum().item() for each in (model.total, model.plain, *cache.states)]
    assert sums == [9, 9, 8, 0]


@dataclasses.dataclass
class Notes:
    rate: torch.Tensor
    values: torch.Tensor = None


class Sharing(Attention):
    """Later layers mix in the first one's values."""

    def forward(self, x, shared):
        q, k, v = (t.unflatten(-1, (-1, 2)).transpose(1, 2) for t in self.project(x))
        if isinstance(shared, Notes):
            shared.values = first = v if shared.values is None else shared.values
            q = q * shared.rate
        elif isinstance(shared, dict):
            first = shared.setdefault("values", v)
            q = q * shared["rate"]
        else:
            first = v if shared is None else shared
        mixed = F.scaled_dot_product_attention(q, k, v + first, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2)), first


class SharingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Sharing(7, 2, 2)

    def forward(self, x, shared):
        y, first = self.attention(x, shared)
        return x + y, first


class SharingNet(nn.Module):
    def __init__(self, carrier):
        super().__init__()
        self.blocks, self.carrier = nn.ModuleList(SharingBlock() for _ in range(3)), carrier
        self.rate = nn.Parameter(torch.tensor(0.7))
        self.double()

    def forward(self, x):
        shared = self.carrier and self.carrier(rate=self.rate * 2)
        for block in self.blocks:
            x, first = block(x, shared)
            shared = shared if self.carrier else first
        return x


@either_way
@pytest.mark.parametrize("carrier", [dict, Notes, None], ids=["dict", "dataclass", "returned"])
def test_values_that_attentions_share(carrier, sequence):
    model, plain = twins(partial(SharingNet, carrier))
    isoshard.tensor_parallel(model, plan=HEADS, sequence_parallel=sequence)
    assert_alike(model, plain, loss=loss)


def test_code_outside_that_reads_a_split_result_is_refused():
    class Reading(SharingBlock):
        def forward(self, x, shared):
            y, first = self.attention(x, None)
            return x + y * first.detach().mean(1).sum(-1, keepdim=True), None

    model = SharingNet(None)
    model.blocks[0] = Reading().double()
    with pytest.raises(ConversionError, match=r"the input of `blocks\.1\.attention\.q`"):
        loss(isoshard.tensor_parallel(model, plan=HEADS), 0, 5)


@either_way
def test_a_loss_that_starts_after_a_warm_up_is_refused_in_that_step(sequence):
    def keep(module, x):
        module.penalty = x.square().mean()
        return x

    model, plain = converted(partial(Around, torch.tanh, keep), sequence_parallel=sequence)
    for item in range(3):
        for each in model, plain:
            (loss(each, item, 5) + 0.0).backward()
            (slope,) = torch.autograd.grad(loss(each, item, 5), each[0].bias, create_graph=True)
            slope.square().sum().backward()
    with pytest.raises(ConversionError, match="a tensor from inside `1"):
        (loss(model, 0, 5) + model[1].mlp.penalty).backward()
    assert_gradients(model, plain)


@either_way
def test_a_tensor_that_enters_by_an_attribute_is_refused(sequence):
    model, _ = converted(
        partial(Around, torch.tanh, lambda m, x: x * m.gain[0]), sequence_parallel=sequence
    )
    gain = nn.Parameter(torch.ones(()))
    for each in gain, gain * 2:
        model[1].mlp.gain = model[2].mlp.gain = [each]
        for reentrant in None, False, True:
            x = model[0](data(0, (2, 5, 7)).double())
            y = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
            with pytest.raises(ConversionError, match="neither among its arguments nor"):
                y.sum().backward()


@either_way
def test_a_stray_parameter_in_a_checkpoint_inside_a_region_is_refused(sequence):
    gain = nn.Parameter(torch.ones(()))

    def code(_, x):
        return checkpoint(lambda x: x * gain, x, use_reentrant=True)

    model, _ = converted(partial(Around, torch.tanh, code), sequence_parallel=sequence)
    with pytest.raises(ConversionError, match="neither among its arguments nor"):
        loss(model, 0, 5).backward()


def test_a_block_that_returns_its_residual_apart():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = models.Block()

        def forward(self, x, residual):
            residual = x if residual is None else x + residual
            return self.mlp(residual), residual

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Fused() for _ in range(3))

        def forward(self, x, residual=None):
            for block in self.blocks:
                x, residual = block(x, residual)
            return x + residual

    model, plain = twins(lambda: Net().double())
    isoshard.tensor_parallel(model, plan=PAIR, sequence_parallel=True)
    assert_alike(model, plain, loss=loss)


def test_a_module_that_only_runs_converted_is_reported():
    model, _ = converted(partial(Between, lambda _, x: x.view(2, 5, 4)))
    with pytest.warns(UserWarning, match="`[12]` could not be checked"):
        loss(model, 0, 5)
