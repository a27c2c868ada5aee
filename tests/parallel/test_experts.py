"""Tokens go to their experts, and every parameter gets the gradient of one process."""

import copy
import gc
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support import parallel
from support.models import build, data
from support.parity import (
    ADAMW,
    assert_same_gradients,
    assert_same_weights,
    both_transports,
    train_both,
)
from support.traffic import count, turns
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.sharding.core.bucket import Bucket
from isoshard.sharding.core.executor import Executor
from isoshard.sharding.core.expert_graph import ExpertGraph
from isoshard.sharding.core.experts import Dispatcher
from isoshard.sharding.core.ownership import Delivery, Ownership

WIDTH = 16


class Fused(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.num_experts = experts
        self.up = nn.Parameter(torch.randn(experts, WIDTH, 32) / 4)
        self.down = nn.Parameter(torch.randn(experts, 32, WIDTH) / 4)

    def forward(self, hidden, index, weights):
        total = torch.zeros_like(hidden)
        for expert in range(self.num_experts):
            tokens, slots = torch.where(expert == index)
            if len(tokens):
                output = (hidden[tokens] @ self.up[expert]).relu() @ self.down[expert]
                total.index_add_(0, tokens, (output * weights[tokens, slots, None]).to(total))
        return total


class Mixture(nn.Module):
    """The last expert never gets a token."""

    def __init__(self, experts, listed):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, experts - 1), nn.Linear(WIDTH, WIDTH)
        single = lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH))  # noqa: E731
        self.experts = nn.ModuleList(single() for _ in range(experts)) if listed else Fused(experts)

    def forward(self, x):
        weights, index = self.router(x).softmax(-1).topk(2)
        if isinstance(self.experts, Fused):
            return x + self.experts(x, index, weights) + self.shared(x)
        total = x + self.shared(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(index == number)
            if len(tokens):
                total = total.index_add(0, tokens, expert(x[tokens]) * weights[tokens, slots, None])
        return total


class Net(nn.Module):
    def __init__(self, experts=5, listed=False):
        super().__init__()
        self.blocks = nn.ModuleList(Mixture(experts, listed) for _ in range(2))

    def forward(self, x, order=(0, 1), run=lambda block, x: block(x)):
        for index in order:
            x = run(self.blocks[index], x)
        return x.square().sum() / 100


def backward(model, item, **options):
    """Some items have one token, and some none."""
    model(data(item, ((9, 1, 0, 6, 12)[item % 5], WIDTH)), **options).backward()


def converted(make=Net, size=None, **options):
    model = isoshard.expert_parallel(build(make), experts="experts", size=size)
    return isoshard.shard(model, **{"bucket_bytes": 0, **options}), build(make)


@pytest.mark.ranks(1, 2, 3, 4)
@both_transports
def test_exact_with_uneven_experts_tokens_and_items(transport, monkeypatch):
    """Five experts on four ranks leave one rank none, and five items leave ranks idle."""
    if transport == "collective":  # backward takes two experts at a time
        monkeypatch.setattr("isoshard.sharding.core.experts._HOST_GRADIENT_BYTES", 8192)
    model, plain = converted(exact=True, transport=transport)
    train_both(model, plain, backward, items=5, steps=3, optimizer=ADAMW)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.usefixtures("like_nccl")
def test_sizes_replicas_stages_and_lists(exact):
    for experts, listed, size, replicate, stage in [
        (3, False, None, 1, 3),
        (3, False, 2, 1, 1),
        (5, False, None, 2, 0),
        (4, False, 1, 2, 2),
        (4, True, None, 1, 3),
        (3, True, 2, 2, 0),
    ]:
        options = {"mesh": isoshard.mesh(replicate=replicate), "stage": stage, "exact": exact}
        model, plain = converted(partial(Net, experts, listed), size, **options)
        train_both(model, plain, backward, items=6, exact=exact)


@pytest.mark.ranks(2)
def test_no_rank_gathers_the_experts_or_sends_their_gradients(monkeypatch):
    model, _ = converted(transport="p2p")
    unsharded, unshard = [], Bucket.unshard
    monkeypatch.setattr(
        Bucket, "unshard", lambda b, **k: unsharded.append(b.name) or unshard(b, **k)
    )
    backward(model, 0)
    with turns() as taken:
        backward(model, 0)
    assert set(unsharded) == {"blocks.0", "blocks.1"}
    assert (count(taken, "dispatch"), count(taken, "reduce")) == (4, 2)


@pytest.mark.ranks(3)
def test_ranks_may_checkpoint_skip_and_repeat_blocks_as_they_like():
    runs = [partial(checkpoint, use_reentrant=flag) for flag in (False, True)]

    def work(model, item):
        x = data(item, (7, WIDTH)).requires_grad_()
        order = [(0, 1), (1,), (1, 0, 1), ()][item % 4]
        model(x, order, *runs[item % 3 : item % 3 + 1]).backward()

    train_both(*converted(), work, items=7, steps=3, exact=False)


@pytest.mark.ranks(2)
def test_ordinary_idioms(rank):
    model, plain = converted()
    x = data(0, (6, WIDTH))

    def frozen(model):
        model.blocks[0].requires_grad_(False), model.blocks[1].experts.up.requires_grad_(False)
        model(x).backward()
        model.requires_grad_(True)

    def only_the_input(model):
        given = x.clone().requires_grad_()
        model.blocks[0].router.bias.grad = None
        return torch.autograd.grad(model(given), given)[0]

    def twice(model):
        loss = model(x)
        loss.backward(retain_graph=True), loss.backward()

    def gathered(model):
        with isoshard.gathered(model):
            model(x).backward()

    def autocast(model):
        with torch.autocast(x.device.type, torch.bfloat16), torch.inference_mode():
            return model(x).float().round(decimals=0)

    for idiom in frozen, only_the_input, twice, gathered, autocast:
        model.zero_grad(), plain.zero_grad()
        torch.testing.assert_close(idiom(model), idiom(plain))
        assert_same_gradients(model, plain)
    twin, reference = copy.deepcopy(model).double(), weakref.ref(model.blocks[0].experts.up)
    with turns() as taken:
        torch.testing.assert_close(twin(x.double()), plain.double()(x.double()))
    assert count(taken, "dispatch") == 2
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("listed", [False, True])
def test_hooks_run_once_and_owners_follow_later_changes(listed):
    model, plain = converted(partial(Net, listed=listed))
    for each in model, plain:
        experts = each.blocks[0].experts
        for module in experts if listed else [experts]:
            module.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 1, *inputs[1:]))
            module.register_forward_hook(lambda _, inputs, output: output * 2)
            if listed:
                module[1] = nn.Softsign()
        backward(each, 0)
    assert_same_gradients(model, plain)


