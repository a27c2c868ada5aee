"""Turning records into tokens, and marking those that the loss counts."""

import bisect
import contextlib
import datetime
import inspect
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np

from isoshard.data import calls
from isoshard.data.messages import ROLES, Messages, messages_in, system_of
from isoshard.data.schema import Account, DataRecord, check_characters
from isoshard.runtime.inputs import InputError

_MARKS_TURNS = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Some templates print today's date, which would change the data between a run and its resumption.
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TODAY = datetime.date(2025, 1, 1)


class Example(NamedTuple):
    tokens: Any  # a list or an array, as `counted` is
    counted: Any
    is_text: bool = False  # and so may be cut anywhere


class _Anchor(NamedTuple):
    """An added token. Nothing before it changes those after it, so tokenizing can start there."""

    end: int  # in characters, as `start` is
    start: int
    token: int


class Encoder:
    """Without a Hugging Face `tokenizer`, tokens are UTF-8 bytes, and a blank line ends a text."""

    def __init__(self, tokenizer: Any, length: float = math.inf) -> None:
        """A chat will be cut after `length` inputs, so its later answers need not be found."""
        self._tokenizer, self._length, self._end = tokenizer, length, [*b"\n\n"]
        self._start: list[int] = []
        self._backend = None
        self._added_tokens: dict[int, Any] = {}
        self.forget()
        if tokenizer is not None:
            from transformers import PreTrainedTokenizerFast

            # This call also turns off the backend's truncation and padding.
            first = tokenizer.encode("a")[:1]
            self._start = first if first == [tokenizer.bos_token_id] else []
            self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            self._added_tokens = tokenizer.added_tokens_decoder  # which is slow to make
            if type(tokenizer)._encode_plus is PreTrainedTokenizerFast._encode_plus:
                self._backend = tokenizer.backend_tokenizer

    def forget(self) -> None:
        """Drop what earlier records showed of the template."""
        self.account = Account(form="")
        self._endings: dict[str, str] = {}

    def examples(
        self, records: Sequence[DataRecord], *, joined: bool = False
    ) -> Iterator[list[Example]]:
        """Each record's examples. Texts that will be `joined` get no start token."""
        texts = iter(self._encode_all([r.fields["text"] for r in records if "text" in r.fields]))
        for record in records:
            if "text" in record.fields:
                start = [] if record.is_rest or joined else self._start
                parts = start, next(texts), [] if record.continued else self._end
                tokens = np.concatenate(parts, dtype=np.int32, casting="unsafe")
                yield [Example(tokens, np.ones(len(tokens), bool), is_text=True)]
            else:
                yield list(self._examples(record))

    def _examples(self, record: DataRecord) -> Iterator[Example]:
        fields = record.fields
        if "instruction" in fields and getattr(self._tokenizer, "chat_template", None):
            said = {"user": fields["instruction"], "assistant": fields["output"]}
            fields = {"messages": [{"role": role, "content": said[role]} for role in said]}
        elif "instruction" in fields:
            fields = {"prompt": fields["instruction"] + "\n\n", "completion": fields["output"]}
        record = record._replace(fields=record.fields | fields)
        if "input_ids" in fields:
            counted = fields.get("counted", np.ones(len(fields["input_ids"]), bool))
            yield Example(fields["input_ids"], counted, is_text="counted" not in fields)
        elif "messages" in fields:
            yield from self._conversation(record, messages_in(record, "messages"), 1)
        elif isinstance(fields["prompt"], str) and isinstance(fields["completion"], str):
            parts = [*(message["content"] for message in system_of(record, [])), fields["prompt"]]
            yield self._pair(record, "\n\n".join(parts), fields["completion"])
        else:
            prompt, completion = messages_in(record, "prompt"), messages_in(record, "completion")
            yield from self._conversation(record, prompt + completion, len(prompt))

    def _conversation(
        self, record: DataRecord, messages: Messages, first: int
    ) -> Iterator[Example]:
        system = system_of(record, messages)
        messages, first = system + messages, len(system) + first
        self.account.has_chats = True
        yield from self._chat(record, messages, first)

    def _pair(self, record: DataRecord, prompt: str, completion: str) -> Example:
        self.account.stops.update(self._end)
        text = prompt + completion
        tokens, counted, _ = self._marked(record, text, [(len(prompt), len(text))])
        start = self._start if tokens[:1] != self._start else []
        end = self._end if tokens[-len(self._end) :] != self._end else []
        return Example(start + tokens + end, [False] * len(start) + counted + [True] * len(end))

    def _chat(self, record: DataRecord, messages: Messages, first: int) -> Iterator[Example]:
        """The assistant's turns count, from the message `first` on, unless their weight is 0."""
        answers = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
        turns = [i for i in answers if messages[i].get("weight", 1)]
        if not turns:
            raise record.error('has no answer to learn: a later message of the role "assistant".')
        if not getattr(self._tokenizer, "chat_template", None):
            raise record.error(
                "is a chat, and the model has no chat template. Name an instruction-tuned model "
                "with --model, or pass --chat-template with a pretrained one."
            )
        self._check_variables(record)
        messages = calls.fitted(record, messages, partial(self._render, record))
        whole = self._render(record, messages)
        check_characters(whole, record)
        self._check_written(record, messages, whole)
        endings = {turn: self._ending(record, messages[: turn + 1]) for turn in turns}
        if any(endings.values()):
            record.note_reread()
        if not _MARKS_TURNS.search(self._template(record)):
            yield from self._after_prompts(record, messages, whole, endings)
            return
        tokens, counted, _ = self._as_marked(record, messages, answers[0])
        if turns != answers:
            counted = _keep_runs(record, counted, [i in endings for i in answers])
        ending = self._encode(endings.get(len(messages) - 1, ""))
        tokens, counted = tokens + ending, counted + [True] * len(ending)
        for edge in [i for i in range(1, len(tokens)) if counted[i - 1] and not counted[i]]:
            has_ended = self._added(tokens[i] for i in reversed(range(edge))) in self.account.stops
            after = (tokens[i] for i in range(edge, len(tokens)))
            if not has_ended and (token := self._added(after)) in self.account.stops:
                stop = tokens.index(token, edge) + 1  # The marks left the end token out.
                counted[edge:stop] = [True] * (stop - edge)
                record.note_reread()
        yield Example(tokens, counted)

    def _as_marked(self, record: DataRecord, messages: Messages, first: int) -> Example:
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"verbose": False}}
        marked = self._render(record, messages, tokenize=True, **options)
        tokens, mask = marked["input_ids"], marked["assistant_masks"]
        asked = self._boundary(tokens, self._render(record, messages[:first]))
        return Example(tokens, [bool(each) and i >= asked for i, each in enumerate(mask)])

    def _after_prompts(
        self, record: DataRecord, messages: Messages, whole: str, endings: dict[int, str]
    ) -> Iterator[Example]:
        """What follows the generation prompt counts, in each turn that `endings` has."""
        whole += endings.get(len(messages) - 1, "")
        spans: dict[int, tuple[int, int]] = {}
        for (previous, _), (turn, ending) in itertools.pairwise([(-1, ""), *endings.items()]):
            if turn > calls.LONG_CHAT and previous in spans:
                # Render only what follows the last answer, if `whole` goes on with just that.
                recent, done = messages[previous : turn + 1], spans[previous][1]
                text, start = self._continuation(
                    record, calls.opening(messages), recent, endings[previous], ending
                )
                if text and whole.startswith(text, done):
                    spans[turn] = done + start, done + len(text)
                    continue
            asked = self._render(record, messages[:turn], add_generation_prompt=True)
            answered = whole
            if turn + 1 < len(messages):
                answered = self._render(record, messages[: turn + 1]) + ending
            if not answered.startswith(asked):
                raise record.error(
                    f"has a message, number {turn + 1}, that the chat template does not write "
                    "after its generation prompt. Pass a --chat-template that marks the "
                    "assistant's text with {% generation %}, as TRL's *_training.jinja do, or set "
                    'the record\'s "chat_template_kwargs", such as {"enable_thinking": false}.'
                )
            span = len(asked), self._end_of_turn(answered)
            if whole.startswith(answered[: span[1]]):
                spans[turn] = span
                continue
            # The template rewrites a turn once it is past, as by dropping its reasoning.
            yield self._marked(record, answered, [span])
            if not spans and turn > calls.LONG_CHAT and self._starts_too_late(asked, whole):
                yield from (Example([0], [False]) for later in endings if later > turn)
                return
        if spans:
            yield self._marked(record, whole, list(spans.values()))

    def _starts_too_late(self, asked: str, whole: str) -> bool:
        """Whether what all later prompts share with this one already fills a sequence."""
        same = itertools.takewhile(bool, map(str.__eq__, asked, whole))
        shared = self._encode(asked[: sum(same)])
        return len(shared) > self._length + 64  # Its last tokens may merge with what follows.

    def _continuation(
        self, record: DataRecord, opening: Messages, recent: Messages, first_end: str, last_end: str
    ) -> tuple[str, int]:
        """The text after `recent`'s first answer, or "", and where its last answer starts in it."""
        with contextlib.suppress(InputError):
            before = self._render(record, opening + recent[:1]) + first_end
            asked = self._render(record, opening + recent[:-1], add_generation_prompt=True)
            answered = self._render(record, opening + recent) + last_end
            done = self._end_of_turn(before)
            if asked.startswith(before[:done]) and answered.startswith(asked):
                return answered[done : self._end_of_turn(answered)], len(asked) - done
        return "", 0

    def _ending(self, record: DataRecord, chat: Messages) -> str:
        """What the last turn needs after it to end in a stop token, which is noted in `stops`."""
        variables = record.fields.get("chat_template_kwargs")
        kind = repr((bool(chat[-1].get("tool_calls")), "tools" in record.fields, variables))
        if kind not in self._endings:
            self._endings[kind] = ""
            with contextlib.suppress(InputError):
                self._endings[kind] = self._find_ending(record, chat)
        return self._endings[kind]

    def _find_ending(self, record: DataRecord, chat: Messages) -> str:
        # A real answer's last token may be part of its content.
        plain = [*chat[:-1], {"role": "assistant", "content": "Yes"}]
        has_calls = bool(chat[-1].get("tool_calls"))
        chat = chat if has_calls else plain
        answered = self._render(record, chat)
        token, ending = self._own_end(record, chat, answered), ""
        if token is None and has_calls and not self._ending(record, plain):
            return ""
        if token is None:  # GLM stops at the next role's token. Without one, the text must end.
            reply = {"role": "tool" if has_calls else "user", "content": "No"}
            end = answered if has_calls else answered[answered.rfind("Yes") :]
            _, found, rest = self._render(record, [*chat, reply]).rpartition(end)
            following = self._encode(rest if found else "")
            if (token := self._added(following)) is None:
                following, token = self._end, self._tokenizer.eos_token_id
            if token is None:
                return ""
            ending = self._tokenizer.decode(following[: following.index(token) + 1])
        self.account.stops.add(token)
        self.account.ends_turns = True
        return ending

    def _own_end(self, record: DataRecord, chat: Messages, answered: str) -> int | None:
        """The token with which the template ends the last turn, if there is one."""
        *earlier, turn = chat
        if _MARKS_TURNS.search(self._template(record)):
            tokens, counted, _ = self._as_marked(record, chat, len(earlier))
        else:
            *_, last = self._after_prompts(record, chat, answered, {len(earlier): ""})
            tokens, counted, _ = last
        edge = max((i + 1 for i, counts in enumerate(counted) if counts), default=len(tokens))
        token = self._added(reversed(tokens[:edge]))
        if token is not None and turn.get("tool_calls"):
            twice = [*earlier, turn | {"tool_calls": turn["tool_calls"] * 2}]
            text = self._tokenizer.decode([token])
            with contextlib.suppress(InputError):  # Some templates take only one call.
                if self._render(record, twice).count(text) > answered.count(text):
                    token = None  # It closes each call, and another may follow.
        return self._added(tokens[edge:]) if token is None else token

    def _added(self, tokens: Iterable[int]) -> int | None:
        """The first of these that is not white space, if it is an added token."""
        token = next((each for each in tokens if self._tokenizer.decode([each]).strip()), None)
        return token if token in self._added_tokens else None

    def _check_variables(self, record: DataRecord) -> None:
        if not isinstance(variables := record.fields.get("chat_template_kwargs", {}), dict):
            raise record.error('has "chat_template_kwargs" that are not an object.')
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters if variables else ()
        if taken := [name for name in variables if name in own and name != "documents"]:
            raise record.error(
                f'has "{taken[0]}" in "chat_template_kwargs", which is an option of the tokenizer '
                "and not a variable of the template. Remove it."
            )

    def _check_written(self, record: DataRecord, messages: Messages, whole: str) -> None:
        """Many templates leave out a message whose role or form they don't know, silently."""
        found = 0
        for index, message in enumerate(messages):
            role, content = message["role"], (message["content"] or "").strip()
            # Some templates write a call without the remark that goes with it.
            if message.get("tool_calls"):
                continue
            said = content.rpartition("</think>")[2].strip()  # Many drop past reasoning.
            if role in ROLES and (at := whole.find(said, found)) >= 0:
                found = at
                continue
            other = message | {"content": f"{content}?"}
            if self._render(record, [*messages[:index], other, *messages[index + 1 :]]) != whole:
                continue
            if role in ("user", "assistant"):
                raise record.error(
                    f"has text in message {index + 1} that the chat template leaves out. Pass a "
                    '--chat-template that writes a "content" which is a string.'
                )
            raise record.error(
                f"has the role {role!r} in message {index + 1}, which the chat template "
                'leaves out. Give it one that the template knows, such as "user".'
            )

    def _end_of_turn(self, text: str) -> int:
        """White space after an end token is the template's: the model has stopped by then."""
        stripped = text.rstrip()
        last = self._encode(stripped[-64:])[-1:]
        return len(stripped if last and last[0] in self._added_tokens else text)

    def _marked(self, record: DataRecord, text: str, spans: Sequence[tuple[int, int]]) -> Example:
        """`spans` are ranges of characters. A token that begins one may begin before it."""
        check_characters(text, record)
        tokens, anchors = self._anchored(text)
        counted = [False] * len(tokens)
        for span in spans:
            start, stop = (self._boundary(tokens, text[:edge], anchors) for edge in span)
            counted[start:stop] = [True] * (stop - start)
            if stop > start > self._length:
                break
        return Example(tokens, counted)

    def _anchored(self, text: str) -> tuple[list[int], list[_Anchor]]:
        """Anchors are searched for, since tracking every token's offset costs a quarter more."""
        tokens, anchors = self._encode(text), []
        if self._backend is None:
            return tokens, []
        places = defaultdict(list)
        for index, token in enumerate(tokens):
            if token in self._added_tokens:
                places[self._added_tokens[token].content].append(index)
        for content, indices in places.items():
            found = list(re.finditer(re.escape(content), text))
            if len(found) == len(indices) and content == content.strip():
                for match, index in zip(found, indices, strict=True):
                    anchors.append(_Anchor(match.end(), match.start(), index))
        return tokens, sorted(anchors)

    def _boundary(self, tokens: list[int], text: str, anchors: Sequence[_Anchor] = ()) -> int:
        """The end of those `tokens` that lie wholly in `text`."""
        last = bisect.bisect(anchors, len(text), key=lambda anchor: anchor.end)
        _, character, start = anchors[last - 1] if last else (0, 0, 0)
        own = self._encode(text[character:])[: len(tokens) - start]
        if last and own[:1] != [tokens[start]]:
            return self._boundary(tokens, text)
        return next(
            (i for i, token in enumerate(own, start) if token != tokens[i]), start + len(own)
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._encode_all([text])[0])

    def _encode_all(self, texts: list[str]) -> list[Any]:
        if self._tokenizer is None:
            return [memoryview(text.encode()) for text in texts]
        if self._backend is not None:  # The same tokens sooner, since it tracks no offsets.
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        return [self._tokenizer.encode(t, add_special_tokens=False, verbose=False) for t in texts]

    def _template(self, record: DataRecord) -> str:
        template = self._tokenizer.get_chat_template(tools=record.fields.get("tools"))
        return _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)

    def _render(self, record: DataRecord, messages: Messages, **options: Any) -> Any:
        variables = record.fields.get("chat_template_kwargs", {})
        options = {"tokenize": False, "tools": record.fields.get("tools"), **variables, **options}
        try:
            template = self._template(record)
            return self._tokenizer.apply_chat_template(messages, chat_template=template, **options)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, RecursionError) as error:
            raise record.error(f"does not fit the chat template: {error}") from error


def _keep_runs(record: DataRecord, counted: list[bool], kept: list[bool]) -> list[bool]:
    """Each run of `counted` tokens is one answer, and `kept` has an entry for each answer."""
    runs = [list(run) for _, run in itertools.groupby(counted)]
    if len(answers := [run for run in runs if run[0]]) != len(kept):
        raise record.error(
            'has a "weight" of 0, and the chat template does not mark one stretch of text for '
            "each answer. Pass a --chat-template that does, or one with no {% generation %}."
        )
    for run, keep in zip(answers, kept, strict=True):
        run[:] = [keep] * len(run)
    return list(itertools.chain.from_iterable(runs))
