"""The private store of local ranks, and waiting on any store.

Anyone who can reach a TCPStore's port can write to it. So local ranks use a FileStore in a folder
that only their user can enter. They still get a MASTER_PORT, which stands for that file.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from isoshard.runtime import c10d

# It holds the file's path, which ends in the port.
VARIABLE = "ISOSHARD_STORE"


def suffix(port: int) -> str:
    return f"-{port}.store"


def use_private() -> None:
    """Make "env://" and "tcp://" open the launcher's private store, when they name its port."""
    if VARIABLE in os.environ:
        c10d.substitute_store(_private)


def _private(port: int) -> dist.Store | None:
    path = os.environ.get(VARIABLE, "")
    # A launcher inside this job passes the variable on, but has another port.
    return dist.FileStore(path, -1) if path.endswith(suffix(port)) else None


def is_file(store: dist.Store) -> bool:
    return isinstance(c10d.root_store(store), dist.FileStore)


def wait(store: dist.Store, key: str, timeout: timedelta) -> None:
    """Wait until `key` is set, or raise DistStoreError.

    A FileStore's own wait looks only every 10 ms, and raises a plain RuntimeError.
    """
    if not is_file(store):
        store.wait([key], timeout)
        return
    start = time.monotonic()
    while not store.check([key]):
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise dist.DistStoreError(f"Timed out waiting for {key!r} in the store.")
        time.sleep(min(waited / 4, 0.01) + 1e-4)


def get(store: dist.Store, key: str, timeout: timedelta) -> str:
    wait(store, key, timeout)
    return store.get(key).decode()
