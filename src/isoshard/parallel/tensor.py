"""`tensor_parallel`: everything is checked and worked out first, and then the model is changed."""

import dataclasses
import itertools
import math
import warnings
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from isoshard.parallel import anatomy, compiling, plans, root, sequence, weights
from isoshard.parallel.borders import LAYER, Border
from isoshard.parallel.collectives import divide, split_between
from isoshard.parallel.direct import Owner
from isoshard.parallel.layers import Layer, StripLayer
from isoshard.parallel.loss import CausalLoss
from isoshard.parallel.plans import Entry, Plan
from isoshard.parallel.regions import Region
from isoshard.parallel.strips import Strips
from isoshard.runtime import internals, marks
from isoshard.runtime.errors import MissingArgumentError
from isoshard.runtime.wrapping import wrap
from isoshard.tensor import saving
from isoshard.transport import Group

Model = TypeVar("Model", bound=nn.Module)
Shares = list[list[int]]  # for each section of a layer, each rank's length, or each strip's

_UNPAIRED = {
    "colwise": "colwise_gather_output",
    "packed_colwise": "colwise_gather_output",
    "rowwise": "rowwise_split_input",
}


def tensor_parallel(
    model: Model,
    *,
    mesh: DeviceMesh | None = None,
    plan: Plan | None = None,
    sequence_parallel: bool = False,
    slices: int | None = None,
) -> Model:
    """Cut the model's layers between the ranks of the mesh's tensor axis, in place.

    Parameters keep their names, and start from the first rank's values. The model's inputs and
    outputs stay whole, and every parameter gets its one-process gradient. Call `shard` afterwards.

    Args:
        mesh: From `isoshard.mesh`. By default all ranks are on the tensor axis.
        plan: From patterns of names to styles, such as {"blocks.*.up": "colwise",
            "blocks.*.down": "rowwise"}. By default, the plan of a Hugging Face model.
        sequence_parallel: Also split the tokens in the blocks' norms and residual sums.
        slices: Compute as this many ranks would, which gives the same bits on any rank count that
            divides it, one included.
    """
    mesh, group = root.group_on(model, mesh, "tensor")
    root.compare(model, group, (plan, sequence_parallel, slices))
    strips = None if slices is None else Strips.checked(slices, group, "tensor")
    entries = plans.resolve(model, plan)
    if not entries:
        raise MissingArgumentError(
            f"This {type(model).__name__} carries no plan that cuts anything.",
            "Pass one, such as plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}.",
        )
    if group.size > 1 or strips:
        split_tokens = sequence_parallel and group.size > 1
        _convert(model, _with_ties(model, entries), group, split_tokens, strips)
        _warn_if_blocks_stay_whole(model, entries)
    if strips and sequence_parallel:
        root.warn_of_split_tokens("sequence_parallel")
    marks.remember_mesh(model, mesh)
    return model


def _convert(
    model: nn.Module,
    entries: dict[str, Entry],
    group: Group,
    split_tokens: bool,
    strips: Strips | None,
) -> None:
    names = {module: name for name, module in model.named_modules()}
    paired = plans.regions(model, entries)
    entries, shares = _divide(model, entries, paired, group.size, strips)
    cuts = _cuts(model, entries, shares, group, strips)
    stacks = list(anatomy.stacks(model, paired or _targets(entries))) if split_tokens else []
    if split_tokens:
        sequence.check_stacks(model, stacks)
    blocks = [block for _, stack in stacks for block in stack]
    gathering = [
        m for block in blocks for m in anatomy.mixers(block, {*paired, *_targets(entries)})
    ]
    tokens = sequence.tokens_in(stacks, group)
    border = Border(group, splits_tokens=split_tokens)
    regions = {
        module: Region(names[module], border, tokens.get(module), strips)
        for module in (*gathering, *(module for module in paired if module not in tokens))
    }
    inside = {part: region for module, region in regions.items() for part in module.modules()}
    _check_borders(entries, [*blocks, *regions], names)

    _replace_parameters(model, group, cuts, _owners(entries))
    for module in names:
        if saving.takes_state_dict(type(module)):
            wrap(module, saving.save_pretrained, method="save_pretrained")
    for name, entry in entries.items():
        if isinstance(entry.target, nn.Module):
            region = inside.get(entry.target)
            _attach(entry.target, _layer(name, entry.style, shares[name], group, region, strips))
        if entry.style == "colwise_split_output":
            _use_split_loss(model, entry.target, group)
    for module in paired:
        for attention in _attentions(module, entries):
            anatomy.divide_heads(attention, group.size)
    for module, region in regions.items():
        region.attach(module)
    sequence.split_tokens(stacks, names, border, tokens)
    root.check_calls(model, group, "tensor", doubts=border.doubts)
    compiling.prepare(model)


