"""Giving values to a model that was built on `meta`."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import nn

from isoshard.runtime import internals
from isoshard.runtime.seeding import seeded
from isoshard.sharding.module import rebuild
from isoshard.sharding.module.editing import WeightEditor, children_first, has_poison, poison


def materialize(
    model: nn.Module, *, init: Callable[[nn.Module], None] | None = None, seed: int = 0
) -> None:
    """Fill the parameters and buffers that are on `meta`, one module at a time.

    The values depend on `seed` and on modules' names, not on the layout. Others are kept.

    Args:
        init: Called on each module, children first, with its weights whole. By default modules'
            `reset_parameters` are called, and then a Hugging Face model's own initializer.
        seed: Seeds the random generators, which are restored afterwards.
    """
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    empty = {name for name, tensor in tensors.items() if tensor.is_meta}
    rebuild.allocate(model)
    if missed := fill(model, empty, init or default_initializer(model), seed=seed):
        more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
        raise ValueError(
            f"materialize left `{missed[0]}`{more} "
            "without values. Give its module a `reset_parameters` method that fills it, or pass "
            "`init=`, a function that is called on each module."
        )


def fill(
    model: nn.Module,
    empty: Collection[str],
    init: Callable[[nn.Module], None],
    *,
    seed: int = 0,
    only: Collection[nn.Module] | None = None,
) -> list[str]:
    """Call `init` on all or `only` some modules, and keep what it gives the tensors named `empty`.

    Returns the names of those that it gave nothing.
    """
    params = {param: name for name, param in model.named_parameters() if name in empty}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in empty}
    kept = [(buffer, buffer.clone()) for name, buffer in model.named_buffers() if name not in empty]
    versions = {name: internals.version(poison(buffer)) for name, buffer in buffers.items()}
    names = {module: name for name, module in model.named_modules()}
    editor = WeightEditor(model, "materialize", blank=set(params))
    with editor.running(), torch.no_grad():
        for module in children_first(model, repeat=False):
            if only is None or module in only:
                with seeded(zlib.crc32(f"{seed}:{names[module]}".encode())):
                    editor.visit(module, init)
        for buffer, values in kept:
            buffer.copy_(values)

    def is_unfilled(name: str) -> bool:
        if (buffer := model.get_buffer(name)).is_floating_point() or internals.faking():
            return has_poison(buffer)
        # Integers have no NaN. An edit through `.data` leaves the version as it was.
        untouched = buffer is buffers[name] and internals.version(buffer) == versions[name]
        return untouched and bool(buffer.numel()) and not buffer.any()

    missed = [name for param, name in params.items() if param in editor.unfilled]
    return missed + list(filter(is_unfilled, buffers))


def default_initializer(model: nn.Module) -> Callable[[nn.Module], None]:
    owners, tied = _initializers(model), defaultdict(list)
    seen: set[torch.Tensor] = set()
    for module in owners:
        for name, param in module.named_parameters(recurse=False):
            if param in seen:
                tied[module].append(name)
            seen.add(param)

    def initialize(module: nn.Module) -> None:
        # transformers ties last, so a head has the embedding's values and not its own.
        kept = {name: module.get_parameter(name).clone() for name in tied[module]}
        _initialize(owners, module)
        for name, values in kept.items():
            if not has_poison(values):
                module.get_parameter(name).copy_(values)

    return initialize


def _initializers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], None]]:
    """For each module inside a Hugging Face model, that model's initializer."""
    name = internals.HUGGING_FACE_INIT_METHOD
    return {
        inner: getattr(outer, name)
        for outer in model.modules()
        if hasattr(type(outer), name) and hasattr(type(outer), "from_pretrained")
        for inner in outer.modules()
    }


def _initialize(owners: dict[nn.Module, Callable[[nn.Module], None]], module: nn.Module) -> None:
    for name in "reset_parameters", internals.RESET_METHOD:
        if hasattr(type(module), name):
            getattr(module, name)()
            break
    if module in owners:
        owners[module](module)
