"""Plans: which layers to cut, and how. Nothing here needs a process group."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import nn

from isoshard.parallel import anatomy

Plan = Mapping[str, str | Sequence[int]]

COLUMN_STYLES = ("colwise", "packed_colwise", "colwise_gather_output", "colwise_split_output")
ROW_STYLES = ("rowwise", "rowwise_split_input")
EMBEDDING_STYLES = ("embedding_rowwise", "embedding_colwise")
STYLES = (*COLUMN_STYLES, *ROW_STYLES, *EMBEDDING_STYLES, "replicate")
# Hugging Face's styles that ask for what a region does anyway, such as reducing a gradient.
_SYNONYMS = {
    "replicated_with_grad_allreduce": "replicate",
    "mla_kv_a_proj": "replicate",
    "local_params": "replicate",
    "unit_colwise": "colwise",
}
# For models whose configs carry no plan.
_KNOWN: dict[str, Plan] = {
    "GPT2Model": {
        "h.*.attn.c_attn": "packed_colwise",
        "h.*.attn.c_proj": "rowwise",
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": "rowwise",
    }
}


@dataclass(frozen=True)
class Entry:
    """What the plan says of one layer, or of one bare parameter."""

    target: Any
    style: str
    sections: tuple[int, ...] = ()  # of a fused output, if they are known


def builtin_plan(model: nn.Module) -> dict[str, str | Sequence[int]]:
    """The plans of the Hugging Face models in `model`. Experts stay replicated."""
    declared = _declared_plan(model)
    return {key: style for key, style in declared.items() if "experts" not in key.split(".")}


def _declared_plan(model: nn.Module) -> dict[str, str | Sequence[int]]:
    plan: dict[str, str | Sequence[int]] = {}
    for name, module in model.named_modules():
        if hasattr(type(module), "tp_plan"):
            own = {**_KNOWN.get(type(module).__name__, {}), **(cast(Any, module).tp_plan or {})}
            plan |= {f"{name}.{key}".lstrip("."): style for key, style in own.items()}
    return plan


def resolve(model: nn.Module, plan: Plan | None) -> dict[str, Entry]:
    """The entry of each name that `plan`, or else the model's own plan, has something for."""
    if plan is not None and not isinstance(plan, Mapping):
        raise TypeError(f"plan must be a dict from name patterns to styles; got {plan!r}.")
    own, declared = builtin_plan(model), _declared_plan(model)
    targets = {**dict(model.named_modules()), **dict(model.named_parameters())}
    entries: dict[str, Entry] = {}
    for pattern, style in (own if plan is None else plan).items():
        builtin = pattern in declared and declared[pattern] == style
        if builtin and pattern not in own:  # an expert's entry, from `plan=model.tp_plan | ...`
            continue
        names = _matches(pattern, targets, anywhere=not builtin)
        if not names and not builtin:
            raise ValueError(
                f"The plan's pattern {pattern!r} matches nothing. Choose from the names in "
                "`model.named_modules()`; `*` stands for any one part of a name."
            )
        for name in names:
            for key, entry in _entries(name, targets[name], style, builtin):
                entries[key] = entry
    return {name: entry for name, entry in entries.items() if entry.style != "replicate"}


def regions(model: nn.Module, entries: Mapping[str, Entry]) -> list[nn.Module]:
    """The smallest modules that hold both colwise and rowwise layers, and aren't in another."""
    styles = {entry.target: entry.style.removeprefix("packed_") for entry in entries.values()}

    def search(module: nn.Module) -> tuple[list[nn.Module], set[str]]:
        found: list[nn.Module] = []
        unpaired = {styles[module]} if module in styles else set()
        for inner, left in map(search, module.children()):
            found, unpaired = found + inner, unpaired | left
        if {"colwise", "rowwise"} <= unpaired and not anatomy.is_list(module):
            return [module], set()
        return found, unpaired

    return list(dict.fromkeys(search(model)[0]))


