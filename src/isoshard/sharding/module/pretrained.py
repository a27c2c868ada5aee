"""transformers' `save_pretrained` on a sharded model."""

import inspect
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from isoshard.runtime import marks
from isoshard.runtime.wrapping import Call
from isoshard.sharding.module import packed, whole
from isoshard.sharding.module.managed import managed_params


def takes_state_dict(cls: type) -> bool:
    method = getattr(cls, "save_pretrained", None)
    return callable(method) and "state_dict" in inspect.signature(method).parameters


def save_pretrained(module: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Gather the weights on all ranks. Only the first one goes on to read them, and would hang."""
    given = inspect.signature(type(module).save_pretrained).bind(module, *args, **kwargs)
    if (state := given.arguments.get("state_dict")) is None:
        state = module.state_dict(keep_vars=True)  # so that tied weights stay one tensor
    sharded = {id(value): value for value in state.values() if isinstance(value, DTensor)}
    if not sharded:  # as when a trainer has gathered them, and calls this on one rank
        return call(*args, **kwargs)
    packed.refuse_packed(module, "save_pretrained")
    if any(map(_is_partial, sharded.values())):
        _meet(module)
    wholes = {key: whole.whole_of(value).cpu() for key, value in sharded.items()}
    given.arguments["state_dict"] = {key: wholes.get(id(v), v) for key, v in state.items()}
    return call(*given.args[1:], **given.kwargs)


def _is_partial(tensor: DTensor) -> bool:
    """Whether some rank lacks a part of it."""
    axes = enumerate(tensor.placements)
    is_cut = any(each.is_shard() and tensor.device_mesh.size(axis) > 1 for axis, each in axes)
    return is_cut or marks.split_of(tensor) is not None


def _meet(module: nn.Module) -> None:
    for session in dict.fromkeys(each.session for each in managed_params(module.parameters())):
        session.meet("save_pretrained")
