"""Which modules each stage has."""

import dis
import inspect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from isoshard.layout import timetable
from isoshard.parallel import anatomy
from isoshard.runtime import internals

CHUNKS = {"1f1b": 1, "interleaved": 2}  # by default, of blocks on each rank
MAX_BLOCKS = 1024


@dataclass(frozen=True)
class Stages:
    """If the two ends share a weight, the part after the blocks is a stage of the first rank's."""

    blocks: dict[str, int]  # each one's stage, by name, in order
    holders: tuple[int, ...]  # each stage's place on the pipeline axis
    costs: tuple[int, ...]
    params: dict[str, int]  # each parameter's place, by name
    modules: dict[str, int]  # the same for each module that lies wholly on one place
    prefix: tuple[str, ...]  # the modules that run only before the blocks, in every stage's call


def divide(model: nn.Module, ranks: int, schedule: str, split: Sequence[int] | None) -> Stages:
    path = _container(model)
    blocks = _blocks(model.get_submodule(path), path)
    names = list(blocks)
    stages = ranks * CHUNKS[schedule] if split is None else len(split)
    _check_split(split, schedule, ranks, stages, path, len(blocks))
    before, after = _ends(model, names[0], names[-1], blocks)
    early, late = (_parameters(model, side) for side in (before, after))
    used_twice = set(early.values()) & set(late.values())
    costs = [sum(map(_cost, block.modules())) for block in blocks.values()]
    first, last = (_cost_of(model, side) for side in (early, late))
    if used_twice:
        counts = split or timetable.balance(costs, stages, first=first + last)
    else:
        counts = split or timetable.balance(costs, stages, first=first, last=last)
    stage_of = [stage for stage, count in enumerate(counts) for _ in range(count)]
    loads = [
        sum(costs[start:stop])
        for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]
    holders = [stage % ranks for stage in range(stages)]
    if used_twice:
        holders, loads = [*holders, 0], [*loads, 0]
    loads[0] += first
    loads[-1] += last
    params = dict.fromkeys(early, 0) | dict.fromkeys(late, holders[-1])
    for (name, block), stage in zip(blocks.items(), stage_of, strict=True):
        owned = block.named_parameters(name, remove_duplicate=False)
        params |= {key: holders[stage] for key, _ in owned}
    _check_sharing(model, params, {name: stage_of[i] for i, name in enumerate(names)})
    parts = dict.fromkeys(before, 0) | dict.fromkeys(after, holders[-1])
    parts |= {name: holders[stage] for name, stage in zip(names, stage_of, strict=True)}
    modules = {
        name: parts[part]
        for name, _ in model.named_modules()
        if (part := _within(name, parts)) is not None
    }
    prefix = tuple(name for name in modules if _within(name, set(before) - set(after)))
    by_name = dict(zip(names, stage_of, strict=True))
    return Stages(by_name, tuple(holders), tuple(loads), params, modules, prefix)


def _within(name: str, parts: Collection[str]) -> str | None:
    """The one of `parts` that is `name`, or an ancestor of it."""
    ancestors = itertools.accumulate(name.split("."), "{}.{}".format)
    return next((path for path in ancestors if path in parts), None)


def _container(model: nn.Module) -> str:
    """The innermost list that has most of the weights that any list has."""
    if not (lists := anatomy.block_lists(model)):
        raise ValueError(
            f"pipeline_parallel found no blocks in this {type(model).__name__}. Keep them in an "
            "nn.ModuleList or an nn.Sequential."
        )
    chosen = lists[0]
    for name in lists[1:]:
        outer, inner = model.get_submodule(chosen), model.get_submodule(name)
        is_inside = name.startswith(f"{chosen}." if chosen else "")
        if is_inside and 2 * _size(inner) > _size(outer) and _has_repeats(inner):
            chosen = name
    return chosen


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _has_repeats(container: nn.Module) -> bool:
    kinds = [type(child) for child in container.children() if _size(child)]
    return len(set(kinds)) < len(kinds)


def _blocks(container: nn.Module, path: str) -> dict[str, nn.Module]:
    """Its children that have state. The code between them is run by whichever stage gets there."""
    blocks = {
        f"{path}.{key}".lstrip("."): child
        for key, child in internals.child_table(container).items()
        if child is not None and any(True for _ in (*child.parameters(), *child.buffers()))
    }
    if len(set(blocks.values())) < len(blocks) or any(map(anatomy.is_list, blocks.values())):
        raise ValueError(
            f"pipeline_parallel can't divide `{path or 'the model'}`, which has a block twice or "
            "has lists for blocks. Each must be a module of its own, which the model calls once."
        )
    first, *middle, last = list(blocks) if len(blocks) > 1 else ("", "")
    if middle and set(blocks[first].parameters()) & set(blocks[last].parameters()):
        return {name: blocks[name] for name in middle}  # a tied embedding and head
    return blocks


