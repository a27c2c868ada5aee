"""Every form of the same examples gives the same batches, and mixtures keep their shares."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from support.language_models import byte_tokenizer

from isoshard import Corpus
from isoshard.data import formats
from isoshard.data.formats import zstd
from isoshard.runtime.inputs import InputError

TOKENIZER = byte_tokenizer()
TEXTS = [f"Grüße {number}\n" * (number % 5 + 1) for number in range(24)]
PAIRS = [(f"Add one\n\n{number}", str(number + 1)) for number in range(24)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else lines(content))
    return name


def containers(rows):
    """The rows in each kind of file, and as shards."""
    yield written("a.jsonl", rows)
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items():
        yield written(f"a.jsonl.{suffix}", b"".join(module.compress(lines([r])) for r in rows))
    yield written("unnamed", zstd.compress(json.dumps(rows).encode()))
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows
    )
    yield written("a.csv.gz", gzip.compress(text.getvalue().encode()))
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=5)
    yield "a.parquet"
    for new in pyarrow.ipc.new_file, pyarrow.ipc.new_stream:
        with new(f"{new.__name__}.arrow", table.schema) as file:
            file.write_table(table, 7)
        yield f"{new.__name__}.arrow"
    for number in range(13):  # The last is empty, and 10 comes after 9.
        written(f"shards/deep/part-{number}.jsonl", rows[2 * number : 2 * number + 2])
    for other in "README.txt", "notes.md", ".hidden.txt", "run/log.jsonl", "run/.isoshard/a":
        written(f"shards/{other}", b"not data")
    yield from ("shards", "shards/**/part-*")


def same(first, second):
    assert (first.checksum, first.sequences) == (second.checksum, second.sequences)
    assert torch.equal(first.batch(0, first.sequences), second.batch(0, first.sequences))


def read(name, **options):
    return Corpus([name], TOKENIZER, length=32, **options)


def test_text_in_any_form():
    tokens = [TOKENIZER.encode(text + "<end>") for text in TEXTS]
    expected = read(written("texts.jsonl", [{"text": text} for text in TEXTS]))
    flat = np.concatenate(tokens)
    assert next(expected.in_order(2)).tolist() == [flat[:33].tolist(), flat[32:65].tolist()]
    for name in containers([{"text": text} for text in TEXTS]):
        same(read(name), expected)
    for number, text in enumerate(TEXTS):
        written(f"plain/{number}.txt", text.encode())
    written("halves/0.jsonl", [{"input_ids": each} for each in tokens[:9]])
    np.save("halves/1.npy", np.concatenate(tokens[9:]).astype(">i2"))
    header = np.array([20240520, 1, len(flat)] + [0] * 253, "<i4").tobytes()
    names = ["plain", "halves", written("llm.c.bin", header + flat.astype("<u2").tobytes())]
    names += [written("labels.jsonl", [{"input_ids": each, "labels": each} for each in tokens])]
    names += [written(f"{kind}.bin", flat.astype(kind).tobytes()) for kind in ("u2", "u4", "i8")]
    for name in names:
        same(read(name), expected)
    assert read("u4.bin").summary == ["u4.bin: read as uint32 tokens"]
    assert read("shards").summary == [
        "shards: 13 files read as JSON lines, 24 records; skipped 3 by name, such as README.txt"
    ]


def test_a_long_text_is_cut_alike_in_a_record_and_in_its_own_file(monkeypatch):
    monkeypatch.setattr("isoshard.data.formats.PIECE", 40)
    text = "".join(TEXTS)
    plain = read(written("a.txt", text.encode()), packing="apart")
    same(read(written("a.jsonl", [{"text": text}]), packing="apart"), plain)


def test_chats_in_any_form():
    chats, shared, alpaca, tokenized, masked = [], [], [], [], []
    for asked, said in PAIRS:
        turns = {"user": asked, "assistant": said}
        chats.append({"messages": [{"role": role, "content": turns[role]} for role in turns]})
        turns = {"human": asked, "gpt": said}
        shared.append({"conversations": [{"from": who, "value": turns[who]} for who in turns]})
        alpaca.append({"instruction": "Add one", "input": asked.split()[-1], "output": said})
        prompt, answer = TOKENIZER.encode(f"u:{asked}<end>\na:"), TOKENIZER.encode(f"{said}<end>")
        tokenized.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        mask = [0] * len(prompt) + [1] * len(answer)
        padded = {"input_ids": [0, *prompt, *answer], "attention_mask": [0] + [1] * len(mask)}
        masked.append({"text": "ignored", "completion_mask": [1, *mask], **padded})
    expected = read(written("chats.jsonl", chats))
    for rows in shared, alpaca, tokenized, masked:
        for name in containers(rows):
            if rows is shared or name.endswith(("csv.gz", "parquet")):
                same(read(name), expected)
    pairs = [{"prompt": f"{asked}\n\n", "completion": said} for asked, said in PAIRS]
    # Without a template, Alpaca's records are pairs.
    same(*(Corpus([written("b.jsonl", rows)], length=32) for rows in (alpaca, pairs)))


def test_a_folder_that_datasets_saved():
    import datasets

    rows = [{"text": text} for text in TEXTS]
    saved = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=saved, test=saved).save_to_disk("both", num_shards={"train": 3})
    datasets.load_from_disk("both/train").map(lambda row: {"text": "another"})
    assert list(Path("both/train").glob("cache-*.arrow"))
    same(read("both/train"), read(written("a.jsonl", rows)))
    with pytest.raises(InputError, match="Name one of: both/test, both/train"):
        read("both")


def test_a_folder_with_splits_needs_a_pattern(monkeypatch, tmp_path):
    for name in "train-00000-of-00001", "validation-00000-of-00001":
        written(f"hub/data/{name}.txt", name.encode() * 9)
    with pytest.raises(InputError, match=r"seems to have splits.* 'hub/\*\*/\*train\*'"):
        read("hub")
    monkeypatch.setenv("HOME", str(tmp_path))
    same(read("~/hub/**/*train*"), read("hub/data/train-00000-of-00001.txt"))


@pytest.mark.parametrize("vocabulary", [65_536, 128_256])
def test_another_tokenizers_tokens_are_not_read_as_narrower_ones(vocabulary):
    np.array([*range(1, 99), 151_643], "<u4").tofile("a.bin")
    with pytest.raises(InputError, match=r"read as uint32, .* token 98 is 151643"):
        read("a.bin", vocabulary=vocabulary)
    with pytest.raises(InputError, match="in a type that can hold them all"):
        read(written("b.bin", b"any bytes at all"), vocabulary=vocabulary + 1)


def test_a_table_without_known_columns_is_named():
    pyarrow.parquet.write_table(pyarrow.table({"content": TEXTS}), "a.parquet")
    with pytest.raises(InputError, match=r"a.parquet has the columns \['content'\]"):
        read("a.parquet")


def test_parquet_is_read_in_bounded_memory():
    texts = [random.Random(number).randbytes(2000).hex() for number in range(2500)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), "a.parquet", row_group_size=100)
    tracemalloc.start()  # What Arrow reads from a Python file is Python's memory.
    assert sum(1 for _ in formats.records(Path("a.parquet"))) == 2500
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4_000_000


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", [{"input_ids": [1, 257]}], "line 1, has the token 257, for which"),
        ("a.jsonl", [{"input_ids": [1, -100]}], "has the token -100"),
        ("a.jsonl", [{"input_ids": [1, 2.5]}], "not a list of whole numbers"),
        ("a.jsonl", [{"input_ids": [[1, 2]]}], "not a flat list"),
        ("a.jsonl", [{"input_ids": [1, 2], "labels": [2]}], "a number for each token"),
        ("a.jsonl", [{"input_ids": [1, 2], "labels": [2, -100]}], "Do not shift"),
        ("a.jsonl", [{"conversations": [{"from": "bard", "value": "a"}]}], "from 'bard'"),
        ("a.jsonl", [{"instruction": "a", "output": 3}], "not a string"),
        ("a.bin", b"plain text", "is not a list of tokens below 257"),
        ("a.bin", b"\1\0\1", "is not a list of tokens"),
        ("a.bin", b"", "has no text"),
        ("a.bin.gz", gzip.compress(b"\1\0", mtime=0), "can't be mapped"),
        ("a.xz", lzma.compress(b"words" * 99)[:40], "Can't read a.xz"),
        ("a.zst", zstd.compress(b"words" * 99)[:-2], "Can't read a.zst"),
        ("only/a.md", b"words", "no file that is named as data"),
    ],
    ids=range(15),
)
def test_bad_data_is_named(name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        read(Path(written(name, content)).parts[0])


@pytest.mark.parametrize("array", [np.ones((2, 99), int), np.ones(99), np.array([{}])])
def test_only_flat_arrays_of_integers_are_tokens(array):
    np.save("a.npy", array)
    with pytest.raises(InputError, match=r"flat array of integers|Python objects"):
        read("a.npy")


def test_flat_files_are_not_copied_even_among_chats():
    np.save("a.npy", np.arange(400_000) % 200)
    written("b.jsonl", [{"prompt": asked, "completion": said} for asked, said in PAIRS])
    corpus = Corpus(["a.npy", "b.jsonl"], length=32, weights=[1, 1], cache="cache")
    assert sum(path.stat().st_size for path in Path("cache").rglob("*/*")) < 20_000
    inputs, targets, positions = corpus.batch(0, 2)[1]
    assert torch.equal(targets, (inputs + 1) % 200) and positions.tolist() == list(range(32))
    np.save("a.npy", np.arange(400_000) % 100)
    with pytest.raises(InputError, match=r"a\.npy changed while it was in use"):
        corpus.batch(1, 2)


def numbered(weights, names="abc"):
    """Source a has the sequences 0 to 6, b 100 to 110, and c 200 to 204."""
    for name, first, count in ("a", 0, 7), ("b", 100, 11), ("c", 200, 5):
        if not Path(f"{name}.npy").exists():
            np.save(name, np.arange(first, first + count + 1))
    return Corpus([f"{name}.npy" for name in names], length=1, weights=weights)


def drawn(corpus, steps, size=10):
    return [first for step in steps for first in corpus.batch(step, size, 3)[:, 0].tolist()]


def test_a_mixture_keeps_its_shares_and_each_sources_epochs():
    corpus = numbered([0.5, 0.3, 0.2])
    for step in 0, 1, 10**9:
        assert Counter(first // 100 for first in drawn(corpus, [step])) == {0: 5, 1: 3, 2: 2}
    order = drawn(corpus, range(8))
    assert order == drawn(corpus, range(80), size=1) == drawn(numbered([5, 3, 2]), range(8))
    assert [first for first in order if first // 100 == 1] == drawn(numbered(None, "b"), [0], 24)
    assert corpus.sequences == 23 and corpus.checksum != numbered([5, 2, 3]).checksum
    same(numbered([0, 2, 0]), numbered(None, "b"))
    for weights in [1, 1], [1, -1, 1], [0, 0, 0], [1, 1, float("nan")]:
        with pytest.raises(InputError, match="one --data-weight for each of the 3"):
            numbered(weights)


def test_in_another_mixture_each_source_goes_on_where_it_was():
    order, state = [], None
    phases = [([7, 3], "ab"), ([1, 1], "ca"), ([1, 1], "ca"), ([1, 2, 3], "bca")]
    for step, phase in enumerate(phases):
        corpus = numbered(*phase)
        if state:
            corpus.load_state_dict(json.loads(state))
        order += drawn(corpus, [step])
        state = json.dumps(corpus.state_dict())
    for number, name in enumerate("abc"):
        own = [first for first in order if first // 100 == number]
        assert own == drawn(numbered(None, name), [0], len(own))


def test_text_goes_on_where_it_was_when_chats_join_its_mixture():
    written("a.jsonl", [{"text": text} for text in TEXTS])
    written("b.jsonl", [{"prompt": asked, "completion": said} for asked, said in PAIRS])
    text, both = (
        read("a.jsonl"),
        Corpus(["a.jsonl", "b.jsonl"], TOKENIZER, length=32, weights=[1, 1]),
    )
    both.load_state_dict(text.state_dict())
    pair, row = both.batch(2, 2)
    assert both.packing == "mixed" and torch.equal(row[0], text.batch(4, 1)[0, :-1])
    assert torch.equal(pair, read("b.jsonl").batch(0, 1)[0])
    with pytest.raises(ValueError, match="before the first one of this mixture"):
        both.batch(1, 2)


@pytest.mark.parametrize("packing", ["joined", "apart"])
def test_a_sequence_names_its_records(packing):
    for name, numbers in ("a.jsonl", range(1, 9)), ("b.jsonl", range(101, 109)):
        written(f"data/{name}", [{"input_ids": [n] * (n % 7 + 2)} for n in numbers])
    corpus = Corpus(["data"], length=9, packing=packing)
    for row, sequence in enumerate(corpus.batch(1, 7, 5)):
        tokens = dict.fromkeys((sequence if packing == "joined" else sequence[0]).tolist())
        places = [f"data/{'ab'[n // 100]}.jsonl, line {n % 100}" for n in tokens if n]
        assert corpus.origin(1, 7, 5, row) == "; ".join(places)
    flat = numbered(None, "b")
    assert flat.origin(0, 1, 3, 0) == f"b.npy, token {drawn(flat, [0], 1)[0] - 100}"


def test_the_manuals_program(capsys):
    manual = (Path(__file__).parents[2] / "docs" / "data.md").read_text()
    exec(manual.split("```python\n")[1].split("```")[0], {})
    assert capsys.readouterr().out.startswith("torch.Size([8, 65])")
