"""This rank's device, and the default process group."""

import atexit
import os
import warnings
from datetime import timedelta
from types import ModuleType

import torch
import torch.distributed as dist

from isoshard.runtime import c10d, environment, network, stores
from isoshard.runtime.job import Job, job_of, meet

DEFAULT_TIMEOUT = timedelta(minutes=10)
# The variables that limit which accelerators a process sees. A driver reads them only once.
VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
)


def init(
    *, timeout: timedelta | float | None = None, device: str | torch.device | None = None
) -> torch.device:
    """Join the launcher's ranks, or run alone, and return this rank's device.

    The launcher is torchrun, or srun or mpirun with MASTER_ADDR and MASTER_PORT set. An existing
    process group is adopted, and calling this again is harmless.

    Args:
        timeout: How long, in seconds, a rank waits for a stuck peer before naming it. Defaults
            to ten minutes, or to the timeout of the adopted group.
        device: A device type such as "cpu", or this rank's own device. Defaults to the
            accelerator, if there is one. An adopted group keeps its device.
    """
    if timeout is not None and not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=timeout)
    if timeout is not None and timeout <= timedelta(0):
        raise ValueError(f"timeout must be positive, not {timeout.total_seconds():g} seconds.")
    if not dist.is_initialized():
        _join(torch.device(device or preferred_type()), timeout or DEFAULT_TIMEOUT)
    if timeout is not None:
        current_job().set_timeout(timeout)
    return current_device()


def current_job() -> Job:
    """The state shared by all of this process's models. Calls `init` if nobody has."""
    if not dist.is_initialized():
        init()
    world = dist.group.WORLD
    assert world is not None
    return job_of(world, lambda: c10d.group_timeout(world, current_device()) or DEFAULT_TIMEOUT)


def current_device() -> torch.device:
    """The device that the default process group serves on this rank, made the current one.

    That is the group's `device_id`, else the device in use already, else the local rank's.
    """
    served = {entry.split(":")[0] for entry in dist.get_backend_config().split(",")}
    # Gloo accepts accelerator tensors too, but a group that has only Gloo means CPU ranks.
    kind = "cpu" if dist.get_backend() == dist.Backend.GLOO else preferred_type()
    if kind == "cpu" or kind not in served:
        return torch.device("cpu")
    assert dist.group.WORLD is not None
    if bound := dist.group.WORLD.bound_device_id:
        torch.accelerator.set_device_index(bound.index)
        return bound
    if not (module := accelerator_in_use()):
        return select_device(kind)
    index, count = torch.accelerator.current_device_index(), torch.accelerator.device_count()
    # torch cannot tell a thread that chose device 0 from one that never chose. Its tensors can.
    if index == 0 and count > 1 and (local := _local_rank(count)):
        if local < count and module.memory_allocated(local) > module.memory_allocated(0):
            return select_device(kind)
        warnings.warn(
            f"Local rank {local} computes on {kind}:0, its current device. If you did "
            "not choose that, call torch.accelerator.set_device_index(local_rank) first, or pass "
            "device_id to init_process_group.",
            stacklevel=1,
        )
    return torch.device(kind, index)


def select_device(kind: str) -> torch.device:
    """Make the local rank's device of the given type the current one."""
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if kind == preferred_type() else 0
    shown_only_its_own = count == 1 and any(name in os.environ for name in VISIBLE_DEVICES)
    index = 0 if shown_only_its_own else _local_rank(count)
    if index >= count:
        raise torch.AcceleratorError(  # A restart goes on without a device that has gone missing.
            f"Local rank {index} needs a {kind} device of its own, and this host has {count}. "
            "Start fewer ranks, or pass device='cpu'."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def built_type() -> str:
    """The device type that this build of torch has collectives for. It asks no driver."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return "cpu"
    # Apple's MPS is an accelerator with no collectives of its own.
    backend = dist.Backend.default_device_backend_map.get(accelerator.type, dist.Backend.GLOO)
    return "cpu" if backend == dist.Backend.GLOO else accelerator.type


def preferred_type() -> str:
    kind = built_type()
    return kind if kind == "cpu" or torch.accelerator.is_available() else "cpu"


def accelerator_in_use() -> ModuleType | None:
    """The accelerator's module, such as `torch.cuda`, if this process has initialized it.

    Reading its generator or its current device would initialize it, even on a CPU rank.
    """
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(accelerator)
    return module if getattr(module, "is_initialized", module.is_available)() else None


def leave_meta(tensor: torch.Tensor, device: torch.device | str) -> None:
    """Give a parameter or buffer zeros on `device`. It stays the same object, so ties hold."""
    real = torch.zeros_like(tensor, device=device)
    if isinstance(tensor, torch.nn.Parameter):
        real = torch.nn.Parameter(real, tensor.requires_grad)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _local_rank(devices: int) -> int:
    """The launcher's, or else what it would be with a rank for each of a host's `devices`."""
    if (local := environment.local_rank()) is not None:
        return local
    return (dist.get_rank() if dist.is_initialized() else _rank_and_size()[0]) % max(devices, 1)


def _join(device: torch.device, timeout: timedelta) -> None:
    rank, size = _rank_and_size()
    kind = device.type
    chosen = kind == built_type() != "cpu" and accelerator_in_use()
    if device.index is not None and kind == preferred_type() != "cpu":
        if device.index >= (count := torch.accelerator.device_count()):
            raise RuntimeError(
                f"There is no {device}: this process sees {count} such device(s). Pass "
                f"device='{kind}' to take the local rank's."
            )
        torch.accelerator.set_device_index(device.index)
    elif not (chosen and torch.accelerator.current_device_index()):
        select_device(kind)
    if environment.on_one_host():
        network.prefer_loopback()
    store: dist.Store = dist.HashStore()
    if size > 1:
        stores.use_private()
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        store.set_timeout(timeout)
        # torchrun keeps its store when it restarts the ranks, with their old addresses in it.
        store = dist.PrefixStore(f"isoshard-{size}", store)
        mine = network.own_address(os.environ["MASTER_ADDR"])
        store, addresses = meet(store, range(size), rank, timeout, mine)
        if kind == "cpu":  # for the default group, and for those of meshes later
            os.environ.update(network.gloo_variables(network.reachable(mine, addresses)))
    backend = dist.get_default_backend_for_device(kind)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


def _rank_and_size() -> tuple[int, int]:
    launch = environment.launch()
    if launch is None or launch.size == 1:
        return 0, 1
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if launch.rank is not None and not missing:
        return launch.rank, launch.size
    if launch.launcher == "torchrun":
        missing = ["RANK", *missing] if launch.rank is None else missing
        raise RuntimeError(
            f"WORLD_SIZE is set but {', '.join(missing)} is not. Start the ranks with torchrun, "
            "or unset WORLD_SIZE to run alone."
        )
    raise RuntimeError(
        f"{launch.launcher} started {launch.size} tasks. To make them one job, set MASTER_ADDR to "
        "the first task's host and MASTER_PORT to a free port. To run each alone, set WORLD_SIZE=1."
    )


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
