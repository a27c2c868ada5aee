import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("page", "count"), [("parallel.md", 6), ("context.md", 2), ("experts.md", 2)]
)
def test_the_examples_run(page, count):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert len(examples) == count
    for example in examples:
        exec(example, {"__name__": "example"})
