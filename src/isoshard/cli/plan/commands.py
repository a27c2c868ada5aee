"""How to run a layout: with `isoshard train`, or in a script."""

import shlex

from isoshard.cli.plan.job import Cluster, JobSpec
from isoshard.layout.spec import Layout
from isoshard.train.recipe import Packing


def launcher(cluster: Cluster) -> str:
    if cluster.ranks <= min(cluster.host_ranks, 256):  # the most that `train` starts itself
        return f"isoshard train --ranks {cluster.ranks}"
    hosts, left = divmod(cluster.ranks, cluster.host_ranks)
    shape = "" if left else f"--nnodes {hosts} --nproc-per-node {cluster.host_ranks} "
    return f"torchrun {shape}... -m isoshard train"


def job_flags(job: JobSpec, *, fused_loss: bool) -> str:
    return _flags(
        model=job.model,
        length=job.length,
        batch_size=job.batch_size,
        micro_batch_size=job.micro_batch_size > 1 and job.micro_batch_size,
        dtype=job.dtype,
        lora=job.lora,
        # `apart` needs the most memory, so whichever `train` chooses for the data will fit.
        packing=job.packing is not Packing.apart and job.packing,
        no_fused_loss=not fused_loss,
        checkpoint_activations=job.checkpoint_activations,
        no_exact=not job.exact,
        context_slices=job.context_slices,
    )


def layout_flags(layout: Layout) -> str:
    switches = {"interleave": layout.interleave, "expert_parallel": layout.expert_parallel}
    return _flags(stage=layout.stage, **layout.axes, **switches)


def layout_call(layout: Layout, job: JobSpec) -> str:
    arguments = [str(layout)]
    if job.exact:
        arguments.append("exact=True")
    if job.dtype != "float32":
        arguments.append(f"precision=isoshard.Precision(compute=torch.{job.dtype})")
    return f"isoshard.parallelize(model, {', '.join(arguments)})"


def _flags(**options: object) -> str:
    words = []
    for name, value in options.items():
        if value is not None and value is not False:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(str(value))
    return shlex.join(words)
