"""From records to packed sequences, and which tokens count."""

import itertools
import json
import random
import runpy
from pathlib import Path

import pytest
from support.language_models import TEMPLATE, byte_tokenizer

from isoshard import Corpus
from isoshard.data import formats
from isoshard.data.examples import Encoder
from isoshard.data.schema import IGNORED, Account, DataRecord, understood
from isoshard.runtime.inputs import InputError


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": turn} for turn in turns]


def show(tokenizer, example):
    """Its text, with what counts in brackets."""
    runs = itertools.groupby(zip(*example[:2], strict=True), key=lambda pair: pair[1])
    texts = ((counts, tokenizer.decode([token for token, _ in run])) for counts, run in runs)
    return "".join(f"[{each}]" if counts else each for counts, each in texts)


def shown(fields, template=TEMPLATE):
    tokenizer = byte_tokenizer(template)
    (examples,) = Encoder(tokenizer).examples([DataRecord("a, line 3", fields)])
    return [show(tokenizer, each) for each in examples]


MARKED = TEMPLATE.replace(
    "{{ m.content }}<end>",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %}",
)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_only_answers_count(template):
    turns = chat("Hi", "Grüße", "a:", "Hi")
    assert shown({"messages": turns}, template) == [
        "u:Hi<end>\na:[Grüße<end>]\nu:a:<end>\na:[Hi<end>]\n"
    ]
    assert shown({"prompt": turns[:3], "completion": turns[3:]}, template) == [
        "u:Hi<end>\na:Grüße<end>\nu:a:<end>\na:[Hi<end>]\n"
    ]
    assert shown({"prompt": "1+1=", "completion": "2"}, template) == ["1+1=[2<end>]"]
    assert shown({"text": "All"}, template) == ["[All<end>]"]


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
def test_answers_of_weight_0_and_content_in_parts(template):
    parts = [{"type": "text", "text": "g"}, {"type": "text", "text": "ood"}]
    turns = chat("1", parts, "2", "bad", "3", "fine")
    turns[3]["weight"], turns[5]["weight"] = 0, 1
    assert shown({"messages": turns}, template) == [
        "u:1<end>\na:[good<end>]\nu:2<end>\na:bad<end>\nu:3<end>\na:[fine<end>]\n"
    ]


def test_a_template_is_not_shown_a_system_message_alone():
    strict = "{{ raise_exception('No user') if messages[-1].role == 'system' }}" + MARKED
    turns = [{"role": "system", "content": "0"}, *chat("1", "x")]
    assert shown({"messages": turns}, strict) == ["s:0<end>\nu:1<end>\na:[x<end>]\n"]


def test_templates_that_rewrite_past_turns_or_read_the_date():
    forgetful = TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('|')[-1]"
    )
    assert shown({"messages": chat("1", "hm|x", "2", "so|y")}, forgetful) == [
        "u:1<end>\na:[hm|x<end>]\n",
        "u:1<end>\na:x<end>\nu:2<end>\na:[so|y<end>]\n",
    ]
    dated = "{{ strftime_now('%Y') }}{{ tools[0].name }}" + TEMPLATE
    fields = {"messages": chat("1", "x"), "tools": [{"name": "f"}]}
    assert shown(fields, dated) == ["2025fu:1<end>\na:[x<end>]\n"]


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [*chat("Hi"), {"role": "assistant", "tool_calls": calls}]}


def writing_calls(how):
    call = "{% for c in (m.tool_calls or [])[:1] %}{{ " + how + " }}{% endfor %}"
    return TEMPLATE.replace("<end>", call.replace("ARGS", "c.function.arguments") + "<end>")


@pytest.mark.parametrize("how", ["ARGS | tojson", "'' + ARGS", "ARGS", "dict(ARGS) | tojson"])
def test_arguments_are_written_as_json_once(how):
    for arguments in {"é": True}, '{"é": true}':
        assert shown(calling(arguments), writing_calls(how)) == [
            'u:Hi<end>\na:[{"é": true}<end>]\n'
        ]


def test_a_template_that_writes_calls_only_without_content():
    template = writing_calls("ARGS if m.content is not string").replace(
        "m.content }}", "m.content or '' }}"
    )
    assert shown(calling({"x": 1}), template) == ['u:Hi<end>\na:[{"x": 1}<end>]\n']