@pytest.mark.ranks(2)
def test_hooks_on_parts_see_what_one_process_shows_them(rank):
    (model, plain), seen = converted(partial(Net, listed=True)), ([], [])
    for each, record in zip((model, plain), seen, strict=True):
        for expert in each.blocks[0].experts if rank else ():
            expert[1].register_forward_hook(lambda *call, to=record: to.append(call[-1]))
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            backward(each, 0)
        assert any("hooks on its parts" in str(w.message) for w in warned) == (
            each is model and rank == 1
        )
    torch.testing.assert_close(*seen)
    assert_same_gradients(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("exact", [False, True])
def test_owners_run_again_only_for_a_checkpoint(exact, monkeypatch):
    """With three items, the second rank serves the last without a call of its own."""
    model, plain = converted(exact=exact)
    calls = mock.Mock(side_effect=Dispatcher._forward)
    monkeypatch.setattr(Dispatcher, "_forward", lambda *args: calls(*args))
    runs = [partial(checkpoint, use_reentrant=flag) for flag in (False, True)]
    for times, run in [(1, lambda block, x: block(x)), (2, runs[0]), (2, runs[1])]:
        calls.reset_mock()

        def work(model, item, run=run):
            model(data(item, (7, WIDTH)).requires_grad_(), run=run).backward()

        train_both(model, plain, work, items=3, steps=1, exact=exact and run is not runs[1])
        assert calls.call_count == 2 * 2 * times  # rounds, blocks


@pytest.mark.ranks(2)
def test_owners_hold_activations_as_long_as_their_callers_and_no_weights(monkeypatch):
    model, _ = converted(precision=isoshard.Precision(compute=torch.float64))
    x, hidden, casts, relu = data(0, (9, WIDTH)).double(), [], [], Tensor.relu
    model(x)  # the probe

    def watch(tensors, tensor):
        tensors.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    fetch = Ownership.fetch_weights
    monkeypatch.setattr(Tensor, "relu", lambda tensor: watch(hidden, relu(tensor)))
    monkeypatch.setattr(Ownership, "fetch_weights", lambda o: [watch(casts, w) for w in fetch(o)])
    loss = model(x)
    assert hidden and all(each() is not None for each in hidden)
    assert casts and all(each() is None for each in casts)
    loss.backward()
    model(x)  # dropped
    loss = model(x, run=partial(checkpoint, use_reentrant=False))
    assert all(each() is None for each in hidden)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("exact", [False, True])
def test_backward_computes_while_gradients_travel(exact, rank, monkeypatch):
    monkeypatch.setattr("isoshard.sharding.core.experts._LINK_SLOWNESS", 10**6)
    model, plain = converted(exact=exact)
    train_both(model, plain, backward, items=5, exact=exact)
    loss, events = model(data(rank, (30, WIDTH)), order=[0]), []

    def note(owner, method, event):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a: events.append(event) or original(*a))

    def exchange(*args, original=Dispatcher._scatter):
        inputs, handle = original(*args)
        note(handle, "wait", "arrived")
        return inputs, handle

    monkeypatch.setattr(Dispatcher, "_scatter", exchange)
    note(ExpertGraph, "backward", "compute"), note(Dispatcher, "_reply", "reply")
    note(Delivery, "add", "add")
    loss.backward()
    if rank < 2:  # the last has only the expert that gets no token
        assert events[:2] == ["compute", "arrived"] and "add" in events[events.index("reply") :]


