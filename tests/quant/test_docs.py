import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "fp8.md"


def test_the_examples_on_quantizers_run():
    section = PAGE.read_text(encoding="utf-8").split("\n## Quantizers\n")[1].split("\n## ")[0]
    examples = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, {})
