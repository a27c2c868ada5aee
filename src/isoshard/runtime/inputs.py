"""Mistakes in a user's files, options or installation."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from isoshard.runtime import versions
from isoshard.runtime.errors import MissingArgumentError


class InputError(Exception):
    """A command shows it as one message, with no traceback."""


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
