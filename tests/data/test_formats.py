import collections
import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pytest
import torch

from isoshard import Corpus
from isoshard.data import formats
from isoshard.data.corpus import shuffled
from isoshard.data.schema import Account
from isoshard.runtime.inputs import InputError

DOCUMENTS = ["Grüße, 世界 🙂\nsecond line\u2028", " indented \n"]
RECORDS = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)


def read(path, encoding=None):
    records = formats.records(path, encoding)
    return "".join(each.fields["text"] + ("" if each.continued else "|") for each in records)


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, mark, newline):
    def saved(name, content):
        return written(tmp_path / name, (mark + content.replace("\n", newline)).encode(encoding))

    assert read(saved("a.txt", DOCUMENTS[0])) == DOCUMENTS[0] + "|"
    spaced = "\n" + RECORDS.replace("}\n", "}\n \t\n")
    for name in "a.jsonl", "A.JSONL", "a.jsonl.txt", "a":
        assert read(saved(name, spaced)) == "|".join(DOCUMENTS) + "|"


def test_joined_files_utf32_and_named_encodings(tmp_path):
    path = tmp_path / "a.jsonl"
    assert read(written(path, '\ufeff{"text": "a"}\n\ufeff{"text": "b"}')) == "a|b|"
    assert read(written(path, '{"text": "é"}'.encode("utf-32"))) == "é|"
    assert read(written(path, '{"text": "é"}'.encode("cp1252")), "cp1252") == "é|"
    with pytest.raises(InputError, match="unknown encoding: klingon"):
        read(path, "klingon")


def test_a_long_first_record_is_recognised_without_a_suffix(tmp_path):
    long = "x" * (2 * formats.PIECE + 1)
    assert read(written(tmp_path / "a", json.dumps({"text": long}))) == long + "|"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"body": "a"}', 'has no "text" field'),
        (b'["text"]', 'has no "text" field'),
        (b'{"text": null}', 'has a "text" that is not a string'),
        (b'{"text": "\\ud83d"}', "has half of a character"),
        (b'{"text": "caf\xe9"}', "is not utf-8 text.*--encoding"),
        (b"[" * 100_000, "has too deep a nesting"),
        (b" " * 300_000, "has 200,000 characters or more"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, complaint):
    monkeypatch.setattr(formats, "MAX_RECORD", 200_000)
    path = written(tmp_path / "a.jsonl", b'{"text": "a"}\r\n\r\n' * 3000 + line + b"\n")
    with pytest.raises(InputError, match=f"a.jsonl, line 6001, {complaint}"):
        read(path)


