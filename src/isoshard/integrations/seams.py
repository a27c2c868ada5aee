"""Putting our code around another library's functions, undoably, and noticing when those move."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any, NamedTuple

# The releases that the tests run on. A test keeps them equal to requirements-dev.txt.
TESTED = {
    "accelerate": "1.16.0",
    "pytorch-lightning": "2.6.6",
    "transformers": "5.27.1",
    "trl": "1.20.0",
}


class Seam(NamedTuple):
    """A function of another library, with the leading parameters on which we rely."""

    library: str
    owner: Any  # a module or a class
    name: str
    parameters: str

    def find(self) -> Callable[..., Any]:
        function, expected = getattr(self.owner, self.name, None), self.parameters.split()
        found = list(inspect.signature(function).parameters) if callable(function) else []
        if function is not None and found[: len(expected)] == expected:
            return function
        raise RuntimeError(
            f"isoshard relies on `{self.owner.__name__}.{self.name}({', '.join(expected)})`, which "
            f"{self.library} {_installed(self.library)} does not have. Install the release that "
            f"isoshard was tested with: {self.library}=={TESTED[self.library]}."
        )

    def wrap(self, handler: Callable[..., Any], undo: contextlib.ExitStack) -> None:
        """Until `undo` closes, calls go to `handler(original, *args, **kwargs)`."""
        original = self.find()

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        setattr(self.owner, self.name, wrapper)
        undo.callback(setattr, self.owner, self.name, original)


def _installed(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # Lightning has two distributions
        return "as installed"