def _with_ties(model: nn.Module, entries: dict[str, Entry]) -> dict[str, Entry]:
    """An embedding and an output layer that share a weight are cut together."""
    by_vocabulary = ("embedding_rowwise", *plans.COLUMN_STYLES)
    layers = _targets(entries)
    cut = {
        e.target.weight for e in entries.values() if e.target in layers and e.style in by_vocabulary
    }
    entries = dict(entries)
    for name, module in model.named_modules():
        if module not in layers and getattr(module, "weight", None) in cut:
            if isinstance(module, nn.Embedding):
                entries |= plans.resolve(model, {name: "embedding_rowwise"})
            elif anatomy.is_linear(module):
                entries[name] = Entry(module, "colwise_gather_output")
    return entries


def _divide(
    model: nn.Module,
    entries: dict[str, Entry],
    paired: list[nn.Module],
    ranks: int,
    strips: Strips | None,
) -> tuple[dict[str, Entry], dict[str, Shares]]:
    """Settle each entry's style and lengths. A layer with no partner takes and gives whole."""
    parts = strips.count if strips else ranks
    settled = {
        n: dataclasses.replace(e, style=_UNPAIRED.get(e.style, e.style)) for n, e in entries.items()
    }
    shares = {name: [divide(plans.width(entry), parts)] for name, entry in entries.items()}
    names = {module: name for name, module in model.named_modules()}
    for region in paired:
        own = plans.with_sections(region, plans.within(region, entries))
        settled |= own
        for attention in _attentions(region, own):
            widths = _head_widths(plans.within(attention, own))
            anatomy.check_heads(names[attention], attention, widths, parts, slices=bool(strips))
        # Sections that feed one row layer are cut in the same proportions.
        rows = {entry.sections for entry in own.values() if entry.style == "rowwise"}
        common = math.gcd(*(size for entry in own.values() for size in entry.sections))
        for name, entry in own.items():
            units = [common if len(rows) == 1 else size for size in entry.sections]
            shares[name] = [
                [length * size // count for length in divide(count, parts)]
                for size, count in zip(entry.sections, units, strict=True)
            ]
    for name, entry in settled.items():
        if not all(map(all, shares[name])):
            what, fewer = ("slices", "slices") if strips else ("ranks", "tensor-parallel ranks")
            raise ValueError(
                f"`{name}` is too small to give each of {parts} {what} a part. Use fewer "
                f"{fewer}, or leave it out of the plan."
            )
        if isinstance(entry.target, nn.Parameter) and entry.style != "colwise":
            raise ValueError(
                f"The parameter `{name}` can be cut only in a module that has colwise and rowwise "
                "layers. Name its layer instead, or leave it out of the plan."
            )
    return settled, shares


def _attentions(region: nn.Module, entries: dict[str, Entry]) -> list[nn.Module]:
    """The outermost modules in a region that have heads, and colwise layers to cut them."""
    if not any(entry.style == "colwise" for entry in plans.within(region, entries).values()):
        return []
    if anatomy.has_heads(region, own=True):
        return [region]
    return [found for child in region.children() for found in _attentions(child, entries)]


def _head_widths(entries: dict[str, Entry]) -> list[int]:
    """The sections that hold heads. Beside a feed-forward layer, those no wider than the model."""
    sizes = [size for entry in entries.values() for size in entry.sections]
    rows = [entry for entry in entries.values() if entry.style == "rowwise"]
    if len({entry.sections for entry in rows}) <= 1:
        return sizes
    return [size for size in sizes if size <= anatomy.features(rows[0].target)[1]]


def _cuts(
    model: nn.Module,
    entries: dict[str, Entry],
    shares: dict[str, Shares],
    group: Group,
    strips: Strips | None,
) -> dict[Tensor, marks.Slicing]:
    wanted: dict[str, marks.Slicing] = {}
    for name, entry in entries.items():
        if isinstance(entry.target, nn.Parameter):
            wanted[name] = _slicing(0, shares[name], group, strips)
            continue
        prefix = f"{name}." if name else ""
        by_output = entry.style in plans.COLUMN_STYLES
        by_rows = by_output or entry.style == "embedding_rowwise"
        dim = 0 if by_rows != anatomy.is_transposed(entry.target) else 1
        wanted[f"{prefix}weight"] = _slicing(dim, shares[name], group, strips)
        if by_output and entry.target.bias is not None:
            wanted[f"{prefix}bias"] = _slicing(0, shares[name], group, strips)
    seen: dict[Tensor, str] = {}
    for module_name, module in model.named_modules():
        for name, param in module.named_parameters(module_name, recurse=False):
            if wanted.get(name) != wanted.get(other := seen.setdefault(param, name)):
                raise ValueError(
                    f"`{other}` and `{name}` are one parameter, which the plan cuts in two ways. "
                    "Give both layers the same style, or leave both out."
                )
    return {param: wanted[name] for param, name in seen.items() if name in wanted}


def _slicing(dim: int, shares: Shares, group: Group, strips: Strips | None) -> marks.Slicing:
    if strips is None:
        return split_between(group.ranks, dim, shares)
    sections = list(map(strips.by_rank, shares))
    split = split_between(group.ranks, dim, [list(map(sum, section)) for section in sections])
    held = tuple(tuple(itertools.chain(*own)) for own in zip(*sections, strict=True))
    return dataclasses.replace(split, strips=held)


def _layer(
    name: str,
    style: str,
    shares: Shares,
    group: Group,
    region: Region | None,
    strips: Strips | None,
) -> Layer:
    if strips is None:
        return Layer(name, style, group, shares, region)
    sections = list(map(strips.by_rank, shares))
    by_rank = [list(map(sum, section)) for section in sections]
    own = [section[group.index] for section in sections]
    return StripLayer(name, style, group, by_rank, region, strips, own)


def _owners(entries: dict[str, Entry]) -> dict[Tensor, Owner]:
    """What a direct use of each parameter by the model's code must know of its layer."""
    owners: dict[Tensor, Owner] = {}
    for name, entry in entries.items():
        layer = entry.target
        owner = Owner(name, entry.style, getattr(layer, "bias", None) is not None)
        for param in layer.parameters() if isinstance(layer, nn.Module) else [layer]:
            if param not in owners or not isinstance(layer, nn.Embedding):  # a head may share it
                owners[param] = owner
    return owners


def _replace_parameters(
    model: nn.Module, group: Group, cuts: dict[Tensor, marks.Slicing], owners: dict[Tensor, Owner]
) -> None:
    """Each is cut as it arrives, so a rank that starts on `meta` never has the whole model."""
    new = {}
    real = {name: kinds[0] for name, _, kinds in root.real_on_first(model, group)}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name in real:
            root.broadcast(tensor, group, real[name])
        if split := cuts.get(tensor):
            mine = split.cut(tensor.detach())
            new[tensor] = weights.replace(tensor, mine, split, name, owners[tensor])
    for module in model.modules():
        table = internals.parameter_table(module)
        if replaced := {key: new[param] for key, param in table.items() if param in new}:
            table.update(replaced)
            module.register_load_state_dict_pre_hook(weights.cut_loaded)


def _warn_if_blocks_stay_whole(model: nn.Module, entries: dict[str, Entry]) -> None:
    """A Hugging Face model may carry a plan for its output layer alone."""
    for name in anatomy.block_lists(model)[:1]:
        blocks = model.get_submodule(name)
        if not plans.within(blocks, entries) and any(map(anatomy.is_linear, blocks.modules())):
            warnings.warn(
                f"The plan cuts {', '.join(f'`{key}`' for key in list(entries)[:3])} but no layer "
                f"in `{name}`, so every rank will hold and run all of those blocks. Pass `plan=` "
                "with their colwise and rowwise layers.",
                stacklevel=3,
            )


def _check_borders(
    entries: dict[str, Entry], bordered: list[nn.Module], names: dict[nn.Module, str]
) -> None:
    """Code that does its own reductions expects complete gradients, which a border changes."""
    for module in bordered:
        found = [n for n, p in module.named_parameters(names[module]) if marks.split_of(p)]
        found += [
            n for n, e in plans.within(module, entries).items() if e.style == "colwise_split_output"
        ]
        if found:
            raise ValueError(
                f"`{found[0]}` is split by hand, inside `{names[module] or 'the model'}`, which "
                "the plan converts. Move the plan's layers into a module of their own."
            )


def _attach(module: nn.Module, layer: Layer) -> None:
    vars(module)[LAYER] = layer
    if layer.style in plans.EMBEDDING_STYLES:
        by_rows = layer.style == "embedding_rowwise"
        wrap(module, layer.embedding_rows if by_rows else layer.embedding_columns)
    else:
        wrap(module, layer.row if layer.style in plans.ROW_STYLES else layer.column)


def _use_split_loss(model: nn.Module, head: nn.Module, group: Group) -> None:
    for module in model.modules():
        if hasattr(type(module), "loss_function") and head in module.children():
            owner: Any = module
            owner.loss_function = CausalLoss(group)


def _targets(entries: dict[str, Entry]) -> set[nn.Module]:
    return {entry.target for entry in entries.values() if isinstance(entry.target, nn.Module)}
