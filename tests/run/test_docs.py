import re
from pathlib import Path

from support.runs import log_of

PAGE = Path(__file__).parents[2] / "docs" / "faults.md"


def test_the_guides_program(tmp_path, monkeypatch, capfd, host_memory):
    monkeypatch.chdir(tmp_path)
    program = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    exec(program, {"__name__": "__main__"})
    assert "in host memory" in capfd.readouterr().out and not list(host_memory.iterdir())
    assert log_of(tmp_path / "broken") == log_of(tmp_path / "whole")
