import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "fp8.md"


def run_examples(heading, count):
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    examples = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(examples) == count
    for example in examples:
        exec(example, {})


def test_the_examples_on_quantizers_run():
    run_examples("Quantizers", 2)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:matmul_format")
def test_the_example_on_products_runs():
    run_examples("FP8 products", 1)
