"""Pickle work for a rank, including code that the rank could not import."""

import dis
import io
import marshal
import sys
import threading
from collections.abc import Collection, Iterator
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_CLASS_READS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_registry_lock = threading.Lock()  # cloudpickle keeps one list of by-value modules per process.


def dumps(value: object, by_value: Collection[str] = ()) -> bytes:
    """Pickle `value`, with the code from modules that are in `by_value` or are not on the path."""
    file = io.BytesIO()
    with _registry_lock:
        pickler = _CodePickler(file, by_value)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, by_value: Collection[str]) -> None:
        super().__init__(file)
        self.registered: list[ModuleType] = []
        self._by_value = by_value
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle sends `dist.config` along with any function that has both words in it, and
        # fails on such a subclass of module.
        is_odd_module = isinstance(value, ModuleType) and type(value) is not ModuleType
        if is_odd_module and sys.modules.get(name := vars(value).get("__name__", "")) is value:
            return import_module, (name,)
        if isinstance(value, FunctionType | type) and value.__module__ not in self._seen:
            name = value.__module__
            self._seen.add(name)
            module = sys.modules.get(name)
            if module and module.__name__ == name and (name in self._by_value or _hidden(name)):
                cloudpickle.register_pickle_by_value(module)
                self.registered.append(module)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            # cloudpickle sends the globals that functions read, but not those that class bodies do.
            names = sorted(set(_read_by_class_bodies(value.__code__)) & set(value.__globals__))
            if missed := {name: value.__globals__[name] for name in names}:
                make, arguments, state, *_, set_state = reduced
                return make, arguments, (set_state, state, missed), None, None, _restore
        return reduced


def _read_by_class_bodies(code: CodeType) -> Iterator[str]:
    """The names that class bodies within `code` read before they have assigned them."""
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        assigned = {"__name__", "__annotations__"}
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "STORE_NAME":
                assigned.add(instruction.argval)
            elif instruction.opname in _CLASS_READS and instruction.argval not in assigned:
                yield instruction.argval
        yield from _read_by_class_bodies(inner)


def _restore(function: FunctionType, parts: tuple[Any, Any, dict[str, Any]]) -> None:
    set_state, state, missed = parts
    set_state(function, state)
    function.__globals__.update(missed)


def _hidden(name: str) -> bool:
    """Whether a module was loaded from a file that `import` would not find."""
    package = name.partition(".")[0]
    return hasattr(sys.modules[name], "__file__") and not any(
        finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
