"""Keep one test's process-wide state from reaching the next test on a warm rank."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from isoshard.launch.launcher import set_environment
from isoshard.runtime import c10d
from isoshard.runtime.job import close_job


def _set_default_device(device: torch.device) -> None:
    # Naming the CPU would leave a mode on, which slows every torch call.
    torch.set_default_device(None if device.type == "cpu" else device)


# How to read each setting, and how to write it.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], object]], ...] = (
    (lambda: dict(os.environ), set_environment),
    (os.getcwd, os.chdir),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
)


@contextmanager
def settings_restored() -> Iterator[None]:
    with ExitStack() as stack:
        for read, write in _SETTINGS:
            stack.callback(write, read())
        yield


def leave_group() -> None:
    """Destroy every process group, and whatever remembers one."""
    close_job()
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.excepthook = sys.__excepthook__  # Each new group wraps it once more.
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)  # pytest keeps a failed test's frames there.
    c10d.forget_meshes()
    gc.collect()  # A group's sockets and threads last as long as any cycle that holds it.
