"""`isoshard plan`: what each layout costs a rank, worked out from the model's shapes."""

import re
from typing import Annotated

import typer

from isoshard.cli.display import print_table
from isoshard.cli.errors import InputError, blaming_input
from isoshard.cli.shapes import MODEL_HELP
from isoshard.cli.train.recipe import Dtype

_PREFIXES = "KMGT"


def plan(
    *,
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    ranks: Annotated[int, typer.Option(min=1, max=2**24, help="Ranks in all.")],
    memory: Annotated[
        str | None, typer.Option(help="What each rank has, such as 80GB or 24GiB.")
    ] = None,
    host_ranks: Annotated[
        int, typer.Option(min=1, help="Ranks on a host. Hybrid layouts shard over multiples.")
    ] = 8,
    microbatches: Annotated[int, typer.Option(min=1, help="Per rank and step.")] = 1,
    pipeline: Annotated[int, typer.Option(min=1, help="Ranks that divide the blocks.")] = 1,
    dtype: Annotated[Dtype, typer.Option(help="Of compute. Weights stay fp32.")] = Dtype.float32,
) -> None:
    """Show each layout's memory and traffic per rank, and which fit. Loads no weights."""
    available = None if memory is None else parse_size(memory)
    if ranks % pipeline:
        raise InputError(f"--ranks must be a multiple of --pipeline, which is {pipeline}.")

    import torch

    from isoshard.cli import models
    from isoshard.cli.plan import costs

    with torch.device("meta"):
        empty = models.build(model)
    with blaming_input("divide the model", ValueError):
        stages = costs.absent_parameters(empty, pipeline)
    rows, itemsize = [], getattr(torch, dtype).itemsize
    for layout in costs.layouts(ranks // pipeline, host_ranks, experts=costs.has_experts(empty)):
        buckets = (costs.Buckets.of(empty, each, experts=layout.experts) for each in stages)
        found = (costs.cost(each, layout, microbatches, itemsize) for each in buckets)
        cost = max(found, key=lambda each: each.memory)
        sizes = {"state": cost.state, "whole": cost.whole, "in transit": cost.transit}
        sizes |= {"memory": cost.memory, "sent a step": cost.sent, "to replicas": cost.sent_across}
        row = {"layout": str(layout)} | {key: format_size(size) for key, size in sizes.items()}
        if available is not None:
            row["fits"] = "yes" if cost.memory <= available else "no"
        rows.append(row)
    parameters = sum(param.numel() for param in empty.parameters())
    who = "each rank" if pipeline == 1 else f"each rank of the largest of {pipeline} stages"
    print_table(f"{model}: {parameters:,} parameters; ranks: {ranks:,}; {who}:", rows)
    print(
        "state: its share of the fp32 weights, gradients and AdamW moments\n"
        "whole: unsharded weights and gradients that the stage keeps\n"
        "in transit: the units being gathered and reduced (an estimate)\n"
        "memory: the three together. Activations need room too.\n"
        "sent a step: weights and gradients, without the tokens that go to experts and stages\n"
        "to replicas: the part of the traffic that, in a hybrid layout, leaves its group of hosts"
    )


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([KMGT])(I?)B?", text.strip().upper())
    if not found:
        raise InputError(
            f"--memory takes a size with its unit, such as 80GB or 24GiB, not {text!r}."
        )
    number, prefix, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1))


def format_size(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, len(_PREFIXES))
    return f"{nbytes / 1000**power:,.1f} {_PREFIXES[power - 1]}B" if power else f"{nbytes} B"
