"""A record's messages, checked, and in the form that chat templates take."""

import re
import unicodedata
from typing import Any

from isoshard.data.schema import DataRecord

Messages = list[dict[str, Any]]
ROLES = "system", "developer", "user", "assistant", "tool"


def messages_in(record: DataRecord, field: str) -> Messages:
    remedy = 'A message is an object such as {"role": "user", "content": "..."}.'
    if not isinstance(given := record.fields[field], list) or not given:
        if field != "messages":
            remedy += " A prompt and its completion are both strings, or both such lists."
        raise record.error(f'has a "{field}" that is not a list of messages. {remedy}')
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise record.error(f'has no "role" in message {number}. {remedy}')
        role = re.sub(r"\W", "", unicodedata.normalize("NFKC", message["role"])).casefold()
        if role in ROLES and role != message["role"]:
            raise record.error(f'has {message["role"]!r} in message {number}. Write "{role}".')
        if (content := _text_of(message)) is None:
            raise record.error(f'has no text for "content" in message {number}. {remedy}')
        if message.get("weight") not in (None, 0, 1):
            raise record.error(f'has a "weight" other than 0 and 1 in message {number}.')
        # Templates test for a field's presence.
        messages.append({k: v for k, v in message.items() if v is not None} | {"content": content})
    return messages


def system_of(record: DataRecord, messages: Messages) -> Messages:
    """The message that a record's "system" field puts before these."""
    if "system" not in record.fields:
        return []
    if (content := _text_of({"content": record.fields["system"]})) is None:
        raise record.error('has a "system" that is not text.')
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": content}]
    if messages[0]["content"].strip() != content.strip():
        raise record.error('has a "system" field, and another system message. Remove one.')
    return []


def _text_of(message: dict[str, Any]) -> str | None:
    """Content is a string, or a list of parts. A call of a tool needs none."""
    match content := message.get("content"):
        case str():
            return content
        case None | [] if message.get("tool_calls"):
            return ""
        case [_, *_] if all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            return "".join(part["text"] for part in content)
    return None
