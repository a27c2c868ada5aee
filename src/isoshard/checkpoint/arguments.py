"""The start of each public call: its folder, models and optimizers, its ranks and grad mode."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isoshard.checkpoint import frozen
from isoshard.checkpoint.errors import agreed
from isoshard.checkpoint.names import Renamer
from isoshard.runtime.absent import holder_of
from isoshard.sharding import as_parameter, is_sharded, together
from isoshard.transport import Group

StrPath = str | os.PathLike[str]
Models = nn.Module | Mapping[str, nn.Module]
Optimizers = Optimizer | Mapping[str, Optimizer] | None


def folder_at(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is a folder's path; got a {type(path).__name__}.")
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(f"{path!r} is not a folder's path. Pass a local or a mounted folder.")
    return Path(path).expanduser().absolute()


def by_name(given: Any, kind: type, default: str) -> dict[str, Any]:
    named = dict(given) if isinstance(given, Mapping) else {} if given is None else {default: given}
    for name, each in named.items():
        if not isinstance(each, kind):
            raise TypeError(
                f"`{default}` takes a torch {kind.__name__}, or a dict of them; got a "
                f"{type(each).__name__}. Other state, such as a scheduler's, goes in `extra`."
            )
        if not isinstance(name, str) or "/" in name:
            raise ValueError(f"Name each {default} by a string without '/'; got {name!r}.")
    return named


def parameter_names(models: Mapping[str, nn.Module]) -> dict[Tensor, list[str]]:
    """Each parameter's names, as "model/name". A tied one has several."""
    names: dict[Tensor, list[str]] = {}
    for label, model in models.items():
        rename = Renamer(model)
        for name, param in model.named_parameters(remove_duplicate=False):
            names.setdefault(as_parameter(param), []).append(f"{label}/{rename(name)}")
    return names


def meet_ranks(call: str, models: Collection[nn.Module]) -> Group:
    """Wait for the ranks that hold these models. Plain ones are replicas on all, as under DDP."""
    params = [param for model in models for param in model.parameters()]
    sharded = any(is_sharded(param) or holder_of(param) for param in params)
    ranks = together(call, params if sharded else (), plain_spans_world=True) or Group.alone()
    if call in ("save", "export"):
        with agreed(ranks):
            frozen.require_base(models)
    return ranks


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """`no_grad`, with inference mode off: training could not use the tensors made in that mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield
