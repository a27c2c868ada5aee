"""The guide's program, and the same weights on any number of ranks."""

import os
import re
import warnings
from pathlib import Path

import accelerate
import torch
import transformers
from support import exact_runs
from support.trainers import engine_of, forget_launcher, isolated, on_isoshard

import isoshard
from isoshard.integrations import seams
from isoshard.launch.launcher import Launcher
from isoshard.runtime.errors import ExactnessWarning

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/trainers.md").read_text()
# Imported once for all the ranks.
PRELOAD = "transformers.trainer", "trl.trainer.grpo_trainer", "diffusers.models.unets"


def run_the_page(folder):
    os.chdir(folder)
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    with isolated():
        exec(script, namespace := {})
    losses = [entry["loss"] for entry in namespace["trainer"].state.log_history[:-1]]
    assert losses[-1] < losses[0]
    assert engine_of(namespace["model"]) == "isoshard"


def test_the_page_runs_and_exact_gives_the_same_weights_on_any_ranks(tmp_path, device):
    def run(train, name, **options):
        if device.type != "cpu":
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
        warnings.simplefilter("error", ExactnessWarning)
        warnings.filterwarnings("error", ".*gathered whole")
        with on_isoshard(exact=True, **exact_runs.RUNS[train]):
            accelerate.PartialState(cpu=device.type == "cpu")
            return train.__name__, train(tmp_path / name / train.__name__, device, **options)

    def one():
        forget_launcher()
        return dict(run(train, "one") for train in exact_runs.RUNS)

    def two():
        run_the_page(tmp_path)
        results = [run(exact_runs.grpo, "two")]
        for train, more in (exact_runs.language_model, {}), (exact_runs.diffusion, {"workers": 1}):
            resume = str(tmp_path / "three" / train.__name__ / "checkpoint-3")
            results.append(run(train, "resumed", resume=resume, **more))
        return results

    def three():
        return [run(train, "three") for train in exact_runs.RUNS]

    launch = {"process_group": False, "device": device.type, "threads": 1}
    with Launcher(PRELOAD) as launcher:
        launcher.by_value.add(__name__)
        (expected,) = isoshard.spawn(one, 1, **launch)
        results = isoshard.spawn(three, 3, **launch)[0] + isoshard.spawn(two, 2, **launch)[0]
    for name, (logs, weights) in results:
        assert logs["grad_norm"] == expected[name][0]["grad_norm"], name
        assert min(logs["grad_norm"]) > 0.05, name
        torch.testing.assert_close(weights, expected[name][1], rtol=0, atol=0)
        torch.testing.assert_close(logs, expected[name][0], rtol=1e-5, atol=1e-6)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_the_tested_versions_are_the_pinned_ones():
    pins = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "requirements-dev.txt").read_text()))
    assert seams.TESTED.items() <= pins.items()
    assert all(f"{name} {pins[name]}" in PAGE for name in ("accelerate", "transformers", "trl"))
