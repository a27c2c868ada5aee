"""This rank's device, and the default process group."""

import atexit
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from isoshard.runtime import internals
from isoshard.runtime.job import Job, job_of

DEFAULT_TIMEOUT = timedelta(minutes=10)
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def init(
    *, timeout: timedelta | float | None = None, device: str | torch.device | None = None
) -> torch.device:
    """Join the launcher's ranks, or run alone, and return this rank's device.

    An existing process group is adopted, and calling this again is harmless.

    Args:
        timeout: How long, in seconds, a rank waits for a stuck peer before naming it. Defaults
            to ten minutes, or to the timeout of the adopted group.
        device: A device type such as "cpu". Defaults to the accelerator, if there is one.
    """
    if timeout is not None and not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout.total_seconds():g} seconds.")
    if not dist.is_initialized():
        kind = torch.device(device).type if device else preferred_type()
        _join(select_device(kind), timeout or DEFAULT_TIMEOUT)
    if timeout is not None:
        current_job().timeout = timeout
    return current_device()


def current_job() -> Job:
    """The state shared by all of this process's models. Calls `init` if nobody has."""
    if not dist.is_initialized():
        init()
    world = dist.group.WORLD
    assert world is not None
    return job_of(
        world, lambda: internals.group_timeout(world, current_device()) or DEFAULT_TIMEOUT
    )


def _join(device: torch.device, timeout: timedelta) -> None:
    backend = dist.get_default_backend_for_device(device)
    if _launched():
        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            prefer_loopback()
        dist.init_process_group(backend, timeout=timeout)
    else:
        prefer_loopback()
        dist.init_process_group(
            backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout
        )
    atexit.register(_leave)


def current_device() -> torch.device:
    """The device that the default process group serves on this rank."""
    kind = preferred_type()
    served = {entry.split(":")[0] for entry in dist.get_backend_config().split(",")}
    # Gloo accepts accelerator tensors too, but a group that has only Gloo means CPU ranks.
    if kind == "cpu" or kind not in served or dist.get_backend() == dist.Backend.GLOO:
        return torch.device("cpu")
    return torch.device(kind, torch.accelerator.current_device_index())


def select_device(kind: str) -> torch.device:
    """Make this rank's device of the given type the current one."""
    if kind == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.accelerator.device_count()
    if kind != preferred_type() or index >= count:
        raise RuntimeError(
            f"Local rank {index} needs a {kind} device of its own, and this host has "
            f"{count if kind == preferred_type() else 0}. Start fewer ranks, or pass device='cpu'."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def prefer_loopback() -> None:
    """Keep Gloo off the network when every rank is on this host, unless the user chose."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def preferred_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return "cpu"
    # Apple's MPS is an accelerator with no collectives of its own.
    backend = dist.Backend.default_device_backend_map.get(accelerator.type, dist.Backend.GLOO)
    return "cpu" if backend == dist.Backend.GLOO else accelerator.type


def _launched() -> bool:
    missing = [name for name in _LAUNCHER_VARIABLES if name not in os.environ]
    if missing and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(
            f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the ranks with torchrun, "
            "or unset WORLD_SIZE to run alone."
        )
    return not missing


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