def test_a_record_sets_the_templates_variables(tmp_path):
    thinking = TEMPLATE.replace("a:", "a:{{ 'hm' if think is not false }}")
    for variables in {"think": False}, '{"think": false}':
        record = {"messages": chat("1", "x"), "chat_template_kwargs": variables}
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        (record,) = formats.records(tmp_path / "a.jsonl")
        assert shown(record.fields, thinking) == ["u:1<end>\na:[x<end>]\n"]


@pytest.mark.parametrize(
    ("fields", "template", "complaint"),
    [
        (calling({}), TEMPLATE, "call of a tool in message 2 that the chat template leaves out"),
        (calling({}, {}), writing_calls("ARGS"), "call of a tool in message 2"),
        ({"messages": [*chat("a"), {**chat("a", "b")[1], "tool_calls": "f"}]}, TEMPLATE, "list of"),
        ({"messages": chat("Hi", "x")}, TEMPLATE.replace("content", "content.text"), "text in m"),
        ({"messages": chat("a", "b"), "chat_template_kwargs": [1]}, TEMPLATE, "not an object"),
        ({"messages": chat("a", "b"), "chat_template_kwargs": {"tokenize": 1}}, TEMPLATE, "Remove"),
        ({"messages": "Hi"}, TEMPLATE, "not a list of messages"),
        ({"messages": [{"from": "human"}]}, TEMPLATE, 'no "role" in message 1'),
        ({"messages": chat("Hi", 3)}, TEMPLATE, '"content" in message 2'),
        ({"messages": chat([{"type": "image"}], "x")}, TEMPLATE, '"content" in message 1'),
        ({"messages": [{**chat("Hi")[0], "weight": 0.5}]}, TEMPLATE, '"weight" other than'),
        (
            {"messages": [*chat("a", "b"), {"role": "assistant", "content": "c", "weight": 0}]},
            "{% generation %}" + TEMPLATE + "{% endgeneration %}",
            "one stretch of text for each answer",
        ),
        ({"messages": [{"role": "User ", "content": "a"}]}, TEMPLATE, 'message 1. Write "user"'),
        (
            {"messages": [{"role": "human", "content": "a"}, *chat("a", "b")]},
            TEMPLATE.replace("in messages", "in messages if m.role != 'human'"),
            "'human' in message 1, which the chat template leaves out",
        ),
        ({"messages": chat("Hi")}, TEMPLATE, "no answer"),
        ({"messages": chat("Hi", "\ud83d")}, TEMPLATE, "half of a character"),
        ({"prompt": "Hi", "completion": chat("x")}, TEMPLATE, "both strings"),
        ({"messages": chat("a", "b")}, None, "no chat template"),
        ({"messages": chat("a", "b")}, "{{ raise_exception('No users') }}", "template: No users"),
        ({"messages": chat("a", "b")}, TEMPLATE.replace("a:", "a:hm"), "generation prompt"),
    ],
    ids=range(20),
)
def test_a_bad_record_is_named(fields, template, complaint):
    with pytest.raises(InputError, match=f"a, line 3, .*{complaint}"):
        shown(fields, template)


@pytest.mark.parametrize("piece", [1, 7, 1 << 16])
def test_every_format_gives_the_same_records(tmp_path, monkeypatch, piece):
    import pyarrow
    import pyarrow.parquet

    rows = [{"messages": chat('"}],\\', "é\\"), "id": [1]}, {"prompt": "[", "completion": "]"}] * 3
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "b.json").write_text(json.dumps(rows, indent=2), encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.table(pyarrow.array(rows)), tmp_path / "a.parquet")
    (tmp_path / "unnamed").write_bytes((tmp_path / "a.parquet").read_bytes())
    monkeypatch.setattr(formats, "PIECE", piece)
    places = dict.fromkeys(["a.json", "b.json"], "record") | {"a.jsonl": "line"}
    for path in tmp_path.iterdir():
        records = list(formats.records(path))
        assert [r.fields for r in records] == [{k: r[k] for k in r if k != "id"} for r in rows]
        assert records[4].where == f"{path}, {places.get(path.name, 'row')} 5"


