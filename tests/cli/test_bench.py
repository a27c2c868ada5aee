import json
import os
import statistics
import subprocess
import sys

import pytest

from isoshard.cli.bench import spec

BRIEF = [
    "bench",
    "--device",
    "cpu",
    "--model",
    "small",
    "--tokens",
    "8",
    "--warmup",
    "1",
    "--rounds",
    "2",
    "--steps",
    "1",
]


def test_all_engines_train_alike_and_are_compared(isoshard_command, tmp_path, capsys):
    engines = "main,fsdp2+grouped+stage2,shared+exact+sharded,p2p+stage0"
    assert isoshard_command(*BRIEF, "--engines", engines, "--json", tmp_path / "a.json") == 0
    record = json.loads((tmp_path / "a.json").read_text())
    assert record["versions"]["torch"]
    assert record["hardware"]["cores"]
    (run,) = record["runs"]
    assert (run["tokens"], run["ranks"], len(run["engines"])) == (8, 2, 9)
    floor, ddp = run["engines"].pop("floor"), run["engines"]["ddp"]
    assert floor["loss"] != pytest.approx(ddp["loss"], abs=1e-3)  # It never hears from its peer.
    shown = capsys.readouterr().out.splitlines()
    for name, figures in run["engines"].items():
        assert figures["loss"] == pytest.approx(ddp["loss"], abs=1e-5), name
        median = statistics.median(figures["seconds"])
        assert figures["ratios"]["floor"] == median / floor["median_seconds"]
        assert f"{median * 1e3:,.1f}" in next(s for s in shown if s.startswith(f" {name} "))


def test_engines_train_alike_on_the_device(isoshard_command, tmp_path, device):
    options = "--device", device.type, "--engines", "ddp,collective", "--json", tmp_path / "a.json"
    assert isoshard_command(*BRIEF, *options) == 0
    (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
    assert run["device"] == device.type
    assert run["engines"]["collective"]["loss"] == pytest.approx(
        run["engines"]["ddp"]["loss"], abs=1e-4
    )


def test_memory_is_measured_with_both_allocators(isoshard_command, tmp_path):
    options = "--engines", "ddp", "--memory", "--no-speed", "--json", tmp_path / "a.json"
    assert isoshard_command(*BRIEF, *options) == 0
    figures = json.loads((tmp_path / "a.json").read_text())["runs"][0]["engines"]["ddp"]
    assert set(figures["peak_copies"]) == {"default", "mmap"}
    assert min(figures["peak_copies"].values()) > 2  # a copy on each rank


@pytest.mark.ranks(2, device="cpu")
def test_bytes_are_counted_between_hosts(isoshard_command, monkeypatch, tmp_path, rank):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert isoshard_command(*BRIEF, "--engines", "p2p", "--json", tmp_path / "a.json") == 0
    if rank == 0:
        (run,) = json.loads((tmp_path / "a.json").read_text())["runs"]
        # Two ranks on one interface, each with half a gather and half a reduction at least.
        assert run["engines"]["p2p"]["sent_bytes"] > 2 * 4 * run["parameters"]


def test_a_set_leaves_out_what_cannot_run():
    names = [each.name for each in spec.parse("main", spec.Optimizer.stock, shared_memory=False)]
    assert names == ["floor", "ddp", "fsdp2", "p2p", "collective"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--engines", "zero"], "'zero' is no engine"),
        (["--engines", "ddp+fp8"], "ddp has no +fp8"),
        (["--engines", ","], "names none"),
        (["--no-speed"], "nothing to measure"),
        (["--json", "missing/a.json"], "Can't write missing/a.json"),
    ],
)
def test_bad_options_are_refused(isoshard_command, options, complaint):
    assert complaint in isoshard_command("bench", *options)


def test_an_ascii_terminal_is_enough():
    script = "from isoshard import cli; cli.app = lambda **_: print('÷ floor'); cli.main()"
    for command, shown in (
        (["-m", "isoshard", "-h"], b"Usage: isoshard"),
        (["-c", script], b"? floor"),
    ):
        environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
        assert shown in subprocess.check_output([sys.executable, *command], env=environment)


def test_help_does_not_import_torch():
    script = """
import sys
from isoshard.cli import app
for command in [], *([each.callback.__name__] for each in app.registered_commands):
    app([*command, "--help"], standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--save-every" in done.stdout
