"""All that a run's next step depends on, captured for a save or a snapshot, and put back."""

import functools
import random
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.checkpoint import CheckpointError, PerRank, calls, frozen, saving
from isoshard.checkpoint.calls import Models, Optimizers
from isoshard.checkpoint.names import parameter_names
from isoshard.runtime import seeding
from isoshard.transport import Group

# Checkpoints without this number have no receipts in their folder.
VERSION = 2
_GENERATORS = "python", "numpy", "cpu", "accelerator"

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # to get and to set a state


class RunState:
    """All ranks make it, before anything is loaded. What is still as it was then needs no saving,
    since a restarted script makes it again.
    """

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers,
        others: Mapping[str, Any],
        identity: Mapping[str, Any],
        trainable_only: bool,
    ) -> None:
        self.models = calls.by_name(model, nn.Module, "model")
        self.optimizers = calls.by_name(optimizer, Optimizer, "optimizer")
        self._others = {name: _accessors(name, each) for name, each in others.items()}
        self._identity, self._trainable_only = identity, trainable_only
        calls.wait_for_background()
        self.ranks = calls.meet_ranks("Run", self.models.values())
        self._base = frozen.by_name(parameter_names(self.models)) if trainable_only else {}
        self._sample = functools.cache(frozen.sample)  # of weights that are as in the base
        self._generators = _generators()
        self._loaded: Mapping[str, Any] | None = None  # until the generators have been restored

    def capture(self, step: int) -> saving.Captured:
        extra = {"step": step, "identity": self._identity, "version": VERSION}
        extra["groups"] = self._groups()
        for name, (get, _) in self._others.items():
            extra[f"state/{name}"] = get()
        for name, state in _generators().items():
            if state != self._generators.get(name):
                extra[f"generator/{name}"] = self.ranks.size, state
        return saving.capture(
            self.models, self.optimizers, extra, self._trainable_only, self._sample, self._base
        )

    def adopt(self, extra: Mapping[str, Any], origin: str) -> None:
        """Check what was loaded beside the weights, and restore the other state from it."""
        saved = extra["identity"]
        if isinstance(saved, PerRank):
            raise CheckpointError(f"{origin} has settings that differ between its ranks.")
        for name in {**self._identity, **saved}:
            if saved.get(name) != self._identity.get(name):
                raise CheckpointError(
                    f"{origin} was trained with {name} {saved.get(name)}, not "
                    f"{self._identity.get(name)}. Pass the same again, or choose another folder."
                )
        if extra.get("groups", 0) > self._groups():
            raise CheckpointError(
                f"{origin} has state for {extra['groups']} parameter groups, and the optimizers "
                f"here have {self._groups()}. Add all groups before making the Run."
            )
        for name, (_, put) in self._others.items():
            if f"state/{name}" not in extra:
                raise CheckpointError(f"{origin} has no state[{name!r}]. Leave that out.")
            if isinstance(value := extra[f"state/{name}"], PerRank):
                raise CheckpointError(
                    f"In {origin}, state[{name!r}] differs between the {len(value)} ranks. Resume "
                    "on as many. State that is equal on all ranks resumes on any number."
                )
            put(value)
        self._loaded = {key: value for key, value in extra.items() if key.startswith("generator/")}

    def restore_generators(self) -> None:
        """As the loop begins: what the script drew before it, the saved run had drawn too."""
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            return
        states = _generators()
        for name in _GENERATORS:
            saved = loaded.get(f"generator/{name}")
            saved = _saved_state(saved, self.ranks, self.ranks.all_equal(states.get(name)))
            if saved is not None and name in states:
                states[name] = saved
        python, numpy, *others = states.values()
        seeding.restore_generators((python, numpy, others))

    def _groups(self) -> int:
        return sum(len(each.param_groups) for each in self.optimizers.values())


def _generators() -> dict[str, Any]:
    """The states of the global generators. A process may have no accelerator."""
    python, numpy, others = seeding.generator_states()
    return dict(zip(_GENERATORS, [python, numpy, *others], strict=False))


def _saved_state(saved: Any, ranks: Group, is_shared: bool) -> Any:
    """This rank's, if any. One that the saved run lacked joins only a stream that all share."""
    if isinstance(saved, PerRank):
        saved = saved[ranks.index] if ranks.index < len(saved) else None
    if saved is None:
        return None
    count, state = saved
    return state if is_shared or ranks.index < count else None


def _accessors(name: str, holder: Any) -> Accessors:
    match holder:
        case Optimizer():
            raise TypeError(f"Pass state[{name!r}] as `optimizer`, which may be a dict.")
        case nn.Module():
            raise TypeError(f"Pass state[{name!r}] as `model`, which may be a dict.")
        case object(state_dict=get, load_state_dict=put):
            return get, put
        case torch.Generator() | np.random.RandomState():
            return holder.get_state, holder.set_state
        case np.random.Generator(bit_generator=bits):
            return lambda: bits.state, lambda state: setattr(bits, "state", state)
        case random.Random():
            return holder.getstate, holder.setstate
        case MutableMapping():
            return lambda: holder, functools.partial(_refill, holder)
    raise TypeError(
        f"state[{name!r}] is a {type(holder).__name__}, which can't change in place. Pass a dict, "
        "a random generator, or an object with `state_dict` and `load_state_dict`."
    )


@torch.no_grad()
def _refill(table: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> None:
    """Its tensors stay the same objects, on their devices. Loaded ones are on the host."""
    for key in table.keys() - saved.keys():
        del table[key]
    for key, value in saved.items():
        if not (isinstance(old := table.get(key), Tensor) and isinstance(value, Tensor)):
            table[key] = value
        elif (old.shape, old.dtype) == (value.shape, value.dtype):
            old.copy_(value)
        else:
            table[key] = value.to(old.device)
