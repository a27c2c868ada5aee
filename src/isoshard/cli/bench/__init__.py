"""`isoshard bench`: step time, traffic and memory, beside the peers."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from isoshard.cli import launch
from isoshard.cli.bench import spec
from isoshard.cli.display import print_table
from isoshard.cli.errors import InputError, blaming_input
from isoshard.train.shapes import MODEL_HELP


def bench(
    model: Annotated[
        list[str] | None,
        typer.Option(help=f"{MODEL_HELP} May be repeated.", show_default="wide, deep"),
    ] = None,
    engines: Annotated[str, typer.Option(help=spec.HELP)] = "main",
    optimizer: Annotated[
        spec.Optimizer,
        typer.Option(help="Whether isoshard uses fused AdamW as it is, or in ShardedOptimizer."),
    ] = spec.Optimizer.stock,
    tokens: Annotated[
        int | None, typer.Option(min=1, help="Tokens per rank.", show_default="128; 16 for deep")
    ] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=256, help="Local ranks.", show_default="2")
    ] = None,
    threads: launch.Threads = 1,
    device: launch.Device = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each engine takes.")] = 5,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps in a turn.")] = 2,
    warmup: Annotated[int, typer.Option(min=0, help="Steps before the first turn.")] = 3,
    speed: Annotated[bool, typer.Option(help="Time the steps.")] = True,
    memory: Annotated[
        bool, typer.Option(help="Measure each engine's peak host memory, in fresh processes.")
    ] = False,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", dir_okay=False, help="Write every figure, with the set-up, here."),
    ] = None,
) -> None:
    """Time training steps on isoshard and its peers, which take turns in one run."""
    ranks = launch.count_ranks(ranks, default=2)
    device = launch.device_type(device, ranks)
    one_memory = device == "cpu" and not launch.spans_hosts()
    chosen = spec.parse(engines, optimizer, shared_memory=one_memory)
    if memory and launch.launched_ranks():
        raise InputError(
            "--memory starts fresh processes for each engine. Run it without torchrun."
        )
    if memory and sys.platform != "linux":
        raise InputError("--memory reads proportional set sizes, which only Linux reports.")
    if not (speed or memory):
        raise InputError("--no-speed leaves nothing to measure. Add --memory.")
    if json_file and launch.is_first():
        with blaming_input(f"write {json_file}", OSError):
            json_file.touch()

    from isoshard.cli.bench import measure
    from isoshard.train import models

    cases = []
    for name in model or ("wide", "deep"):
        length = tokens or (16 if name == "deep" else 128)
        models.check_length(name, length, "--tokens")
        cases.append(spec.Case(name, length, ranks, threads, device, warmup, rounds, steps))
    record: dict[str, Any] = {"command": ["isoshard", *sys.argv[1:]], **measure.setup(), "runs": []}
    for case in cases:
        run = measure.run(case, chosen, speed=speed, memory=memory)
        if launch.is_first():
            _show(run)
            record["runs"].append(run)
            if json_file:
                with blaming_input(f"write {json_file}", OSError):
                    json_file.write_text(json.dumps(record, indent=2) + "\n")
    if memory:
        print(
            "PSS: the ranks' peak sum above idle, in copies of weights, gradients and moments. "
            "mmap: with MALLOC_MMAP_THRESHOLD_=131072."
        )


def _show(run: dict[str, Any]) -> None:
    rows = []
    for name, figures in run["engines"].items():
        rows.append(row := {"engine": name})
        if seconds := figures["seconds"]:
            row["ms a step"] = f"{figures['median_seconds'] * 1e3:,.1f}"
            row["range"] = f"{min(seconds) * 1e3:,.0f}-{max(seconds) * 1e3:,.0f}"
            row |= {f"÷ {other}": f"{ratio:.2f}" for other, ratio in figures["ratios"].items()}
            row["loss"] = f"{figures['loss']:.4f}"
        if figures["sent_bytes"] is not None:
            row["MB sent"] = f"{figures['sent_bytes'] / 1e6:,.1f}"
        row |= {f"PSS, {key}": f"{copies:.2f}×" for key, copies in figures["peak_copies"].items()}
    title = "{model}: {parameters:,} parameters; ranks: {ranks}; tokens a rank: {tokens}; "
    print_table(f"{title.format(**run)}threads a rank: {run['threads']}", rows)
