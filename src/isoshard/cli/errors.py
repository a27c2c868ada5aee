"""Mistakes that the user can mend."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from isoshard.runtime import versions
from isoshard.runtime.errors import MissingArgumentError
from isoshard.runtime.terminal import printable

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class InputError(Exception):
    """Shown as one message, with no traceback."""


@contextmanager
def blaming_input(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report these exceptions as the reason why `what` can't be done."""
    try:
        yield
    except kinds as error:
        named = isinstance(error, OSError) and error.strerror and str(error.filename) in what
        reason = getattr(error, "strerror", None) if named else problem_of(error)
        raise InputError(f"Can't {what}: {reason}") from error


def problem_of(error: BaseException) -> str:
    """A library error without its advice to pass a keyword argument, which a command can't."""
    return error.problem if isinstance(error, MissingArgumentError) else str(error)


def optional(library: str, purpose: str, extra: str = "hf") -> Any:
    try:
        module = import_module(library)
    except ImportError as error:
        remedy = f"Run: pip install 'isoshard[{extra}]'"
        raise InputError(f"{purpose} needs {library}. {remedy}") from error
    with blaming_input(f"use {library}", RuntimeError):
        versions.require(library)
    return module


def no_room(error: BaseException) -> str | None:
    """The system's words, if `error` is about a full disk. Libraries raise any type for that."""
    return next((words for words in _NO_ROOM if words in str(error)), None)


def message(error: BaseException) -> str:
    """What to show for an error that ends a command."""
    text = str(error)
    if not isinstance(error, InputError) and (words := no_room(error)):
        name = getattr(error, "filename", None)
        text = f"Can't write{f' {name}' if name else ''}: {words}"
    if no_room(error):
        text = f"{text.removesuffix('.')}. Free some space, or choose another place for the output."
    for argument in sys.argv[1:]:  # A message may have several lines, but a name in it may not.
        if name := argument.partition("=")[2] if argument.startswith("--") else argument.strip():
            text = text.replace(name, printable(name, keep=""))
    return f"error: {printable(text)}"
