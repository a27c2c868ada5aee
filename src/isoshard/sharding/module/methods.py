"""The methods that `shard` wraps on a model's modules."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from isoshard.parallel import compiling, expert, expert_lora
from isoshard.runtime import internals, wrapping
from isoshard.runtime.compiling import never_compiled
from isoshard.runtime.marks import CLAIM, OUTERMOST
from isoshard.runtime.wrapping import Call, Handler
from isoshard.sharding.core.session import Session
from isoshard.sharding.module import batchnorm, dispatch, editing, packed, rebuild
from isoshard.sharding.module.engine import Claim, Engine
from isoshard.sharding.module.entry import run_method, run_unit
from isoshard.sharding.module.managed import managed_params
from isoshard.tensor.saving import save_pretrained, takes_state_dict

# Lightning would take a wrapped hook of its own for one that the user has overridden.
_FRAMEWORKS = ("torch.", "isoshard.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def attach(engine: Engine) -> None:
    for index, (module, unit, starts_unit) in enumerate(engine.members()):
        has_shards = not engine.config.stage.shards and _has_shards(module, engine.session)
        key = engine.config.number, index
        vars(module)[CLAIM] = Claim(engine, unit, starts_unit, key, has_shards)
        _wrap(module, "__deepcopy__", _deepcopy)
        _wrap(module, "__reduce_ex__", wrapping.refuse_pickle)
        if type(module).forward is nn.SyncBatchNorm.forward:
            _wrap(module, "forward", batchnorm.forward)
        if expert.is_marked(module):
            _wrap(module, "forward", never_compiled(dispatch.forward))
        if not starts_unit and next(module.parameters(), None) is None:
            continue
        run_as_unit(module, "forward")
        if starts_unit:  # around its hooks too, and outside what is compiled
            run_as_unit(module, internals.CALL_METHOD)
            if vars(module).get(internals.COMPILED_CALL) is not None:
                run_as_unit(module, internals.COMPILED_CALL)
            _wrap(module, "compile", _compile)
        cls: type = type(module)
        for name in _own_methods(cls):
            if name not in vars(module):
                _run_as_method(module, name)
        if takes_state_dict(cls):
            _wrap(module, "save_pretrained", _save_pretrained)
        if _is_adapter(cls):
            for name in "merge", "unmerge":
                _wrap(module, name, _on_whole_weights)
        if expert_lora.is_wrapper(module) and expert.is_marked(cast(Any, module).get_base_layer()):
            expert_lora.note_wrapper(module)
            _wrap(module, "_activate_lora", expert_lora.defer)
        _wrap(module, "apply", editing.apply)
        _wrap(module, internals.CONVERT_METHOD, rebuild.convert)
        _wrap(module, "load_state_dict", rebuild.load_state_dict)
        if engine.config.controls.exposes:
            for name in "state_dict", "zero_grad":
                _wrap(module, name, _on_shards)


def run_as_unit(module: nn.Module, name: str) -> None:
    """Unshard the module's unit while the method runs."""
    claim: Claim = vars(module)[CLAIM]

    def handler(module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return run_unit(module, claim, call, args, kwargs)

    wrapping.wrap(module, handler, method=name, traceable=True, unless=claim.unit.is_running)
    if (outermost := vars(module).get(OUTERMOST)) is not None:
        _wrap(module, name, outermost)


def call_unsharded(module: nn.Module, function: Call, *args: Any) -> Any:
    """Call `function` in place of the module's `forward`. Its result keeps its own dtype."""
    claim: Claim | None = vars(module).get(CLAIM)
    if claim is None or claim.unit.is_running():
        return function(*args)
    return run_unit(module, dataclasses.replace(claim, starts_unit=False), function, args, {})


def unsharded_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without what `shard` added."""
    attributes = wrapping.untraceable_attributes(module)
    attributes.pop(CLAIM, None)
    return attributes


def _has_shards(module: nn.Module, session: Session) -> bool:
    return any(
        managed.session is session and (managed.config.stage.shards or managed.state.experts)
        for managed in managed_params(module.parameters())
    )


def _run_as_method(module: nn.Module, name: str) -> None:
    claim: Claim = vars(module)[CLAIM]

    def handler(_: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if claim.unit.is_running():
            return call(*args, **kwargs)
        return run_method(claim, name, call, args, kwargs)

    _wrap(module, name, handler)


def _wrap(module: nn.Module, name: str, handler: Handler) -> None:
    wrapping.wrap(module, handler, method=name, traceable=True)


@functools.lru_cache(maxsize=1024)
def _own_methods(cls: type) -> list[str]:
    """Public methods that no framework wrote."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    return [
        name
        for name, member in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name))
        and not (member.__module__ or "").startswith(_FRAMEWORKS)
    ]


@functools.lru_cache(maxsize=1024)
def _is_adapter(cls: type) -> bool:
    """Whether this is one of peft's layers, which merge by editing their base layer's weight."""
    return any(b.__name__ == "BaseTunerLayer" and "peft." in b.__module__ for b in cls.__mro__)


def _on_whole_weights(module: nn.Module, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    packed.refuse_packed(module, "Merging an adapter")
    with editing.gathered(module, write=True):
        return original(*args, **kwargs)


def _save_pretrained(module: nn.Module, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    state = kwargs.get("state_dict")
    if state is None or any(isinstance(value, DTensor) for value in state.values()):
        packed.refuse_packed(module, "save_pretrained")
    return save_pretrained(module, original, *args, **kwargs)


def _compile(module: nn.Module, original: Call, /, *args: Any, **kwargs: Any) -> None:
    """Compile what is inside our wrapper, which would otherwise break the graph."""
    if compiling.takes_over(module, kwargs):
        original(*args, **kwargs)
        return
    inside = getattr(type(module), internals.CALL_METHOD).__get__(module)
    vars(module)[internals.COMPILED_CALL] = torch.compile(inside, *args, **kwargs)
    run_as_unit(module, internals.COMPILED_CALL)


def _on_shards(module: nn.Module, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    rebuild.unexpose(module)
    return original(*args, **kwargs)


def _deepcopy(module: nn.Module, original: Call, memo: dict[int, Any]) -> nn.Module:
    rebuild.unexpose(module)
    copied, engines = rebuild.copy_model(module, memo, _detached)
    for engine in engines:
        attach(engine)
    return copied


@contextlib.contextmanager
def _detached(model: nn.Module) -> Iterator[None]:
    """Take our attributes off the model's modules for a while."""
    before = {module: vars(module) for module in model.modules() if CLAIM in vars(module)}
    for module in before:
        object.__setattr__(module, "__dict__", unsharded_attributes(module))
    try:
        yield
    finally:
        for module, attributes in before.items():
            object.__setattr__(module, "__dict__", attributes)
