"""Putting our code around another library's functions, undoably, and noticing when those move."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

Call = Callable[..., Any]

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

    def find(self) -> Call:
        function, expected = getattr(self.owner, self.name, None), self.parameters.split()
        function = function.fget if isinstance(function, property) else function
        found = list(inspect.signature(function).parameters) if callable(function) else []
        if function is not None and found[: len(expected)] == expected:
            return function
        raise RuntimeError(
            f"isoshard relies on `{self.owner.__name__}.{self.name}({', '.join(expected)})`, which "
            f"{self.library} {_installed(self.library)} does not have. Install the release that "
            f"isoshard was tested with: {self.library}=={TESTED[self.library]}."
        )

    def wrap(self, handler: Call, undo: contextlib.ExitStack) -> None:
        """Until `undo` closes, calls go to `handler(original, *args, **kwargs)`."""
        original = self.find()
        if getattr(original, "_isoshard_undo", None) is undo:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        vars(wrapper)["_isoshard_undo"] = undo
        if isinstance(held := getattr(self.owner, self.name), property):
            undo.enter_context(replaced(self.owner, **{self.name: held.getter(wrapper)}))
        else:
            undo.enter_context(replaced(self.owner, **{self.name: wrapper}))

    def wrap_importers(self, handler: Call, undo: contextlib.ExitStack) -> None:
        """`wrap`, in each loaded module of the trainers that has imported the function by name."""
        theirs = inspect.unwrap(self.find())
        for name, module in list(sys.modules.items()):
            is_theirs = name.startswith(("accelerate.", "transformers.trainer", "trl."))
            if (
                is_theirs
                and (held := vars(module).get(self.name))
                and inspect.unwrap(held) is theirs
            ):
                self._replace(owner=module).wrap(handler, undo)


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for a while."""
    before, own = {name: getattr(owner, name) for name in values}, set(vars(owner))
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            if name in vars(owner).keys() - own:  # it came from a class
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def _installed(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # Lightning has two distributions
        return "as installed"
