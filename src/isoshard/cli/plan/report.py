"""Choosing the layouts to show, and printing them."""

from dataclasses import replace
from pathlib import Path

from isoshard.cli.display import print_table
from isoshard.cli.plan import commands
from isoshard.cli.plan.job import JobSpec
from isoshard.cli.plan.search import Estimate, Planner
from isoshard.cli.plan.units import format_seconds, format_size
from isoshard.runtime.terminal import printable

_LEGEND = """\
state: a rank's share of the fp32 weights, gradients and AdamW moments
activations: what it has saved for backward
peak: its live tensors at their most, with gathered weights, gradients in transit and the loss
sent, network: what it sends in a step, and how much of that leaves its host"""


def report(planner: Planner, found: list[Estimate], room: int | None, top: int) -> None:
    """`found` is fastest first, and `room` is what a rank's tensors may take."""
    job, cluster = planner.job, planner.cluster
    fitting = [each for each in found if room is None or each.memory.peak <= room]
    if room is None:
        shown, verdict = _trade_offs(found, top), "From the fastest to the smallest:"
    elif fitting:
        shown = fitting[:top]
        verdict = f"{len(fitting)} of {len(found)} layouts fit in {format_size(room)}. The fastest:"
    else:
        shown = sorted(found, key=lambda each: each.memory.peak)[:top]
        verdict = f"None of {len(found)} layouts fits in {format_size(room)}. The smallest:"
    parameters = sum(param.numel() for param in planner.whole.model.parameters())
    _say(
        f"{job.model}: {parameters:,} parameters; ranks: {cluster.ranks:,}; "
        f"a step: {job.batch_size:,} × {job.length:,} tokens"
    )
    if planner.workload.is_part(planner.whole.model):
        _say("That is its language model alone, which is what isoshard train builds.")
    print_table(verdict, [_row(planner, each) for each in shown])
    if not fitting:
        _say(f"Try {', '.join(_remedies(job))} or more ranks.")
    elif planner.workload.is_trainable:
        _say_command(planner)
    else:
        _say("isoshard train doesn't take this job.")
    if fitting:
        _say(f"In a script, the first is {commands.layout_call(shown[0].layout, job)}")
    if fitting and job.exact:
        _price_exactness(planner, shown[0])
    if planner.whole.math_attention:
        remedy = "--dtype bfloat16" if job.itemsize == 4 else "--packing none"
        _say(f"CUDA has no fused kernel for this attention, so all scores are held. Try {remedy}.")
    for axis, reason in planner.refusals.items():
        _say(f"Some {axis} layouts are left out: {reason}")
    print(f"\n{_LEGEND}")


def _say_command(planner: Planner) -> None:
    job, path = planner.job, Path(planner.job.model)
    is_bare = not job.built_in and path.exists() and not any(path.glob("*.safetensors"))
    job = replace(job, model="FOLDER") if is_bare else job
    flags = commands.job_flags(job, fused_loss=planner.whole.fused_loss)
    _say(f"{commands.launcher(planner.cluster)} --data FILE --out DIR {flags} LAYOUT")
    if is_bare:
        _say("FOLDER must hold this config, the weights as safetensors, and the tokenizer.")


def _trade_offs(found: list[Estimate], top: int) -> list[Estimate]:
    """Layouts that are smaller than all faster ones, evenly spaced and with both ends."""
    best = found[:1]
    for each in found:
        if each.memory.peak < best[-1].memory.peak:
            best.append(each)
    count = min(top, len(best))
    return [best[index * (len(best) - 1) // max(count - 1, 1)] for index in range(count)]


def _row(planner: Planner, estimate: Estimate) -> dict[str, str]:
    layout = estimate.layout
    memory, step = estimate.memory, estimate.step
    sizes = {"state": memory.state, "activations": memory.activations, "peak": memory.peak}
    return {
        "layout": commands.layout_flags(layout) if planner.workload.is_trainable else str(layout),
        **{name: format_size(size) for name, size in sizes.items()},
        "sent": format_size(step.sent),
        "network": format_size(step.network),
        "step": format_seconds(step.seconds),
    }


def _price_exactness(planner: Planner, best: Estimate) -> None:
    """Between hosts, the all-to-all of an ordered reduction costs more than a ring."""
    other = planner.estimate(best.layout, exact=False)
    if other and other.step.network < best.step.network:
        _say(
            f"With --no-exact, the first would put {format_size(other.step.network)} on the "
            f"network, take {format_seconds(other.step.seconds)} and peak at "
            f"{format_size(other.memory.peak)}."
        )


def _remedies(job: JobSpec) -> list[str]:
    unused = {
        "--checkpoint-activations": not job.checkpoint_activations,
        "--dtype bfloat16": job.itemsize == 4,
        "--lora": not job.lora,
        "--micro-batch-size 1": job.micro_batch_size > 1,
        "a shorter --length": True,
    }
    return [remedy for remedy, helps in unused.items() if helps]


def _say(text: str) -> None:
    print(printable(text, keep=""))
