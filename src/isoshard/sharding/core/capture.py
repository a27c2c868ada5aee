"""What the engine must know of CUDA graphs, whether `forward_backward` or the user captures them.

Ranks agree on the host while they capture, as in any pass. A replay repeats only the kernels and
the transfers, so whatever needs the host in every step is refused.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from isoshard.runtime.device import current_job
from isoshard.sharding.core.bucket import Bucket, Hold


def graph_class(device: torch.device) -> Any:
    """`CUDAGraph` or its like, or None if the device has no graphs."""
    module = torch.get_device_module(device)
    return getattr(module, "CUDAGraph", None) or getattr(module, "XPUGraph", None)


def refusal(problem: str) -> RuntimeError:
    return RuntimeError(f"This step can't be captured in a CUDA graph: {problem}")


def check(buckets: Iterable[Bucket]) -> None:
    """Raise if a replay would lack some of the host's work on these buckets."""
    for bucket in buckets:
        if bucket.config.settings.offload:
            raise refusal("with offload=True the host waits for copies. Leave one of the two out.")
        if bucket.dispatcher is not None:
            raise refusal(
                f"the host counts the tokens of the experts `{bucket.name}`. Run it eagerly, or "
                "without expert parallelism."
            )
        sizes = bucket.config.topology.grid.sizes
        if sizes["tensor"] * sizes["context"] > 1 or any(state.sliced for state in bucket.states):
            raise refusal(
                "tensor and context parallelism reseed the generators on the host in every block. "
                "Run it eagerly."
            )
        retains = not bucket.config.controls.reshard_after_backward
        if (retains or bucket.is_held(Hold.GATHERED, Hold.RETAINED)) and not bucket.is_resident:
            raise refusal(
                f"the weights of `{bucket.name}` are kept whole between passes, so a replay would "
                "miss their updates. Capture outside `gathered`, and reshard after backward."
            )


class GraphCloser:
    """Resets the process's graphs before the job's communicators end, or NCCL would wait for them.

    torch has no hook in `destroy_process_group`, which `init` also calls at exit.
    """

    def __init__(self, device: torch.device) -> None:
        job, kind, original = current_job(), graph_class(device), dist.ProcessGroup.shutdown
        self._original = vars(dist.ProcessGroup)["shutdown"]

        def shutdown(group: dist.ProcessGroup) -> None:
            if group is job.world or group in job.process_groups():
                self.close()
                for each in gc.get_objects():
                    if issubclass(type(each), kind):
                        each.reset()
            original(group)

        self._wrapper = dist.ProcessGroup.shutdown = shutdown  # type: ignore[assignment, method-assign]

    def close(self) -> None:
        if dist.ProcessGroup.shutdown is self._wrapper:  # or another wrapper has covered it
            dist.ProcessGroup.shutdown = self._original  # type: ignore[method-assign]
