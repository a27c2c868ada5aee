import ast
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import isoshard


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too."""
    grimp = pytest.importorskip("grimp")  # `make test-gpu` may use an interpreter that lacks it
    graph = grimp.build_graph("isoshard", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A cycle raises, and the error lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("isoshard.runtime.errors") < order.index("isoshard.sharding.api")


def test_no_class_name_is_used_for_two_things():
    """A leading underscore makes no other name."""
    places, source = defaultdict(list), Path(isoshard.__file__).parent
    for path in source.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(source)}:{node.lineno}")
    assert "RankError" in places
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_an_integration_says_how_to_install_its_library(tmp_path):
    for library in "accelerate", "transformers", "torchmetrics":
        (tmp_path / f"{library}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    program = """
import isoshard
for name in isoshard.integrations.__all__:
    try:
        getattr(isoshard.integrations, name)
    except ModuleNotFoundError as error:
        print(error.__notes__[0].partition("pip install ")[2])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["'isoshard[hf]'", "lightning", "'isoshard[hf]'"]
