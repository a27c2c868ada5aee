"""A tree of links over some ranks, so that hops and connections grow with their logarithm."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

import torch.distributed as dist

from isoshard.runtime.job import Job
from isoshard.transport import links

FAN_OUT = 8
DESTROYED = "These ranks' process group was destroyed. Shard the model again."

Merge = Callable[[list[bytes]], bytes]


def parents_of(hosts: Sequence[str]) -> dict[int, int]:
    """The parent of each index but 0, given each one's host.

    The ranks of a host form a tree, and the roots of those trees form another.
    """
    members = defaultdict(list)
    for index, host in enumerate(hosts):
        members[host].append(index)
    trees = [*members.values(), [indices[0] for indices in members.values()]]
    return {child: tree[n // FAN_OUT] for tree in trees for n, child in enumerate(tree[1:])}


class Tree:
    """One rank's place in the tree. A thread does its relaying, so that callers need not wait."""

    def __init__(self, job: Job, store: dist.Store, index: int, hosts: Sequence[str]) -> None:
        self._parents = parents_of(hosts)
        self._parent = self._parents.get(index)
        self._children = [child for child, parent in self._parents.items() if parent == index]
        peers = self._children if self._parent is None else [self._parent, *self._children]
        self.links, self.key = links.connect(
            job, store, index, peers, lambda i: hosts[i] == hosts[index]
        )
        self._calls: SimpleQueue[tuple[Future[bytes], Callable[[], bytes]] | None] = SimpleQueue()
        # Not an executor, whose thread the interpreter would wait for at exit.
        self._thread = threading.Thread(target=self._serve, name="isoshard-tree", daemon=True)
        self._thread.start()

    def start(self, message: bytes, merge: Merge, target: int | None = None) -> Future[bytes]:
        """Merge all ranks' messages on the way to the root, and bring the result down to all.

        `merge` is associative and commutative. With a `target`, only that index needs the result.
        """
        if not self.links:
            raise RuntimeError(DESTROYED)
        future: Future[bytes] = Future()
        self._calls.put((future, partial(self._combine, message, merge, target)))
        return future

    def combine(self, message: bytes, merge: Merge, target: int | None = None) -> bytes:
        return self.start(message, merge, target).result()

    def abort(self) -> None:
        for link in self.links.values():
            link.abort()

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(1)  # peers may still need it to relay a call that nobody here awaits
        if self._thread.is_alive():
            self.abort()
            self._thread.join(1)
        while self.links:
            self.links.popitem()[1].close()

    def _combine(self, message: bytes, merge: Merge, target: int | None) -> bytes:
        if self._children:
            message = merge([message, *(self.links[child].receive() for child in self._children)])
        if self._parent is not None:
            self.links[self._parent].send(message)
            message = self.links[self._parent].receive()
        path = self._children if target is None else [target]
        while target is not None and path[-1] in self._parents:
            path.append(self._parents[path[-1]])
        for child in self._children:
            self.links[child].send(message if child in path else b"")
        return message

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            future, combine = call
            try:
                future.set_result(combine())
            except Exception as error:
                future.set_exception(error)
