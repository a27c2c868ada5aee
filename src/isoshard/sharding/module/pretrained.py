"""transformers' `save_pretrained` on a sharded model."""

from typing import Any

from torch.distributed.tensor import DTensor

from isoshard.runtime.wrapping import Call
from isoshard.sharding.module import packed
from isoshard.tensor import saving


def save_pretrained(module: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict")
    if state is None or any(isinstance(value, DTensor) for value in state.values()):
        packed.refuse_packed(module, "save_pretrained")
    return saving.save_pretrained(module, call, *args, **kwargs)
