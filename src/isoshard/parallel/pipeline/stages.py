"""Which modules each stage has."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from isoshard.layout import timetable
from isoshard.parallel import anatomy
from isoshard.runtime import internals

CHUNKS = {"1f1b": 1, "interleaved": 2}  # by default, of blocks on each rank
MAX_BLOCKS = 1024

_BEFORE = re.compile(r"emb(?!ed_out)|wte|wpe|patch|stem|input|cls_token")
_AFTER = re.compile(r"lm_head|final|ln_f|norm_f|unembed|embed_out")
_AFTER_IF_CREATED_SO = re.compile(r"head|^norm$|^out|classifier|score")


@dataclass(frozen=True)
class Stages:
    """If the two ends may share a weight, the code after the blocks is a stage of the first rank's.

    A *part* is a module that one stage calls and the others skip: a child of the blocks' list, or
    another module with weights, such as the embedding.
    """

    blocks: dict[str, int]  # each one's stage, by name, in order
    holders: tuple[int, ...]  # each stage's place on the pipeline axis
    costs: tuple[int, ...]
    params: dict[str, int]  # each parameter's place, by name
    modules: dict[str, int]  # the same for each module that lies wholly on one place
    parts: dict[str, Sequence[int]]  # the stages that may call each
    inner: Collection[str]  # the parts between the two ends

    @functools.cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.blocks)}

    @functools.cached_property
    def last_blocks(self) -> dict[int, str]:
        return {stage: name for name, stage in self.blocks.items()}


def divide(model: nn.Module, ranks: int, schedule: str, split: Sequence[int] | None) -> Stages:
    path = _container(model)
    blocks = _blocks(model.get_submodule(path), path)
    names = list(blocks)
    stages = ranks * CHUNKS[schedule] if split is None else len(split)
    _check_split(split, schedule, ranks, stages, path, len(blocks))
    before, after, is_ring = _ends(model, names[0], names[-1], blocks)
    costs = [_cost(block) for block in blocks.values()]
    modules = dict(model.named_modules(remove_duplicate=False))
    first, last = (sum(_cost(modules[n]) for n in side if n in modules) for side in (before, after))
    ends = {"first": first + last} if is_ring else {"first": first, "last": last}
    counts = split or timetable.balance(costs, stages, **ends)
    stage_of = [stage for stage, count in enumerate(counts) for _ in range(count)]
    by_name = dict(zip(names, stage_of, strict=True))
    holders = [stage % ranks for stage in range(stages)]
    if is_ring:
        holders.append(0)
    loads, final = [0] * len(holders), len(holders) - 1
    for stage, cost in (0, first), (final, last), *zip(stage_of, costs, strict=True):
        loads[stage] += cost

    places = dict.fromkeys(before, 0) | dict.fromkeys(after, holders[final])
    places |= {name: holders[stage] for name, stage in by_name.items()}
    named = model.named_parameters(remove_duplicate=False)
    params = {name: places[within(name, places)] for name, _ in named}
    _check_sharing(model, params, by_name)
    homes = {name: places[part] for name in modules if (part := within(name, places))}

    children = dict(modules[path].named_modules(prefix=path))
    inner = [n for n in children if n != path and n.rpartition(".")[0] == path]
    inner = [name for name in inner if name in blocks or name not in places]
    parts: dict[str, Sequence[int]] = dict.fromkeys(inner, range(final + 1))
    parts |= {name: [stage] for name, stage in by_name.items()}
    for side, stage in (before, 0), (after, final):
        for name in filter(modules.__contains__, side):
            parts |= dict.fromkeys(_called(modules[name], name), [0, final] if is_ring else [stage])
    return Stages(by_name, tuple(holders), tuple(loads), params, homes, parts, set(inner))


def within(name: str, parts: Collection[str]) -> str:
    """The one of `parts` that is `name` or an ancestor of it, or else ""."""
    ancestors = itertools.accumulate(name.split("."), "{}.{}".format)
    return next((path for path in ancestors if path in parts), "")


def _called(module: nn.Module, name: str) -> Iterator[str]:
    if anatomy.is_list(module):
        for key, child in module.named_children():
            yield from _called(child, f"{name}.{key}")
    else:
        yield name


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
) -> tuple[list[str], list[str], bool]:
    """The other weights and their modules, before the blocks and after; and if they need one rank.

    Names and the order of creation tell the side. With any doubt both ends go on one rank, which
    is right for every model.
    """
    before, after, is_sure = dict[str, Any](), dict[str, Any](), True
    module, prefix = model, ""
    for step, final in zip(first.split("."), last.split("."), strict=True):
        children = internals.child_table(module)
        later = list(children)[list(children).index(final) + 1 :]
        for key, part in (internals.parameter_table(module) | children).items():
            if key == step or prefix + key in blocks or not _weights(part):
                continue
            is_late = key in later
            if type(module).forward is not nn.Sequential.forward:
                is_early = isinstance(part, nn.Embedding) or _BEFORE.search(key)
                is_late = bool(_AFTER.search(key) or (is_late and _AFTER_IF_CREATED_SO.search(key)))
                is_sure &= bool(is_early) != is_late
            (after if is_late else before)[prefix + key] = part
        module, prefix = children[step], f"{prefix}{step}."
    early, late = (
        {w for part in side.values() for w in _weights(part)} for side in (before, after)
    )
    # With no head of the vocabulary's size, `forward` may multiply by the embedding's weight.
    words = max(
        (p.num_embeddings for p in before.values() if isinstance(p, nn.Embedding)), default=0
    )
    has_head = any(weight.ndim > 1 and words in weight.shape for weight in late)
    is_sure &= has_head or not words or any(name.endswith("score") for name in after)
    return list(before), list(after), bool(early & late) or not is_sure


def _weights(part: nn.Module | Tensor | None) -> list[Tensor]:
    if isinstance(part, nn.Module):
        return list(part.parameters())
    return [] if part is None else [part]


def _cost(part: nn.Module) -> int:
    """About the multiplications that a token takes in the module's weights."""
    total = 0
    for module in part.modules():
        chosen = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
        if not isinstance(module, nn.Embedding):
            for shape in (param.shape for param in module.parameters(recurse=False)):
                total += (
                    shape[1] * shape[2] * chosen if chosen and len(shape) == 3 else shape.numel()
                )
    return total


def _check_sharing(model: nn.Module, places: dict[str, int], blocks: dict[str, int]) -> None:
    """A weight that two stages used would get two gradients, at different times."""

    def stage(name: str) -> int | None:
        return blocks.get(within(name, blocks))

    seen: dict[Tensor, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        other = seen.setdefault(param, name)
        if (stage(name), places[name]) != (stage(other), places[other]):
            raise ValueError(
                f"pipeline_parallel can't put `{other}` and `{name}` on different stages, since "
                "they are one weight. Choose another `split`, or shard without a pipeline."
            )