@pytest.mark.parametrize("item", ["{}", "[]", '"ab"', "0"])
def test_a_line_of_many_values_is_refused_before_it_is_parsed(tmp_path, monkeypatch, item):
    monkeypatch.setattr(formats, "MAX_STRUCTURE", 1000)
    many = ",".join([item] * 100_000)
    assert read(written(tmp_path / "a.jsonl", json.dumps({"text": many}))) == many + "|"
    path = written(tmp_path / "a.jsonl", f'{{"text": "a", "more": [{many}]}}')
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1, has over 1,000 characters outside its strings"):
        read(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * len(many)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.txt", "", "has no text"),
        ("a.txt", "\ufeff \r\n", "has no text"),
        ("a.jsonl", '{"text": ""}', "has no text"),
        ("a.txt", "世界\n".encode("utf-16-le"), "is not utf-8 text.*--encoding"),
        ("a.txt", "cut".encode("utf-16")[:-1], "is not utf-16 text.*--encoding"),
        ("a.zip", b"PK\3\4\0\0", "line 1, is not utf-8 text.*Unpack"),
        ("a.gz", gzip.compress(b"words", mtime=0)[:-9], "Can't read .*ended before"),
    ],
)
def test_files_without_text_are_refused(tmp_path, name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        Corpus([written(tmp_path / name, content)], length=1)


@pytest.mark.parametrize("line", ["no line end ", "short line\n", '{"text": "%s"}\n' % ("a" * 999)])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, line):
    for module in "tokens", "sequences":
        monkeypatch.setattr(f"isoshard.data.{module}.CHUNK", 1 << 14)
    path = written(tmp_path / "a", line * (4_000_000 // len(line)))
    tracemalloc.start()
    assert Corpus([path], length=16).tokens > 3_800_000
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize("sequences", [1, 2, 12, 31])
def test_each_epoch_has_every_sequence_once(tmp_path, sequences):
    np.save(tmp_path / "a.npy", np.arange(3 * sequences + 2))
    corpus = Corpus([tmp_path / "a.npy"], length=3)
    epochs = [corpus.batch(step, sequences, seed=0) for step in range(3)]
    singly = [corpus.batch(step, 1, seed=0) for step in range(3 * sequences)]
    reseeded = corpus.batch(0, sequences, seed=1)
    for epoch in epochs:
        assert sorted(epoch.tolist()) == [list(range(3 * i, 3 * i + 4)) for i in range(sequences)]
    assert torch.equal(torch.cat(singly), torch.cat(epochs))
    if sequences > 2:
        assert not torch.equal(epochs[0], epochs[1])
        assert not torch.equal(epochs[0], reseeded)


def test_batches_mix_the_halves_of_the_data_as_chance_does():
    for seed in 0, 1, 69:
        draws = [shuffled(position, 20_000, seed) < 10_000 for position in range(8 * 400)]
        shares = torch.tensor(draws).view(-1, 8).sum(1).double()
        assert (shares.mean(), shares.var()) == pytest.approx((4, 2), abs=0.35)  # binomial


def test_every_order_is_as_likely():
    orders = (tuple(shuffled(4 * epoch + i, 4, 0) for i in range(4)) for epoch in range(720))
    counts = collections.Counter(orders)
    assert len(counts) == 24
    assert sum((count - 30) ** 2 / 30 for count in counts.values()) < 50  # chi-squared, p = 0.001


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.csv.00", ",")]
)
def test_tables_are_records(tmp_path, name, delimiter):
    documents = [*DOCUMENTS, 'He said "a,b;\tc"', "x" * 200_000]
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows(
        [("", "Text "), *enumerate(documents), ("", "")]
    )
    path, account = written(tmp_path / name, table.getvalue().encode("utf-8-sig")), Account()
    assert read(path) == "|".join(documents) + "|"
    list(formats.records(path, account=account))
    assert str(account).endswith('between its columns, 4 records; ignored ""')


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tsv", "text\na, b\n", "a, b|"),
        ("a.csv", '\nid, text\n1, "a, b"\n', "a, b|"),
        ("a.csv", 'id,text\n1, a\n2," ""b"""\n', ' a| "b"|'),
        ("a.json.txt", json.dumps([{"id": 1, "text": "a"}], indent=2), "a|"),
        ("a.txt", "text\nis one word", "text\nis one word|"),
        ("a.txt", "Text, as they all say, is cheap", "Text, as they all say, is cheap|"),
        ("a.txt", "[1] {a}", "[1] {a}|"),
    ],
)
def test_content_tells_records_from_prose(tmp_path, name, content, expected):
    assert read(path := written(tmp_path / name, content)) == expected
    assert [record.fields for record in formats.records(path, plain=True)] == [{"text": content}]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "question,answer\na,b", "begins with 'question,answer', and not with a header"),
        ("a.csv", 'text\n"a\nb"\nc,d', "line 4, has 2 cells, not 1"),
        ("a.csv", 'text\na\n"b\nc', "line 3, is not a table's row"),
        ("a.csv", 'id,text\n1, "a"', "line 2, has quotes that may be"),
        ("a.tsv", 'text\tid\n"Hi\t1\nb\t2\nsize 5"\t3', "line 2, has quotes that may be"),
        ("a.csv", "text,text\na,b", 'has "text" twice'),
        ("a.csv", "prompt,completion\n\"[{'role': 'user'}]\",b", 'in "prompt", is not JSON'),
        ("a.jsonl.00", '{"question": "a", "output": "b"}', 'but "question", "output"'),
    ],
)
def test_records_that_cannot_be_read_are_not_taken_for_text(tmp_path, name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        read(written(tmp_path / name, content))


@pytest.mark.parametrize(
    ("item", "complaint"),
    [
        ('{"text": "\\ud83d"}', "has half of a character"),
        ('{"text": "\\q"}', "is not JSON: Invalid .escape"),
        ('{"text": "a", "score": NaN}', "is not JSON: Unexpected symbol 'N"),
        ('{"text": "a" "b"}', "is not JSON"),
        ("7", 'has no "text" field'),
        ("[" * 200_000, "has over 1,000 characters outside its strings"),
    ],
    ids=range(6),
)
def test_a_bad_item_of_an_array_is_named(tmp_path, monkeypatch, item, complaint):
    monkeypatch.setattr(formats, "MAX_STRUCTURE", 1000)
    good = json.dumps({"text": 'a {"b', "hash": 2**64 - 1, "more": [{"c": 1.5}]}) + ", "
    with pytest.raises(InputError, match=f"a.json, record 3001, {complaint}"):
        read(written(tmp_path / "a.json", f"[{good * 3000}{item}]"))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_array_on_one_line_is_streamed(tmp_path):
    path = written(tmp_path / "a.json", json.dumps([{"text": "a" * 9999}] * 400))
    assert next(formats.records(path)).where.endswith("record 1")  # and the rest is left unread
    tracemalloc.start()
    assert sum(len(record.fields["text"]) for record in formats.records(path)) == 9999 * 400
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000
