"""The short version of benchmarks/soak.py."""

import runpy
from pathlib import Path

import pytest
import torch
from support.models import Stack
from support.parity import all_transports, backward, sharded

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.ranks(2)
@all_transports
def test_steps_leave_no_objects_descriptors_or_mappings_behind(transport, monkeypatch):
    # Lightning sets it. With no driver, a CUDA build's Adam then leaves a ctypes class each step.
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    early, late = runpy.run_path(str(SOAK))["soak"](transport, 60)
    assert late["descriptors"] == early["descriptors"]
    assert late["shared mappings"] == early["shared mappings"]
    assert late["objects"] - early["objects"] < 25


@pytest.mark.ranks(2)
def test_profiler_ranges_are_named_after_units():
    model = sharded(Stack, transport="p2p")
    with torch.profiler.profile() as profile:
        backward(model, 0)
    names = {event.name for event in profile.events()}
    assert {f"isoshard::{what} blocks.1" for what in ("gather", "unshard", "reduce")} <= names
