"""`Rerun`, in a loop of one's own."""

import functools
import re

import pytest
from support.checkpoints import on_first
from support.runs import log_of, train

import isoshard
from isoshard.runtime.errors import RerunError, UnverifiableError

pytestmark = pytest.mark.ranks(2)
rerun = functools.partial(train, kind=isoshard.Rerun)


def edit(path, pattern, new):
    def change():
        text, count = re.subn(pattern, new, path.read_text(), flags=re.MULTILINE)
        assert count == 1
        path.write_text(text)

    on_first(change)


def test_it_redoes_steps_on_another_layout_and_writes_nothing(tmp_path):
    train(tmp_path, 7, save_every=2, keep=3)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for options, steps in [({}, [4, 5, 6]), ({"start": 6}, [6]), ({"start": 0, "count": 1}, [0])]:
        seen = []
        rerun(tmp_path, 99, stage=0, during=lambda run, to=seen: to.append(run.step), **options)
        assert seen == steps
    with pytest.raises(UnverifiableError, match=r"choices are: 0, 4, 6\."):
        rerun(tmp_path, start=7)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_it_finds_a_wrong_step_a_wrong_batch_and_a_wrong_checkpoint(tmp_path):
    train(tmp_path, save_every=3, keep=2)
    lines, log = log_of(tmp_path), tmp_path / "log.jsonl"
    for step, key, finding in [
        (6, "digest", "Step 6 does not repeat: the weights differ first"),
        (5, "batch", "Step 5 does not repeat: the data differ first"),
        (3, "digest", "checkpoint-3 does not have the weights of step 3"),
    ]:
        edit(log, lines[step - 1][key], "0" * 16)
        with pytest.raises(RerunError, match=finding):
            rerun(tmp_path)


def test_it_says_when_it_cannot_tell(tmp_path):
    train(tmp_path, 2, save_every=2, keep=9, settings={"rate": 1, "ranks": 1}, identity={})
    train(tmp_path, 4, save_every=2, keep=9, settings={"rate": 2, "ranks": 1}, identity={})
    train(tmp_path, 6, save_every=2, keep=9, settings={"rate": 2, "ranks": 2}, identity={})
    for step in (2, 3):
        edit(tmp_path / "log.jsonl", log_of(tmp_path)[step - 1]["batch"], "0" * 16)
    with pytest.raises(UnverifiableError, match="the settings changed after step 2"):
        rerun(tmp_path, start=0)
    with pytest.raises(RerunError, match="Step 3 "):
        rerun(tmp_path)
    edit(tmp_path / "settings.toml", r"^ranks = 2\nthreads", "ranks = 3\nthreads")
    with pytest.raises(UnverifiableError, match="without exact=True, that needs the run's 3 ranks"):
        rerun(tmp_path, exact=False)
    edit(tmp_path / "settings.toml", r"^name = .*", 'name = "Abacus"')
    with pytest.raises(UnverifiableError, match=r"Can't tell.* device: Abacus vs"):
        rerun(tmp_path)
