"""`isoshard bench`: step time, traffic and memory, beside the peers."""

import json
from pathlib import Path
from typing import Annotated

import typer

from isoshard.cli import launch
from isoshard.cli.bench import report, spec
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.shapes import MODEL_HELP, SHAPES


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
    if not (speed or memory):
        raise InputError("--no-speed leaves nothing to measure. Add --memory.")
    if json_file and launch.is_first():
        with blaming_input(f"write {json_file}", OSError):
            json_file.touch()

    from isoshard.cli import models
    from isoshard.cli.bench import measure

    cases = [
        spec.Case(name, tokens or SHAPES.get(name, SHAPES["wide"]).tokens, ranks, threads, device)
        for name in model or ("wide", "deep")
    ]
    for case in cases:
        models.check_length(case.model, case.tokens, "--tokens")
    results = []
    for case in cases:
        result = measure.describe(case, chosen)
        if speed:
            measure.add_speed(result, case, chosen, spec.Turns(warmup, rounds, steps))
        if memory:
            measure.add_memory(result, case, chosen)
        if launch.is_first():
            report.show(result)
            results.append(result)
            if json_file:
                record = report.record(results, measure.setup())
                with blaming_input(f"write {json_file}", OSError):
                    json_file.write_text(json.dumps(record, indent=2) + "\n")
