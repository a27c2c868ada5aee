"""Running code around a module's methods, with its class and its parameters' names unchanged.

Hooks would miss `module.forward(x)`, and can't hold a `with` block open across the call.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

Call = Callable[..., Any]
# Called as handler(module, call, *args, **kwargs). It is copied with the module, and holds none.
Handler = Callable[..., Any]


def wrap(
    module: nn.Module, handler: Handler, *, innermost: bool = False, method: str = "forward"
) -> None:
    """Put `handler` around the method: outside earlier handlers, unless `innermost`."""
    wrapped = vars(module).get(method)
    if not isinstance(wrapped, _Wrapped):
        wrapped = vars(module)[method] = _Wrapped(module, method, wrapped, [])
    wrapped.handlers.insert(0 if innermost else len(wrapped.handlers), handler)


def handlers(module: nn.Module) -> list[Handler]:
    wrapped = vars(module).get("forward")
    return wrapped.handlers if isinstance(wrapped, _Wrapped) else []


class _Wrapped:
    def __init__(
        self, module: nn.Module, method: str, own: Call | None, inside_out: list[Handler]
    ) -> None:
        self.handlers = inside_out
        self._module = weakref.ref(module)  # no cycle, so deleting a model frees it
        self._own = own
        self.__name__ = method

    # Not recursive: the module's own code can still be compiled.
    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, call = self._module(), self._original()
        for handler in self.handlers:
            call = functools.partial(handler, module, call)
        return call(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Hugging Face models, among others, decide what to pass by looking at this."""
        return inspect.signature(self._original())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Wrapped":
        module: Any = copy.deepcopy(self._module(), memo)
        own, inside_out = copy.deepcopy((self._own, self.handlers), memo)
        return _Wrapped(module, self.__name__, own, inside_out)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A parallel {type(self._module()).__name__} can't be pickled: it needs the other "
            "ranks. Use isoshard.save, or save isoshard.full_state_dict(model)."
        )

    def _original(self) -> Call:
        module = self._module()
        return self._own or getattr(type(module), self.__name__).__get__(module)
