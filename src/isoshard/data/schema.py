"""What a record's fields mean, in whichever format it came."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from isoshard.runtime.inputs import InputError

REMEDY = (
    'A record is one object, with "text", "messages", "conversations" or "input_ids", with '
    '"prompt" and "completion", or with "instruction" and "output".'
)
IGNORED = -100  # the label of a token that the loss does not count
# The fields of a chat or a pair. Of several forms in one record, the first is used.
_FORMS = ["messages"], ["prompt", "completion"], ["conversations"], ["instruction", "output"]
_SHAREGPT_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_SHAREGPT_ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}
_TOKEN_MASKS = "completion_mask", "assistant_masks", "loss_mask"
_OF_CHATS = "tools", "chat_template_kwargs"
_SYSTEM = "system", "system_prompt"
# Marks of other trainers, on a record or a message, and the value that says "don't learn this".
_MARKS = {"label": False, "kto_tag": False, "train": False, "training": False, "loss": False}
_MARKS |= {"loss_mask": False, "step_loss_mask": False, "weight": False, "masked": True}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Without these an answer would be learnt for a question that was not asked.
_UNREAD = "history", "image", "images", "audio", "audios", "video", "videos"
_USED = "text", "input", "input_ids", "labels", "attention_mask", *itertools.chain(*_FORMS)
NAMES = tuple(dict.fromkeys([*_USED, *_TOKEN_MASKS, *_OF_CHATS, *_SYSTEM, *_MARKS, *_UNREAD]))


class DataRecord(NamedTuple):
    where: str
    fields: dict[str, Any]  # only those that are used
    continued: bool = False  # whether the next one has more of the same text
    account: "Account | None" = None  # of its file
    is_rest: bool = False  # whether the one before has more of the same text

    def note_reread(self) -> None:
        if self.account is not None:
            self.account.reread = True

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}, {problem}")


@dataclass
class Account:
    """How some files were read."""

    form: str = "one plain text"
    records: int = 0
    unwanted: int = 0
    ignored: set[str] = field(default_factory=set)
    reread: bool = False  # whether checkpoints of the first version saw other tokens in it
    has_text: bool = False
    bytes_read: int = 0
    stops: set[int] = field(default_factory=set)  # the tokens that end what the model is to say
    has_chats: bool = False
    ends_turns: bool = False  # whether one of the stops ends an answer in a chat

    @staticmethod
    def total(accounts: Iterable["Account"]) -> "Account":
        total = Account(form="")
        for account in accounts:
            total.add(account)
        return total

    def add(self, other: "Account") -> None:
        forms = {*self.form.split(" and "), *other.form.split(" and ")}
        self.form = " and ".join(sorted(forms - {""}))
        self.records += other.records
        self.unwanted += other.unwanted
        self.ignore(other.ignored)
        self.stops |= other.stops
        for flag in "reread", "has_text", "has_chats", "ends_turns":
            setattr(self, flag, getattr(self, flag) or getattr(other, flag))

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
    """A text, chat, pair or list of tokens, or None if it is marked as not to be learnt."""
    whole = value if isinstance(value, dict) else {}
    given = DataRecord(where, {key: each for key, each in whole.items() if each is not None})
    fields = given.fields
    account.records += 1
    keys = next((keys for keys in _FORMS if fields.keys() >= set(keys)), None)
    has_text = fields.get("text", "") != ""  # A table fills a column that a row lacks.
    # Beside their text, tokens may be another tokenizer's. But only they can say what counts.
    is_masked = any(isinstance(fields.get(key), list | str) for key in ("labels", *_TOKEN_MASKS))
    if "input_ids" in fields and (is_masked or not (keys or has_text)):
        account.reread = True
        return _tokenized(given, account)
    if keys and _is_unwanted(given, fields, account):
        account.unwanted += 1
        return None
    if keys and not has_text:
        return _example(given, keys, account)
    if "text" not in whole:
        names = [json.dumps(key[:40]) for key in fields][:5]
        instead = f", but {', '.join(names)}" if names else ""
        raise given.error(f'has no "text" field, nor a chat or a pair{instead}. {REMEDY}')
    if not isinstance(text := whole["text"], str):
        raise given.error(f'has a "text" that is not a string. {REMEDY}')
    check_characters(text, given)
    account.ignore(fields.keys() - {"text"})
    return DataRecord(where, {"text": text})


def _tokenized(given: DataRecord, account: Account) -> DataRecord:
    """The "input_ids" without their padding and, unless all are, which are "counted"."""
    arrays: dict[str, Any] = {}
    for key in "input_ids", "labels", "attention_mask", *_TOKEN_MASKS:
        if (value := given.fields.get(key)) is None:
            continue
        if isinstance(value, str):
            value = parsed(value, f'{given.where}, in "{key}"')
        try:
            arrays[key] = np.array(value).astype(np.int64, casting="safe" if value else "unsafe")
        except (TypeError, ValueError):
            raise given.error(f'has "{key}" that are not a list of whole numbers.') from None
        if arrays[key].shape != (arrays["input_ids"].size,):
            raise given.error(f'has "{key}" that are not a flat list with a number for each token.')
    account.ignore(given.fields.keys() - arrays.keys())
    tokens, kept = arrays["input_ids"], slice(None)
    masks = [arrays[key] != 0 for key in _TOKEN_MASKS if key in arrays]
    if "attention_mask" in arrays:
        kept = arrays["attention_mask"] != 0
    if "labels" in arrays:
        masks.append(arrays["labels"] != IGNORED)
        if (arrays["labels"] != np.where(masks[-1], tokens, IGNORED))[kept].any():
            raise given.error(
                f'has "labels" that are neither its "input_ids" nor {IGNORED}. Do not shift them.'
            )
    used = {"input_ids": tokens[kept]}
    if masks and not (counted := np.all(masks, 0)[kept])[1:].all():
        used["counted"] = counted
    return DataRecord(given.where, used)


def _example(given: DataRecord, keys: list[str], account: Account) -> DataRecord:
    fields = given.fields
    if unread := [key for key in _UNREAD if fields.get(key) not in (None, "", [], "[]")]:
        raise given.error(
            f'has "{unread[0]}", which the model would not be shown. Put it in the messages or '
            "the prompt as text, or remove the field."
        )
    used = {key: fields[key] for key in (*keys, *_OF_CHATS) if key in fields}
    for key in "messages", "conversations", *_OF_CHATS:
        if isinstance(used.get(key), str):  # as tables often store them
            used[key] = parsed(used[key] or "null", f'{given.where}, in "{key}"')
            if used[key] is None and key in _OF_CHATS:
                del used[key]
    for key in _SYSTEM:
        if fields.get(key):
            used.setdefault("system", fields[key])
            account.reread = True
    if "conversations" in used:
        used["messages"] = used.pop("conversations")
    if "instruction" in used:
        keys, parts = [*keys, "input"], [used["instruction"], fields.get("input", "")]
        if not all(isinstance(part, str) for part in (*parts, used["output"])):
            raise given.error('has an "instruction", "input" or "output" that is not a string.')
        used["instruction"] = "\n\n".join(filter(None, parts))
    for key in "messages", "prompt", "completion":
        if isinstance(used.get(key), list):
            used[key] = [_weighted(given, _with_role(given, each), account) for each in used[key]]
    marks = {key for key in _MARKS if str(fields.get(key)).strip().lower() in _TRUTH}
    account.ignore(fields.keys() - {"text", *keys, *_OF_CHATS, *_SYSTEM, *marks})
    return DataRecord(given.where, used, account=account)


def _with_role(record: DataRecord, message: Any) -> Any:
    """The message, with ShareGPT's "from" and "value" as a role and its content."""
    if not isinstance(message, dict) or "from" not in message or message.get("role"):
        return message
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    speaker, value = str(message["from"]).strip().casefold(), message.get("value")
    if speaker == "function_call" and isinstance(value, str):
        calls = parsed(value, f'{record.where}, in a "function_call"')
        calls = calls if isinstance(calls, list) else [calls]
        calls = [{"type": "function", "function": call} for call in calls]
        return rest | {"role": "assistant", "tool_calls": calls}
    if speaker not in _SHAREGPT_ROLES:
        raise record.error(f'has a message from {speaker[:40]!r}. Write "human" or "gpt".')
    return rest | {"role": _SHAREGPT_ROLES[speaker], "content": value}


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
