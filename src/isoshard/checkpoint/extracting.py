"""One of peft's adapters apart from its model, as `PeftModel.from_pretrained` reads it."""

import copy
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import adapters
from isoshard.checkpoint.casting import Cast
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Contents, is_peft, unwrapped
from isoshard.checkpoint.snapshot import require_values
from isoshard.checkpoint.transfer import wholes
from isoshard.sharding import as_parameter, local_values
from isoshard.transport import Group

PEFT_PREFIX = "base_model.model."


def extract(
    ranks: Group, model: nn.Module, name: str, dtype: torch.dtype | None
) -> tuple[dict[str, Tensor], Callable[[Path], None]]:
    """The adapter's tensors on the first rank, widest first, and what writes its config.

    peft picks the tensors, from a copy of the model whose base weights are on `meta`. Collective.
    """
    with agreed(ranks):
        owner, cast = _owner_of(model, name), Cast(model, dtype)
        state, added = Contents.of(model).state, adapters.adapter_names(model)
        own = {id(value) for key, value in state.items() if key in added}
    tensors = [as_parameter(tensor) for tensor in (*model.parameters(), *model.buffers())]
    values = {t: torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}

    def pick(more: Sequence[Tensor]) -> dict[str, Tensor]:
        with agreed(ranks):
            for tensor in more:
                require_values(tensor, local_values(tensor), name)
        values.update(zip(more, wholes(ranks, [(t, t.dtype) for t in more]), strict=True))
        with agreed(ranks):
            return _state_of(adapters.twin(owner, values, {}), name) if ranks.index == 0 else {}

    state = pick([tensor for tensor in tensors if id(tensor) in own])
    # peft may want more: trained biases, `modules_to_save`, or resized embeddings.
    blanks = {tensor.untyped_storage() for tensor in state.values() if tensor.is_meta}
    wanted = [i for i, t in enumerate(tensors) if values[t].untyped_storage() in blanks]
    if wanted := ranks.broadcast(wanted):
        state = pick([tensors[index] for index in wanted])
    with agreed(ranks):
        state = {key: t.to(cast(key.removeprefix(PEFT_PREFIX), t)) for key, t in state.items()}
    state = dict(sorted(state.items(), key=lambda pair: -pair[1].itemsize))
    return state, functools.partial(_write_config, owner, name)


def _state_of(twin: nn.Module, name: str) -> dict[str, Tensor]:
    import peft

    state = peft.get_peft_model_state_dict(twin, adapter_name=name)
    prefix = "" if is_peft(twin, "peft_model", "PeftModel") else PEFT_PREFIX
    return {prefix + key: tensor.detach() for key, tensor in state.items()}


def _write_config(owner: Any, name: str, folder: Path) -> None:
    config, base = copy.deepcopy(owner.peft_config[name]), unwrapped(owner)
    config.inference_mode = True
    if not config.base_model_name_or_path:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    # Without a task, this tells `AutoPeftModel` which class to build.
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)


def _owner_of(model: nn.Module, name: str) -> Any:
    """The PeftModel, or the model into which adapters were injected."""
    for module in model.modules():
        if is_peft(module, "mixed_model", "PeftMixedModel") or is_peft(
            module, "tuners.xlora.model", "XLoraModel"
        ):
            raise ValueError(f"Can't export from a {type(module).__name__}. Use isoshard.save.")
    owners = (m for m in model.modules() if is_peft(m, "peft_model", "PeftModel"))
    owner: Any = next(owners, None) or unwrapped(model)
    if name not in (names := list(getattr(owner, "peft_config", ()))):
        remedy = f"Pass one of {names}" if names else "Add one with peft, or leave `adapter` out"
        raise ValueError(f"The model has no adapter named {name!r}. {remedy}.")
    return owner
