"""Whole state dicts."""

from typing import Any

from torch import Tensor, nn

from isoshard.sharding.engine import engines_of
from isoshard.sharding.together import together
from isoshard.sharding.whole import whole


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict that one process would have, as a copy on every rank's host.

    Tied weights stay tied, and buffers are the first rank's.
    """
    channel = together("full_state_dict", model.parameters())
    state = model.state_dict(keep_vars=True)
    copies: dict[int, Tensor] = {}
    others = {}
    for name, value in state.items():
        if isinstance(value, nn.Parameter):
            if id(value) not in copies:
                copies[id(value)] = whole(value).cpu()
            state[name] = copies[id(value)]
        elif isinstance(value, Tensor):
            others[name] = value.detach().to("cpu", copy=True)
    if channel is not None and engines_of(model):
        others = channel.gather(others if channel.index == 0 else {})[0]
    state.update(others)
    return state
