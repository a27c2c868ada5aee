import graphlib

import pytest

grimp = pytest.importorskip("grimp")  # `make test-gpu` may use an interpreter that lacks it


def test_no_module_imports_itself_through_others():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("isoshard", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A cycle raises, and the error lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("isoshard.runtime.errors") < order.index("isoshard.sharding.api")
