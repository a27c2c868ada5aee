"""Calls of tools in a chat, in the form that its template writes correctly."""

import contextlib
import copy
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from isoshard.data.messages import Messages
from isoshard.data.schema import DataRecord
from isoshard.runtime.inputs import InputError

# In a chat of more messages, the template is shown only the opening and the latest ones.
LONG_CHAT = 16
Render = Callable[[Messages], str]


def fitted(record: DataRecord, messages: Messages, render: Render) -> Messages:
    """`messages` as the template takes them. Raises if it would leave out a call."""
    callers = [index for index, message in enumerate(messages) if message.get("tool_calls")]
    for index in callers:
        calls = messages[index]["tool_calls"]
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise record.error(
                f'has "tool_calls" that are not a list of objects in message {index + 1}.'
            )
    if not callers:
        return messages
    # Some templates write calls only if there is no content, and others fail without one.
    nulls = [m | {"content": m["content"] or None} if m.get("tool_calls") else m for m in messages]
    messages = _with_fitting_arguments(messages, render)
    if (lost := next((i for i in callers if not _is_written(messages, i, render)), None)) is None:
        return messages
    with contextlib.suppress(InputError):
        render(nulls := _with_fitting_arguments(nulls, render))
        if all(_is_written(nulls, index, render) for index in callers):
            return nulls
    raise record.error(
        f"has a call of a tool in message {lost + 1} that the chat template leaves out. Pass a "
        '--chat-template that writes it, or put it in "content".'
    )


def opening(messages: Messages) -> Messages:
    """The messages before the first answer."""
    return list(itertools.takewhile(lambda message: message["role"] != "assistant", messages))


def _is_written(messages: Messages, index: int, render: Render) -> bool:
    """Whether the template writes a message's last call. Some write none, and some only one."""
    fewer = messages[index] | {"content": messages[index]["content"] or ""}
    if earlier := fewer.pop("tool_calls")[:-1]:
        fewer = messages[index] | {"tool_calls": earlier}
    try:
        before = opening(messages) if index > LONG_CHAT else messages[:index]
        written = render([*before, messages[index]])
        others = fewer, fewer | {"content": messages[index]["content"]}
        return all(render([*before, other]) != written for other in others)
    except InputError:  # It has noticed the difference.
        return True


def _with_fitting_arguments(messages: Messages, render: Render) -> Messages:
    """OpenAI's format has arguments as JSON text, which most templates would quote once more.

    A few templates take only text: they fail on an object, or print it in Python's notation.
    """
    objects, texts = copy.deepcopy(messages), copy.deepcopy(messages)
    for function in _functions(objects):
        if isinstance(function["arguments"], str):
            with contextlib.suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
    for function in _functions(texts):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    try:
        with_texts = render(texts)
    except InputError:
        return objects
    try:
        with_objects = render(objects)
    except InputError:
        return texts
    printed = [repr(f["arguments"]) for f in _functions(objects) if f["arguments"]][:LONG_CHAT]
    is_python = any(with_objects.count(each) > with_texts.count(each) for each in printed)
    return texts if is_python else objects


def _functions(messages: Messages) -> Iterator[dict[str, Any]]:
    for message in messages:
        for call in message.get("tool_calls") or ():
            if isinstance(function := call.get("function", call), dict) and "arguments" in function:
                yield function
