"""The examples, and the code in the pages that no package's tests cover."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

import isoshard
from isoshard.parity.runs import Script

ROOT = Path(__file__).parents[1]


def output(name, *arguments):
    path = ROOT / "examples" / name
    sys.argv = [str(path), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(path), run_name="__main__")
    return printed.getvalue()


def assert_loss_fell(outputs):
    for text in outputs:
        first, last = map(float, re.search(r"loss (\S+) -> (\S+)", text).groups())
        assert last < first


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("name", ["quickstart.py", "muon.py"])
def test_the_checksum_does_not_depend_on_the_ranks(name, device):
    options = {"device": device.type, "process_group": False}
    (alone,) = isoshard.spawn(output, 1, name, **options)
    assert alone.startswith("checksum ")
    assert isoshard.spawn(output, 3, name, **options) == [alone] * 3


def test_the_quickstart_passes_the_check(device):
    report = isoshard.check(Script(str(ROOT / "examples/quickstart.py")), device=device.type)
    assert str(report).startswith("EQUAL on 2 ranks: bit-identical"), str(report)


@pytest.mark.parametrize(
    ("name", "ranks"), [("from_fsdp2.py", 2), ("shard_and_tensor.py", 4), ("with_lightning.py", 2)]
)
def test_it_trains(name, ranks):
    assert_loss_fell(isoshard.spawn(output, ranks, name, process_group=False))


def test_lora(tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=256)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    assert_loss_fell(isoshard.spawn(output, 2, "lora.py", tmp_path / "base", tmp_path / "out"))
    assert any((tmp_path / "out").iterdir())


def test_grpo_learns_the_same_on_any_ranks(device):
    (alone,) = isoshard.spawn(output, 1, "grpo.py", device=device.type, threads=1)
    first, last = map(float, re.fullmatch(r"reward (\S+) -> (\S+)\n", alone).groups())
    assert last > first + 0.3
    assert isoshard.spawn(output, 2, "grpo.py", device=device.type, threads=1) == [alone] * 2


def test_rollout(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    first, last = map(
        float, re.fullmatch(r"reward (\S+) -> (\S+)\n", output("rollout.py")).groups()
    )
    assert last > first + 0.3


def test_the_readme_shows_what_runs_elsewhere():
    loop, call = python_blocks("README.md")
    assert loop in (ROOT / "examples/quickstart.py").read_text()
    assert call in python_blocks("docs/trainers.md")[0]
    command = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert command in (ROOT / "docs/train.md").read_text()
