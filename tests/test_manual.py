"""The manual's programs run, its links lead somewhere, and its table of layouts is true."""

import contextlib
import itertools
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import typer.main

import isoshard
from isoshard.cli import app
from isoshard.integrations import accelerate, lightning

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other pages' programs need a launcher or pytest, and are run beside their packages' tests.
RUN_ON_TWO_RANKS = """attention checkpoints context experts fp8 graphs hosts layouts lightning
    migration optimizers parallel pipelines rl tour verify"""


def text(page):
    return (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")


def run(page):
    blocks, names = re.findall(r"```python\n(.*?)```", text(page), re.DOTALL), {"__name__": page}
    assert blocks
    for block in blocks:
        exec(block, names)
    return names


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.filterwarnings("error:matmul_format", "error:exact=True")
@pytest.mark.parametrize("page", RUN_ON_TWO_RANKS.split())
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert all(param.shape for param in run(page)["model"].parameters())


def test_the_check_in_a_test_passes():
    run("check")["test_training_does_not_depend_on_the_rank_count"]()


def test_the_reference_has_every_public_name():
    page = text("api")
    assert [n for n in isoshard.__all__ if not re.search(rf"`(isoshard\.)?{n}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def read_table():
    lines = re.search(r"\| Layout \| Your own loop.*?\n\n", text("layouts"), re.DOTALL)[0]
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", lines).replace("`", "")
    head, _, *rows = [[c.strip() for c in row.split("|")[1:-1]] for row in plain.split("\n")[:-2]]
    return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


TABLE = read_table()


def settings_of(*names):
    settings = {}
    for name in names:
        row = TABLE[name]
        slices = row["Same bits"].partition("with ")[2]
        settings |= eval(
            f"dict({row['Your own loop']}, {slices})", {"Precision": isoshard.Precision}
        )
    if "precision" in settings:
        settings["precision"] = replace(settings["precision"], matmul_min_features=16)
    return settings


def gradients(**settings):
    sizes = {"hidden_size": 32, "head_dim": 16, "moe_intermediate_size": 8, "vocab_size": 40}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.Qwen3MoeConfig(
        **sizes, **counts, num_experts=4, num_experts_per_tok=2, experts_implementation="eager"
    )
    torch.manual_seed(0)
    model = isoshard.parallelize(transformers.Qwen3MoeForCausalLM(config), exact=True, **settings)
    batches = torch.arange(40).view(5, 1, 8)
    isoshard.forward_backward(model, batches, lambda m, x: m(x, labels=x, use_cache=False).loss)
    for param in model.parameters():
        param.detach().zero_()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return isoshard.full_state_dict(model)


def on_one_rank(settings):
    sizes = "replicate", "pipeline", "tensor", "context", "experts", "sequence_parallel", "stage"
    return {name: value for name, value in settings.items() if name not in sizes}


PAIRS = [pair for pair in itertools.combinations(TABLE, 2) if pair != ("Tensor", "Sequence")]


def is_refused(first, second):
    return first in TABLE[second]["Not with"] or second in TABLE[first]["Not with"]


def test_each_pair_of_layouts_does_what_the_table_says():
    def every_pair():
        found = {}
        for pair in PAIRS:
            with pytest.raises(ValueError) if is_refused(*pair) else contextlib.nullcontext():
                found[pair] = gradients(**settings_of(*pair))
        return found

    def references(pairs):
        kinds = {pair: on_one_rank(settings_of(*pair)) for pair in pairs}
        found = {
            key: gradients(**each) for key, each in {str(k): k for k in kinds.values()}.items()
        }
        return {pair: found[str(kind)] for pair, kind in kinds.items()}

    found = isoshard.spawn(every_pair, 4, device="cpu")[0]
    (expected,) = isoshard.spawn(references, 1, list(found), device="cpu")
    assert len(found) == len(PAIRS) - 3
    for pair, ours in found.items():
        torch.testing.assert_close(
            ours, expected[pair], msg=lambda why, pair=pair: f"{pair}: {why}"
        )
        is_same = all(torch.equal(ours[name], expected[pair][name]) for name in ours)
        assert is_same == all(TABLE[name]["Same bits"] != "no" for name in pair), pair


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("name", TABLE)
def test_each_entry_point_takes_what_the_table_says(name):
    """The tests of each entry point train with these settings."""
    row, command = TABLE[name], typer.main.get_command(app).commands["train"]
    flags = ["--data=d", "--out=o", *shlex.split(row["isoshard train"])]
    given = command.make_context("train", flags).params
    for key, value in eval(f"dict({row['Your own loop']})", {"Precision": dict}).items():
        if key != "precision":
            assert given[key.replace("experts", "expert_parallel")] == value
    for column, entry in ("Lightning", lightning.Strategy), ("Trainer, TRL", accelerate.enable):
        with contextlib.nullcontext() if row[column] == "yes" else pytest.raises(ValueError):
            made = entry(**settings_of(name))
            if entry is accelerate.enable:
                made.close()
