"""The floors that we declare are those that `make test-oldest` tests, and that we enforce."""

import sys
import tomllib
from pathlib import Path

import pytest
import transformers
from packaging.version import Version
from torch import nn

import isoshard
from isoshard.runtime import versions

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions_in(requirements, operator):
    pairs = (line.split(operator) for line in requirements if line and not line.startswith("#"))
    return {name: Version(version.partition(";")[0]) for name, version in pairs}


def test_the_oldest_pins_are_the_floors():
    extras = PROJECT["optional-dependencies"]
    floors = versions_in(PROJECT["dependencies"], ">=")
    for extra in extras.values():
        floors |= versions_in(extra, ">=")
    ours, _ = (ROOT / "requirements-oldest.txt").read_text().split("# Only the tests need these.")
    assert versions_in(ours.splitlines(), "==") == floors
    enforced = {name: Version(floor) for name, floor in versions.FLOORS.items()}
    assert enforced == versions_in(extras["hf"], ">=")


def test_an_old_library_is_refused_only_for_models_that_use_it(monkeypatch):
    class Own(transformers.PreTrainedModel):
        pass

    model = nn.Sequential(Own(transformers.PreTrainedConfig()))
    # Not the imported name: transformers replaces its module as it loads. As text, 5.3 is later.
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    versions.require_for(nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match=r"found 5\.3\.0\. Run: pip install 'transformers>="):
        isoshard.pipeline_parallel(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "10.0.0.dev0")
    versions.require_for(model)
