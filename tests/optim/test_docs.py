import re
from pathlib import Path

import pytest
import torch

PAGE = Path(__file__).parents[2] / "docs" / "optimizers.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_examples_run(index):
    names = {}
    exec(EXAMPLES[index], names)
    assert all(torch.isfinite(param).all() for param in names["model"].parameters())
    assert len(names["optimizer"].state) == 1
