"""Small transformers in fp64, and comparing their parallel forms with one process."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from support.models import build
from support.parity import pairs
from torch import nn
from torch.nn import functional as F

import isoshard
from isoshard.parallel import weights
from isoshard.sharding import whole_of as whole
from isoshard.tensor import UNFIT
from isoshard.transport import Group

VOCABULARY = 23
PLAN = {
    "blocks.*.attention.q": "colwise",
    "blocks.*.attention.k": "colwise",
    "blocks.*.attention.v": "colwise",
    "blocks.*.attention.out": "rowwise",
    "blocks.*.mlp.gate_up": "packed_colwise",
    "blocks.*.mlp.down": "rowwise",
    "embed": "rowwise",
}


class Attention(nn.Module):
    """Grouped queries, biases, norms on each head, and positions that it makes for itself."""

    def __init__(self, width, heads, kv_heads):
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_dim = heads, kv_heads, 2
        self.q = nn.Linear(width, 2 * heads)
        self.k = nn.Linear(width, 2 * kv_heads)
        self.v = nn.Linear(width, 2 * kv_heads)
        self.q_norm, self.k_norm = nn.RMSNorm(2), nn.RMSNorm(2)
        self.out = nn.Linear(2 * heads, width)

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x, rate):
        batch, length, _ = x.shape
        q, k, v = self.project(x)
        q = self.q_norm(q.view(batch, length, self.num_heads, 2).transpose(1, 2))
        k = self.k_norm(k.view(batch, length, self.num_kv_heads, 2).transpose(1, 2))
        v = v.view(batch, length, self.num_kv_heads, 2).transpose(1, 2)
        angle = torch.arange(length, device=x.device).unsqueeze(1) * rate
        q, k = (t * angle.cos() + t.flip(-1) * angle.sin() for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FusedAttention(Attention):
    def __init__(self, width, heads, kv_heads):
        super().__init__(width, heads, kv_heads)
        del self.q, self.k, self.v
        self.qkv = nn.Linear(width, 2 * heads + 4 * kv_heads)

    def project(self, x):
        return self.qkv(x).split([2 * self.num_heads, *[2 * self.num_kv_heads] * 2], -1)


class MLP(nn.Module):
    def __init__(self, width, hidden=13):
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, width, attention):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.mlp = attention, MLP(width)

    def forward(self, x, rate):
        x = x + self.attention(self.first_norm(x), rate)
        return x + self.mlp(self.second_norm(x))


class Transformer(nn.Module):
    """Tokens in, logits out. `rate` is learned, and every head of every block sees it."""

    def __init__(self, heads=24, kv_heads=12, attention=Attention, width=10, blocks=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=17)
        self.rate = nn.Parameter(torch.tensor(0.3))
        self.blocks = nn.ModuleList(
            Block(width, attention(width, heads, kv_heads)) for _ in range(blocks)
        )
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, self.rate)
        return self.head(x)


def hugging_face(name, **settings):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 2, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(name, **(sizes | tokens | settings))
    return partial(transformers.AutoModelForCausalLM.from_config, config)


def tokens(item, length=7):
    generator = torch.Generator().manual_seed(item)
    drawn = torch.randint(VOCABULARY, (2, length), generator=generator, device="cpu")
    return drawn.to(torch.get_default_device())


def loss(model, item, length=7):
    batch = tokens(item, length)
    logits = model(batch)
    return F.cross_entropy(getattr(logits, "logits", logits).flatten(0, 1), batch.roll(1).flatten())


def backward(model, item):
    loss(model, item).backward()


def everyone():
    return Group.of(range(dist.get_world_size()))


def slice_of(whole, split):
    """A parameter that is cut as `split` says, outside any plan."""
    return weights.new_slice(split.cut(whole.detach()), split, "w", lambda *_: UNFIT, True)


def twins(make):
    model = build(make)
    return model, copy.deepcopy(model)


def assert_close(actual, expected, name=""):
    tolerance = 1e-9 if expected.dtype == torch.float64 else 2e-5
    options = {"rtol": 10 * tolerance, "atol": tolerance, "msg": lambda text: f"{name}: {text}"}
    torch.testing.assert_close(actual, expected, check_device=False, **options)


def assert_gradients(model, plain):
    for name, param, expected in pairs(model, plain):
        assert (param.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_close(whole(param, param.grad), expected.grad, f"the gradient of {name}")


def assert_weights(model, plain):
    state, expected = isoshard.full_state_dict(model), plain.state_dict()
    assert list(state) == list(expected)
    for name in state:
        assert_close(state[name], expected[name], name)


def assert_alike(model, plain, lengths=(7, 8, 1), loss=loss):
    """Lengths that change, that the ranks don't divide, and that leave some ranks no token."""
    for length in lengths:
        losses = [loss(each, length, length) for each in (model, plain)]
        assert_close(*losses, "the loss")
        for each in losses:
            each.backward()
        assert_gradients(model, plain)
        model.zero_grad()
        plain.zero_grad()


def train(model, optimizer, steps, clip=None):
    for step in steps:
        with isoshard.microbatches(model, range(3 * step, 3 * step + 3)) as share:
            for item in share:
                backward(model, item)
        if clip is not None:
            assert clip(model.parameters(), 0.1) > 0.1
        optimizer.step()
        optimizer.zero_grad()
