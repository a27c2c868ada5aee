"""Telling whether a `trainable_only` checkpoint has been loaded onto the base that it was saved on.

The checkpoint has a few values of each frozen weight. Unlike a hash, they can be compared across
dtypes, and cost nothing to take. They lie at fixed places in the whole tensor, on any layout.
"""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from isoshard.checkpoint.errors import CheckpointError, listing
from isoshard.checkpoint.names import Renamer
from isoshard.runtime import marks
from isoshard.runtime.compiling import never_compiled
from isoshard.sharding import as_parameter, local_values
from isoshard.transport import Group

# By a weight's name and shape. A value is None where it is not known.
Samples = Mapping[str, Sequence[float | None]]

COUNT = 16
# Twice what rounding to bf16 can change, and the step between fp16's smallest numbers.
_TOLERANCE = {"rel_tol": 2**-7, "abs_tol": 2**-23}
_GUARD = "_isoshard_base_guard"


def sample(model: nn.Module, ids: Collection[int] | None = None) -> Samples:
    """This rank's samples of the parameters with these ids, or of all."""
    rename, found = Renamer(model), {}
    for key, value in model.named_parameters():
        param = as_parameter(value)
        if ids is not None and id(param) not in ids:
            continue
        # The original of one of peft's `modules_to_save` is unused, and often a random head.
        if _has_values(param) and "original_module" not in key.split("."):
            found[f"{rename(key)}{list(param.shape)}"] = _values_of(param)
    return found


def by_name(names: Mapping[Tensor, Sequence[str]]) -> Samples:
    """This rank's samples of these parameters, each under its first name."""
    return {known[0]: _values_of(param) for param, known in names.items() if _has_values(param)}


def _has_values(param: Tensor) -> bool:
    local = local_values(param)
    is_float = local.is_floating_point() and local.itemsize > 1  # as opposed to codes
    is_plain = type(local) is Tensor and not (local.is_meta or local.is_sparse)
    return is_plain and is_float and local.numel() > 0


def _values_of(param: Tensor) -> list[float | None]:
    shape, values = param.shape, list[float | None]([None] * COUNT)
    for box, view in marks.views_of(local_values(param), marks.part_of(param)):
        for index in range(COUNT):
            place = np.unravel_index(index * (math.prod(shape) - 1) // (COUNT - 1), shape)
            inside = tuple(int(at) - start for at, start in zip(place, box.start, strict=True))
            if all(0 <= at < size for at, size in zip(inside, box.shape, strict=True)):
                value = view[inside].item()
                values[index] = value if math.isfinite(value) else None
    return values


def merge(samples: Sequence[Samples]) -> Samples:
    """All ranks' samples, without those that differ between ranks."""
    merged = {}
    for name in dict.fromkeys(name for each in samples for name in each):
        columns = zip(*(each[name] for each in samples if name in each), strict=True)
        known = [set(column) - {None} for column in columns]
        merged[name] = [values.pop() if len(values) == 1 else None for values in known]
    return merged


def guard(ranks: Group, model: nn.Module, saved: Samples | None, origin: str) -> None:
    """After a load, refuse any use of the model until its base is right. Collective."""
    if earlier := vars(model).get(_GUARD):
        earlier.remove()
    if saved and (names := set().union(*ranks.gather(_differing(model, saved)))):
        vars(model)[_GUARD] = _BaseGuard(model, saved, origin)
        if ranks.index == 0:
            advice = "Until then the model can't be called, saved or exported."
            warnings.warn(f"{_problem(origin, sorted(names))} {advice}", stacklevel=4)


def require_base(models: Iterable[nn.Module]) -> None:
    for module in (module for model in models for module in model.modules()):
        if _GUARD in vars(module):
            vars(module)[_GUARD].check()


class _BaseGuard:
    def __init__(self, model: nn.Module, saved: Samples, origin: str) -> None:
        self._model, self._saved, self._origin = model, saved, origin
        self._hooks = [module.register_forward_pre_hook(self.check) for module in model.modules()]

    @never_compiled
    def check(self, *unused: Any) -> None:
        if names := _differing(self._model, self._saved):
            raise CheckpointError(_problem(self._origin, names))
        self.remove()

    def remove(self) -> None:
        vars(self._model).pop(_GUARD, None)
        for hook in self._hooks:
            hook.remove()


def _differing(model: nn.Module, saved: Samples) -> list[str]:
    """The weights whose values on this rank are not the saved ones."""
    names = []
    for name, values in sample(model).items():
        pairs = zip(values, saved.get(name, ()), strict=False)
        known = ((a, b) for a, b in pairs if a is not None and b is not None)
        if not all(math.isclose(a, b, **_TOLERANCE) for a, b in known):
            names.append(name.rpartition("[")[0])
    return names


def _problem(origin: str, names: Iterable[str]) -> str:
    return (
        f"{origin} holds only trainable parameters, and was saved with other values of "
        f"{listing(names)}. Load its base model's weights, or load it with strict=False."
    )
