"""`tensor_parallel(slices=n)` gives the same bits on any rank count that divides n."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import parallel
from support.models import build
from support.parallel import PLAN, FusedAttention, Transformer, hugging_face, tokens, twins, whole
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.parallel import linear_loss
from isoshard.parallel.strips import Strips
from isoshard.runtime.errors import ExactnessWarning
from isoshard.transport import Group

# No strip is a whole number of vectors, and those of the MLP and the vocabulary differ in length.
SIZES = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 6, "hidden_size": 36}
SIZES |= {"intermediate_size": 90, "num_hidden_layers": 1}
SPLIT_LOGITS = {"lm_head": "colwise_split_output"}


@pytest.fixture(autouse=True)
def no_doubts():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ExactnessWarning)
        yield


def meshes():
    ranks = dist.get_world_size()
    return [isoshard.mesh(tensor=size) for size in range(1, ranks + 1) if ranks % size == 0]


def own_loss(model, item, length):
    batch = tokens(item, length)
    mask = torch.ones_like(batch)
    mask[0, 7:] = 0
    return model(batch, attention_mask=mask, labels=batch, shift_labels=tokens(9, length)).loss


def outcome(model, loss, lengths=(8, 1)):
    """Losses, norms and whole gradients: with padding, and for a single token."""
    found = {}
    for length in lengths:
        torch.manual_seed(length)
        model.zero_grad()
        found[length, "loss"] = loss(model, length, length)
        found[length, "loss"].backward()
        found[length, "norm"] = isoshard.clip_grad_norm_(model.parameters(), 1e9)
        for name, param in model.named_parameters():
            if param.requires_grad:
                found[length, name] = whole(param, param.grad).clone()
    return found


def assert_same_bits(first, *others):
    assert others
    for other in others:
        assert [key for key in first if not torch.equal(first[key], other[key])] == []


def assert_exact(plain, loss, slices=4, *, as_plain=True, **options):
    convert = partial(isoshard.tensor_parallel, slices=slices, **options)
    found = [outcome(convert(copy.deepcopy(plain), mesh=mesh), loss) for mesh in meshes()]
    assert_same_bits(*found)
    for key, expected in outcome(plain, loss).items() if as_plain else ():
        parallel.assert_close(found[0][key], expected, key)


@pytest.mark.ranks(4)
def test_llama_and_qwen3():
    biases = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    eager = {"attn_implementation": "eager", "tie_word_embeddings": True}
    for name, dtype, settings, plan in [
        ("llama", torch.float32, biases, {}),
        ("llama", torch.bfloat16, {}, SPLIT_LOGITS),
        ("qwen3", torch.float32, eager, SPLIT_LOGITS),
        ("qwen3", torch.bfloat16, {}, {}),
        ("qwen3", torch.float32, {"head_dim": 16, "intermediate_size": 34}, {}),  # whole vectors
    ]:
        plain = build(hugging_face(name, **SIZES | settings)).to(dtype)
        assert_exact(plain, own_loss, as_plain=dtype.itemsize == 4, plan=plain.tp_plan | plan)


@pytest.mark.ranks(2)
def test_lora_dropout_autocast_checkpointing_and_generation():
    import peft

    def make(rate):
        options = {"target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": rate}
        model = hugging_face("qwen3", **SIZES, attention_dropout=rate)()
        return peft.get_peft_model(model, peft.LoraConfig(r=3, **options))

    def mixed_loss(*args):
        with torch.autocast(isoshard.init().type, torch.bfloat16):
            return own_loss(*args)

    assert_exact(build(partial(make, 0.0)), own_loss)
    plain = build(partial(make, 0.3))
    assert_exact(plain, mixed_loss, as_plain=False)
    model = isoshard.tensor_parallel(copy.deepcopy(plain), slices=4)
    kept = outcome(model, own_loss)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_bits(kept, outcome(model, own_loss))

    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    alone = isoshard.tensor_parallel(copy.deepcopy(plain), mesh=meshes()[0], slices=4)
    texts = [each.eval().generate(tokens(0), **options) for each in (model, alone, plain)]
    ours, other, expected = (torch.stack(text.logits) for text in texts)
    assert torch.equal(ours, other)
    parallel.assert_close(ours, expected)


@pytest.mark.ranks(3)
def test_six_strips_of_fused_layers_and_a_smoothed_loss(transport):
    """Three ranks' runs are not subtrees of the tree over six."""
    plan = {key: style for key, style in PLAN.items() if key[-2:] not in (".q", ".k", ".v")}
    plan |= {"qkv": "packed_colwise", "head": "colwise_split_output"}
    plain = build(partial(Transformer, 12, 6, FusedAttention, blocks=1)).float()
    alone = meshes()[0].get_group("tensor")

    def loss(model, item, length):
        logits, target = model(tokens(item, length)) / 0.7, tokens(9, length)
        if model is plain:
            return F.cross_entropy(logits.flatten(0, 1), target.flatten(), label_smoothing=0.1)
        group = alone if logits.shape[-1] == parallel.VOCABULARY else None
        return isoshard.nn.cross_entropy(logits, target, group, label_smoothing=0.1)

    assert_exact(plain, loss, 6, plan=plan)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_a_mixture_and_moving_between_layouts(dtype, tmp_path):
    sizes = SIZES | {"hidden_size": 24, "output_router_logits": True}
    sizes |= {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    make = hugging_face("qwen3_moe", **sizes, attention_dropout=0.1, dtype=dtype)
    one, two, four = meshes()

    def start(mesh, seed=0, sharded=True):
        model = build(make, seed=seed)
        isoshard.tensor_parallel(model, mesh=mesh, plan=model.tp_plan | SPLIT_LOGITS, slices=4)
        if sharded:
            isoshard.shard(isoshard.expert_parallel(model), exact=True)
        if sharded and dtype is torch.bfloat16:
            return model, isoshard.ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(model, optimizer, number):
        with isoshard.microbatches(model, range(3 * number, 3 * number + 3), seed=number) as share:
            for item in share:
                own_loss(model, item, 7).backward()
        assert isoshard.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()

    reference = start(one, sharded=False)
    for number, mesh in enumerate([two, four, one]):
        moved = start(mesh, seed=number)
        if number:
            isoshard.load(tmp_path, *moved)
        step(*moved, number)
        step(*reference, number)
        isoshard.save(tmp_path, *moved)
        assert_same_bits(*(isoshard.full_state_dict(each[0]) for each in (reference, moved)))


class Between(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(5, 24), nn.Linear(24, 5), code
        self.scale, self.mix = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(3, 3))

    def forward(self, x):
        return self.down(self.code(self, self.up(x), x))


UP_DOWN = {"up": "colwise", "down": "rowwise"}


def squares(model, item, length):
    return model(tokens(item, 5 * length).view(2, length, 5) / 20).square().mean()


def heads(hidden):
    return hidden.unflatten(-1, (-1, 3))


@pytest.mark.ranks(2)
def test_code_between_the_layers():
    def mixed(code):
        return lambda m, h, x: code(m, heads(h)).flatten(-2) * m.scale + m.mix.sum()

    for code in [
        lambda m, h: F.gelu(h, approximate="tanh") * h.sigmoid(),
        lambda m, h: h.softmax(-1) + h.logsumexp(-1).unsqueeze(-1),
        lambda m, h: F.layer_norm(h, (3,), m.mix[0], m.mix[1]) / h.norm(dim=-1, keepdim=True),
        lambda m, h: (h.transpose(1, 2) @ m.mix).permute(0, 2, 1, 3).tanh(),
        lambda m, h: h[..., None, :].expand(*h.shape[:-1], 5, 3).sin().mean(-2),
    ]:
        assert_exact(build(partial(Between, mixed(code))), squares, plan=UP_DOWN)


@pytest.mark.ranks(2)
def test_optimizers_are_exact_or_warn(device):
    def trained(mesh, dtype, make):
        model = build(partial(Between, lambda module, hidden, x: hidden.tanh())).to(dtype)
        isoshard.tensor_parallel(model, mesh=mesh, plan=UP_DOWN, slices=2)
        optimizer = make([model.up.weight, model.down.weight])
        for step in range(6):
            model(tokens(step, 5).to(dtype) / 20).square().sum().backward()
            optimizer.step()
        return isoshard.full_state_dict(model)

    for dtype, kind, options in [
        (torch.bfloat16, torch.optim.AdamW, {}),
        (torch.float32, torch.optim.AdamW, {"fused": True}),
        (torch.float32, torch.optim.Muon, {}),
    ]:
        make = partial(isoshard.ShardedOptimizer, optimizer_class=kind, lr=0.1, **options)
        assert_same_bits(*(trained(mesh, dtype, make) for mesh in meshes()))
        if kind is not torch.optim.AdamW:
            continue
        stock = partial(kind, **options)
        if device.type == "cpu":  # only its kernels round a tensor's last elements differently
            with pytest.warns(ExactnessWarning, match=r"ShardedOptimizer\(params, AdamW"):
                trained(meshes()[1], dtype, stock)
        else:
            assert_same_bits(*(trained(mesh, dtype, stock) for mesh in meshes()))


@pytest.mark.ranks(2)
def test_the_loss_that_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(linear_loss, "CHUNK_LOGITS", 5 * parallel.VOCABULARY)

    def loss(model, item, length):
        hidden, target = model["body"](tokens(item, length)), tokens(9, length)
        return isoshard.nn.linear_cross_entropy(hidden, model["head"], target, label_smoothing=0.1)

    plain = build(lambda: nn.ModuleDict({"body": nn.Embedding(23, 7), "head": nn.Linear(7, 23)}))
    for dtype in torch.float32, torch.bfloat16:
        assert_exact(plain.to(dtype), loss, as_plain=dtype.itemsize == 4, plan={"head": "colwise"})


@pytest.mark.ranks(2)
def test_strips_draw_their_own_masks():
    seen = []

    def code(module, hidden, x):
        seen.append(F.dropout(torch.ones_like(hidden), 0.5))
        return hidden * seen[-1]

    model = isoshard.tensor_parallel(Between(code), plan=UP_DOWN, slices=4)
    for _ in range(2):
        model(torch.ones(20, 5))
    masks = [str(strip.tolist()) for mask in seen[-2:] for strip in mask.chunk(2, -1)]
    assert len({mask for own in parallel.everyone().gather(masks) for mask in own}) == 8


@pytest.mark.ranks(2)
def test_what_is_not_exact_is_right_and_warns():
    def code(module, hidden, x):
        return torch.einsum("bthi,ij->bthj", heads(hidden), module.mix).flatten(-2)

    model, plain = twins(partial(Between, code))
    isoshard.tensor_parallel(model, plan=UP_DOWN, slices=4)
    with pytest.warns(ExactnessWarning, match="`down` went through `einsum`"):
        parallel.assert_alike(model, plain, loss=squares)

    model, plain = twins(Transformer)
    with pytest.warns(ExactnessWarning, match="sequence_parallel"):
        isoshard.tensor_parallel(model, plan=PLAN, slices=4, sequence_parallel=True)
    parallel.assert_alike(model, plain)


@pytest.mark.ranks(4)
def test_context_parallelism_is_right_and_warns():
    model, plain = twins(partial(Transformer, blocks=1))
    isoshard.tensor_parallel(model, mesh=isoshard.mesh(tensor=2, context=2), plan=PLAN, slices=4)
    with pytest.warns(ExactnessWarning, match="context_parallel"):
        isoshard.context_parallel(model)
    with warnings.catch_warnings(action="ignore", category=ExactnessWarning):
        parallel.assert_alike(model, plain)


@pytest.mark.ranks(2)
def test_refusals():
    for slices, message in [
        (3, "2 tensor-parallel ranks can't divide slices=3.*multiple of 2.*counts: 1, 3"),
        (0, "positive integer"),
        (True, "positive integer"),
        (8, "8 slices can't divide the heads.*12 groups.*would do: 1, 2, 3, 4, 6, 12"),
    ]:
        with pytest.raises(ValueError, match=message):
            isoshard.tensor_parallel(Transformer(), plan=PLAN, slices=slices)
    with pytest.raises(ValueError, match="too small to give each of 32 slices a part"):
        isoshard.tensor_parallel(Between(None), plan=UP_DOWN, slices=32)
    direct = Between(lambda module, hidden, x: F.linear(x, module.up.weight))
    with pytest.raises(RuntimeError, match=r"weight of `up` itself.*Call the layer"):
        isoshard.tensor_parallel(direct, plan=UP_DOWN, slices=2)(torch.ones(1, 5))


def test_a_sum_frees_its_terms_without_the_cycle_collector():
    terms = [torch.ones(2), torch.ones(2)]
    first = weakref.ref(terms[0])
    gc.collect()  # so that no collection is due
    assert Strips(2, Group.alone()).total(terms.__getitem__).tolist() == [2, 2]
    del terms
    assert first() is None
