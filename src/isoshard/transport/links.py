"""Connections that carry messages between two ranks: Unix sockets on a host, Gloo between hosts.

A Unix socket blocks without spinning, carries file descriptors, orders the sender's earlier writes
to shared memory before the receiver's reads, and closes when its process dies.
"""

import contextlib
import functools
import os
import select
import shutil
import socket
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from isoshard.runtime import c10d, environment, network, stores
from isoshard.runtime.environment import host_identity as host_identity
from isoshard.runtime.job import Job
from isoshard.transport.keys import SIGNATURE_BYTES, LinkKeys, SigningKey

# In a `Clique` every rank sends before it receives, so a few messages must fit in a socket.
MAX_MESSAGE = 2048
# A `Clique`'s sockets grow with the square of its ranks.
MAX_RANKS = 64


class LinkError(ConnectionError):
    """The link to the rank with index `peer` closed, or stayed silent until the timeout."""

    def __init__(self, peer: int, *, closed: bool) -> None:
        super().__init__("connection closed" if closed else "timed out")
        self.peer = peer
        self.closed = closed


class UnixLink:
    def __init__(self, job: Job, peer: int, connection: socket.socket) -> None:
        self.socket = connection
        self._job = job
        self._peer = peer
        connection.settimeout(job.timeout.total_seconds())
        _unix_links().add(self)

    def send(self, message: bytes) -> None:
        self.write(len(message).to_bytes(8) + message)

    def receive(self, limit: int = sys.maxsize) -> bytes:
        return self.read(min(int.from_bytes(self.read(8)), limit))

    def write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError as error:
            raise self.blame(error) from error

    def read(self, length: int) -> bytes:
        pieces, timeout = [], self._job.timeout.total_seconds()
        while length:
            try:
                if self.socket.timeout != timeout:
                    self.socket.settimeout(timeout)
                pieces.append(self.socket.recv(min(length, 1 << 20)))
            except OSError as error:
                raise self.blame(error) from error
            if not pieces[-1]:
                raise LinkError(self._peer, closed=True)
            length -= len(pieces[-1])
        return b"".join(pieces)

    def blame(self, error: OSError) -> LinkError:
        return LinkError(self._peer, closed=not isinstance(error, TimeoutError))

    def is_broken(self) -> bool:
        if (descriptor := self.socket.fileno()) < 0:
            return False
        (poll := select.poll()).register(descriptor, select.POLLHUP)
        return bool(poll.poll(0))

    def abort(self) -> None:
        """Make calls on this link fail, including those that another thread is blocked in."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class GlooLink:
    """A Gloo group of two. A larger group would connect each of its ranks to all the others."""

    # A message's length and first bytes travel in a frame of this size, and the rest after it.
    _FRAME = 512
    _FIRST, _REST, _UNUSED = range(3)  # tags

    def __init__(self, job: Job, store: dist.Store, side: int, device: Any) -> None:
        self._job = job
        self._peer = 1 - side
        self._pair = c10d.gloo_pair(store, side, device, job.timeout)
        self._frame = bytearray(self._FRAME)
        self._arrival: dist.Work | None = None

    def send(self, message: bytes) -> None:
        data = len(message).to_bytes(8) + message
        frame, rest = data[: self._FRAME].ljust(self._FRAME), data[self._FRAME :]
        self._finish(self._start(self._pair.send, bytearray(frame), self._FIRST))
        if rest:
            self._finish(self._start(self._pair.send, bytearray(rest), self._REST))

    def receive(self, limit: int = sys.maxsize) -> bytes:
        arrival, self._arrival = self._arrival, None
        self._finish(arrival or self._start(self._pair.recv, self._frame, self._FIRST))
        length = min(int.from_bytes(self._frame[:8]), limit)
        message = bytes(self._frame[8 : 8 + length])
        if rest := bytearray(length - len(message)):
            self._finish(self._start(self._pair.recv, rest, self._REST))
        # Gloo sends only to a receiver that is ready, so being ready early saves a round trip.
        with contextlib.suppress(RuntimeError):  # that was the peer's last message
            self._arrival = self._start(self._pair.recv, self._frame, self._FIRST)
        return message + rest

    def is_broken(self) -> bool:
        try:
            self._start(self._pair.recv, bytearray(1), self._UNUSED)
        except RuntimeError:
            return True
        return False

    def abort(self) -> None:
        c10d.abort_gloo(self._pair)

    def close(self) -> None:
        """Gloo closes its socket when the link is collected."""

    def _finish(self, work: dist.Work) -> None:
        work.wait(self._job.timeout)

    def _start(self, way: Callable[..., dist.Work], data: bytearray, tag: int) -> dist.Work:
        return way([torch.frombuffer(data, dtype=torch.uint8)], self._peer, tag)


Link = UnixLink | GlooLink


def connect(
    job: Job, store: dist.Store, index: int, peers: Sequence[int], near: Callable[[int], bool]
) -> tuple[dict[int, Link], SigningKey]:
    """A link to each of `peers`, which make the same call, and the first rank's key for pickles.

    Peers that are `near` share this host. Each rank takes its peers in ascending order, so no two
    wait for each other, and the key comes from the one lower peer before it goes to the others.
    """
    made: dict[int, Link] = {}
    keys, signing = LinkKeys(store), SigningKey()
    devices = functools.cache(c10d.gloo_device)
    with _listener(job) as (listener, path):
        for peer in sorted(peers):
            pair = dist.PrefixStore(f"{min(index, peer)}-{max(index, peer)}", store)
            side, connection = int(index > peer), None
            if near(peer) and side:
                # Containers can share a kernel and a name, and still not see each other's files.
                connection = _dial(stores.get(pair, "path", job.timeout))
                pair.set("dialled", "1" if connection else "")
            elif near(peer):
                pair.set("path", path)
                if stores.get(pair, "dialled", job.timeout) and listener:
                    connection = listener.accept()[0]
            if connection:
                made[peer], tag = UnixLink(job, peer, connection), keys.tag
            else:
                mine = network.own_address()
                pair.set(f"address/{side}", f"{keys.tag} {mine}")
                tag, _, theirs = stores.get(pair, f"address/{1 - side}", job.timeout).partition(" ")
                made[peer] = GlooLink(job, pair, side, devices(network.reachable(mine, [theirs])))
            signing = _authenticate(made[peer], keys.for_peer(tag), index, peer, signing)
    return made, signing


def _authenticate(
    link: Link, key: SigningKey, index: int, peer: int, signing: SigningKey
) -> SigningKey:
    """Each end signs its direction, and both return the lower one's `signing` key.

    They take turns, since Gloo's send waits for the receiver.
    """
    proof = key.sign(f"{index} to {peer}".encode())
    if index < peer:
        link.send(proof)
    theirs = link.receive(SIGNATURE_BYTES)
    if index > peer:
        link.send(proof)
    key.verify(f"{peer} to {index}".encode(), theirs)
    if index > peer:
        return key.unwrap(link.receive(2 * SIGNATURE_BYTES))
    link.send(key.wrap(signing))
    return signing


class Clique:
    """Unix sockets between all pairs of ranks, which take a short message to all in one hop."""

    def __init__(self, index: int, links: dict[int, UnixLink]) -> None:
        self._index = index
        self._links = links
        self._awaited: deque[tuple[bytes, list[bytes]]] = deque()

    @staticmethod
    def of(job: Job, index: int, gather: Callable[[Any], list[Any]]) -> "Clique | None":
        """Link the ranks of one host that `gather` spans, or return None on all if that fails."""
        with _listener(job) as (listener, path):
            paths = gather(path)
            if not all(gather(all(map(os.path.exists, paths)))):
                return None
            links = {}
            for peer in range(index):
                (connection := socket.socket(socket.AF_UNIX)).connect(paths[peer])
                links[peer] = UnixLink(job, peer, connection)
                links[peer].write(bytes([index]))
            while listener and len(links) < len(paths) - 1:
                connection = listener.accept()[0]
                peer = connection.recv(1)[0]
                links[peer] = UnixLink(job, peer, connection)
        return Clique(index, dict(sorted(links.items())))

    def exchange(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send `message` to all. The result waits for theirs, of the same length, in rank order."""
        for link in self._links.values():
            link.write(message)
        replies: list[bytes] = []
        self._awaited.append((message, replies))

        def wait() -> list[bytes]:
            while not replies:
                mine, theirs = self._awaited[0]
                theirs += [link.read(len(mine)) for link in self._links.values()]
                theirs.insert(self._index, mine)
                self._awaited.popleft()
            return replies

        return wait

    def share(self, descriptor: int) -> list[int]:
        """Every rank's file descriptor, in rank order. The caller closes them all."""
        self.exchange(b"\0")()
        descriptors, flags = [], getattr(socket, "MSG_CMSG_CLOEXEC", 0)
        for link in self._links.values():
            try:
                socket.send_fds(link.socket, [b"\0"], [descriptor])
            except OSError as error:
                raise link.blame(error) from error
        for link in self._links.values():
            try:
                if not (received := socket.recv_fds(link.socket, 1, 1, flags)[1]):
                    raise ConnectionResetError
            except OSError as error:
                raise link.blame(error) from error
            descriptors += received
        descriptors.insert(self._index, descriptor)
        return descriptors

    def abort(self) -> None:
        for link in self._links.values():
            link.abort()

    def close(self) -> None:
        for link in self._links.values():
            link.close()


