import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "check.md").read_text(encoding="utf-8")


def test_the_example_passes():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {"__name__": "__main__"}
    exec(example, names)
    names["test_training_does_not_depend_on_the_rank_count"]()
