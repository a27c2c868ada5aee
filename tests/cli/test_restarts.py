import os
import signal
from pydoc_data.topics import topics

import pytest
import torch.distributed as dist

from isoshard.cli import launch
from isoshard.cli.train import _fit
from isoshard.launch import restarts
from isoshard.runtime.errors import AuditError


@pytest.fixture
def command(isoshard_command, tmp_path, device):
    (data := tmp_path / "data.txt").write_text(topics["assignment"], encoding="utf-8")
    options = ["--data", data, "--length", 8, "--batch-size", 2, "--device", device.type]
    return lambda out, *more: isoshard_command("train", *options, "--out", tmp_path / out, *more)


def test_a_restart_resumes_on_another_layout_to_the_same_bytes(
    command, tmp_path, monkeypatch, capfd
):
    def faulty_fit(recipe):
        def learning_rate(recipe, step):
            if step == 2 and not (tmp_path / "killed").exists() and dist.get_rank() == 1:
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 3 and dist.get_world_size() == 2:
                raise AuditError("flipped", [0])
            return original(recipe, step)

        original, type(recipe).learning_rate = type(recipe).learning_rate, learning_rate
        _fit(recipe)

    options = "--steps", 4, "--slices", 2, "--save-every", 2, "--snapshot-seconds", 0
    assert command("whole", *options) == 0
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda _, *args, **more: run(faulty_fit, *args, **more))
    assert command("broken", *options, "--ranks", 2, "--tensor", 2, "--max-restarts", 2) == 0
    assert "Restart 2 of 2, with rank 1 of" in capfd.readouterr().err
    for name in "log.jsonl", "model.safetensors":
        whole, broken = ((tmp_path / out / name).read_bytes() for out in ("whole", "broken"))
        assert whole == broken
    assert "holds an earlier run" in command("broken", *options, "--max-restarts", 2)
    assert "Restart" not in capfd.readouterr().err


def test_only_the_torchrun_that_began_a_run_resumes_it_unasked(command, tmp_path, monkeypatch):
    def under(torchrun, restart_count, steps):
        (logs := tmp_path / torchrun).mkdir(exist_ok=True)
        monkeypatch.setenv(
            "TORCHELASTIC_ERROR_FILE", f"{logs}/attempt_{restart_count}/0/error.json"
        )
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restart_count))
        monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "0")
        monkeypatch.setattr(restarts, "_claimed_here", set())  # as in a new process
        return command("out", "--save-every", 1, "--steps", steps)

    assert under("first", 0, steps=1) == 0
    assert under("first", 0, steps=2) == 0  # A change of hosts does not count as a restart.
    assert "holds an earlier run" in under("second", 0, steps=3)
    assert "holds an earlier run" in under("second", 1, steps=3)