def test_an_empty_text_does_not_hide_a_chat(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "", "messages": chat("a", "b")}))
    (record,) = formats.records(tmp_path / "a.jsonl")
    assert shown(record.fields) == ["u:a<end>\na:[b<end>]\n"]


def test_the_examples_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/make_chats.py"))
    trained, held_out = (
        {shown(record.fields)[0] for record in formats.records(Path(name))}
        for name in ("chats.jsonl", "held-out.jsonl")
    )
    assert (len(trained), len(held_out - trained)) == (21, 3)
    assert all("[Ahoy! " in each for each in trained)


def test_calls_of_tools_come_out_of_parquet_as_they_went_in(tmp_path):
    import pyarrow
    import pyarrow.parquet

    rows = [
        {"messages": [{"role": "assistant", "tool_calls": [{"arguments": {key: 1}}]}]}
        | {"tools": [{"name": key}]}
        for key in "ab"
    ]
    tools = [json.dumps(row["tools"]) for row in rows]
    structs = pyarrow.array([row["messages"] for row in rows])
    texts = pyarrow.array([json.dumps(row["messages"][0]) for row in rows], pyarrow.json_())
    for messages in structs, pyarrow.ListArray.from_arrays([0, 1, 2], texts):
        table = pyarrow.table({"messages": messages, "tools": tools})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        assert [record.fields for record in formats.records(tmp_path / "a.parquet")] == rows


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", '[{"text": "a"}, {"text": b}]', "record 2, is not JSON"),
        ("a.json", '[{"text": "a"},]', "record 2, is not JSON"),
        ("a.json", '[{"text": "a"}, {"prompt": "b"}]', 'record 2, has no "text".*but "prompt"'),
        ("a.json", '[{"text": "a"}, {"text": "]', "record 2, is cut short"),
        ("a.json", '[{"text": "a"}]\n[]', "not one JSON array"),
        ("a.json", '[{"text": "' + "a" * 300_000, "record 1, has 200,000 characters or more"),
        ("a.json", " [ ] ", "has no text"),
        ("a.parquet", "words", "Can't read"),
        ("a", '{"prompt": "a", "completion": "b"}', "line 1, .* Pass --packing apart"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, name, content, complaint):
    monkeypatch.setattr(formats, "MAX_RECORD", 200_000)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=complaint):
        Corpus([tmp_path / name], length=1, packing="joined")


@pytest.mark.parametrize("several", [False, True])
def test_packing_keeps_each_example_whole_and_once(tmp_path, several):
    draw, numbers, examples = random.Random(0), itertools.count(1), []
    for _ in range(300):
        tokens = list(itertools.islice(numbers, draw.randint(3, 12)))
        examples.append({"input_ids": tokens, "labels": [IGNORED, IGNORED, *tokens[2:]]})
    long = list(range(5000, 5040))
    others = [{"input_ids": long, "loss_mask": [t > n for t in long]} for n in (5001, 5020, 0)]
    (path := tmp_path / "a.json").write_text(json.dumps(examples + others))
    packing, found = "apart" if several else "none", []
    packed = Corpus([path], length=16, packing=packing, vocabulary=6000)
    for inputs, targets, positions in packed.batch(0, packed.sequences, seed=0).tolist():
        for token, target, position in zip(inputs, targets, positions, strict=True):
            found += [[]] * (position == 0)
            assert position < 16
            if token:
                assert position == len(found[-1])
                found[-1].append((token, target))
            else:
                assert target == IGNORED
    expected = [
        [(t, t + 1 if i else IGNORED) for i, t in enumerate(e["input_ids"][:-1])] for e in examples
    ]
    expected.append([(t, t + 1 if t > 5000 else IGNORED) for t in long[:16]])
    expected += [[(t, t + 1) for t in long[:-1][start : start + 16]] for start in (0, 16, 32)]
    assert sorted(found) == sorted(expected)
    assert "1 examples are cut short, and 1 are left out" in packed.summary[-1]
    assert (packed.tokens > 0.9 * 16 * packed.sequences) == several


def meant(account=None, **fields):
    record = understood(fields, "a, line 3", account or Account())
    return record and shown(record.fields)[0]


