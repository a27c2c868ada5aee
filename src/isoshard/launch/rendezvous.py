"""How local ranks find each other: a private store, and torchrun's variables."""

import multiprocessing.connection
import os
import random
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from isoshard.runtime import device as devices
from isoshard.runtime import environment, network, stores

_BACKENDS = dist.Backend.default_device_backend_map
# By backend, the variables under which several ranks can use one device.
_SHARING = {
    # NCCL refuses two ranks on one device of one host. So each rank claims to be a host of its
    # own, and the bytes cross loopback sockets.
    "nccl": {
        "NCCL_HOSTID": "isoshard-rank-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_MAX_NCHANNELS": "2",  # Each channel has sockets and buffers to set up.
    },
}


@contextmanager
def private_store(folder: str) -> Iterator[tuple[str, int]]:
    """The path of a new store in a private `folder`, and the port that stands for it."""
    waker, woken = socket.socketpair()
    with waker, woken, socket.create_server((network.LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        descriptor, path = tempfile.mkstemp(stores.suffix(port), dir=folder)
        os.close(descriptor)
        server = threading.Thread(target=_serve, args=(listener, woken), daemon=True)
        server.start()
        try:
            # The file lasts as long as the folder: a FileStore blocks on one that is missing.
            yield path, port
        finally:
            waker.send(b"\0")
            server.join()


def _serve(listener: socket.socket, woken: socket.socket) -> None:
    """Serve a TCPStore to programs that ranks start, which know only torchrun's variables.

    Left to themselves they would serve one on every interface. Ours starts at their first call,
    and until then any other caller is turned away.
    """
    host, port = listener.getsockname()
    while woken not in multiprocessing.connection.wait([listener, woken]):
        if not _is_called_by_a_descendant(port):
            listener.accept()[0].close()
            continue
        copy = listener.dup().detach()
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=copy
        )
        woken.recv(1)
        del store
        return


def _is_called_by_a_descendant(port: int) -> bool:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended
            if any(each.raddr and each.raddr.port == port for each in process.net_connections()):
                return True
    return False


def accelerators() -> tuple[str, int]:
    """The type of this host's accelerators and their number: ("cpu", 0) if there are none."""
    kind = devices.preferred_type()
    return kind, 0 if kind == "cpu" else torch.accelerator.device_count()


def type_of(device: str | torch.device) -> str:
    if device == "npu":  # torch knows this name only where torch_npu is installed.
        return "npu"
    try:
        return torch.device(device).type
    except RuntimeError:
        raise ValueError(f"{device!r} is not a device type, such as 'cpu' or 'cuda'.") from None


def can_share(kind: str) -> bool:
    """Whether this host has devices of this type, and several ranks can use one."""
    return kind == accelerators()[0] and _BACKENDS.get(kind) in _SHARING


def check(device: str | torch.device, ranks: int) -> str:
    """The type of `device`, if this host has one for each rank or the ranks can share."""
    if (asked := type_of(device)) == "cpu":
        return asked
    kind, count = accelerators()
    if asked != kind:
        raise ValueError(f"This host has no {asked} device. Choose the device {kind!r}.")
    if count < ranks and not can_share(asked):
        raise ValueError(
            f"Each rank needs a {asked} device of its own: {ranks} in all, and this host has "
            f"{count}. Start fewer ranks, or choose the device 'cpu'."
        )
    return asked


def device_of(backend: str) -> str | None:
    """The device type whose ranks use `backend`, if the name alone says so."""
    backend = backend.lower()
    known = {"hccl": "npu"} | {name: kind for kind, name in _BACKENDS.items()}
    return "cpu" if backend == dist.Backend.GLOO else known.get(backend)


def default_threads() -> int:
    """One, as under torchrun: results depend on the thread count, so it must not follow ranks."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(int(asked), 1) if asked.isdecimal() else 1


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@dataclass(frozen=True)
class World:
    """What each rank needs in order to join the others."""

    size: int
    store: str
    port: int
    device: str
    threads: int
    backend: str | None = None
    timeout: float | None = None  # The supervisor's.
    slots: tuple[int, ...] = ()  # After a restart, the number that each rank had at first.
    job_folder: str = ""
    # Counted here in the parent: a rank's driver must not start before its variables are set.
    available: int = field(default_factory=lambda: accelerators()[1])

    @property
    def sharing(self) -> bool:
        return self.device != "cpu" and self.available <= max(self.slots or [self.size - 1])

    def device_variables(self, rank: int) -> dict[str, str]:
        """What a rank's driver and backend read once, so that a process cannot change it later."""
        if self.device == "cpu":  # Or autograd, optimizers and `init` would use the accelerator.
            return dict.fromkeys(devices.VISIBLE_DEVICES if self.available else (), "")
        variables = _SHARING[_BACKENDS[self.device]] if self.sharing else {}
        return {name: value.format(rank=rank) for name, value in variables.items()}

    def enter(self, rank: int) -> None:
        """Make this process look as if torchrun had started it.

        Ranks that share devices look like several hosts, so LOCAL_RANK is always a device index.
        """
        slots = self.slots or range(self.size)
        per_host = self.available if self.sharing else slots[-1] + 1
        hosts = [slot // per_host for slot in slots]
        variables = {
            "RANK": rank,
            "LOCAL_RANK": slots[rank] % per_host,
            "ROLE_RANK": rank,
            "GROUP_RANK": sorted(set(hosts)).index(hosts[rank]),
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": hosts.count(hosts[rank]),
            "ROLE_WORLD_SIZE": self.size,
            "GROUP_WORLD_SIZE": len(set(hosts)),
            "MASTER_ADDR": network.LOOPBACK,
            "MASTER_PORT": self.port,
            stores.VARIABLE: self.store,
            environment.JOB_FOLDER: self.job_folder,
            "TORCHELASTIC_USE_AGENT_STORE": True,  # See `_serve`.
            "OMP_NUM_THREADS": self.threads,
            **self.device_variables(rank),
        }
        for names in environment.VARIABLES.values():  # accelerate would take an outer mpirun's.
            for name in names:
                os.environ.pop(name, None)
        os.environ.pop(environment.MAX_RESTARTS, None)  # An outer torchrun does not restart these.
        os.environ.update({name: str(value) for name, value in variables.items()})
        network.prefer_loopback()
        stores.use_private()
        # A rank itself uses the private store, or serves its own if it names another port.
        module: Any = sys.modules["torch.distributed.rendezvous"]
        module._torchelastic_use_agent_store = lambda: False
        # Also rebuilds torch's thread pool after the fork, before autograd's threads can race to.
        torch.set_num_threads(self.threads)

    def join(self) -> torch.device:
        """Create the default process group, after `enter`, and return this rank's device."""
        device = devices.select_device(self.device)
        # The supervisor's limit must come first: it can show every rank's stack.
        timeout = max(devices.DEFAULT_TIMEOUT, timedelta(seconds=2 * (self.timeout or 0)))
        backend = self.backend or dist.get_default_backend_for_device(device)
        # Under a prefix, so that a group made later from the variables meets no stale keys.
        store = dist.PrefixStore("isoshard", dist.FileStore(self.store, -1))
        store.set_timeout(timeout)
        rank = int(os.environ["RANK"])
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=timeout
        )
        return device
