"""isoshard inside other libraries' training loops. Each module loads its library on first use."""

from importlib import import_module
from types import ModuleType

__all__ = ["accelerate", "lightning", "transformers"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name in ("accelerate", "transformers"):
            error.add_note("Run: pip install 'isoshard[hf]'")
        raise
