"""Whole state dicts."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import calls
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.filling import Filling, fill
from isoshard.checkpoint.names import Contents, Renamer
from isoshard.checkpoint.stored import Computed
from isoshard.checkpoint.transfer import from_first, from_stage
from isoshard.runtime.absent import Absent
from isoshard.runtime.compiling import never_compiled
from isoshard.sharding import is_sharded, is_spread, together, whole_of
from isoshard.transport import Group


@never_compiled
@calls.without_autograd()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict that one process would have, as a copy on every rank's host.

    Tied weights stay tied, and a sharded model's buffers are the first rank's.
    """
    ranks = together("full_state_dict", model.parameters())
    state = model.state_dict(keep_vars=True)
    copies: dict[int, Tensor] = {}
    others = {}
    for name, value in state.items():
        if isinstance(value, nn.Parameter):
            if id(value) not in copies:
                whole = None if isinstance(value, Absent) else whole_of(value)
                copies[id(value)] = from_stage(value, whole, value.dtype).cpu()
            state[name] = copies[id(value)]
        elif isinstance(value, Tensor):
            others[name] = value.detach().to("cpu", copy=True)
    if ranks is not None and any(map(is_sharded, model.parameters())):
        others = ranks.broadcast(others)
    state.update(others)
    return state


@never_compiled
@calls.without_autograd()
def load_full_state_dict(
    model: nn.Module, state: Mapping[str, Any] | nn.Module | None, *, strict: bool = True
) -> None:
    """Load the first rank's whole `state` into `model`, a tensor at a time. All ranks call this.

    The model may be on the meta device. Non-persistent buffers come from `state` if it has them,
    or else from the first rank's model, or else from their modules' initializers.

    Args:
        state: On the first rank, a state dict or a plain model. Other ranks may pass None.
        strict: Whether tensors that only the model or only `state` has are an error.
    """
    calls.check_model(model)
    ranks = calls.meet_ranks("load_full_state_dict", [model])
    with agreed(ranks):
        contents = Contents.of(model)
        given = _by_name(model, contents, state) if ranks.index == 0 else {}
        outline = _outline(given, contents)
    found, sources = ranks.broadcast(outline), dict[Tensor, Computed]()
    for name, blank in found.items():
        if isinstance(blank, Tensor) and blank.is_meta:
            fetch = functools.partial(_fetch, ranks, given.get(name), blank)
            found[name] = sources.setdefault(blank, Computed(blank.shape, blank.dtype, fetch))
    with agreed(ranks):
        filling = Filling(model, contents, found, "the state dict", strict)
    ranks.require_equal(
        ([*filling.sources], len(filling.tied)),
        "Ranks passed different models to load_full_state_dict. Build the same on all.",
    )
    fill(ranks, [filling])


def _by_name(model: nn.Module, contents: Contents, state: Any) -> dict[str, Any]:
    if isinstance(state, nn.Module):
        theirs = Contents.of(state)
        kept = {name: b for name, b in theirs.transient.items() if name in contents.transient}
        state = {**theirs.state, **kept}
    if not isinstance(state, Mapping):
        raise TypeError(f"The first rank must pass a state dict; got {type(state).__name__}.")
    rename = Renamer(model)
    given = {key if key in contents.state else rename(key): value for key, value in state.items()}
    for name, value in given.items():
        if isinstance(value, Tensor) and (value.is_meta or is_spread(value)):
            raise ValueError(
                f"`{name}` is {'on the meta device' if value.is_meta else 'sharded'} in the state "
                "dict. Pass whole tensors, as isoshard.full_state_dict returns them."
            )
    own = {name: buffer for name, buffer in contents.transient.items() if not buffer.is_meta}
    return {**own, **given}


def _outline(given: dict[str, Any], contents: Contents) -> dict[str, Any]:
    """What other ranks need to know: modules' extra state, and each tensor on `meta`."""
    outline, blanks = {}, dict[object, Tensor]()
    for name, value in given.items():
        owned = name in contents.transient or id(contents.state.get(name)) in contents.owned
        if owned and isinstance(value, Tensor) and not value.is_sparse:
            # Equal for the tensors that a state dict has for tied weights.
            memory = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
            blank = torch.empty(value.shape, dtype=value.dtype, device="meta")
            value = blanks.setdefault(memory, blank)
        outline[name] = value if owned or name in contents.state else None
    return outline


def _fetch(ranks: Group, tensor: Any, like: Tensor) -> Tensor:
    return from_first(ranks, tensor, like.shape, like.dtype) if ranks.size > 1 else tensor