class Adapted(nn.Module):
    """Parametrizes the experts for each call, as peft's `target_parameters` does."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        experts = self.base.blocks[0].experts
        parametrize.register_parametrization(experts, "down", nn.Tanh())
        try:
            return self.base(x)
        finally:
            parametrize.remove_parametrizations(experts, "down", leave_parametrized=False)


@pytest.mark.ranks(2)
def test_a_parametrization_that_lasts_one_call():
    model, plain = (build(lambda: Adapted(Net())) for _ in range(2))
    isoshard.shard(model, units=[], transport="p2p")
    train_both(model, plain, backward, exact=False)


class Dropping(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5, self.training)


@pytest.mark.ranks(2)
def test_experts_that_draw_random_numbers_are_refused_until_eval():
    def make():
        net = Net(listed=True)
        net.blocks[0].experts = nn.ModuleList(Dropping(WIDTH, WIDTH) for _ in range(5))
        return net

    model, plain = converted(make)
    x = data(0, (9, WIDTH))
    with pytest.raises(RuntimeError, match=r"`blocks.0.experts.\d`.* random numbers"):
        model(x)
    model.zero_grad()
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))


@pytest.mark.ranks(2)
def test_an_owners_error_reaches_the_sources_and_training_goes_on(rank, monkeypatch):
    model, plain = converted()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        if rank == 1:
            patch.setattr(
                torch.Tensor, "relu", mock.Mock(side_effect=RuntimeError("out of memory"))
            )
        backward(model, 0)
    model.zero_grad()
    loss = model(data(0, (6, WIDTH)))
    with torch.no_grad():
        model.blocks[1].experts.up.mul_(1)
    with pytest.raises(RuntimeError, match=r"`blocks.1.experts.up`\) has been modified"):
        loss.backward()
    model.zero_grad()
    train_both(model, plain, backward, exact=False)


@pytest.mark.ranks(4)
def test_a_checkpoint_moves_to_another_layout(tmp_path):
    model, plain = converted(exact=True)
    train_both(model, plain, backward, steps=1)
    isoshard.save(tmp_path, model)
    moved, _ = converted(size=2, mesh=isoshard.mesh(replicate=2))
    isoshard.load(tmp_path, moved)
    assert_same_weights(moved, plain, exact=True)


MODELS = {
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 5, "intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 5, "intermediate_size": 32},
    "deepseek_v3": {
        "n_routed_experts": 6,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
}


def transformer(name, **settings):
    settings |= {"num_experts_per_tok": 3, "output_router_logits": name != "deepseek_v3"}
    return parallel.hugging_face(name, **MODELS[name] | settings)


def language_loss(model, item, length=7):
    batch = parallel.tokens(item, length)
    return model(batch, labels=batch).loss


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", MODELS)
def test_transformers_models_with_their_load_balancing_loss(name):
    for implementation in "eager", "grouped_mm":
        make = transformer(name, experts_implementation=implementation)
        model = isoshard.shard(isoshard.expert_parallel(build(make)), exact=True)
        train_both(model, build(make), lambda m, item: language_loss(m, item).backward())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["tensor", "sequence", "context"])
def test_with_the_other_axes(axis):
    model, plain = parallel.twins(transformer("qwen3_moe"))
    if axis == "context":
        isoshard.context_parallel(model, mesh=isoshard.mesh(context=2))
    else:
        mesh = isoshard.mesh(tensor=2)
        isoshard.tensor_parallel(model, mesh=mesh, sequence_parallel=axis == "sequence")
    isoshard.shard(isoshard.expert_parallel(model))
    for each in model, plain:
        with isoshard.microbatches(each, range(3)) as share:
            for item in share:
                language_loss(each, item).backward()
    parallel.assert_gradients(model, plain)


class Backwards(Fused):
    def forward(self, hidden, index, weights):
        slots = zip(index.split(1, 1), weights.split(1, 1), strict=True)
        return sum(Fused.forward(self, hidden, *slot) for slot in reversed(list(slots)))


@pytest.mark.ranks(2)
def test_warnings_of_other_bits_and_of_gathered_experts():
    own = build(Net)
    own.blocks[0].experts = Backwards(5)
    narrow = transformer("gpt_oss", intermediate_size=20, experts_implementation="grouped_mm")
    batched = transformer("mixtral", experts_implementation="batched_mm")
    cases = [(own, backward, "`blocks.0.experts` rounds differently")]
    cases += [(build(batched), language_loss, "'batched_mm' rounds by its batch")]
    cases += [(build(narrow), language_loss, "by a token's place")] * own.blocks[
        0
    ].shared.bias.is_cpu
    for model, work, message in cases:
        isoshard.shard(isoshard.expert_parallel(model, experts="experts"), exact=True)
        with mock.patch.object(Executor, "warn_inexact") as warn:  # it warns once in a job
            work(model, 0)
        assert any(message in call.args[1] for call in warn.call_args_list)
    model, plain = converted()
    for each in model, plain:
        parametrize.register_parametrization(each.blocks[0].experts, "up", nn.Tanh(), unsafe=True)
    with pytest.warns(UserWarning, match="Fused has a parametrization"):
        torch.testing.assert_close(model(data(0, (6, WIDTH))), plain(data(0, (6, WIDTH))))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_lora_on_experts_keeps_them_divided(name):
    """The last round leaves two ranks with no micro-batch."""
    import peft

    def adapted():
        targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
        config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets)
        return peft.get_peft_model(transformer(name)(), config)

    model, plain = build(adapted), build(adapted)
    isoshard.parallelize(model, experts=True, transport="p2p")
    with (
        warnings.catch_warnings(),
        mock.patch.object(parametrize, "register_parametrization") as used,
    ):
        warnings.filterwarnings("error", ".*gathered whole")
        with isoshard.microbatches(model, range(4)) as share:
            for item in share:
                language_loss(model, item).backward()
    assert not used.called
    for item in range(4):
        language_loss(plain, item).backward()
    for key, param in model.named_parameters():  # peft's parametrization reorders them
        if param.requires_grad:
            torch.testing.assert_close(param.grad.full_tensor(), plain.get_parameter(key).grad)


class LikeWeight(nn.Module):
    """Reads the weight's dtype before it is gathered, as peft does for its LoRA factors."""

    def __init__(self, weight):
        super().__init__()
        self.factor = lambda: torch.eye(32, dtype=weight.dtype)

    def forward(self, weight):
        return weight @ self.factor()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*has a parametrization")
