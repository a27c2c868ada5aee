"""`isoshard plan`: its options. search.py tries the layouts, and trace.py measures the model."""

from functools import partial
from typing import Annotated, Any, Literal

import typer

from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.plan.job import Cluster, JobSpec
from isoshard.cli.plan.units import parse_flops, parse_size, parse_speed
from isoshard.layout.spec import Layout
from isoshard.train.recipe import Dtype, Packing
from isoshard.train.shapes import MODEL_HELP, SHAPES

_MOST_SEQUENCES = 2**19  # in a step of `isoshard train`

_job = partial(typer.Option, rich_help_panel="The job, as for `isoshard train`")
_hardware = partial(typer.Option, rich_help_panel="Hardware, for one rank")
_pin = partial(typer.Option, rich_help_panel="Try only layouts with these", show_default="any")


def plan(
    *,
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    ranks: Annotated[int, typer.Option(min=1, max=2**24, help="Ranks in all.")],
    top: Annotated[int, typer.Option(min=1, help="Layouts to show.")] = 5,
    length: Annotated[
        int | None,
        _job(min=2, max=2**24, help="Tokens in a sequence.", show_default="4096, or the model's"),
    ] = None,
    micro_batch_size: Annotated[
        int, _job(min=1, max=2**12, help="Sequences in a forward pass.")
    ] = 1,
    batch_size: Annotated[
        int | None, _job(min=1, max=_MOST_SEQUENCES, help="Sequences in a step, over all ranks.")
    ] = None,
    microbatches: Annotated[
        int | None,
        _job(min=1, help="Or else, micro-batches for each rank and step.", show_default="1"),
    ] = None,
    dtype: Annotated[Dtype, _job(help="Of compute. Weights stay fp32.")] = Dtype.float32,
    checkpoint_activations: Annotated[
        bool, _job("--checkpoint-activations", help="Recompute each block in backward.")
    ] = False,
    lora: Annotated[int | None, _job(min=1, help="Train only LoRA adapters, of this rank.")] = None,
    packing: Annotated[
        Packing | None,
        _job(help="How records fill sequences.", show_default="built-in joined; others apart"),
    ] = None,
    fused_loss: Annotated[bool, _job(help="Never hold all the logits.")] = True,
    exact: Annotated[bool, _job(help="Add gradients in one process's order.")] = True,
    context_slices: Annotated[
        int | None, _job(min=1, max=1024, help="The same bits for any --context that divides this.")
    ] = None,
    images: Annotated[
        int | None, _job(min=0, max=1024, help="In each sequence, for a vision-language model.")
    ] = None,
    image_size: Annotated[int, _job(min=1, max=8192, help="The side of each, in pixels.")] = 448,
    memory: Annotated[str | None, _hardware(help="What it has, such as 80GB or 24GiB.")] = None,
    headroom: Annotated[
        int, _hardware(min=0, max=99, help="The percentage of --memory that tensors may not take.")
    ] = 15,
    host_ranks: Annotated[int, _hardware(min=1, help="Ranks on its host.")] = 8,
    flops: Annotated[str, _hardware(help="What its matrix products achieve.")] = "400TFLOP/s",
    host_link: Annotated[str, _hardware(help="How fast it sends within its host.")] = "300GB/s",
    network: Annotated[str, _hardware(help="How fast it sends to other hosts.")] = "50GB/s",
    attention: Annotated[Literal["cuda", "cpu"], _hardware(help="Whose kernels it has.")] = "cuda",
    stage: Annotated[int | None, _pin(min=0, max=3, help="Of sharding.")] = None,
    replicate: Annotated[int | None, _pin(min=1, help="Replicas.")] = None,
    context: Annotated[
        int | None, _pin(min=1, max=1024, help="Ranks that split a sequence.")
    ] = None,
    tensor: Annotated[int | None, _pin(min=1, max=1024, help="Ranks that split a layer.")] = None,
    pipeline: Annotated[int | None, _pin(min=1, help="Ranks that divide the blocks.")] = None,
    interleave: Annotated[bool | None, _pin(help="Two stages for each --pipeline rank.")] = None,
    expert_parallel: Annotated[bool | None, _pin(help="Send tokens to experts.")] = None,
) -> None:
    """Find the fastest layouts that fit, by tracing the model. Loads no weights."""
    room = None if memory is None else parse_size(memory) * (100 - headroom) // 100
    cluster = Cluster(
        ranks=ranks,
        host_ranks=host_ranks,
        flops=parse_flops(flops, "--flops"),
        host_link=parse_speed(host_link, "--host-link"),
        network=parse_speed(network, "--network"),
    )
    axes = {"pipeline": pipeline, "replicate": replicate, "context": context, "tensor": tensor}
    with blaming_input("plan this layout", ValueError):
        given: dict[str, Any] = {name: size for name, size in axes.items() if size}
        Layout(**given, context_slices=context_slices).on(ranks)
    if batch_size and microbatches:
        raise InputError("Pass --batch-size or --microbatches, not both.")
    pins = axes | {"stage": stage, "interleave": interleave, "expert_parallel": expert_parallel}
    # The ranks of a pipeline all take the same micro-batches.
    sequences = ranks // (pipeline or 1) * (microbatches or 1) * micro_batch_size
    batch_size = batch_size or min(sequences, _MOST_SEQUENCES)

    from isoshard.cli.plan.report import report
    from isoshard.cli.plan.search import Planner
    from isoshard.cli.plan.workload import default_length

    job = JobSpec(
        model=model,
        length=length or default_length(model),
        batch_size=batch_size,
        micro_batch_size=min(micro_batch_size, batch_size),
        packing=packing or (Packing.joined if model in SHAPES else Packing.apart),
        dtype=dtype,
        lora=lora,
        checkpoint_activations=checkpoint_activations,
        fused_loss=fused_loss,
        exact=exact,
        context_slices=context_slices,
        images=images,
        image_size=image_size,
        device=attention,
    )
    planner = Planner(job, cluster)
    found = planner.search({name: value for name, value in pins.items() if value is not None})
    if not found:
        reasons = " ".join(planner.refusals.values()) or (
            "--interleave needs a pipeline, and --expert-parallel needs transformers' experts, "
            "divided evenly by ranks that shard and have no replicas."
        )
        raise InputError(f"No layout of {model} has these options. {reasons}")
    report(planner, found, room, top)
