"""The sizes of the built-in models."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Shape:
    width: int
    blocks: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    rotary_base: float | None = None  # None: no positions, for models that are only timed


_LLAMA_3: dict[str, Any] = {"kv_heads": 8, "vocabulary": 128256, "rotary_base": 5e5}
SHAPES = {
    "small": Shape(
        width=128, blocks=4, heads=4, kv_heads=4, hidden=352, vocabulary=256, rotary_base=1e4
    ),
    "wide": Shape(width=768, blocks=8, heads=12, kv_heads=12, hidden=2112, vocabulary=4096),
    "deep": Shape(width=64, blocks=48, heads=4, kv_heads=4, hidden=176, vocabulary=256),
    "llama-8b": Shape(width=4096, blocks=32, heads=32, hidden=14336, **_LLAMA_3),
    "llama-70b": Shape(width=8192, blocks=80, heads=64, hidden=28672, **_LLAMA_3),
}

MODEL_HELP = f"A built-in model ({', '.join(SHAPES)}), or a Hugging Face name or folder."
