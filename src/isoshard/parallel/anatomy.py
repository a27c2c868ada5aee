"""What can be told about a model by looking: its layers, its heads, and what mixes tokens."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

_HEAD_COUNT = re.compile(
    r"(n|num)?_?(local_)?(attention_|attn_|q_|query_|kv_|key_value_)?heads|n_?(kv_)?head(_kv)?"
)
_HEAD_SIZE = re.compile(r"(attention_)?head_(dim|size)|(d|dim)_head")
# Widths that attention modules keep, and that shrink with their heads.
_HEAD_WIDTH = re.compile(r"(all_head|split|q|kv)_size|inner_dim")
_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)
_INDEXER = re.compile(r"Indexer$")  # it chooses keys for a sparse attention, with heads of its own
_FEED_FORWARD = re.compile(r"mlp|ffn|^ff$|feed_?forward|glu", re.IGNORECASE)
_NORM = re.compile(r"LayerNorm|RMSNorm")
_ELEMENTWISE = ("torch.nn.modules.activation", "transformers.activations")
_DIVIDED = "_isoshard_divided"  # the values that attributes had before `divide_heads`


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    return type(module).forward is nn.Linear.forward or is_transposed(module)


def is_list(module: nn.Module) -> bool:
    """A container that is never called itself."""
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def is_experts(module: nn.Module) -> bool:
    """Whether it is called as transformers' experts are, whose decorator sets these."""
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys()


def features(layer: Any) -> tuple[int, int]:
    """The inputs and outputs that a linear layer's weight has on this rank."""
    outputs, inputs = layer.weight.shape
    return (outputs, inputs) if is_transposed(layer) else (inputs, outputs)


def head_size(module: nn.Module) -> int | None:
    return next((size for _, _, size in _numbers(module, _HEAD_SIZE)), None)


def has_heads(module: nn.Module, *, own: bool = False) -> bool:
    """Whether the module, or unless `own` any part of it, keeps a head count or a head size."""
    found = (*_numbers(module, _HEAD_COUNT), *_numbers(module, _HEAD_SIZE))
    return any(owner is module or not own for owner, _, _ in found)


def check_heads(
    name: str, module: nn.Module, widths: Sequence[int], ranks: int, *, slices: bool
) -> None:
    """Refuse to cut through a head, or to part query heads from their key-value head.

    With `slices`, `ranks` is the argument of that name.
    """
    counts = {count for _, _, count in _numbers(module, _HEAD_COUNT)}
    size = head_size(module) or (max(widths) // max(counts) if counts and widths else None)
    # In latent attention, heads differ in size from layer to layer, and are never grouped.
    if size and not hasattr(module, "kv_lora_rank") and all(width % size == 0 for width in widths):
        counts |= {width // size for width in widths}
    if (groups := math.gcd(*counts)) % ranks:
        fitting = ", ".join(str(count) for count in range(1, groups + 1) if groups % count == 0)
        parts, what = ("slices", "values") if slices else ("tensor-parallel ranks", "rank counts")
        raise ValueError(
            f"{ranks} {parts} can't divide the heads of `{name or 'the model'}`, "
            f"which come in {groups} group{'s' * (groups > 1)} with a key-value head each. These "
            f"{what} would do: {fitting}."
        )


def divide_heads(module: nn.Module, ranks: int) -> None:
    """Make the module's own head counts those of one rank."""
    for owner, name, number in (*_numbers(module, _HEAD_COUNT), *_numbers(module, _HEAD_WIDTH)):
        setattr(owner, name, number // ranks)
        vars(owner).setdefault(_DIVIDED, {})[name] = number


def restore_heads(module: nn.Module) -> None:
    """Undo `divide_heads` in the module's own attributes."""
    vars(module).update(vars(module).get(_DIVIDED, {}))


def is_attention(module: nn.Module) -> bool:
    """Whether the module has linear layers, and heads or the name of an attention."""
    if not any(is_linear(getattr(child, "base_layer", child)) for child in module.children()):
        return isinstance(module, nn.MultiheadAttention)
    return has_heads(module, own=True) or bool(_ATTENTION.search(type(module).__name__))


def is_feed_forward(module: nn.Module) -> bool:
    """Whether it is only linear layers, activations and the like, and no attention."""
    parts = list(module.children())
    has_state = any(True for _ in (*module.parameters(recurse=False), *module.buffers()))
    return (
        len(parts) > 1
        and all(map(_is_tokenwise, parts))
        and not (has_state or is_attention(module))
    )


def mixers(block: nn.Module, known: Collection[nn.Module] = ()) -> list[nn.Module]:
    """The outermost parts of `block` that need all tokens: the `known`, and any in doubt.

    The code between them, such as a residual sum, is taken to treat each token alone.
    """

    def search(name: str, module: nn.Module) -> list[nn.Module]:
        if module in known or is_attention(module):
            return [module]
        if _is_tokenwise(module):
            return []
        parts = list(_called_children(module))
        if any(is_experts(part) for _, part in parts):
            if module is not block:
                return [module]  # a balancing loss needs the router's logits for all tokens
            parts = [(k, part) for k, part in parts if not (is_experts(part) or k == "router")]
        # A convolution, say, sees its input in a layout of its parent's choosing.
        strange = any(_is_leaf(part) and not _is_tokenwise(part) for _, part in parts)
        if strange or not parts or any(p.ndim > 1 for p in module.parameters(recurse=False)):
            return [module]
        found = [mixer for key, part in parts for mixer in search(key, part)]
        trusted = module is block or isinstance(module, nn.Sequential)
        trusted |= any(map(_FEED_FORWARD.search, (name, type(module).__name__)))
        return found if found or trusted else [module]

    return list(dict.fromkeys(search("", block)))


def stacks(
    module: nn.Module, targets: Collection[nn.Module], owner: nn.Module | None = None
) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    """The outermost runs of blocks that hold `targets`, each with the module that calls them."""
    if module in targets:
        return
    owner = owner if owner is not None and is_list(module) else module
    if isinstance(module, nn.ModuleList | nn.Sequential):
        blocks = list(_in_order(module))
        held = [i for i, block in enumerate(blocks) if any(m in targets for m in block.modules())]
        if held:
            yield owner, blocks[held[0] : held[-1] + 1]
        return
    for child in module.children():
        yield from stacks(child, targets, owner)


def block_lists(model: nn.Module) -> list[str]:
    """The names of the containers that could hold a model's blocks, largest first."""
    sizes = {
        name: sum(param.numel() for param in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    return sorted(sizes, key=lambda name: -sizes[name])


def _in_order(blocks: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for block in blocks:
        yield from _in_order(block.children()) if is_list(block) else [block]


def _called_children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _called_children(child) if is_list(child) else [(name, child)]


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _is_tokenwise(module: nn.Module) -> bool:
    kind, layer = type(module), getattr(module, "base_layer", module)
    if is_linear(layer) or isinstance(module, nn.Dropout | nn.Identity):
        return True
    if _NORM.search(kind.__name__):
        return _is_leaf(module) and all(param.ndim == 1 for param in module.parameters())
    return kind.__module__ in _ELEMENTWISE and not re.search("Softm|PReLU|Attention", kind.__name__)


def _numbers(module: nn.Module, names: re.Pattern[str]) -> Iterator[tuple[nn.Module, str, int]]:
    for name, value in vars(module).items():
        if type(value) is int and value > 0 and names.fullmatch(name):
            yield module, name, value
    for child in module.children():
        if not _INDEXER.search(type(child).__name__):
            yield from _numbers(child, names)
