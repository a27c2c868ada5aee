"""Mistakes that the user can mend."""

import errno
import os
import sys

from isoshard.runtime.inputs import InputError as InputError
from isoshard.runtime.inputs import blaming_input as blaming_input
from isoshard.runtime.inputs import optional as optional
from isoshard.runtime.inputs import problem_of as problem_of
from isoshard.runtime.terminal import printable

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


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
