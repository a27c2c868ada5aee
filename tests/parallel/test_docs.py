import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "parallel.md"


@pytest.mark.ranks(2)
def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) == 6
    for example in examples:
        exec(example, {"__name__": "example"})
