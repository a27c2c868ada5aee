"""Running a script that is written for CUDA on CPU ranks.

The script's own modules get a view of `torch` that has GPUs. Libraries take their CPU paths.
"""

import builtins
import contextlib
import functools
import gc
import os
import re
import time
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from isoshard.parity.substitutes.calls import Call, Tell, edit_arguments, is_users, rewrite_calls
from isoshard.runtime import internals

_TENSORS = "CPU tensors for CUDA tensors"
_STAND_INS = "stand-ins for torch.cuda's devices, streams and memory figures"
_CPU = torch.device("cpu")
_MEMORY = 80 << 30
_TAKE_A_DEVICE = (Tensor.to, internals.parse_to)


def pretend_gpu(tell: Tell) -> None:
    _give_to_the_script(_views(tell))
    _edit_constructors(tell)
    rewrite_calls(functools.partial(_on_cpu, tell))


def _is_cuda(device: object) -> bool:
    """To torch, a bare number is a GPU's."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(tell: Tell, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    if func is torch.device:  # A name stays as it is until it is used.
        return func, ("cuda", *args) if args and type(args[0]) is int else args, kwargs
    if func is Tensor.cuda:
        tell(_TENSORS)
        return Tensor.cpu, args[:1], {}
    if func is Tensor.pin_memory or kwargs.get("pin_memory"):
        tell("ordinary memory for pinned memory")
        if func is Tensor.pin_memory:
            return Tensor.clone, args[:1], {}
        kwargs = kwargs | {"pin_memory": False}
    if func is Tensor.record_stream:
        return _nothing, (), {}
    if _is_cuda(kwargs.get("device")):
        tell(_TENSORS)
        kwargs = kwargs | {"device": _CPU}
    if func in _TAKE_A_DEVICE and args[(at := int(func is Tensor.to)) :] and _is_cuda(args[at]):
        tell(_TENSORS)
        args = (*args[:at], _CPU, *args[at + 1 :])
    return func, args, kwargs


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _CpuStream(contextlib.nullcontext[None]):
    """A stream or an event. Work on the CPU is finished as soon as it is queued."""

    wait = wait_event = wait_stream = synchronize = _nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def record_event(self, event: object = None) -> "_CpuStream":
        return _CpuStream()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_CpuStream") -> float:
        return 1000 * (end._time - self._time)


def _views(tell: Tell) -> dict[int, object]:
    """By the id of each of torch's modules that knows of GPUs, a module to stand for it."""
    ranks, rank = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    properties = types.SimpleNamespace(name="CPU", major=8, minor=0, total_memory=_MEMORY)
    constants: dict[str, object] = {
        "is_available is_bf16_supported": True,
        "device_count": ranks,
        "current_device current_device_index current_device_idx": rank,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "set_device set_device_index set_device_idx synchronize empty_cache init": None,
        "reset_peak_memory_stats reset_max_memory_allocated set_rng_state set_stream": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    answers: dict[str, Callable[..., object]] = {
        name: functools.partial(lambda value, *_, **__: value, value)
        for names, value in constants.items()
        for name in names.split()
    }
    answers |= dict.fromkeys(("current_stream", "default_stream", "stream"), _CpuStream)
    answers |= dict.fromkeys(("Stream", "Event", "device"), _CpuStream)

    def answer(module: object, name: str) -> object:
        real = getattr(module, name)
        if name in answers:
            tell(_STAND_INS)
        return answers.get(name, real)

    def view(module: types.ModuleType, **members: object) -> types.ModuleType:
        vars(made := types.ModuleType(module.__name__)).update(members)
        return made

    views: dict[int, object] = {
        id(module): view(module, __getattr__=functools.partial(answer, module))
        for module in (torch.cuda, torch.accelerator)
    }
    views[id(torch)] = view(
        torch,
        __getattr__=lambda name: views.get(id(found := getattr(torch, name)), found),
        get_device_module=lambda device=None: views.get(
            id(m := torch.get_device_module(device)), m
        ),
    )
    for name in "range_push", "range_pop", "mark":
        setattr(torch.cuda.nvtx, name, _nothing)
    return views


def _give_to_the_script(views: dict[int, object]) -> None:
    """Its modules import the views, and those that it has already are given them."""

    def own(namespace: Any) -> bool:
        has_code = isinstance(namespace, dict) and "__builtins__" in namespace
        return has_code and is_users(namespace.get("__file__") or "")

    def importing(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> object:
        module = real(name, globals, *args, **kwargs)
        return views[id(module)] if id(module) in views and own(globals) else module

    real, builtins.__import__ = builtins.__import__, importing  # type: ignore[assignment]
    for namespace in filter(own, gc.get_referrers(torch, torch.cuda, torch.accelerator)):
        namespace.update({name: views[id(v)] for name, v in namespace.items() if id(v) in views})


def _edit_constructors(tell: Tell) -> None:
    def use_gloo(given: dict[str, Any]) -> None:
        if re.search("nccl|cuda", str(given.get("backend")), re.IGNORECASE):
            tell("Gloo for NCCL")
            given["backend"] = "gloo"
        for name in "device_id", "device_ids", "pg_options":
            given.pop(name, None)

    def drop(what: str, *names: str) -> Callable[[dict[str, Any]], None]:
        def edit(given: dict[str, Any]) -> None:
            if any([given.pop(name, None) not in (None, False) for name in names]):  # noqa: C419
                tell(what)

        return edit

    def move(what: str, name: str) -> Callable[[dict[str, Any]], None]:
        def edit(given: dict[str, Any]) -> None:
            if _is_cuda(given.get(name)) or isinstance(given.get(name), dict):
                tell(what)
                given[name] = "cpu"

        return edit

    def autocast(given: dict[str, Any]) -> None:
        if given["device_type"] == "cuda":
            if given.get("enabled", True):
                tell("CPU autocast for CUDA autocast")
            given["device_type"], given["dtype"] = "cpu", given.get("dtype") or torch.float16

    def scaler(given: dict[str, Any]) -> None:
        if _is_cuda(given.get("device", "cuda")):
            given["device"] = "cpu"

    for name in "init_process_group", "new_group", "barrier":
        edit_arguments(distributed_c10d, name, use_gloo)
        setattr(dist, name, getattr(distributed_c10d, name))
    no_ids = drop("DDP without device_ids", "device_ids", "output_device")
    edit_arguments(DistributedDataParallel, "__init__", no_ids)
    edit_arguments(DataLoader, "__init__", drop("ordinary memory for pinned memory", "pin_memory"))
    edit_arguments(device_mesh, "init_device_mesh", move("a CPU mesh", "device_type"))
    dist.init_device_mesh = device_mesh.init_device_mesh
    edit_arguments(device_mesh.DeviceMesh, "__init__", move("a CPU mesh", "device_type"))
    edit_arguments(torch, "load", move(_TENSORS, "map_location"))
    edit_arguments(torch, "set_default_device", move(_TENSORS, "device"))
    edit_arguments(torch.autocast, "__init__", autocast)
    edit_arguments(torch.amp.GradScaler, "__init__", scaler)
    torch.Generator = _Generator  # type: ignore[misc]


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: object = "cpu") -> Any:
        return cls.__mro__[1]()
