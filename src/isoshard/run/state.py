"""All that a run's next step depends on, captured for a save or a snapshot, and put back."""

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from isoshard.checkpoint import CheckpointError, PerRank, calls, frozen, saving
from isoshard.checkpoint.calls import Models, Optimizers

# Checkpoints without this number have no receipts in their folder.
VERSION = 2


class RunState:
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
        self._others, self._identity, self._trainable_only = others, identity, trainable_only
        # Frozen weights don't change, and reading them waits for their device.
        self._sample = functools.cache(frozen.sample)
        for name, each in others.items():
            if isinstance(each, Optimizer):
                raise TypeError(f"Pass state[{name!r}] as `optimizer`, which may be a dict.")
            if isinstance(each, nn.Module):
                raise TypeError(f"Pass state[{name!r}] as `model`, which may be a dict.")
            if not (
                hasattr(each, "state_dict") or isinstance(each, MutableMapping | torch.Generator)
            ):
                raise TypeError(
                    f"state[{name!r}] is a {type(each).__name__}, which can't change in place. "
                    "Pass a dict, a torch.Generator, or an object with `state_dict`."
                )

    def capture(self, step: int) -> saving.Captured:
        extra = {"step": step, "identity": self._identity, "version": VERSION}
        for name, each in self._others.items():
            if isinstance(each, torch.Generator):
                extra[f"state/{name}"] = each.get_state()
            else:
                extra[f"state/{name}"] = each.state_dict() if hasattr(each, "state_dict") else each
        return saving.capture(
            self.models, self.optimizers, extra, self._trainable_only, self._sample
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
        for name, each in self._others.items():
            if (value := extra.get(f"state/{name}")) is None:
                raise CheckpointError(f"{origin} has no state[{name!r}]. Leave that out.")
            if isinstance(value, PerRank):
                raise CheckpointError(
                    f"In {origin}, state[{name!r}] differs between the {len(value)} ranks. Resume "
                    "on as many. State that is equal on all ranks resumes on any number."
                )
            if isinstance(each, torch.Generator):
                each.set_state(value)
            elif hasattr(each, "state_dict"):
                each.load_state_dict(value)
            else:
                each.clear()
                each.update(value)