def test_a_system_field_comes_first():
    turns, expected = chat("1", "x"), "s:Be brief<end>\nu:1<end>\na:[x<end>]\n"
    assert meant(system="Be brief", messages=turns) == expected
    assert meant(system_prompt="Be brief", prompt=turns[:1], completion=turns[1:]) == expected
    turns.insert(0, {"role": "system", "content": "Be brief"})
    assert meant(system="Be brief", messages=turns) == meant(system="", messages=turns) == expected
    assert meant(system="Be brief", prompt="1", completion="x") == "Be brief\n\n1[x<end>]"


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"kto_tag": "FALSE"}, {"weight": 0}, {"train": 0}, {"masked": True}]
)
def test_what_is_marked_as_unwanted_is_not_learnt(mark):
    account, turns = Account(form="JSON lines"), chat("1", "bad", "2", "good")
    assert meant(account, messages=turns, **mark) is None
    assert meant(account, prompt="1", completion="x", label=True, id=3) == "1[x<end>]"
    assert str(account) == (
        'read as JSON lines, 2 records; left out 1 marked as not to be learnt; ignored "id"'
    )
    assert meant(text="spam", **mark) == "[spam<end>]"
    turns[1] |= mark
    assert meant(messages=turns) == "u:1<end>\na:bad<end>\nu:2<end>\na:[good<end>]\n"


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ({"label": 0}, "Write true or false"),
        ({"weight": 0.5}, "Write true or false"),
        ({"images": ["a.png"]}, "would not be shown"),
        ({"history": [["a", "b"]]}, "would not be shown"),
        ({"system": "other"}, "another system message"),
    ],
)
def test_fields_whose_meaning_would_be_lost_are_refused(more, complaint):
    with pytest.raises(InputError, match=complaint):
        meant(messages=[{"role": "system", "content": "0"}, *chat("1", "x")], **more)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED], ids=["plain", "marked"])
@pytest.mark.parametrize(("end", "stops"), [("<stop>", {257}), ("END", {256})])
def test_the_token_that_ends_a_turn_is_found(template, end, stops):
    tokenizer = byte_tokenizer(template.replace("<end>", end))
    tokenizer.add_tokens(["<stop>", "</answer>"])
    encoder = Encoder(tokenizer)
    list(encoder.examples([DataRecord("a", {"messages": chat("1", "x</answer>")})]))
    assert encoder.account.stops == stops


def taught(template, messages, **more):
    """The examples as `shown` gives them, the stop tokens, and whether the reading is new."""
    tokenizer, account = byte_tokenizer(template), Account()
    tokenizer.add_tokens(["<user>", "<assistant>", "<tool>", "</call>", "<eom>"])
    encoder = Encoder(tokenizer)
    (examples,) = encoder.examples([understood({"messages": messages, **more}, "a", account)])
    stops = sorted(tokenizer.decode([token]) for token in encoder.account.stops)
    return [show(tokenizer, each) for each in examples], stops, account.reread


WITH_A_CALL = [*calling({})["messages"], {"role": "tool", "content": "r"}, chat("", "x")[1]]


def test_a_calls_own_end_token_is_a_stop_token():
    end = "{{ 'f</call>' * (m.tool_calls or []) | length }}"
    end += "{{ '<eom>' if m.tool_calls and builtin else '<end>' }}"
    template = TEMPLATE.replace("<end>", end)
    assert taught(template, WITH_A_CALL)[1] == ["<end>"]
    assert taught(template, WITH_A_CALL, chat_template_kwargs={"builtin": 1}) == (
        ["u:Hi<end>\na:[f</call><eom>]\nt:r<end>\na:[x<end>]\n"],
        ["<end>", "<eom>"],
        False,
    )


@pytest.mark.parametrize("marked", [False, True])
def test_without_an_end_token_the_next_roles_is_taught(marked):
    said = "{{ m.content }}{{ 'f</call>' * (m.tool_calls or []) | length }}"
    answer = "{% generation %}" + said + "{% endgeneration %}" if marked else said
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        + answer
        + "{% else %}"
        "{{ m.content }}{% endif %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    examples, stops, reread = taught(template, WITH_A_CALL + chat("2", "y"))
    assert examples == [
        "<user>Hi<assistant>[f</call><tool>]r<assistant>[x<user>]2<assistant>[y<user>]"
    ]
    assert stops == ["<tool>", "<user>"] and reread
    assert taught(template, WITH_A_CALL[:2])[0] == ["<user>Hi<assistant>[f</call><tool>]"]


