"""`isoshard.nn.attention` as transformers' `attn_implementation="isoshard"`."""

import contextlib
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from isoshard.attention import huggingface
from isoshard.attention.huggingface import NAME, SlowAttentionWarning, adopt, packed, register
from isoshard.integrations.seams import Seam

__all__ = ["SlowAttentionWarning", "adopt", "packed", "register"]


def use_by_default(undo: contextlib.ExitStack) -> None:
    """Until `undo` closes, a new model gets our attention unless it is asked for another."""

    def choose(
        original: Callable[..., str], model: Any, requested_attention: str | None, *args: Any
    ) -> str:
        huggingface.decided.add(model)
        is_ours = requested_attention is None and huggingface.serves(model)
        return original(model, NAME if is_ours else requested_attention, *args)

    register()
    name, parameters = "get_correct_attn_implementation", "self requested_attention"
    Seam("transformers", PreTrainedModel, name, parameters).wrap(choose, undo)
