"""Tokens are made once, by all ranks, and are never stale or partial."""

import json
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import torch.distributed as dist
from support.language_models import TEMPLATE, byte_tokenizer

from isoshard import Corpus
from isoshard.data import tokens
from isoshard.data.examples import Encoder
from isoshard.runtime.inputs import InputError
from isoshard.transport import Group


def write(path, numbers):
    rows = ({"prompt": f"{number} " * (number % 7), "completion": "x"} for number in numbers)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def everything(corpus):
    return corpus.batch(0, corpus.sequences).tolist(), corpus.summary, corpus.origin(0, 9, 0, 8)


@pytest.fixture
def encoded(monkeypatch):
    """The records that this process tokenizes. Each is a chunk of its own."""
    seen, examples = [], Encoder.examples
    monkeypatch.setattr(Encoder, "examples", lambda *a, **k: seen.extend(a[1]) or examples(*a, **k))
    monkeypatch.setattr(tokens, "CHUNK", 1)
    return seen


def test_only_what_changed_is_tokenized_again(tmp_path, encoded, monkeypatch):
    def cost(tokenizer=None, length=32):
        encoded.clear()
        Corpus([tmp_path / "*.jsonl"], tokenizer, length=length, cache=tmp_path / "cache")
        return len(encoded)

    monkeypatch.setattr(tokens, "ENTRY_BYTES", 1)
    write(tmp_path / "a.jsonl", range(5))
    assert (cost(), cost(), cost(length=40)) == (5, 0, 5)
    (tmp_path / "a.txt").write_text("Joined text needs no other tokens at another length.")
    for length in 8, 9:
        Corpus([tmp_path / "a.txt"], length=length)
    assert len(encoded) == 5 + 1
    write(tmp_path / "b.jsonl", range(3))
    assert cost() == 3
    tokenizer = byte_tokenizer()
    assert (cost(tokenizer), cost(tokenizer), cost(byte_tokenizer())) == (8, 0, 0)
    assert cost(byte_tokenizer(TEMPLATE + " ")) == 8
    tokenizer.eos_token = "x"
    assert cost(tokenizer) == 8
    tokenizer.add_tokens(["1 1"])
    assert cost(tokenizer) == 8
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    assert cost(tokenizer) == 8
    monkeypatch.setattr("isoshard.data.cache._code", lambda: "another release")
    assert cost(tokenizer) == 8


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(tmp_path):
    path = tmp_path / "a.txt"
    for letter in b"abcd":
        path.write_bytes(bytes([letter]) * 9)
        os.utime(path, (0, 0))
        assert Corpus([path], length=4).batch(0, 1)[0, 0] == letter


def test_an_edit_during_tokenizing_is_not_kept(tmp_path, monkeypatch):
    path, examples = write(tmp_path / "a.jsonl", range(5)), Encoder.examples
    monkeypatch.setattr(Encoder, "examples", lambda *a, **_: write(path, range(6)) and examples(*a))
    with pytest.raises(InputError, match="changed while it was in use"):
        Corpus([path], length=32, cache=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_what_a_kill_or_a_cleaner_leaves_is_not_used(tmp_path, monkeypatch):
    path, cache = write(tmp_path / "a.jsonl", range(20)), tmp_path / "cache"
    expected = everything(Corpus([path], length=32))
    with monkeypatch.context() as patch:  # as a kill just before the rename
        patch.setattr(os, "fsync", lambda _: 1 / 0)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        with pytest.raises(ZeroDivisionError):
            Corpus([path], length=32, cache=cache)
    (left,) = cache.iterdir()
    assert everything(Corpus([path], length=32, cache=cache)) == expected
    os.utime(left, (0, 0))  # Until then it may be a running job's.
    Corpus([path], length=32, cache=cache)
    assert not left.exists()
    for file in list(cache.glob("*/*")):
        file.write_bytes(file.read_bytes()[:-1])
        assert everything(Corpus([path], length=32, cache=cache)) == expected
    assert {stat.S_IMODE(each.stat().st_mode) for each in [cache, *cache.iterdir()]} == {0o700}


def test_two_jobs_at_once(tmp_path, monkeypatch):
    path, cache = write(tmp_path / "a.jsonl", range(20)), tmp_path / "cache"
    expected = everything(Corpus([path], length=32))
    both, examples = threading.Barrier(2, timeout=60), Encoder.examples
    monkeypatch.setattr(Encoder, "examples", lambda *a, **_: [both.wait(), examples(*a)][1])
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(Corpus, [path], length=32, cache=cache) for _ in range(2)]
    assert [everything(job.result()) for job in jobs] == [expected] * 2
    assert len(list(cache.iterdir())) == 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("hosts", "shares"), [("aaa", [20, 20, 20]), ("aba", [30, 60, 30])])
def test_ranks_that_share_a_cache_divide_one_file(
    tmp_path, rank, encoded, monkeypatch, hosts, shares
):
    path = tmp_path / "a.jsonl"
    if rank == 0:
        write(path, range(60))
    dist.barrier()
    together = Corpus([path], length=32, cache=tmp_path / hosts[rank])
    assert len(encoded) == shares[rank]
    monkeypatch.setattr(Group, "world", Group.alone)
    alone = Corpus([path], length=32, cache=tmp_path / f"alone-{rank}")
    assert everything(together) == everything(alone)


@pytest.mark.ranks(3)
def test_each_host_may_have_its_own_copy_if_it_is_the_same(tmp_path, rank):
    path = write(tmp_path / f"{rank}.jsonl", range(20))
    batch = Corpus([path], length=32, cache=tmp_path / "cache").batch(0, 4)
    assert all(torch.equal(each, batch) for each in Group.world().gather(batch))
    with pytest.raises(InputError, match=r"read different data, .* rank 2 has"):
        Corpus([write(path, range(20 + rank // 2))], length=32, cache=tmp_path / "cache")
    with pytest.raises(InputError, match="No such file"):
        Corpus([tmp_path / "missing" if rank == 1 else path], length=32)


@pytest.mark.ranks(3)
def test_one_ranks_bad_record_stops_all(tmp_path, rank, encoded):
    if rank == 0:
        rows = [{"input_ids": [1, 2, 300 if number == 4 else 3]} for number in range(9)]
        (tmp_path / "a.json").write_text(json.dumps(rows))
    dist.barrier()
    with pytest.raises(InputError, match="record 5, has the token 300"):
        Corpus([tmp_path / "a.json"], length=2, cache=tmp_path / "cache")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_shown(tmp_path, monkeypatch, capsys, terminal):
    met, table, examples = threading.Semaphore(0), Group.table, Encoder.examples
    monkeypatch.setattr("isoshard.data.cache._LINE_SECONDS", 0)
    monkeypatch.setattr("isoshard.data.cache._HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Group, "table", lambda *a: met.release() or table(*a))
    monkeypatch.setattr(Encoder, "examples", lambda *a, **_: met.acquire() and examples(*a))
    Corpus([write(tmp_path / "a.jsonl", range(5))], length=32)
    out, err = capsys.readouterr()
    assert ("Tokenizing: 0%" in out, "Tokenizing" in err) == (not terminal, terminal)
