import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import get_args

import pytest
import torch
import typer.main
from safetensors.torch import load_file
from support.graphs import install_graphs

from isoshard import transport
from isoshard.cli import app
from isoshard.cli.bench import spec
from isoshard.data.corpus import Corpus
from isoshard.sharding.core.settings import Format
from isoshard.train import llama, recipe

ROOT = Path(__file__).parents[2]


@pytest.fixture
def options(tmp_path, device):
    (tmp_path / "data.txt").write_text(topics["assignment"], encoding="utf-8")
    sizes = "--length", 16, "--batch-size", 5
    return ["train", "--data", tmp_path / "data.txt", *sizes, "--device", device.type]


@pytest.fixture
def train(isoshard_command, options, tmp_path):
    return lambda out, *more: isoshard_command(
        *options, "--steps", 4, "--out", tmp_path / out, *more
    )


def log_of(out):
    return [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    assert log_of(first) == log_of(second)
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()


def test_data_parallel_layouts_give_the_same_bits(train, tmp_path, capfd):
    uneven = "--micro-batch-size", 2, "--steps", 2
    assert train("alone", *uneven) == 0
    assert re.search(r"step 2/2  loss \d.* tokens/s.* memory \d", capfd.readouterr().out)
    layouts = [["--ranks", 2, "--stage", 1], ["--ranks", 4, "--replicate", 2, "--transport", "p2p"]]
    for layout in layouts:
        assert train("sharded", *uneven, *layout) == 0
        assert_same_run(tmp_path / "alone", tmp_path / "sharded")
    assert "Only 3 of 4 ranks get a micro-batch" in capfd.readouterr().out


def test_a_graph_changes_no_bit(train, tmp_path, device, monkeypatch):
    graphs = install_graphs(device, monkeypatch)
    brief = "--batch-size", 2, "--steps", 5, "--no-fused-loss"  # which reads targets on CPU
    assert train("eager", *brief) == train("graph", *brief, "--graph") == 0
    assert_same_run(tmp_path / "eager", tmp_path / "graph")
    assert graphs.replays() == 2
    assert "--graph can't capture --offload" in train("refused", "--graph", "--offload")


def test_exact_asks_for_deterministic_kernels(train, monkeypatch):
    seen, forward = [], llama.Llama.forward

    def watched(model, tokens, *more, **options):
        fill = torch.utils.deterministic.fill_uninitialized_memory
        seen.append((torch.get_deterministic_debug_mode(), fill))
        tokens.new_zeros(2).put_(tokens.new_zeros(1), tokens.new_ones(1))  # It has no such kernel.
        return forward(model, tokens, *more, **options)

    monkeypatch.setattr(llama.Llama, "forward", watched)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    assert re.search("uses put_, .* --no-exact", train("exact"))
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert train("fast", "--no-exact", "--steps", 1) == 0
    assert (seen[0], seen[-1]) == ((2, False), (0, True))


def test_the_tasks_of_srun_do_not_each_train_alone(train, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert "srun started 4 tasks" in train("a")
    assert "the launcher started 4" in train("a", "--ranks", 2)


def test_tensor_and_context_parallelism_agree_up_to_rounding(train, tmp_path):
    brief = "--steps", 2, "--batch-size", 2
    assert train("alone", *brief) == 0
    assert train("split", *brief, "--ranks", 4, "--tensor", 2, "--context", 2) == 0
    for alone, split in zip(log_of(tmp_path / "alone"), log_of(tmp_path / "split"), strict=True):
        assert alone.pop("batch") == split.pop("batch")
        del alone["digest"], split["digest"]
        assert split == pytest.approx(alone, rel=1e-4)
    alone, split = (load_file(tmp_path / out / "model.safetensors") for out in ("alone", "split"))
    torch.testing.assert_close(split, alone, atol=3e-3, rtol=0)


def test_context_slices_give_the_same_bytes(train, tmp_path):
    brief = "--steps", 2, "--batch-size", 2, "--context-slices", 4
    assert train("alone", *brief) == train("split", *brief, "--ranks", 2, "--context", 2) == 0
    alone, split = (
        (tmp_path / out / "model.safetensors").read_bytes() for out in ("alone", "split")
    )
    assert alone == split


@pytest.mark.parametrize(
    "lossy", [["--dtype", "bfloat16"], ["--gather-format", "mxfp8"], ["--reduce-format", "fp8"]]
)
@pytest.mark.filterwarnings("ignore:exact=True")
def test_lower_precision_changes_the_loss_a_little(train, tmp_path, lossy):
    brief = "--steps", 2, "--batch-size", 2
    assert train("fp32", *brief) == train("lossy", *brief, *lossy) == 0
    full, reduced = (log_of(tmp_path / out)[-1]["loss"] for out in ("fp32", "lossy"))
    assert 0 < abs(reduced / full - 1) < 0.02


def test_the_log_has_the_schedules_rates(train, tmp_path):
    assert train("a", "--batch-size", 1, "--warmup", 2, "--lr", 1e-3) == 0
    assert [entry["lr"] for entry in log_of(tmp_path / "a")] == [5e-4, 1e-3, 1e-3, 1e-4]


def test_a_crashed_run_resumes_from_its_last_save(train, tmp_path, monkeypatch):
    (tmp_path / "crashed" / "checkpoint").mkdir(parents=True)  # as a kill in a first save leaves it
    batch = Corpus.batch
    with monkeypatch.context() as patch:
        patch.setattr(
            Corpus, "batch", lambda c, step, *a: batch(c, step, *a) if step < 3 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            train("crashed", "--save-every", 2, "--resume")
    assert "Pass --resume" in train("crashed")
    assert "with --seed 0, not 1" in train("crashed", "--resume", "--seed", 1)
    assert "already at step 2" in train("crashed", "--resume", "--steps", 1)
    assert train("crashed", "--resume", "--ranks", 3) == train("whole") == 0
    assert_same_run(tmp_path / "crashed", tmp_path / "whole")
    (tmp_path / "data.txt").write_text(topics["types"], encoding="utf-8")
    assert "with --data" in train("crashed", "--resume")


def test_fp8_products_resume_on_other_ranks_to_the_same_bits(train, tmp_path):
    steady = "--schedule", "constant", "--warmup", 0, "--save-every", 1, "--resume"
    fp8 = *steady, "--matmul-format", "fp8", "--matmul-min-features", 128
    for out in "plain", "whole", "stopped":  # the format may change at a resume
        assert train(out, *steady, "--steps", 1) == 0
    assert train("plain", *steady, "--steps", 3) == train("whole", *fp8, "--steps", 3) == 0
    assert train("stopped", *fp8, "--steps", 2) == 0
    assert train("stopped", *fp8, "--steps", 3, "--ranks", 3, "--transport", "p2p") == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    plain, rounded = (log_of(tmp_path / out)[-1]["loss"] for out in ("plain", "whole"))
    assert rounded != plain and rounded == pytest.approx(plain, rel=0.02)


def test_a_resumed_run_takes_the_new_weight_decay(train, tmp_path):
    weights = []
    for out, decay in ("same", 0.01), ("more", 0.5):
        assert train(out, "--steps", 1, "--save-every", 1) == 0
        assert train(out, "--steps", 2, "--resume", "--weight-decay", decay) == 0
        weights.append(load_file(tmp_path / out / "model.safetensors")["lm_head.weight"])
    assert weights[1].norm() < weights[0].norm()


TORCHRUN = (
    "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
)


@pytest.mark.parametrize("launcher", ["isoshard", f"{TORCHRUN} --local-addr 127.0.0.1 -m isoshard"])
def test_sigterm_saves_and_other_ranks_resume(train, options, tmp_path, launcher):
    steady = (
        "--schedule",
        "constant",
        "--warmup",
        2,
        "--device",
        "cpu",
    )  # torchrun shares no GPU.
    arguments = [*options, *steady, "--ranks", 2, "--steps", 10**6, "--out", tmp_path / "stopped"]
    command = [sys.executable, "-m", *launcher.split(), *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert any(line.startswith("step") for line in process.stdout)
        finally:
            process.send_signal(signal.SIGTERM)
        saved = re.search(r"Saved step (\d+).*\nStopped by SIGTERM", process.stdout.read())
    assert process.returncode != 0
    assert not (tmp_path / "stopped" / "model.safetensors").exists()
    steps = "--steps", int(saved[1]) + 1
    assert train("stopped", *steady, *steps, "--resume") == 0
    assert train("whole", *steady, *steps) == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.parametrize(
    ("out", "more", "complaint"),
    [
        ("a", ["--data", "missing.txt"], "Can't read missing.txt: No such file"),
        ("a", ["--data", os.devnull], "not a regular file"),
        ("a", ["--length", 10**6, "--ranks", 2], "one sequence needs 1000001"),
        ("data.txt/a", [], "Can't write to the folder"),
        ("a", ["--ranks", 3, "--tensor", 2], "multiple of that, not 3"),
        ("a", ["--ranks", 3, "--tensor", 3], "Can't lay the model out"),
        ("a", ["--device", "gpu"], "'gpu' is not a device type"),
        ("a", ["--lora", 4], "adapts a pretrained model"),
        ("a", ["--lr", "inf"], "--lr must be finite"),
        ("a", ["--lr", 1e30], "is not finite"),
    ],
)
def test_mistakes_get_one_message_and_no_model(train, tmp_path, out, more, complaint):
    message = train(out, *more)
    assert complaint in message
    assert "Traceback" not in message
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_commands_offer_every_transport_and_format():
    assert get_args(recipe.TransportName) == ("auto", *spec.TRANSPORTS) == transport.NAMES
    assert get_args(recipe.FormatName) == get_args(Format)
    for name in get_args(Format):
        assert spec.parse(f"p2p+{name}", spec.Optimizer.stock, shared_memory=True)[0].format == name


def test_the_demo(isoshard_command, monkeypatch, capfd):
    def run(command, **options):
        """In this process, which has imported torch already."""
        if command[:3] != [sys.executable, "-m", "isoshard"]:
            return original(command, **options)
        assert isoshard_command(*command[3:]) == 0
        return None

    original = subprocess.run
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(sys, "argv", ["demo.py", "6"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples" / "demo.py"))
    out, err = capfd.readouterr()
    assert "Between 1 rank and 2 with a kill, 0 of 869,504 weights differ" in out
    assert "was killed by SIGKILL" in err


def test_the_manual_names_only_options_that_exist():
    manual = (ROOT / "docs" / "train.md").read_text(encoding="utf-8")
    options = typer.main.get_command(app).commands["train"].params
    known = {"--help", *(name for each in options for name in each.opts + each.secondary_opts)}
    assert set(re.findall(r"`(--[a-z-]+)", manual)) <= known


def test_the_manuals_plan(isoshard_command, capsys):
    manual = (ROOT / "docs" / "plan.md").read_text(encoding="utf-8")
    command, shown = re.search(r"\$ isoshard (plan .*?)\n(.*?)```", manual, re.DOTALL).groups()
    assert isoshard_command(*shlex.split(command)) == 0
    expected, printed = shown.split(), capsys.readouterr().out.split()
    # The manual is of the pinned torch. Under another, a traced peak varies a little.
    pins = (ROOT / "requirements-dev.txt").read_text().split()
    is_pinned = f"torch=={torch.__version__.partition('+')[0]}" in pins
    for found, word in zip(printed[: len(expected)], expected, strict=True):
        if is_pinned or not re.fullmatch(r"\d+\.\d+", word):
            assert found == word
        else:
            assert float(found) == pytest.approx(float(word), rel=0.005)
