"""What it costs ranks to agree on a short record: `python benchmarks/agreement.py`.

The first table times real processes of this machine, beside Gloo's all-reduce. They are told that
they are on several hosts, between which they use Gloo over loopback.

The second table counts. Each rank is a thread that runs the library's own meeting, tree and roll
call, on a store and links that live in memory. Gloo's own calls to the store are left out: a few
for each link between hosts.
"""

import argparse
import contextlib
import os
import statistics
import threading
import time
from collections import Counter
from datetime import timedelta
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import isoshard
from isoshard.runtime.job import meet
from isoshard.transport import Group, links, rollcall
from isoshard.transport.tree import Tree

PATIENCE = timedelta(minutes=10)


def open_sockets():
    with os.scandir("/proc/self/fd") as files:
        return sum(os.readlink(file).startswith("socket:") for file in files)


def measure(per_host, rounds):
    """On one rank: the microseconds and the sockets of our maximum, and of Gloo's."""
    links.host_identity = lambda: str(dist.get_rank() // per_host)
    record, sockets = np.zeros(5, np.int64), [open_sockets()]
    group = Group.of(range(dist.get_world_size()))
    sockets.append(open_sockets())
    gloo = dist.new_group()
    sockets.append(open_sockets())
    calls = [
        lambda: group.maximum(record),
        lambda: dist.all_reduce(torch.from_numpy(record), dist.ReduceOp.MAX, gloo),
    ]
    times = [[], []]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            call()
            start = time.perf_counter()
            for _ in range(10):
                call()
            taken.append((time.perf_counter() - start) * 1e5)
    dist.barrier()
    return *map(statistics.median, times), *np.diff(sockets)


class Store:
    """One rank's view of a store in memory, which counts that rank's calls."""

    def __init__(self, shared, calls, prefix=""):
        self.shared, self.calls, self.prefix = shared, calls, prefix

    @staticmethod
    def prefixed(prefix, store):
        return Store(store.shared, store.calls, f"{store.prefix}{prefix}/")

    def _entry(self, key):
        entry = SimpleNamespace(value=b"", written=threading.Event())
        return self.shared.entries.setdefault(self.prefix + key, entry)

    def _update(self, keys, change):
        self.calls["store"] += 1
        with self.shared.lock:
            for entry in map(self._entry, keys):
                entry.value = change(entry.value)
                entry.written.set()
            return entry.value

    def multi_set(self, keys, values):
        self._update(keys, lambda _: values[0].encode())

    def set(self, key, value):
        self.multi_set([key], [value])

    def append(self, key, value):
        self._update([key], lambda old: old + value.encode())

    def add(self, key, amount):
        return int(self._update([key], lambda old: b"%d" % (int(old or 0) + amount)))

    def compare_set(self, key, expected, value):
        return self._update([key], lambda old: value.encode() if old == expected.encode() else old)

    def check(self, keys):
        self.calls["store"] += 1
        return all(self._entry(key).written.is_set() for key in keys)

    def wait(self, keys, timeout=None):
        self.calls["store"] += 1
        for key in keys:
            self._entry(key).written.wait()

    def get(self, key):
        self.wait([key])
        return self._entry(key).value

    def clone(self):
        return self


class Link:
    """Each message carries the length of the longest chain of messages that led to it."""

    def __init__(self, job, name, side):
        self.calls, queues = job.calls, job.shared.queues
        self.inbox, self.outbox = (
            queues.setdefault((name, s), SimpleQueue()) for s in (side, 1 - side)
        )

    def send(self, message):
        self.outbox.put((self.calls["hops"] + 1, message))

    def receive(self):
        hops, message = self.inbox.get()
        self.calls["hops"] = max(self.calls["hops"], hops)
        return message

    def close(self):
        pass

    abort = close


@contextlib.contextmanager
def in_memory():
    def unix(job, peer, _):
        return Link(job, frozenset([job.rank, peer]), int(job.rank > peer))

    listener = SimpleNamespace(accept=lambda: [True])
    with (
        mock.patch.object(dist, "PrefixStore", Store.prefixed),
        mock.patch.object(rollcall, "ANSWER_SECONDS", PATIENCE.total_seconds()),
        mock.patch.multiple(links.c10d, gloo_device=str, root_store=id),
        mock.patch.object(links.network, "own_address", str),
        mock.patch.multiple(
            links,
            UnixLink=unix,
            GlooLink=lambda job, pair, side, _: Link(job, pair.prefix, side),
            _listener=lambda _: contextlib.nullcontext((listener, "path")),
            _dial=bool,
            _authenticate=lambda *_: None,
        ),
    ):
        yield


def count(size, per_host):
    """For each rank: its hops, links, and calls to the store to set up and for a roll call."""
    shared = SimpleNamespace(entries={}, queues={}, lock=threading.Lock())
    ranks, together = tuple(range(size)), threading.Barrier(size)

    def live(rank):
        job = SimpleNamespace(rank=rank, shared=shared, calls=Counter(), timeout=PATIENCE)
        store, hosts = meet(Store(shared, job.calls), ranks, rank, PATIENCE, str(rank // per_host))
        tree = Tree(job, store, rank, hosts)
        found = {"links": len(tree.links), "set-up": job.calls.pop("store")}
        assert tree.combine(rank.to_bytes(4), max) == ranks[-1].to_bytes(4)
        tree.close()
        # The last rank is stuck, and all the others notice at once.
        roll = rollcall.RollCall(job, store, ranks, rank, lambda: (rank != size - 1, "x"), str)
        together.wait()
        assert rank == size - 1 or f"rank {size - 1} is at x" in roll.verdict(None, "timed out")
        together.wait()
        return found | {"hops": job.calls["hops"], "roll call": job.calls["store"]}

    results = SimpleQueue()

    def run(rank):
        try:
            results.put(live(rank))
        except Exception as error:
            results.put(error)

    found = []
    with in_memory():
        for rank in ranks:  # daemons, so that one that fails doesn't leave the others waiting
            threading.Thread(target=run, args=[rank], daemon=True).start()
        while len(found) < size:
            found.append(results.get())
            if isinstance(found[-1], Exception):
                raise found[-1]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timed", nargs="*", default=["2x1", "8x1", "8x8", "1x64"])
    parser.add_argument("--counted", nargs="*", default=["8x8", "8x64", "8x512", "1x4096"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.epilog = "A layout is RANKS_PER_HOSTxHOSTS."
    options = parser.parse_args()
    print("| ranks | hosts | µs | Gloo's µs | most sockets a rank | Gloo's |")
    for per_host, hosts in (map(int, layout.split("x")) for layout in options.timed):
        size = per_host * hosts
        found = isoshard.spawn(measure, size, per_host, options.rounds, device="cpu", timeout=1800)
        print(f"| {size} | {hosts} |", *(f"{max(c):,.0f} |" for c in zip(*found, strict=True)))
    print("\n| ranks | hosts | hops | most links a rank | store calls a rank: set-up | roll call |")
    for per_host, hosts in (map(int, layout.split("x")) for layout in options.counted):
        found = count(per_host * hosts, per_host)
        most = (f"{max(each[key] for each in found)} |" for key in ("hops", "links"))
        mean = (
            f"{statistics.mean(e[key] for e in found):.1f} |" for key in ("set-up", "roll call")
        )
        print(f"| {len(found):,} | {hosts:,} |", *most, *mean, flush=True)


if __name__ == "__main__":
    main()
