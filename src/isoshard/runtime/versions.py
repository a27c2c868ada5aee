"""Refusing optional libraries that are too old. pip enforces an extra's floors only on request."""

import sys
from typing import Any

# The floors of the `hf` extra. We rely on these libraries' internals, which older releases lack.
FLOORS = {"accelerate": "1.16", "peft": "0.22", "transformers": "5.24"}


def require(*libraries: str) -> None:
    """Raise if one of these libraries has been imported, and is older than its floor."""
    from torch.torch_version import TorchVersion  # `--help` imports this module, and not torch

    for library in sorted(FLOORS.keys() & libraries):
        found, floor = getattr(sys.modules.get(library), "__version__", None), FLOORS[library]
        if found is not None and TorchVersion(found) < floor:
            raise RuntimeError(
                f"isoshard needs {library} {floor} or later for this, and found {found}. Run: pip "
                f"install '{library}>={floor}'"
            )


def require_for(model: Any) -> None:
    """`require` the libraries that define the model's classes, or their bases."""
    classes = {type(module) for module in model.modules()}
    require(*(base.__module__.partition(".")[0] for cls in classes for base in cls.__mro__))
