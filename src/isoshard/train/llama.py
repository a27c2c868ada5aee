"""The built-in language model. Its parameters are named as in Hugging Face's Llama."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from isoshard.attention import Mask, attention, attention_mask
from isoshard.train.shapes import Shape

TENSOR_PLAN = {
    "layers.*.self_attn.q_proj": "colwise",
    "layers.*.self_attn.k_proj": "colwise",
    "layers.*.self_attn.v_proj": "colwise",
    "layers.*.self_attn.o_proj": "rowwise",
    "layers.*.mlp.gate_proj": "colwise",
    "layers.*.mlp.up_proj": "colwise",
    "layers.*.mlp.down_proj": "rowwise",
}
_EPSILON = 1e-5

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [batch or 1, 1, length, head size]


class Llama(nn.Module):
    """Maps tokens [batch, length] to logits [batch, length, vocabulary].

    It has no buffers, and every module with parameters has `reset_parameters`, so it can be built
    on `meta` and filled by `isoshard.materialize`.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.recompute = False  # whether blocks are checkpointed
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(LlamaBlock(shape) for _ in range(shape.blocks))
        self.norm = nn.RMSNorm(shape.width, _EPSILON)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, *, packed: bool = False
    ) -> Tensor:
        """If `packed`, each position 0 starts an example, and `isoshard.nn.attention` runs.

        Otherwise the model is plain PyTorch, as benchmarks want.
        """
        x, mask = self.embed_tokens(input_ids), None
        rotation = self._rotation(x, position_ids)
        if packed and position_ids is not None:
            mask = attention_mask(position_ids)
        for layer in self.layers:
            if self.recompute:
                x = checkpoint(layer, x, rotation, mask, use_reentrant=False)
            else:
                x = layer(x, rotation, mask)
        return self.lm_head(self.norm(x))

    def _rotation(self, x: Tensor, positions: Tensor | None) -> Rotation | None:
        if self.shape.rotary_base is None:
            return None
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)[None]
        size = self.shape.width // self.shape.heads
        rates = self.shape.rotary_base ** -(torch.arange(0, size, 2, device=x.device) / size)
        angles = positions[:, None, :, None] * rates.repeat(2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class LlamaBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(shape.width, _EPSILON)
        self.self_attn = LlamaAttention(shape)
        self.post_attention_layernorm = nn.RMSNorm(shape.width, _EPSILON)
        self.mlp = SwiGLU(shape)

    def forward(
        self, x: Tensor, rotation: Rotation | None = None, mask: Mask | None = None
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class LlamaAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.width // shape.heads
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x: Tensor, rotation: Rotation | None, mask: Mask | None = None) -> Tensor:
        # Head counts are inferred, because tensor parallelism leaves each rank only some.
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if rotation is not None:
            q, k = _rotate(q, *rotation), _rotate(k, *rotation)
        if mask is None:
            grouped = q.shape[1] != k.shape[1]
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        else:
            mixed = attention(q, k, v, mask)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down_proj = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
