"""The short version of benchmarks/agreement.py, and the tree on real processes."""

import runpy
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from isoshard.transport import Group, links, tree

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "agreement.py"


@pytest.mark.parametrize(("ranks", "hops", "most_links"), [(64, 4, 14), (256, 6, 16)])
def test_hops_and_links_grow_slowly_and_store_calls_not_at_all(ranks, hops, most_links):
    found = runpy.run_path(BENCHMARK)["count"](ranks, 8)
    assert max(each["hops"] for each in found) == hops
    assert max(each["links"] for each in found) == most_links
    assert statistics.median(each["set-up"] for each in found) < 20
    assert statistics.median(each["roll call"] for each in found) < 10


def test_only_the_first_rank_of_a_host_links_to_another_host():
    hosts = list("abcabcaab")
    assert tree.parents_of(hosts) == {1: 0, 2: 0, 3: 0, 6: 0, 7: 0, 4: 1, 8: 1, 5: 2}


@pytest.mark.ranks(4)
def test_a_rank_relays_for_others_while_it_does_something_else(rank, monkeypatch):
    """A chain of Unix, Gloo and Unix links: 1 - 0 - 2 - 3."""
    monkeypatch.setattr(links, "host_identity", lambda: str(rank // 2))
    group = Group.of(range(4))
    answers = [group.start_maximum(np.full(size, rank)) for size in (1, 5000)]
    if rank % 2:
        answers[1]()
    dist.all_gather_object([None] * 4, None)  # ranks 0 and 2 are here while the others wait
    assert [answer().tolist() for answer in answers] == [[3], [3] * 5000]
    assert group.gather_to("x" * 1000 * rank, 3) == ["x" * 1000 * r for r in range(4) if rank == 3]
    assert group.broadcast(rank, 3) == 3
