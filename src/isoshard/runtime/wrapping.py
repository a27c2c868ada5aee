"""Running code around a module's methods, with its class and its parameters' names unchanged.

A wrapper is an attribute of the instance. A subclass would break `type(m) is nn.Linear`. Hooks
would miss `module.forward(x)`, slow every call, and can't hold a `with` block open across it.
"""

import contextlib
import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

Call = Callable[..., Any]
# Called as handler(module, call, *args, **kwargs). It must not keep the module alive.
Handler = Callable[..., Any]


def wrap(
    module: nn.Module,
    handler: Handler,
    *,
    method: str = "forward",
    innermost: bool = False,
    traceable: bool = False,
    unless: Callable[[], bool] = lambda: False,
) -> None:
    """Put `handler` around a method: outside earlier handlers, unless `innermost`.

    By default the wrapper breaks a compiler's graph, and is deep-copied with the module. A
    `traceable` one is a plain function, since `torch.compile` would compile once for each callable
    object. Functions can't be copied, so copy `untraceable_attributes(module)` and wrap again.
    It skips the handler while `unless()` is true, which costs less than a handler's own test.
    """
    if innermost:
        table, key = _below_traceable(module, method)
        if chain := list(_chain(table.get(key))):
            chain[-1].inner = _Wrapper(module, method, handler, chain[-1].inner)
        else:
            table[key] = _Wrapper(module, method, handler, table.get(key))
        return
    wrapper = _Wrapper(module, method, handler, vars(module).get(method))
    vars(module)[method] = wrapper.as_function(unless) if traceable else wrapper


def unwrap(module: nn.Module) -> None:
    """Remove the handlers around all methods, as far as they are not traceable."""
    for name, value in list(vars(module).items()):
        if chain := list(_chain(value)):
            del vars(module)[name]
            if chain[-1].inner is not None:
                vars(module)[name] = chain[-1].inner


def handlers(module: nn.Module) -> list[Handler]:
    """The handlers around `forward`, innermost first, without the traceable ones."""
    table, key = _below_traceable(module, "forward")
    return [wrapper.handler for wrapper in _chain(table.get(key))][::-1]


def is_patched(module: nn.Module) -> bool:
    """Whether someone else has given the instance a `forward`."""
    table, key = _below_traceable(module, "forward")
    chain = list(_chain(table.get(key)))
    return (chain[-1].inner if chain else table.get(key)) is not None


@contextlib.contextmanager
def bypassed(module: nn.Module, substitute: Callable[[Call], Call]) -> Iterator[None]:
    """For a while, put `substitute(call)` in the place of `handlers(module)` around `call`."""
    table, key = _below_traceable(module, "forward")
    outer = table[key]
    *_, last = _chain(outer)
    call = last.inner or functools.partial(last.function, module)
    replacement = substitute(call)
    # A compiler would guard on the identity of our new `partial`, and so compile for every call.
    table[key] = last.inner if replacement is call else replacement
    if table[key] is None and table is vars(module):
        del table[key]
    try:
        yield
    finally:
        table[key] = outer


def untraceable_attributes(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` without the traceable wrappers."""
    kept = dict(vars(module))
    for name in vars(module):
        table, key = _below_traceable(module, name)
        kept[name] = table[key]
        if table[key] is None and table is not vars(module):
            del kept[name]
    return kept


def _below_traceable(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The table and the key of what an attribute's traceable wrappers cover."""
    table, key = vars(module), name
    # `functools.wraps` copies the attribute to other libraries' wrappers, hence the id.
    while inspect.isfunction(f := table.get(key)) and vars(f).get("_covers", (0,))[0] == id(f):
        table, key = vars(f)["_covers"][1], "inner"
    return table, key


def refuse_pickle(module: nn.Module, *args: Any) -> NoReturn:
    raise TypeError(
        f"A sharded or parallel {type(module).__name__} can't be pickled: each rank has only a "
        "part of it. Use isoshard.save, or save isoshard.full_state_dict(model)."
    )


class _Wrapper:
    def __init__(self, module: nn.Module, name: str, handler: Handler, inner: Call | None) -> None:
        self.handler = handler
        self.inner = inner  # the instance attribute that this covers
        self.module: Any = weakref.ref(module)  # no cycle, so deleting a model frees it
        self.function: Any = getattr(type(module), name, _missing)
        self.__name__, self.__doc__ = name, (inner or self.function).__doc__
        # Hugging Face models, among others, decide what to pass by looking at signatures.
        with contextlib.suppress(TypeError, ValueError):
            self.__signature__ = inspect.signature(inner) if inner else _signature(self.function)

    # Not recursive: the module's own code can still be compiled.
    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            _refuse_freed(self.__name__)
        call = self.inner or functools.partial(self.function, module)
        return self.handler(module, call, *args, **kwargs)

    def as_function(self, unless: Callable[[], bool]) -> Call:
        handler, function, reference = self.handler, self.function, self.module
        covered, name = {"inner": self.inner}, self.__name__

        def method(*args: Any, **kwargs: Any) -> Any:
            module, inner = reference(), covered["inner"]
            if module is None:
                _refuse_freed(name)
            if unless():
                return (
                    function(module, *args, **kwargs) if inner is None else inner(*args, **kwargs)
                )
            call = functools.partial(function, module) if inner is None else inner
            return handler(module, call, *args, **kwargs)

        method.__name__, method.__doc__ = self.__name__, self.__doc__
        vars(method).update(__signature__=vars(self).get("__signature__"))
        vars(method).update(_covers=(id(method), covered))
        return method

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapper":
        module, handler, inner = copy.deepcopy((self.module(), self.handler, self.inner), memo)
        return _Wrapper(module, self.__name__, handler, inner)

    def __reduce__(self) -> NoReturn:
        refuse_pickle(self.module())


def _refuse_freed(method: str) -> NoReturn:
    raise ReferenceError(
        f"`{method}` was called on a sharded or parallel model that has been freed, since its "
        "methods don't keep it alive. Keep the model in a variable: `model = "
        f"isoshard.parallelize(...)`, and then `model.{method}(...)`."
    )


@functools.lru_cache(maxsize=4096)
def _signature(function: Call) -> inspect.Signature:
    return inspect.signature(functools.partial(function, None))


def _chain(attribute: object) -> Iterator[_Wrapper]:
    while isinstance(attribute, _Wrapper):
        yield attribute
        attribute = attribute.inner


def _missing(module: nn.Module, *args: Any) -> NoReturn:
    """Stands for a method that the class lacks, such as `__deepcopy__`."""
    raise AttributeError(f"{type(module).__name__} has no such method.")
