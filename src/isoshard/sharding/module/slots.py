"""Where in its autograd graph a call of a unit saves weights, so that they can be found again."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from isoshard.runtime import internals

# The index of an output, and then of each edge that leads on from it.
_Path = tuple[int, ...]


class Slots(NamedTuple):
    """Nodes are numbered as they are reached: first the outputs', and then one for each edge."""

    nodes: int  # how many the call makes
    edges: list[tuple[int, int]]  # a node, and an index in its `next_functions`
    places: list[tuple[int, str, int]]  # a node, its attribute, and an index if that is a tuple

    @staticmethod
    def record(outputs: list[Any], first: int, saved: Collection[int]) -> "Slots | None":
        """Search the nodes numbered from `first` for all of `saved`, the ids of packed values."""
        paths: dict[Any, _Path] = {node: (i,) for i, node in enumerate(outputs)}
        queue = list(paths)
        found: list[tuple[_Path, str, int]] = []
        for node in queue:
            if len(found) == len(saved):
                break
            if node is None or internals.node_number(node) < first:
                continue
            kind: type = type(node)
            for name in _saving_attributes(kind):
                for index, slot in enumerate(_slots_of(node, name)):
                    if id(slot.data) in saved:
                        found.append((paths[node], name, index))
            for index, (child, _) in enumerate(node.next_functions):
                if child not in paths:
                    paths[child] = *paths[node], index
                    queue.append(child)
        if len(found) < len(saved):
            return None
        numbers: dict[_Path, int] = {(index,): index for index in range(len(outputs))}
        edges = []
        for path, _, _ in found:
            for length in range(2, len(path) + 1):
                if path[:length] not in numbers:
                    edges.append((numbers[path[: length - 1]], path[length - 1]))
                    numbers[path[:length]] = len(numbers)
        places = [(numbers[path], name, index) for path, name, index in found]
        return Slots(internals.next_node_number() - first, edges, places)

    def find(self, outputs: list[Any], first: int) -> list[Any] | None:
        """The same slots of another call, or None if its graph is seen to differ."""
        if internals.next_node_number() - first != self.nodes:
            return None
        nodes = list(outputs)
        try:
            for node, index in self.edges:
                nodes.append(nodes[node].next_functions[index][0])
            return [_slots_of(nodes[node], name)[index] for node, name, index in self.places]
        except (AttributeError, IndexError):
            return None


@functools.lru_cache(maxsize=1024)
def _saving_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(internals.SAVED_PREFIX)]


def _slots_of(node: Any, name: str) -> tuple[Any, ...]:
    try:
        slots = getattr(node, name)
    except RuntimeError:  # a backward pass has freed them
        return ()
    return slots if type(slots) is tuple else (slots,)
