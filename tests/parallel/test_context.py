"""`context_parallel` gives the one-process loss and gradients, with or without `shard`."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from support.miniatures import miniature
from support.models import build, data
from support.parallel import (
    PLAN,
    Attention,
    FusedAttention,
    Transformer,
    assert_alike,
    assert_close,
    assert_gradients,
    assert_weights,
    backward,
    everyone,
    hugging_face,
    tokens,
    train,
    twins,
)
from support.parity import SGD
from torch import nn
from torch.utils.checkpoint import checkpoint

import isoshard
from isoshard.runtime import marks

pytestmark = pytest.mark.filterwarnings("error:context_parallel")
FUSED = partial(Transformer, attention=FusedAttention)


@pytest.mark.ranks(1, 2, 3)
def test_without_shard(rank):
    model = isoshard.context_parallel(build(Transformer, seed=rank))
    assert_alike(copy.deepcopy(model), build(Transformer))


@pytest.mark.ranks(3)
def test_more_ranks_than_heads_on_every_transport(transport):
    model, plain = twins(partial(FUSED, heads=2, kv_heads=1))
    assert_alike(isoshard.context_parallel(model), plain, lengths=(6, 13, 5))


@pytest.mark.ranks(2)
def test_a_rank_holds_an_early_and_a_late_chunk_from_the_embedding_to_the_logits(rank):
    model, plain = twins(Transformer)
    seen = []
    isoshard.context_parallel(model).embed.register_forward_hook(lambda m, x, y: seen.append(y))
    logits, own = model(tokens(0)), [[0, 1, 6], [2, 3, 4, 5]][rank]
    assert_close(seen[0].parts()[0], plain.embed(tokens(0))[:, own])
    assert_close(logits.parts()[0], plain(tokens(0))[:, own])
    assert_close(logits, plain(tokens(0)))


class Convolved(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.conv, self.inner = nn.Conv1d(10, 10, 3, padding=1), Attention(*sizes)

    def forward(self, x, rate):
        return self.inner(self.conv(x.transpose(1, 2)).transpose(1, 2), rate)


@pytest.mark.ranks(2)
def test_what_mixes_tokens_gets_all_of_them():
    model, plain = twins(partial(Transformer, attention=Convolved))
    with pytest.warns(UserWarning, match=r"all tokens for `conv1d` in `blocks\.\d\.attention`"):
        assert_alike(isoshard.context_parallel(model), plain)


@pytest.mark.ranks(2)
def test_torchs_own_encoder_and_the_gradient_of_its_input():
    layer = partial(nn.TransformerEncoderLayer, 8, 2, 5, 0.0, batch_first=True, dtype=torch.float64)
    model, plain = twins(lambda: nn.Sequential(layer(), layer()))
    isoshard.context_parallel(model)
    inputs = [data(0, (2, 7, 8)).double().requires_grad_() for _ in range(2)]
    with pytest.warns(UserWarning, match="all tokens for `multi_head_attention_forward`"):
        for each, x in zip((model, plain), inputs, strict=True):
            each(x).pow(3).sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_gradients(model, plain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True], ids=["saved", "reentrant"])
@pytest.mark.usefixtures("like_nccl")
def test_checkpointed_blocks_and_ignored_parameters(reentrant):
    class Recomputing(Transformer):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = checkpoint(block, x, self.rate * 1, use_reentrant=reentrant)
            return self.head(x)

    model, plain = twins(Recomputing)
    isoshard.shard(isoshard.context_parallel(model), ignore=[model.blocks[0].first_norm])
    assert_alike(model, plain)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sequence", [False, True], ids=["whole", "sequence"])
@pytest.mark.usefixtures("like_nccl")
def test_with_tensor_parallelism(sequence):
    model, plain = twins(FUSED)
    mesh = isoshard.mesh(context=2, tensor=2)
    plan = {"qkv": "packed_colwise", "out": "rowwise"} | dict(list(PLAN.items())[4:])
    isoshard.tensor_parallel(model, mesh=mesh, plan=plan, sequence_parallel=sequence)
    assert_alike(isoshard.context_parallel(model), plain)
    assert_alike(isoshard.shard(model), plain)


SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_cache": False}
SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


def own_loss(model, item, length):
    batch = tokens(item, length)
    mask = torch.ones_like(batch)
    mask[0, length - 2 :] = 0
    return model(input_ids=batch, attention_mask=mask, labels=batch).loss


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "layout", [{}, {"tensor": 2}, {"tensor": 2, "sequence_parallel": True}], ids=len
)
@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_moe"])
def test_shared_keys_and_a_balancing_loss(kind, layout):
    is_mixture = kind == "qwen3_moe"
    settings = {"output_router_logits": True, "router_aux_loss_coef": 1.0} if is_mixture else SHARED
    model, plain = (miniature(kind, **settings).to(isoshard.init()) for _ in range(2))
    isoshard.parallelize(model, context=4 // layout.get("tensor", 1), experts=is_mixture, **layout)
    assert_alike(model, plain, lengths=(13, 3), loss=own_loss)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("experts", [False, True])
def test_no_expert_sees_a_token_twice(experts, monkeypatch):
    model = miniature("qwen3_moe", num_hidden_layers=1, experts_implementation="eager")
    isoshard.parallelize(model, context=2, experts=experts)
    own_loss(model, 0, 12)  # the first call also checks the layer
    rows, kind = [], type(model.model.layers[0].mlp.experts.act_fn)
    monkeypatch.setattr(kind, "forward", lambda _, x: rows.append(len(x)) or x)
    own_loss(model, 0, 12)
    assert sum(everyone().gather(sum(rows))) == 2 * 12 * model.config.num_experts_per_tok


@pytest.mark.ranks(3)
def test_backward_holds_no_tensor_with_all_the_tokens():
    model, saved = isoshard.context_parallel(build(hugging_face("mistral", sliding_window=9))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = own_loss(model, 0, 44)
    whole = [t.shape for t in saved if t.ndim > 1 and t.requires_grad and t.shape[-2] in (44, 88)]
    assert len(saved) > 50 and whole == []
    loss.backward()


@pytest.mark.ranks(2)
def test_compiled_blocks():
    model, plain = twins(hugging_face("llama", num_hidden_layers=1))
    graphs = []
    isoshard.shard(isoshard.context_parallel(model))
    model.model.layers[0].compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_alike(model, plain, lengths=(8,), loss=own_loss)
    assert any("rsqrt" in code for code in graphs)
    assert any(code.count("nn.linear(") == 3 for code in graphs)


class Mlp(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(4, 64), nn.Dropout(), nn.Linear(64, 4)
        self.kind = kind

    def forward(self, x):
        x = self.up(x)
        if self.kind == "keeps a loss":
            self.loss = x.square().mean()
        if self.kind == "draws":
            x = self.drop(torch.ones_like(x))
        return self.down(x.cumsum(1) if self.kind == "mixes" else x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["mixes", "keeps a loss", "draws"])
def test_a_compiled_mlp_that_does_more(kind):
    model, plain = twins(lambda: nn.Sequential(nn.Sequential(Mlp(kind))).double())
    isoshard.context_parallel(model)[0].compile(backend="eager")
    with contextlib.nullcontext() if kind == "draws" else pytest.warns(match="all tokens"):
        found, expected = (each(data(0, (1, 8, 4)).double()) for each in (model, plain))
    if kind == "draws":
        assert len(found[0].unique(dim=0)) == 8
    else:
        assert_close(found, expected)
    if kind == "keeps a loss":
        assert_close(model[0][0].loss, plain[0][0].loss)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 32))

    def forward(self, x):
        return 0 * self.mlp(x) + nn.functional.dropout(x, 0.5, self.training)


@pytest.mark.ranks(4)
def test_each_token_has_its_own_dropout_under_sequence_parallelism():
    model = build(lambda: nn.Sequential(Dropping()))
    plan = {"mlp.0": "colwise", "mlp.1": "rowwise"}
    mesh = isoshard.mesh(context=2, tensor=2)
    isoshard.tensor_parallel(model, mesh=mesh, plan=plan, sequence_parallel=True)
    isoshard.context_parallel(model)
    masks = torch.cat([model(torch.ones(1, 8, 32, device=isoshard.init()))[0] for _ in range(2)])
    assert len(masks.unique(dim=0)) == 16
    assert len(set(everyone().gather(torch.rand(()).item()))) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("deepseek_v3", {}), ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 2})],
    ids=["deepseek", "gemma"],
)
def test_mixtures_that_fill_a_buffer_or_look_up_a_scale_gather_nothing(kind, settings):
    model, plain = (miniature(kind, **settings).to(isoshard.init()) for _ in range(2))
    assert_alike(isoshard.context_parallel(model), plain, lengths=(13,), loss=own_loss)


@pytest.mark.ranks(4, timeout=120)
@pytest.mark.usefixtures("like_nccl")
def test_checkpoints_when_tokens_are_split_on_two_axes_and_a_rank_has_none():
    class Recomputing(Transformer):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = checkpoint(block, x, self.rate, use_reentrant=False)
            return self.head(x)

    model, plain = twins(Recomputing)
    mesh = isoshard.mesh(context=2, tensor=2)
    isoshard.tensor_parallel(model, mesh=mesh, plan=PLAN, sequence_parallel=True)
    assert_alike(copy.deepcopy(isoshard.context_parallel(model)), plain, lengths=(3, 1, 2, 5, 3))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("replicate", "context"),
    [(1, 1), (1, 2), (2, 1), (2, 2)],
    ids=["flat", "flat-context", "hybrid", "replicas-context"],
)
def test_four_layouts_from_loading_to_resuming(replicate, context, rank, tmp_path):
    mesh, plain = isoshard.mesh(replicate=replicate, context=context), build(Transformer)

    def spread():
        with torch.device("meta"):
            model = Transformer()
        return isoshard.shard(isoshard.context_parallel(model, mesh=mesh))

    model, shards = spread(), 4 // replicate
    isoshard.load_full_state_dict(model, plain.state_dict() if rank == 0 else None)
    weight, expected = model.blocks[0].attention.q.weight, plain.blocks[0].attention.q.weight
    assert torch.equal(marks.local(weight), expected.chunk(shards)[rank % shards])
    with isoshard.gathered(model):
        assert torch.equal(model.blocks[0].attention.q.weight, expected)

    # A loop of the user's own, where data-parallel ranks average.
    backward(model, rank // context)
    for item in range(4 // context):
        backward(plain, item)
    for param in plain.parameters():
        param.grad /= 4 // context
    assert_gradients(model, plain)

    optimizers = {each: SGD(each.parameters()) for each in (model, plain)}
    for each, optimizer in optimizers.items():
        optimizer.zero_grad()
        train(each, optimizer, [0, 1])
    assert_weights(model, plain)
    held = everyone().gather([marks.local(p).tolist() for p in model.parameters()])
    assert held == held[:shards] * replicate

    isoshard.save(tmp_path / "run", model, optimizers[model])
    resumed = spread()
    optimizers[resumed] = SGD(resumed.parameters())
    isoshard.load(tmp_path / "run", resumed, optimizers[resumed])
    for each in resumed, plain:
        train(each, optimizers[each], [2])
    assert_weights(resumed, plain)
