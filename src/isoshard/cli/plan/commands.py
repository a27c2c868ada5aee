"""How to run a layout: with `isoshard train`, or in a script."""

import shlex

from isoshard.cli.plan.job import Cluster, Job
from isoshard.cli.train.recipe import Packing
from isoshard.layout.spec import Layout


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


def layout_call(layout: Layout, job: Job) -> str:
    arguments = [str(layout)]
    if job.exact:
        arguments.append("exact=True")
    if job.dtype != "float32":
        arguments.append(f"precision=isoshard.Precision(compute=torch.{job.dtype})")
    return f"isoshard.parallelize(model, {', '.join(arguments)})"
