import re
from pathlib import Path

import pytest
import torch.distributed as dist

PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"
RESUME, *OTHERS = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


def test_the_example_that_spawns_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(RESUME, {"__name__": "__main__"})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("index", range(len(OTHERS)))
def test_the_examples_for_one_process(index, tmp_path, monkeypatch):
    dist.destroy_process_group()
    monkeypatch.chdir(tmp_path)
    exec(OTHERS[index], {})
