"""An optimizer's state and hyperparameters, keyed by the names of its parameters."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from isoshard.checkpoint import values
from isoshard.checkpoint.errors import CheckpointError, listing
from isoshard.checkpoint.reader import ABSENT, Reader
from isoshard.checkpoint.snapshot import LocalViews
from isoshard.checkpoint.values import Json
from isoshard.optim.state import Deferred, Held, held_state, restore_state
from isoshard.runtime import marks

Names = Mapping[Tensor, list[str]]
# What belongs to the run and not to its state: the parameters, and the choice of kernels.
_NOT_SAVED = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


def capture(label: str, optimizer: Optimizer, names: Names, snapshot: LocalViews) -> Json:
    """This rank's report."""
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        options = {
            key: snapshot.value(value, f"{label}.param_groups[{index}][{key!r}]")
            for key, value in group.items()
            if key not in _NOT_SAVED and not callable(value)
        }
        params = [_names_of(param, names, label)[0] for param in group["params"]]
        groups.append({"params": params, "options": options})
    state: dict[str, dict[str, Json]] = {}
    for param, entries in held_state(optimizer).items():
        name = names[param][0]
        for key, held in entries.items():
            where = f"{label}/{name}/{key}"
            if not isinstance(key, str):
                raise TypeError(f"Can't save {where}: optimizer state needs strings as keys.")
            if isinstance(held, Held) and held.cut_like_param:
                node = snapshot.like(param, held.values, where, "optimizer")
            else:
                value = held.values if isinstance(held, Held) else held
                node = snapshot.value(value, where, "optimizer")
            state.setdefault(name, {})[key] = node
    return {"class": _class_name(optimizer), "groups": groups, "state": state}


def merge(reports: Sequence[Json], apart: Collection[str]) -> Json:
    """All ranks' reports as one. The parameters named `apart` differ between ranks."""
    groups = [
        {
            "params": list(dict.fromkeys(name for group in same for name in group["params"])),
            "options": values.merge([group["options"] for group in same]),
        }
        for same in zip(*(report["groups"] for report in reports), strict=True)
    ]
    state = {}
    for name in dict.fromkeys(name for report in reports for name in report["state"]):
        state[name] = entries = values.merge([r["state"].get(name, {}) for r in reports])
        for key, node in entries.items():
            nodes = list((values.by_rank(node) or {}).values())
            if len(set(map(repr, nodes))) == 1 and name not in apart:  # from its owners alone
                entries[key] = nodes[0]
    return {"class": reports[0]["class"], "groups": groups, "state": state}


def prepare(
    label: str, optimizer: Optimizer, saved: Json, names: Names, reader: Reader
) -> Callable[[], None]:
    """Check that `saved` fits, and return the function that restores it."""
    if saved["class"] != _class_name(optimizer):
        _check_kind(label, optimizer, saved)
    homes = {name: i for i, group in enumerate(saved["groups"]) for name in group["params"]}
    options, state, new = [], {}, []
    for index, group in enumerate(optimizer.param_groups):
        found = {}
        for param in group["params"]:
            aliases = _names_of(param, names, label)
            if (name := next((name for name in aliases if name in homes), None)) is None:
                new.append(aliases[0])
                continue
            found[homes[name]] = name
            state[param] = {
                key: _entry(node, param, name, reader)
                for key, node in saved["state"].get(name, {}).items()
                if reader.mine(node) is not ABSENT
            }
        if not group["params"] and index < len(saved["groups"]):
            found[index] = ""
        options.append(_options(label, saved["groups"], found, reader))
    if new and len(new) == sum(len(group["params"]) for group in optimizer.param_groups):
        raise CheckpointError(
            f"The saved `{label}` has none of this optimizer's parameters, such as `{new[0]}`. "
            "Leave the optimizer out to load only weights."
        )
    if new:
        warnings.warn(
            f"The saved `{label}` did not have {listing(new)}, which start without state.",
            stacklevel=5,
        )

    def restore() -> None:
        for group, loaded in zip(optimizer.param_groups, options, strict=True):
            for key, value in loaded.items():
                if isinstance(old := group.get(key), Tensor) and isinstance(value, Tensor):
                    value = value.to(old.device)
                group[key] = value
        restore_state(optimizer, {})  # frees the old state before the new is read
        restore_state(optimizer, state)

    return restore


def _entry(node: Json, param: Tensor, name: str, reader: Reader) -> Any:
    if values.by_rank(node) and not reader.same_ranks and marks.split_of(param):
        raise CheckpointError(
            f"The optimizer's state for `{name}` differed between ranks, and can't be cut anew. "
            "Load it on the layout that saved it, or train with isoshard.ShardedOptimizer."
        )
    node = reader.mine(node)
    if ids := values.inner_ids(node):
        for inner in ids:
            reader.source(inner)  # so that its file is checked
        return Deferred(lambda: reader.decode(node))
    if (tensor := values.tensor_id(node)) is None:
        return reader.decode(node)
    source = reader.source(tensor)
    return SimpleNamespace(  # a `Stored`
        shape=source.shape,
        dtype=source.dtype,
        read_like_param=lambda: source.read_like(param),
        read_whole=source.read_whole,
    )


def _options(label: str, groups: Json, found: dict[int, str], reader: Reader) -> dict[str, Any]:
    first, *others = [groups[index]["options"] for index in found] or [{}]
    if any(other != first for other in others):
        listed = " and ".join(f"`{name}`" for name in found.values())
        raise CheckpointError(
            f"{listed} are in one group of `{label}`, but were saved with different "
            "hyperparameters. Build the groups as the saved run did."
        )
    mine = {key: reader.mine(node) for key, node in first.items() if key not in _NOT_SAVED}
    return {key: reader.decode(node) for key, node in mine.items() if node is not ABSENT}


def _check_kind(label: str, optimizer: Optimizer, saved: Json) -> None:
    """A renamed class or a wrapper will do, if it has the hyperparameters that were saved."""
    known = {key for group in saved["groups"] for key in group["options"]}
    wanted = {key for key, value in optimizer.defaults.items() if not callable(value)}
    if wanted - known - set(_NOT_SAVED):
        raise CheckpointError(
            f"`{label}` was saved from {saved['class']}, and can't be loaded into "
            f"{_class_name(optimizer)}. Leave the optimizer out to load only weights."
        )


def _class_name(optimizer: Optimizer) -> str:
    """A sharding wrapper goes by the optimizer that it runs."""
    return type(getattr(optimizer, "optim", optimizer)).__name__


def _names_of(param: Tensor, names: Names, label: str) -> list[str]:
    if param not in names:
        raise ValueError(
            f"`{label}` has a parameter of shape {list(param.shape)} that is in none of the "
            "models. State is keyed by name: pass its module too, in a dict of models, and "
            "build optimizers after calling shard."
        )
    return names[param]
