"""`isoshard train` on mixtures, and on from checkpoints with other data."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

from isoshard import Corpus

TRIAL = Path(__file__).parents[2] / "benchmarks" / "pretraining.py"


@pytest.fixture
def train(isoshard_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.arange(41))
    np.save("b.npy", np.arange(100, 141))
    usual = "train --out run --length 1 --batch-size 2 --save-every 1 --device cpu --resume"
    return lambda more: isoshard_command(*usual.split(), *more.split())


def test_a_run_goes_on_with_another_mixture_only_if_asked(train, monkeypatch):
    seen, batch = [], Corpus.batch
    monkeypatch.setattr(Corpus, "batch", lambda *a: seen.append(batch(*a)) or seen[-1])
    both = "--data a.npy --data b.npy --data-weight 1 --data-weight 1"
    assert train("--data a.npy --steps 1") == 0
    assert "--change-data" in train(f"{both} --steps 2")
    assert train(f"{both} --steps 2 --change-data") == train(f"{both} --steps 3") == 0
    order = [first for each in seen for first in each[:, 0].tolist()]
    for name, count in ("a.npy", 4), ("b.npy", 2):
        expected = batch(Corpus([name], length=1), 0, count)[:, 0].tolist()
        assert [first for first in order if (first < 100) == (name == "a.npy")] == expected


def test_examples_stay_apart_in_a_mixture_with_text(train):
    Path("c.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 9)
    both = "--data a.npy --data c.jsonl --data-weight 1 --data-weight 1 --length 8 --steps 1"
    assert train(both) == train(f"{both} --packing apart --out apart") == 0
    assert Path("run/log.jsonl").read_text() == Path("apart/log.jsonl").read_text()
    assert 'packing = "mixed"' in Path("run/settings.toml").read_text()


def test_the_output_stays_out_of_the_data(train):
    assert train("--data . --steps 1") == train("--data . --steps 2") == 0
    assert "the logs would join it" in train("--data . --out .")


def test_a_home_that_cannot_be_written_is_not_needed(train, monkeypatch):
    monkeypatch.setenv("ISOSHARD_DATA_CACHE", "a.npy/cache")
    assert train("--data a.npy --steps 1") == 0
    assert "(see --data-cache)" in train("--data a.npy --data-cache a.npy/cache")


@pytest.mark.parametrize(
    ("row", "packing", "checksum"),
    [
        ({"text": "Grüße"}, "joined", 837809647),
        ({"prompt": "a", "completion": "b"}, "apart", 3369810056),
    ],
)
def test_checksums_are_those_in_earlier_releases_checkpoints(tmp_path, row, packing, checksum):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * 9)
    corpus = Corpus([tmp_path / "a.jsonl"], length=8)
    assert (corpus.packing, corpus.checksum) == (packing, checksum)


def test_a_mixture_of_shards_resumes_on_other_ranks_to_the_same_bytes(isoshard_command, tmp_path):
    """The short version of benchmarks/pretraining.py."""
    _, same = runpy.run_path(str(TRIAL))["trial"](tmp_path, 0.1, 12, [1, 2], isoshard_command)
    assert same