def test_experts_show_their_compute_dtype_in_a_pass():
    model, plain = converted(precision=isoshard.Precision(compute=torch.float64))
    for each in model, plain.double():
        experts = each.blocks[0].experts
        parametrize.register_parametrization(experts, "up", LikeWeight(experts.up), unsafe=True)
    x = data(0, (6, WIDTH)).double()
    torch.testing.assert_close(model(x), plain(x))
    assert all(param.dtype == torch.float32 for param in model.parameters())


@pytest.mark.ranks(2)
def test_refusals():
    def with_experts(experts):
        model = build(Net)
        model.blocks[1].experts = experts
        return model

    tied = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    tied[1].bias = tied[0].bias
    for model, options, message in [
        (build(Net), {"experts": None}, "found none of transformers' experts in this Net"),
        (build(Net), {"experts": "moe"}, "names 'moe', which is none"),
        (build(Net), {"size": 0}, "size must be a positive integer"),
        (build(Net), {"size": 3}, "must divide the number of ranks that shard, which is 2"),
        (with_experts(tied), {}, "`blocks.1.experts.1`: it shares a parameter"),
        (isoshard.shard(build(Net)), {}, "already sharded"),
    ]:
        with pytest.raises(ValueError, match=message):
            isoshard.shard(isoshard.expert_parallel(model, **{"experts": "experts", **options}))
    model, _ = converted(partial(Net, listed=True))
    with pytest.raises(ValueError, match=r"`blocks.0.experts.1` to be called with \(hidden\)"):
        model.blocks[0].experts[1](torch.ones(2, 3, WIDTH))
