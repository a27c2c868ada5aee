"""One of peft's adapters apart from its model, as `PeftModel.from_pretrained` reads it."""

import copy
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import adapters
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Contents, is_peft, unwrapped
from isoshard.checkpoint.snapshot import require_values
from isoshard.checkpoint.transfer import wholes
from isoshard.sharding import as_parameter, local_values
from isoshard.transport import Group

PEFT_PREFIX = "base_model.model."


class Adapter:
    """peft picks the tensors, from a copy of the model whose base weights are on `meta`.

    Making this is collective. Only the first rank gets `state`.
    """

    def __init__(self, ranks: Group, model: nn.Module, name: str) -> None:
        self._ranks, self._name = ranks, name
        self.state: dict[str, Tensor] = {}
        with agreed(ranks):
            self._owner = _owner_of(model, name)
            state, added = Contents.of(model).state, adapters.adapter_names(model)
            own = {id(value) for key, value in state.items() if key in added}
        every = itertools.chain(model.parameters(), model.buffers())
        tensors = [as_parameter(tensor) for tensor in every]
        self._values = {t: torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors}
        self._fetch([tensor for tensor in tensors if id(tensor) in own])
        # peft may want more: trained biases, `modules_to_save`, or resized embeddings.
        blanks = {tensor.untyped_storage() for tensor in self.state.values() if tensor.is_meta}
        wanted = [i for i, t in enumerate(tensors) if self._values[t].untyped_storage() in blanks]
        if wanted := ranks.gather(wanted)[0]:
            self._fetch([tensors[index] for index in wanted])

    def write_config(self, folder: Path) -> None:
        config, base = copy.deepcopy(self._owner.peft_config[self._name]), unwrapped(self._owner)
        config.inference_mode = True
        if not config.base_model_name_or_path:
            config.base_model_name_or_path = vars(base).get("name_or_path") or None
        # Without a task, this tells `AutoPeftModel` which class to build.
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else origin)

    def _fetch(self, tensors: Sequence[Tensor]) -> None:
        import peft

        with agreed(self._ranks):
            for tensor in tensors:
                require_values(tensor, local_values(tensor), self._name)
        gathered = wholes(self._ranks, [(tensor, tensor.dtype) for tensor in tensors])
        self._values.update(zip(tensors, gathered, strict=True))
        with agreed(self._ranks):
            if self._ranks.index == 0:
                twin = adapters.twin(self._owner, self._values)
                state = peft.get_peft_model_state_dict(twin, adapter_name=self._name)
                prefix = "" if is_peft(twin, "peft_model", "PeftModel") else PEFT_PREFIX
                self.state = {prefix + key: tensor.detach() for key, tensor in state.items()}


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