def can_listen(job: Job) -> bool:
    with _listener(job) as (listener, _):
        return listener is not None


def _dial(path: str) -> socket.socket | None:
    if not os.path.exists(path):
        return None
    (connection := socket.socket(socket.AF_UNIX)).connect(path)
    return connection


@contextlib.contextmanager
def _listener(job: Job) -> Iterator[tuple[socket.socket | None, str]]:
    """A socket in a folder that only this user can enter, and that is gone once ranks connect."""
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.mkdtemp(prefix="isoshard-", dir=_launchers_folder())
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path := os.path.join(folder, "s"))
            listener.listen(MAX_RANKS)
            listener.settimeout(job.timeout.total_seconds())
            found: tuple[socket.socket | None, str] = listener, path
        except (OSError, AttributeError):  # no Unix sockets, or a path too long for one
            found = None, ""
        yield found


def _launchers_folder() -> Path | None:
    """Where a killed rank's socket is no litter, if that is local and leaves room for its name."""
    folder = environment.job_folder()
    if folder is None or len(os.fsencode(folder)) > 80:
        return None
    is_spawns = environment.MAX_RESTARTS not in os.environ  # torchrun's --log-dir may be remote.
    return folder if is_spawns or folder.is_relative_to(tempfile.gettempdir()) else None


@functools.cache
def _unix_links() -> "weakref.WeakSet[UnixLink]":
    """Links that a forked child closes: a DataLoader worker must not hide its rank's death."""
    links: weakref.WeakSet[UnixLink] = weakref.WeakSet()

    def close_all() -> None:
        for each in links:
            each.close()

    os.register_at_fork(after_in_child=close_all)
    return links