def test_without_a_roles_token_the_end_of_text_is_taught():
    assert shown({"messages": chat("1", "x", "2", "y")}, TEMPLATE.replace("<end>", "")) == [
        "u:1\na:[x\n<end>]",
        "u:1\na:x\nu:2\na:[y\n<end>]",
    ]


def test_an_end_token_outside_the_marks_is_taught():
    template = MARKED.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>")
    assert shown({"messages": chat("1", "x", "2", "y")}, template) == [
        "u:1<end>\na:[x<end>]\nu:2<end>\na:[y<end>]\n"
    ]


def test_sharegpts_calls_and_marks():
    said = [("system", "0"), ("human", "Hi"), ("function_call", '{"name": "f", "arguments": {}}')]
    said += [("observation", "r"), ("gpt", "bad"), ("Human", "2"), ("gpt", "x")]
    turns = [{"from": who, "value": value} for who, value in said]
    turns[4]["weight"] = 0
    record = understood({"conversations": turns}, "a", Account())
    assert shown(record.fields, writing_calls("c.function.name")) == [
        "s:0<end>\nu:Hi<end>\na:[f<end>]\nt:r<end>\na:bad<end>\nu:2<end>\na:[x<end>]\n"
    ]


def long_chat(rounds):
    turns = [{"role": "system", "content": "0"}]
    for number in range(rounds):
        turns += chat(f"q{number}", f"a|{number}")
        if number % 3 == 1:
            turns[-1]["weight"] = 0
        if number % 5 == 2:
            turns[-1:-1] = [calling({"n": number})["messages"][1], {"role": "tool", "content": "r"}]
    return {"messages": turns}


CALLING = writing_calls("ARGS | tojson")


@pytest.mark.parametrize(
    "template",
    [
        CALLING,
        CALLING.replace("{{ m.role[0] }}", "{{ loop.index if m.role == 'user' }}{{ m.role[0] }}"),
        CALLING.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]"),
        CALLING.replace("<end>", ""),
    ],
    ids=["plain", "numbered", "forgetful", "endless"],
)
def test_a_long_chats_shortcuts_change_nothing(monkeypatch, template):
    quick = shown(long_chat(14), template)
    monkeypatch.setattr("isoshard.data.calls.LONG_CHAT", 1000)
    assert quick == shown(long_chat(14), template)


FORGETFUL = TEMPLATE.replace(
    "m.content", "m.content if loop.last else m.content.split('</think>')[-1]"
)


def reasoning(tmp_path, rounds, template):
    turns = chat(*[each for n in range(rounds) for each in (f"q{n}", f"hm</think>{n}")])
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    return Corpus([tmp_path / "a.jsonl"], byte_tokenizer(template), length=150)


@pytest.mark.parametrize("template", [FORGETFUL, TEMPLATE.replace("<end>", "")], ids=range(2))
def test_answers_past_the_length_need_not_be_found(tmp_path, monkeypatch, template):
    quick = reasoning(tmp_path, 30, template)
    monkeypatch.setattr("isoshard.data.tokens.Encoder", lambda tokenizer, _: Encoder(tokenizer))
    slow = reasoning(tmp_path, 30, template)
    assert (quick.checksum, quick.summary) == (slow.checksum, slow.summary)


@pytest.mark.parametrize("template", [None, FORGETFUL, TEMPLATE.replace("<end>", "")], ids=range(3))
def test_a_chats_work_is_linear_in_its_turns(tmp_path, monkeypatch, template):
    sizes, render, encode = [], Encoder._render, Encoder._encode
    monkeypatch.setattr(
        Encoder, "_encode", lambda e, text: sizes.append(len(text)) or encode(e, text)
    )
    monkeypatch.setattr(
        Encoder,
        "_render",
        lambda e, r, ms, **o: sizes.append(20 * len(ms)) or render(e, r, ms, **o),
    )
    totals = []
    for rounds in 30, 300:
        sizes.clear()
        if template:
            reasoning(tmp_path, rounds, template)
        else:
            shown(long_chat(rounds), CALLING)
        totals.append(sum(sizes))
    assert totals[1] < 11 * totals[0]
