import pytest

from isoshard.launch.launcher import Launcher


@pytest.fixture(autouse=True)
def cpu_ranks(monkeypatch):
    """These trainings are written for CPU. tests/test_examples.py checks one on the device."""
    monkeypatch.setattr(Launcher.innermost(), "choose_device", lambda ranks: "cpu")
