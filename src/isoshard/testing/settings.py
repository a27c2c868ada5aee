"""What a test asks for, read from its marks and its class."""

from dataclasses import dataclass, fields, replace
from typing import Any

import pytest

from isoshard.launch.spawn import MAX_RANKS, check_count, check_seconds
from isoshard.testing import DistributedTest

# The hidden fixture whose parameter is the rank count, for a test that has several.
COUNT = "_rank_count"


@dataclass(frozen=True)
class RanksMark:
    """The arguments of a `ranks` mark."""

    counts: tuple[int, ...]
    timeout: float | None = None
    threads: int | None = None
    device: str | None = None
    backend: str | None = None
    fresh: bool = False

    def __post_init__(self) -> None:
        if not self.counts:
            raise TypeError("give at least one rank count, as in ranks(2).")
        for count in self.counts:
            check_count("a rank count", count, MAX_RANKS)
        if self.threads is not None:
            check_count("threads", self.threads)
        if self.timeout is not None:
            object.__setattr__(self, "timeout", check_seconds("timeout", self.timeout))


def is_multi_rank(node: pytest.Item) -> bool:
    return node.get_closest_marker("ranks") is not None or _class_of(node) is not None


def read(node: pytest.Item) -> RanksMark:
    """The settings of a multi-rank test. Fails the test, or its collection, if they are bad."""
    given: dict[str, Any] = {}
    # Outermost first, so that a test can set its timeout and keep its module's counts.
    for level in node.listchain():
        if isinstance(level, pytest.Class) and (cls := _class_of(node)):
            counts = _flatten((cls.world_size,))
            given |= {"counts": counts, "backend": cls.backend, "fresh": not cls.reuse_dist_env}
        for mark in level.own_markers:
            if mark.name == "ranks":
                given |= mark.kwargs
                given |= {"counts": _flatten(mark.args)} if mark.args else {}
    options = [field.name for field in fields(RanksMark)]
    try:
        if unknown := sorted(set(given) - set(options)):
            raise TypeError(f"{unknown[0]!r} is not one of {', '.join(options[1:])}.")
        return RanksMark(**{"counts": (), **given})
    except (TypeError, ValueError) as error:
        problem = f"Bad ranks for {node.name}: {error}"
    pytest.fail(problem, pytrace=False)


def of_item(item: pytest.Item) -> RanksMark:
    """The settings of one item, which has one count."""
    settings = read(item)
    callspec = getattr(item, "callspec", None)
    if len(settings.counts) == 1:
        return settings
    if callspec is None or callspec.params.get(COUNT) not in settings.counts:
        pytest.fail(
            f"{item.name} can have only one rank count: pytest cannot multiply a unittest "
            "method, a pytest.param or an item marked after collection. Mark a plain test.",
            pytrace=False,
        )
    return replace(settings, counts=(callspec.params[COUNT],))


def _class_of(node: pytest.Item) -> type[DistributedTest] | None:
    cls = getattr(node, "cls", None)
    return cls if cls and issubclass(cls, DistributedTest) else None


def _flatten(counts: tuple[Any, ...]) -> tuple[Any, ...]:
    several = len(counts) == 1 and isinstance(counts[0], list | tuple | range)
    return tuple(counts[0]) if several else counts
