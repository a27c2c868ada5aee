"""Unix sockets between all ranks of one host.

They carry short messages and file descriptors. A socket blocks without spinning, orders the
sender's earlier writes to shared memory before the receiver's reads, and closes when its process
dies.
"""

import contextlib
import functools
import os
import shutil
import socket
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from isoshard.runtime.job import Job

# Every rank sends before it receives, so a few messages must fit in a socket's buffer.
MAX_MESSAGE = 2048
# Sockets grow with the square of the ranks.
MAX_RANKS = 64


class LinkError(ConnectionError):
    """The link to the rank with index `peer` closed, or stayed silent until the timeout."""

    def __init__(self, peer: int, *, closed: bool) -> None:
        super().__init__("connection closed" if closed else "timed out")
        self.peer = peer
        self.closed = closed


class Links:
    def __init__(self, job: Job, index: int, sockets: dict[int, socket.socket]) -> None:
        self._job = job
        self._index = index
        self._sockets = sockets
        self._awaited: deque[tuple[bytes, list[bytes]]] = deque()
        _open_links().add(self)

    def exchange(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send `message` to all. The result waits for theirs, of the same length, in rank order."""
        for peer, link in self._sockets.items():
            try:
                link.sendall(message)
            except OSError as error:
                raise LinkError(peer, closed=not isinstance(error, TimeoutError)) from error
        replies: list[bytes] = []
        self._awaited.append((message, replies))

        def wait() -> list[bytes]:
            while not replies:
                self._receive(*self._awaited[0])
                self._awaited.popleft()
            return replies

        return wait

    def share(self, descriptor: int) -> list[int]:
        """Every rank's file descriptor, in rank order. The caller closes them all."""
        self.exchange(b"\0")()
        descriptors = {self._index: descriptor}
        for peer, link in self._sockets.items():
            with _blaming(peer):
                socket.send_fds(link, [b"\0"], [descriptor])
        for peer, link in self._sockets.items():
            with _blaming(peer):
                received = socket.recv_fds(link, 1, 1, getattr(socket, "MSG_CMSG_CLOEXEC", 0))[1]
            if not received:
                raise LinkError(peer, closed=True)
            descriptors[peer] = received[0]
        return [descriptors[index] for index in sorted(descriptors)]

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()

    def _receive(self, mine: bytes, replies: list[bytes]) -> None:
        messages = [mine] * (len(self._sockets) + 1)
        timeout = self._job.timeout.total_seconds()
        for peer, link in self._sockets.items():
            message = b""
            while len(message) < len(mine):
                try:
                    if link.timeout != timeout:
                        link.settimeout(timeout)
                    piece = link.recv(len(mine) - len(message))
                except OSError as error:
                    raise LinkError(peer, closed=not isinstance(error, TimeoutError)) from error
                if not piece:
                    raise LinkError(peer, closed=True)
                message += piece
            messages[peer] = message
        replies += messages


def connect(job: Job, index: int, gather: Callable[[Any], list[Any]]) -> Links | None:
    """Link the ranks that `gather` spans, or return None on all of them if that can't be done."""
    with _listener() as (listener, path):
        hosts, paths = zip(*gather((host_identity(), path)), strict=True)
        if len(set(hosts)) > 1 or len(hosts) > MAX_RANKS:
            return None
        # Containers can share a kernel and a name, and still not see each other's files.
        if not all(gather(all(path and os.path.exists(path) for path in paths))):
            return None
        assert listener is not None
        timeout = job.timeout.total_seconds()
        listener.settimeout(timeout)
        sockets = {}
        for peer in range(index):
            sockets[peer] = link = socket.socket(socket.AF_UNIX)
            link.settimeout(timeout)
            link.connect(paths[peer])
            link.sendall(bytes([index]))
        for _ in range(index + 1, len(paths)):
            link, _ = listener.accept()
            link.settimeout(timeout)
            sockets[link.recv(1)[0]] = link
    return Links(job, index, dict(sorted(sockets.items())))


def host_identity() -> tuple[str, int]:
    """Equal on ranks of one host. Network namespaces count as hosts."""
    namespace = "/proc/self/ns/net"
    return socket.gethostname(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0


@contextlib.contextmanager
def _listener() -> Iterator[tuple[socket.socket | None, str | None]]:
    """A socket in a folder that only this user can enter, and that is gone once ranks connect."""
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.mkdtemp(prefix="isoshard-")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path := os.path.join(folder, "s"))
            listener.listen(MAX_RANKS)
            found: tuple[socket.socket | None, str | None] = listener, path
        except (OSError, AttributeError):  # no Unix sockets, or a path too long for one
            found = None, None
        yield found


@contextlib.contextmanager
def _blaming(peer: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LinkError(peer, closed=not isinstance(error, TimeoutError)) from error


@functools.cache
def _open_links() -> "weakref.WeakSet[Links]":
    """Links that a forked child closes: a DataLoader worker must not hide its rank's death."""
    links: weakref.WeakSet[Links] = weakref.WeakSet()

    def close_all() -> None:
        for each in links:
            each.close()

    os.register_at_fork(after_in_child=close_all)
    return links
