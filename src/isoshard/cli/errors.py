"""Mistakes that the user can mend."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Shown as one message, with no traceback."""


@contextmanager
def blaming_input(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report these exceptions as the reason why `what` can't be done."""
    try:
        yield
    except kinds as error:
        named = isinstance(error, OSError) and error.strerror and str(error.filename) in what
        reason = getattr(error, "strerror", None) if named else error
        raise InputError(f"Can't {what}: {reason}") from error
