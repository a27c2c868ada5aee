"""How to run a layout: with `isoshard train`, or else with the library's calls."""

import shlex

from isoshard.cli.plan.job import Cluster, Job, Layout
from isoshard.cli.train.recipe import Packing


def launcher(cluster: Cluster) -> str:
    hosts, left = divmod(cluster.ranks, cluster.host_ranks)
    if cluster.ranks <= min(cluster.host_ranks, 256):  # the most that `train` starts itself
        return f"isoshard train --ranks {cluster.ranks}"
    shape = f"--nnodes {hosts} --nproc-per-node {cluster.host_ranks} " * (not left)
    return f"torchrun {shape}... -m isoshard train"


def job_flags(job: Job, *, fused_loss: bool) -> str:
    flags = ["--model", job.model, "--length", job.length, "--batch-size", job.batch_size]
    flags += ["--micro-batch-size", job.micro_batch_size] * (job.micro_batch_size > 1)
    flags += ["--dtype", job.dtype]
    flags += ["--lora", job.lora] * bool(job.lora)
    # `apart` needs the most memory, so whichever `train` chooses for the data will fit.
    flags += ["--packing", job.packing] * (job.packing is not Packing.apart)
    flags += [] if fused_loss else ["--no-fused-loss"]
    flags += ["--checkpoint-activations"] * job.checkpoint_activations
    flags += ["--no-exact"] * (not job.exact)
    return shlex.join(map(str, flags))


def layout_flags(layout: Layout) -> str:
    flags = [f"--{name} {size}" for name, size in {"stage": layout.stage, **layout.axes}.items()]
    flags += ["--interleave"] * layout.interleave + ["--expert-parallel"] * layout.expert_parallel
    return " ".join(flags)


def layout_calls(layout: Layout) -> str:
    axes = ", ".join(f"{name}={size}" for name, size in layout.axes.items())
    calls = [f"mesh({axes})"] * bool(axes)
    calls += [f"{axis}_parallel" for axis in ("tensor", "context") if axis in layout.axes]
    calls += ["expert_parallel"] * layout.expert_parallel
    schedule = '(schedule="interleaved")' * layout.interleave
    calls += [f"pipeline_parallel{schedule}"] * (layout.pipeline > 1)
    return ", ".join([*calls, f"shard(stage={layout.stage})"])
