"""Take the figures."""

import os
import platform
import re
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import isoshard
from isoshard.cli import launch
from isoshard.cli.bench import engines
from isoshard.cli.bench.spec import Case, Contender
from isoshard.launch.launcher import Launcher
from isoshard.train import models
from isoshard.transport import Group

# With a fixed threshold glibc returns large blocks at once, which takes fragmentation out.
_MMAP_THRESHOLD = "MALLOC_MMAP_THRESHOLD_"
_ALLOCATORS = {"default": {}, "mmap": {_MMAP_THRESHOLD: "131072"}}
_MEMORY_STEPS = 5
_SAMPLE_SECONDS = 0.005
_YARDSTICKS = ("floor", "ddp", "fsdp2")
_STATE_BYTES = 16  # per parameter: an fp32 weight, its gradient and Adam's two moments


@dataclass
class Figures:
    engine: Contender
    seconds: list[float] = field(default_factory=list)
    median_seconds: float | None = None
    ratios: dict[str, float] = field(default_factory=dict)  # by yardstick
    loss: float | None = None  # the first rank's, at the last step
    sent_bytes: int | None = None  # per step, from the first rank's host
    peak_bytes: dict[str, int] = field(default_factory=dict)  # by allocator setting
    peak_copies: dict[str, float] = field(default_factory=dict)  # of the training state


def run(case: Case, chosen: Sequence[Contender], *, speed: bool, memory: bool) -> dict[str, Any]:
    """Every figure of one case, as the JSON has them."""
    with torch.device("meta"):
        parameters = sum(param.numel() for param in models.build(case.model).parameters())
    figures = {engine.name: Figures(engine) for engine in chosen}
    ranks: dict[str, Any] = {"threads": case.threads, "device": case.device}
    if speed:
        figures = launch.run(_take_turns, case, figures, ranks=case.ranks, **ranks)
    if memory:
        for allocator, variables in _ALLOCATORS.items():
            with Launcher() as launcher:
                launcher.environment.pop(_MMAP_THRESHOLD, None)
                launcher.environment |= variables
                for each in figures.values():
                    peak, *_ = isoshard.spawn(_peak, case.ranks, case, each.engine, **ranks)
                    each.peak_bytes[allocator] = peak
                    each.peak_copies[allocator] = peak / (_STATE_BYTES * parameters)
    plain = {name: asdict(each) for name, each in figures.items()}
    return {**asdict(case), "parameters": parameters, "engines": plain}


def setup() -> dict[str, Any]:
    """The versions and the hardware."""
    versions = {"python": platform.python_version()}
    for name in ("isoshard", "torch", "transformers", "deepspeed", "numba"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    processor = platform.processor()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    hardware = {
        "system": platform.platform(),
        "processor": processor,
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "accelerator": accelerator and accelerator.type,
    }
    return {"versions": versions, "hardware": hardware}


def _take_turns(case: Case, figures: dict[str, Figures]) -> dict[str, Figures]:
    """Alternate between the engines, so that a machine's slow spells fall on all alike."""
    steps = {name: engines.start(each.engine, case) for name, each in figures.items()}
    sent: dict[str, list[int]] = {name: [] for name in steps}
    for step in steps.values():
        torch.manual_seed(0)
        for _ in range(case.warmup):
            step()
    for _ in range(case.rounds):
        for name, step in steps.items():
            for _ in range(case.steps):
                torch.manual_seed(len(sent[name]))  # Equal dropout makes the losses comparable.
                before = _bytes_sent()
                seconds, figures[name].loss = _time(step)
                figures[name].seconds.append(seconds)
                sent[name].append(_bytes_sent() - before)
    medians = {name: statistics.median(each.seconds) for name, each in figures.items()}
    for name, each in figures.items():
        each.median_seconds = medians[name]
        each.ratios = {peer: medians[name] / medians[peer] for peer in _YARDSTICKS if peer in steps}
        each.sent_bytes = statistics.median_low(sent[name]) if launch.spans_hosts() else None
    return figures


def _time(step: Callable[[], torch.Tensor]) -> tuple[float, float]:
    """The slowest rank's seconds for one step, and this rank's loss."""
    device = isoshard.init()
    dist.barrier()
    start = time.perf_counter()
    loss = step()
    torch.get_device_module(device).synchronize()
    seconds = torch.tensor(time.perf_counter() - start, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item(), loss.item()


def _bytes_sent() -> int:
    """What has left this host, headers and other programs' traffic included."""
    counters = psutil.net_io_counters(pernic=True)
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    names = set(chosen) & set(counters) or set(counters) - {"lo", "lo0"}
    return sum(counters[name].bytes_sent for name in names)


def _peak(case: Case, engine: Contender) -> int:
    """How far the ranks' summed proportional set size rises, from before the model is built."""
    models.vocabulary(case.model)  # Libraries that the model needs don't count.
    pids = Group.of(range(case.ranks)).gather(os.getpid())
    # The ranks share pages with the process that forked them.
    processes = [psutil.Process(pid) for pid in (*pids, os.getppid())]
    totals, done = [], threading.Event()

    def sample() -> None:
        totals.append(sum(process.memory_full_info().pss for process in processes))

    def keep_sampling() -> None:
        while dist.get_rank() == 0 and not done.wait(_SAMPLE_SECONDS):
            sample()

    sample()
    dist.barrier()
    sampler = threading.Thread(target=keep_sampling, daemon=True)
    sampler.start()
    step = engines.start(engine, case)
    for _ in range(_MEMORY_STEPS):
        step()
    done.set()
    sampler.join()
    sample()
    dist.barrier()
    return max(totals) - totals[0]