def within(module: nn.Module, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    parts = set(map(id, (*module.modules(), *module.parameters())))
    return {name: entry for name, entry in entries.items() if id(entry.target) in parts}


def with_sections(region: nn.Module, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The entries of a region's colwise and rowwise layers, each with its sections."""
    widths = {anatomy.features(e.target)[0] for e in entries.values() if e.style == "rowwise"}
    return {
        name: dataclasses.replace(
            entry,
            style=entry.style.removeprefix("packed_"),
            sections=entry.sections or _sections(name, entry, widths, anatomy.has_heads(region)),
        )
        for name, entry in entries.items()
        if entry.style in ("colwise", "packed_colwise", "rowwise")
    }


def width(entry: Entry) -> int:
    """The size of the dimension that the entry cuts."""
    if isinstance(entry.target, nn.Parameter):
        return len(entry.target)
    if entry.style in EMBEDDING_STYLES:
        return entry.target.weight.shape[entry.style == "embedding_colwise"]
    return anatomy.features(entry.target)[entry.style in COLUMN_STYLES]


def _sections(name: str, entry: Entry, row_widths: set[int], heads: bool) -> tuple[int, ...]:
    size = width(entry)
    fused = [row for row in sorted(row_widths) if size > row and size not in row_widths]
    if entry.style == "packed_colwise":
        for row in fused:
            if heads and (size - row) % 2 == 0 and row % ((size - row) // 2) == 0:
                return row, (size - row) // 2, (size - row) // 2
            if size % row == 0:
                return (row,) * (size // row)
        raise ValueError(
            f"Can't tell how the {size} outputs of `{name}` are packed. In place of its style, "
            "give the sizes of its sections, such as (queries, keys, values)."
        )
    if entry.style == "colwise" and fused:
        raise ValueError(
            f"`{name}` has {size} outputs, and the rowwise layer after it {fused[-1]} inputs, so "
            "it looks fused. Make it 'packed_colwise', or give the sizes of its sections: "
            f"({size},) if they are interleaved head by head."
        )
    return (size,)


def _matches(pattern: str, names: Iterable[str], *, anywhere: bool) -> list[str]:
    """The names that match in full, or failing that, those whose last parts do."""
    if not isinstance(pattern, str):
        raise TypeError(f"A plan's keys are name patterns; got {pattern!r}.")
    regex = "[^.]*".join(map(re.escape, pattern.split("*")))
    found = [name for name in names if re.fullmatch(regex, name)]
    return found or [name for name in names if anywhere and re.fullmatch(rf".*\.{regex}", name)]


def _entries(name: str, target: Any, style: Any, builtin: bool) -> list[tuple[str, Entry]]:
    sections: tuple[int, ...] = ()
    if isinstance(style, tuple | list) and all(type(size) is int and size > 0 for size in style):
        style, sections = "colwise", tuple(style)
    if isinstance(style, str):
        style = _SYNONYMS.get(style, style)
    layer = getattr(target, "base_layer", target)
    if builtin and style == "colwise_gather_output" and not anatomy.is_linear(layer):
        style = "replicate"  # an output layer with code of its own
    if style not in STYLES:
        raise ValueError(
            f"`{name}` has the unknown style {style!r}. Pass a plan that gives it one of "
            f"{', '.join(STYLES)}, or the sizes of a fused layer's sections."
        )
    if isinstance(target, nn.Embedding) and style in ("rowwise", "colwise"):
        style = f"embedding_{style}"
    if hasattr(target, "lora_A") and anatomy.is_linear(target.base_layer):
        factor = "lora_B" if style in COLUMN_STYLES else "lora_A"
        parts = {"base_layer": target.base_layer}
        parts |= {f"{factor}.{key}": part for key, part in getattr(target, factor).items()}
        if not getattr(target, "lora_variant", None):
            given = sections or style
            return [e for k, p in parts.items() for e in _entries(f"{name}.{k}", p, given, builtin)]
    entry = Entry(target, style, sections)
    if style != "replicate":
        _check_target(name, entry)
    if style == "colwise" and not sections and (builtin or isinstance(target, nn.Parameter)):
        entry = Entry(target, style, (width(entry),))
    return [(name, entry)]


def _check_target(name: str, entry: Entry) -> None:
    target = entry.target
    if isinstance(target, nn.Parameter):
        fits = entry.style == "colwise" and target.ndim > 0
    elif entry.style in EMBEDDING_STYLES:
        fits = isinstance(target, nn.Embedding)
        fits = fits and target.max_norm is None and not target.scale_grad_by_freq
    else:
        fits = anatomy.is_linear(target)
    if not fits or not isinstance(getattr(target, "weight", target), nn.Parameter):
        raise ValueError(
            f"`{name}` is a {type(target).__name__}, which can't be {entry.style!r}. Plans cut "
            "plain linear layers, embeddings without max_norm or scale_grad_by_freq, and "
            "parameters with a row for each head. Leave it out, to replicate it."
        )
    if entry.sections and sum(entry.sections) != width(entry):
        raise ValueError(
            f"The sections {entry.sections} don't add up to the {width(entry)} outputs of `{name}`."
        )
