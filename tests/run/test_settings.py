import os
from pathlib import Path

import pytest
import torch

from isoshard.run import settings


def test_settings_are_read_back_under_the_flags_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = os.fsdecode(b'"a"\\\n\x1b\xff\xc3\xa9.txt')
    options = {"batch_size": 8, "lr": 0.1 + 0.2, "exact": True, "lora": None, "data": [Path(odd)]}
    settings.write(tmp_path, options | {"dtype": torch.bfloat16})
    found = settings.read(tmp_path)
    assert found.pop("versions")["torch"] == torch.__version__
    assert found.pop("hardware")["threads"] == torch.get_num_threads()
    assert found.pop("history") == {"since": 0}
    assert found == {
        "batch-size": 8,
        "lr": 0.1 + 0.2,
        "exact": True,
        "data": [str(tmp_path / odd)],
        "dtype": "torch.bfloat16",
    }


def test_a_users_own_file_stays(tmp_path):
    (tmp_path / "settings.toml").write_text("steps = 1\n")
    for steps in 2, 3:
        assert settings.write(tmp_path, {"steps": steps}).name == "isoshard-settings.toml"
        assert settings.read(tmp_path)["steps"] == steps
    assert settings.read(tmp_path / "settings.toml") == {"steps": 1}
    (tmp_path / "isoshard-settings.toml").write_text("steps = 4\n")
    with pytest.raises(FileExistsError, match="not a run's own"):
        settings.write(tmp_path, {})
