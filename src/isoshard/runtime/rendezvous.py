"""How local ranks find each other: a store in the parent, and torchrun's variables."""

import os
import random
import socket
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from isoshard.runtime import device as devices

_LOOPBACK = "127.0.0.1"


def host_store() -> dist.TCPStore:
    """A new store on a free loopback port. It serves for as long as it is referenced."""
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def accelerators() -> tuple[str, int]:
    """The type of this host's accelerators and their number: ("cpu", 0) if there are none."""
    kind = devices._preferred_type()
    return kind, 0 if kind == "cpu" else torch.accelerator.device_count()


def check(device: str | torch.device, ranks: int) -> str:
    """The type of `device`, if this host has one for each rank."""
    asked, (kind, count) = torch.device(device).type, accelerators()
    if asked != "cpu" and (asked != kind or count < ranks):
        raise ValueError(
            f"Each rank needs a {asked} device of its own: {ranks} in all, and this host has "
            f"{count if asked == kind else 0}. Start fewer ranks, or choose the device 'cpu'."
        )
    return asked


def device_of(backend: str) -> str | None:
    """The device type whose ranks use `backend`, if the name alone says so."""
    known = {"hccl": "npu"} | {
        name: kind for kind, name in dist.Backend.default_device_backend_map.items()
    }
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
    port: int
    device: str
    threads: int
    backend: str | None = None
    timeout: float | None = None  # The supervisor's.

    def enter(self, rank: int) -> None:
        """Make this process look as if torchrun had started it."""
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "ROLE_RANK": rank,
            "GROUP_RANK": 0,
            "WORLD_SIZE": self.size,
            "LOCAL_WORLD_SIZE": self.size,
            "ROLE_WORLD_SIZE": self.size,
            "GROUP_WORLD_SIZE": 1,
            "MASTER_ADDR": _LOOPBACK,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,  # Or rank 0 would try to host the store.
            "OMP_NUM_THREADS": self.threads,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        devices.prefer_loopback()
        torch.set_num_threads(self.threads)

    def join(self) -> torch.device:
        """Create the default process group, after `enter`, and return this rank's device."""
        device = devices.select_device(self.device)
        # The supervisor's limit must come first: it can show every rank's stack.
        timeout = max(devices.DEFAULT_TIMEOUT, timedelta(seconds=2 * (self.timeout or 0)))
        backend = self.backend or dist.get_default_backend_for_device(device)
        # Under a prefix, so that a group made later from the variables meets no stale keys.
        store = dist.PrefixStore("isoshard", dist.TCPStore(_LOOPBACK, self.port, timeout=timeout))
        rank = int(os.environ["RANK"])
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=self.size, timeout=timeout
        )
        return device
