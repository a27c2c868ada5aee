"""The methods that `shard` overrides on a model's modules.

They are attributes of each instance. A subclass would break `type(m) is nn.Linear`, and hooks
would miss `module.forward(x)` and slow every call.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from isoshard.runtime import internals
from isoshard.runtime.marks import CLAIM
from isoshard.sharding import batchnorm, editing, rebuild
from isoshard.sharding.engine import Claim, Engine
from isoshard.sharding.entry import Frame, run_method, run_unit

Method = Callable[..., Any]


def attach(engine: Engine) -> None:
    for index, (module, unit, starts_unit) in enumerate(engine.members()):
        vars(module)[CLAIM] = Claim(engine, unit, starts_unit, (engine.number, index), {})
        _override(module, "__deepcopy__", _deepcopy)
        _override(module, "__reduce_ex__", _refuse_pickle)
        if type(module).forward is nn.SyncBatchNorm.forward:
            _override(module, "forward", batchnorm.forward)
        if not starts_unit and next(module.parameters(), None) is None:
            continue
        run_as_unit(module, "forward")
        if starts_unit:  # around its hooks too, and outside what is compiled
            run_as_unit(module, internals.CALL_METHOD)
            if vars(module).get(internals.COMPILED_CALL) is not None:
                run_as_unit(module, internals.COMPILED_CALL)
            _override(module, "compile", _compile)
        cls: type = type(module)
        for name in _own_methods(cls):
            if name not in vars(module):
                _run_as_method(module, name)
        _override(module, "apply", editing.apply)
        _override(module, internals.CONVERT_METHOD, rebuild.convert)
        _override(module, "load_state_dict", rebuild.load_state_dict)
        if engine.shows_weights:
            for name in "state_dict", "zero_grad":
                _override(module, name, _on_shards)


def run_as_unit(module: nn.Module, name: str) -> None:
    """Make the module's unit whole while the method runs."""
    claim: Claim = vars(module)[CLAIM]
    engine, unit, key, whole_unit = claim.engine, claim.unit, claim.key, claim.starts_unit
    function, reference = _unbound(module, name), weakref.ref(module)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if unit.active:
            return function(reference(), *args, **kwargs)
        frame = Frame(engine, unit, key, whole_unit)
        return run_unit(frame, functools.partial(function, reference()), args, kwargs)

    _install(module, name, wrapper)


def _run_as_method(module: nn.Module, name: str) -> None:
    claim: Claim = vars(module)[CLAIM]
    engine, unit, key = claim.engine, claim.unit, (claim.key, name)
    function, reference = _unbound(module, name), weakref.ref(module)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if unit.active:
            return function(reference(), *args, **kwargs)
        return run_method(engine, key, functools.partial(function, reference()), args, kwargs)

    _install(module, name, wrapper)


def _override(module: nn.Module, name: str, handler: Method) -> None:
    """Route a method to `handler(module, original, *args, **kwargs)`."""
    function, reference = _unbound(module, name), weakref.ref(module)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(reference(), functools.partial(function, reference()), *args, **kwargs)

    _install(module, name, wrapper)


def _unbound(module: nn.Module, name: str) -> Any:
    """The method as a function of the module, which a wrapper must not keep alive."""
    if (own := vars(module).get(name)) is not None:
        return lambda _, *args, **kwargs: own(*args, **kwargs)
    return getattr(type(module), name, None) or _refuse_pickle


def _install(module: nn.Module, name: str, wrapper: Any) -> None:
    own, inherited = vars(module).get(name), getattr(type(module), name, None)
    wrapper.__name__, wrapper.__doc__ = name, (own or inherited).__doc__
    # Hugging Face models, among others, decide what to pass by looking at signatures.
    with contextlib.suppress(TypeError, ValueError):
        wrapper.__signature__ = inspect.signature(own) if own else _signature(inherited)
    wrappers = vars(module)[CLAIM].wrappers
    ours, covered = wrappers.get(name, (None, None))
    wrappers[name] = wrapper, covered if own is ours else own
    vars(module)[name] = wrapper


@functools.lru_cache(maxsize=4096)
def _signature(function: Method) -> inspect.Signature:
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    takes_self = parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return signature.replace(parameters=parameters[1:]) if takes_self else signature


@functools.lru_cache(maxsize=1024)
def _own_methods(cls: type) -> list[str]:
    """Public methods that torch did not write."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls)}
    return [
        name
        for name, member in members.items()
        if inspect.isfunction(member)
        and not (name.startswith("_") or hasattr(nn.Module, name))
        and not (member.__module__ or "").startswith(("torch.", "isoshard."))
    ]


def _compile(module: nn.Module, original: Method, *args: Any, **kwargs: Any) -> None:
    """Compile what is inside our wrapper, which would otherwise break the graph."""
    inside = getattr(type(module), internals.CALL_METHOD).__get__(module)
    vars(module)[internals.COMPILED_CALL] = torch.compile(inside, *args, **kwargs)
    run_as_unit(module, internals.COMPILED_CALL)


def _on_shards(module: nn.Module, original: Method, *args: Any, **kwargs: Any) -> Any:
    rebuild.hide_weights(module)
    return original(*args, **kwargs)


def _deepcopy(module: nn.Module, original: Method, memo: dict[int, Any]) -> nn.Module:
    rebuild.hide_weights(module)
    copied, engines = rebuild.copy_model(module, memo, _detached)
    for engine in engines:
        attach(engine)
    return copied


@contextlib.contextmanager
def _detached(model: nn.Module) -> Iterator[None]:
    """Take our attributes off the model's modules for a while."""
    before = [(vars(m), dict(vars(m))) for m in model.modules() if CLAIM in vars(m)]
    for attributes, _ in before:
        for name, (wrapper, covered) in attributes.pop(CLAIM).wrappers.items():
            if attributes.get(name) is wrapper:
                del attributes[name]
                attributes.update({} if covered is None else {name: covered})
    try:
        yield
    finally:
        for attributes, saved in before:
            attributes.update(saved)


def _refuse_pickle(module: nn.Module, *args: Any) -> NoReturn:
    raise TypeError(
        f"A sharded {type(module).__name__} can't be pickled: each rank has only a part of it. "
        "Use isoshard.save, or save isoshard.full_state_dict(model)."
    )
