"""What a record's fields mean, in whichever format it came."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isoshard.cli.errors import InputError

REMEDY = 'A record is one object, with "text", with "messages", or with "prompt" and "completion".'
_OF_CHATS = "tools", "chat_template_kwargs"
_SYSTEM = "system", "system_prompt"
# Marks of other trainers, on a record or a message, and the value that says "don't learn this".
_MARKS = {"label": False, "kto_tag": False, "train": False, "training": False, "loss": False}
_MARKS |= {"loss_mask": False, "step_loss_mask": False, "weight": False, "masked": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Without these an answer would be learnt for a question that was not asked.
_UNREAD = "history", "image", "images", "audio", "audios", "video", "videos"
NAMES = "text", "messages", "prompt", "completion", *_OF_CHATS, *_SYSTEM, *_MARKS, *_UNREAD


class DataRecord(NamedTuple):
    where: str
    fields: dict[str, Any]  # only those that are used
    continued: bool = False  # whether the next one has more of the same text
    account: "Account | None" = None  # of its file

    def note_reread(self) -> None:
        if self.account is not None:
            self.account.reread = True

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}, {problem}")


@dataclass
class Account:
    """How a file was read."""

    form: str = "one plain text"
    records: int = 0
    unwanted: int = 0
    ignored: set[str] = field(default_factory=set)
    reread: bool = False  # whether checkpoints of the first version saw other tokens in it

    def __str__(self) -> str:
        parts = [f"read as {self.form}"]
        if self.records:
            parts[0] += f", {self.records:,} record{'s' if self.records > 1 else ''}"
        if self.unwanted:
            parts.append(f"left out {self.unwanted:,} marked as not to be learnt")
        if self.ignored:
            parts.append("ignored " + ", ".join(json.dumps(n[:40]) for n in sorted(self.ignored)))
        return "; ".join(parts)

    def ignore(self, names: set[str]) -> None:
        if len(self.ignored) < 20:
            self.ignored.update(sorted(names)[:20])


def understood(value: Any, where: str, account: Account) -> DataRecord | None:
    """A text, chat or pair, or None if it is marked as not to be learnt."""
    whole = value if isinstance(value, dict) else {}
    given = DataRecord(where, {key: each for key, each in whole.items() if each is not None})
    fields = given.fields
    account.records += 1
    is_example = "messages" in fields or {"prompt", "completion"} <= fields.keys()
    if is_example and _is_unwanted(given, fields, account):
        account.unwanted += 1
        return None
    if is_example and fields.get("text", "") == "":  # as a table fills a column that a row lacks
        return _example(given, account)
    if "text" not in whole:
        names = [json.dumps(key[:40]) for key in fields][:5]
        instead = f", but {', '.join(names)}" if names else ""
        raise given.error(f'has no "text" field, nor a chat or a pair{instead}. {REMEDY}')
    if not isinstance(text := whole["text"], str):
        raise given.error(f'has a "text" that is not a string. {REMEDY}')
    check_characters(text, given)
    account.ignore(fields.keys() - {"text"})
    return DataRecord(where, {"text": text})


def _example(given: DataRecord, account: Account) -> DataRecord:
    fields = given.fields
    if unread := [key for key in _UNREAD if fields.get(key) not in (None, "", [], "[]")]:
        raise given.error(
            f'has "{unread[0]}", which the model would not be shown. Put it in the messages or '
            "the prompt as text, or remove the field."
        )
    keys = ["messages"] if "messages" in fields else ["prompt", "completion"]
    used = {key: fields[key] for key in (*keys, *_OF_CHATS) if key in fields}
    for key in "messages", *_OF_CHATS:
        if isinstance(used.get(key), str):  # as tables often store them
            used[key] = parsed(used[key] or "null", f'{given.where}, in "{key}"')
            if used[key] is None and key != "messages":
                del used[key]
    for key in _SYSTEM:
        if fields.get(key):
            used.setdefault("system", fields[key])
            account.reread = True
    for key in keys:
        if isinstance(used[key], list):
            used[key] = [_weighted(given, message, account) for message in used[key]]
    marks = {key for key in _MARKS if str(fields.get(key)).strip().lower() in _TRUTH}
    account.ignore(fields.keys() - {"text", *keys, *_OF_CHATS, *_SYSTEM, *marks})
    return DataRecord(given.where, used, account=account)


def _weighted(record: DataRecord, message: Any, account: Account) -> Any:
    """The message, with any mark spelled as a weight."""
    if not isinstance(message, dict) or message.get("role") != "assistant":
        return message
    others = {key: value for key, value in message.items() if key != "weight"}
    return message | {"weight": 0} if _is_unwanted(record, others, account) else message


def _is_unwanted(record: DataRecord, marked: dict[str, Any], account: Account) -> bool:
    for key, unwanted in _MARKS.items():
        if marked.get(key) is None:
            continue
        word = str(marked[key]).strip().lower()
        # A label may be a class, and a loss a measurement.
        is_ambiguous = key in ("label", "loss") and word in ("0", "0.0", "no", "n")
        is_unknown = key not in ("label", "loss") and word not in _TRUTH
        if is_ambiguous or is_unknown:
            raise record.error(
                f'has "{key}": {word[:40]}. Write true or false, to say whether to learn the '
                "answer, or remove the field if it means something else."
            )
        if _TRUTH.get(word) is unwanted:
            account.reread = True
            return True
    return False


def parsed(item: str, where: str) -> Any:
    try:
        return json.loads(item)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise InputError(f"{where}, is not JSON: {reason}. {REMEDY}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}, has too deep a nesting or too long a number.") from None


def check_characters(text: str, record: DataRecord) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = json.dumps(text[error.start])
        raise record.error(f"has half of a character, {half}. Remove it.") from None