def _check_split(
    split: Sequence[int] | None, schedule: str, ranks: int, stages: int, path: str, blocks: int
) -> None:
    where = f"`{path or 'the model'}` has {blocks} block{'s' * (blocks != 1)}"
    if split is None and not stages <= blocks <= MAX_BLOCKS:
        raise ValueError(
            f"{where}, and {schedule} on {ranks} ranks needs from {stages} to {MAX_BLOCKS}. "
            + ("Use a shorter pipeline axis." if blocks < stages else "Pass `split`.")
        )
    if split is None:
        return
    fits = stages == ranks if schedule == "1f1b" else stages > ranks and stages % ranks == 0
    if not fits or sum(split) != blocks or any(type(n) is not int or n < 1 for n in split):
        length = f"{ranks}" if schedule == "1f1b" else f"{2 * ranks}, {3 * ranks} or more"
        raise ValueError(
            f"split gives each stage's number of blocks. {where}, so it needs {length} positive "
            f"numbers that add up to that; got {list(split)}."
        )


def _ends(
    model: nn.Module, first: str, last: str, blocks: Collection[str]
) -> tuple[list[str], list[str]]:
    """The names of the other modules and parameters: those used before the blocks, and after.

    The text of each ancestor's `forward` tells which, or else the order of its children. A wrong
    guess is found when the model runs: see Note [Absent tensors].
    """
    early, late = list[str](), list[str]()
    module, prefix = model, ""
    for step, final in zip(first.split("."), last.split("."), strict=True):
        lines, children = _mentions(module), list(internals.child_table(module))
        for key in (*internals.parameter_table(module), *children):
            if key == step or prefix + key in blocks:
                continue
            if key in lines and step in lines:
                before, after = (
                    min(lines[key]) < max(lines[step]),
                    max(lines[key]) > max(lines[step]),
                )
            else:
                after = key in children and children.index(key) > children.index(final)
                before = not after
            early += [prefix + key] * (before or not after)
            late += [prefix + key] * after
        module, prefix = module.get_submodule(step), f"{prefix}{step}."
    return early, late


def _parameters(model: nn.Module, parts: Collection[str]) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: param for name, param in named if _within(name, parts)}


def _mentions(module: nn.Module) -> dict[str, list[tuple[int, int]]]:
    """Where `forward` uses each of `self`'s attributes. A call counts where its arguments end."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    found: dict[str, list[tuple[int, int]]] = {}
    instructions = list(dis.get_instructions(code)) if code else []
    calls = [each.positions for each in instructions if each.opname.startswith("CALL")]
    for owner, each in itertools.pairwise(instructions):
        loaded = owner.argval[-1] if isinstance(owner.argval, tuple) and owner.argval else None
        is_own = "self" in (owner.argval, loaded) and each.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_own and (at := each.positions):
            spans = [
                c for c in calls if c and (c.lineno, c.col_offset) == (at.lineno, at.col_offset)
            ]
            ends = [(span.end_lineno or 0, span.end_col_offset or 0) for span in (at, *spans)]
            found.setdefault(each.argval, []).append(max(ends))
    return found


def _cost(module: nn.Module) -> int:
    """About the multiplications that a token takes in the module's own weights."""
    if isinstance(module, nn.Embedding):
        return 0
    config, total = getattr(module, "config", None), 0
    for param in module.parameters(recurse=False):
        shape = param.shape
        chosen = getattr(config, "num_experts_per_tok", None) if len(shape) == 3 else None
        total += shape[1:].numel() * chosen if chosen else shape.numel()
    return total


def _cost_of(model: nn.Module, params: dict[str, Tensor]) -> int:
    owners = {name.rpartition(".")[0] for name in params}
    return sum(_cost(model.get_submodule(name)) for name in owners)


def _check_sharing(model: nn.Module, places: dict[str, int], blocks: dict[str, int]) -> None:
    """A weight that two stages used would get two gradients, at different times."""

    def stage(name: str) -> int | None:
        return blocks.get(_within(name, blocks) or "")

    seen: dict[Tensor, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        other = seen.setdefault(param, name)
        if (stage(name), places[name]) != (stage(other), places[other]):
            raise ValueError(
                f"pipeline_parallel can't put `{other}` and `{name}` on different stages, since "
                "they are one weight. Choose another `split`, or shard without a pipeline."
            )
