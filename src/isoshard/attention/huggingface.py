"""`isoshard.nn.attention` as transformers' `attn_implementation="isoshard"`.

transformers describes a mask by a rule, a function of a query's and a key's index. Where the rule
gives each query one run of keys, its ends are found by search. Any other call gets the attention
and the mask that the model has by default.
"""

import contextlib
import inspect
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from isoshard.attention import Mask, attention
from isoshard.runtime import internals, trees
from isoshard.runtime.compiling import never_compiled

NAME = "isoshard"
_PRICE = (
    "Packed, padded and windowed batches then get a mask of length × length, with which "
    "deterministic attention takes about 70 times as long on a GPU."
)

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # batch, head, query, key

# The rules, and ways to combine them, that give each query one run of keys around itself.
_RUNS = {
    "and_masks",
    "bidirectional_mask_function",
    "causal_mask_function",
    "chunked_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "sliding_window_bidirectional_overlay",
    "sliding_window_overlay",
}
_DROPOUT = re.compile(r"att(n|ention)_(probs_)?p?drop(out)?(_prob|_rate)?")
_WAYS = 8  # of the search. More take fewer launches, and more memory.

_positions: ContextVar[Tensor | None] = ContextVar("positions", default=None)
decided: weakref.WeakSet[nn.Module] = (
    weakref.WeakSet()
)  # whose attention was chosen as they were made
_wants_one_graph = torch.compiler.assume_constant_result(internals.wants_one_graph)


class SlowAttentionWarning(UserWarning):
    """A model keeps its own attention. Results are right, but cost more time and memory."""


def register() -> None:
    """Make "isoshard" a value that `attn_implementation` takes."""
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)


def adopt(model: nn.Module) -> None:
    """Switch the parts of a model that have their default attention to ours, where it serves."""
    register()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    for part in {id(part.config): part for part in reversed(parts)}.values():
        default = "sdpa" if part._supports_sdpa else "eager"
        if part not in decided and part.config._attn_implementation == default and serves(part):
            part.config._attn_implementation = {"": NAME}  # not its sub-configs'


def serves(model: Any) -> bool:
    """Whether its attention is one that kernels can replace. If not, say so."""
    settings = vars(model.config).items()
    has_kernels = model._supports_sdpa or model._supports_flex_attn or model._supports_flash_attn
    if not (has_kernels and model._can_set_attn_implementation()):
        if hasattr(model.config, "num_attention_heads"):
            _warn(model.config.model_type, "transformers can't replace that")
        return False
    if dropouts := [key for key, rate in settings if _DROPOUT.fullmatch(key) and rate]:
        _warn(model.config.model_type, f"its config's {dropouts[0]} is not 0")
    return not dropouts


@contextlib.contextmanager
def packed(positions: Tensor) -> Iterator[None]:
    """Keep apart the examples whose positions these are, in models that are given padding too.

    Without padding transformers finds the examples by itself, but waits for the device to do so.
    """
    token = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(token)


class _ModelMask:
    """A `Mask`, which acts as eager attention's mask in a model that does more than pass it on."""

    def __init__(self, runs: Mask, arguments: dict[str, Any]) -> None:
        self.runs, self._arguments = runs, arguments
        self.may_be_left_out = arguments.get("allow_is_causal_skip", False)
        self._built: dict[str, Tensor | None] = {}

    def built_for(self, implementation: str) -> Any:
        """The mask that the model would have without us. Its layers share it."""
        make = masking_utils.sdpa_mask if implementation == "sdpa" else masking_utils.eager_mask
        if torch.compiler.is_compiling():
            return make(**self._arguments)
        if implementation not in self._built:
            self._built[implementation] = make(**self._arguments)
        return self._built[implementation]

    def _as_tensor(self) -> Tensor:
        if torch.is_grad_enabled():
            _warn(self._arguments["config"].model_type, "its code reads the mask")
        return _dense(self._arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._as_tensor(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._as_tensor()[index]

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def tensor(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(tensor, value))
            return value._as_tensor() if isinstance(value, cls) else value

        return func(*tensor(args), **{key: tensor(each) for key, each in (kwargs or {}).items()})


def _make_mask(**arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and _wants_one_graph():
        return _dense(arguments)  # A rule can't be inspected while it is traced.
    return _find_runs(arguments)


@never_compiled
def _find_runs(arguments: dict[str, Any]) -> Any:
    if isinstance(given := arguments.get("attention_mask"), _ModelMask):
        return given  # `generate` makes a static cache's mask ahead of the model
    if (positions := _positions.get()) is not None:
        within = _within_examples(positions, arguments["mask_function"])
        arguments |= {"mask_function": within, "allow_is_causal_skip": False}
    rule, queries, keys = (arguments[key] for key in ("mask_function", "q_length", "kv_length"))
    offsets = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    if queries == 1 or any(isinstance(offset, Tensor) or offset for offset in offsets):
        return _dense(arguments)  # A cache has few queries, and another length at each token.
    if arguments.get("use_vmap") or not _gives_runs(rule):
        return _dense(arguments)
    keep = masking_utils.prepare_padding_mask(given, keys, 0)
    start, stop = _search(rule, arguments["batch_size"], queries, keys, arguments["device"])
    return _ModelMask(Mask(start, stop, keys, None if keep is None else keep[:, :keys]), arguments)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    sinks, softcap = options.get("s_aux"), options.get("softcap")
    if (obstacle := _obstacle(module, query, attention_mask, options)) is None:
        scale, mask = options.get("scaling"), attention_mask.runs
        output = attention(query, key, value, mask, scale=scale, softcap=softcap, sinks=sinks)
        return output.transpose(1, 2).contiguous(), None
    if attention_mask is not None and torch.is_grad_enabled() and query.shape[2] > 1:
        _warn(type(module).__name__, obstacle)
    is_plain = sinks is None and softcap is None and options.get("sinks") is None
    if isinstance(attention_mask, _ModelMask):
        attention_mask = attention_mask.built_for("sdpa" if is_plain else "eager")
    if is_plain:
        own = AttentionInterface()["sdpa"]
    else:
        own = sys.modules[type(module).__module__].eager_attention_forward
    return own(module, query, key, value, attention_mask, **options)


def _obstacle(module: nn.Module, query: Tensor, mask: Any, options: dict[str, Any]) -> str | None:
    """Why this call is left to the model's own attention, if it is."""
    for name, option in options.items():
        # Such a tensor has an entry for each pair of tokens, or for each head of each token.
        if isinstance(option, Tensor) and option.ndim > 2 and name != "position_ids":
            return f"it uses {name}"
    if options.get("dropout"):
        return "it uses dropout"
    if not isinstance(mask, _ModelMask):
        return "it uses a mask of its own"
    is_causal = options.get("is_causal", getattr(module, "is_causal", None))
    if is_causal is False and mask.may_be_left_out:
        return "its mask is causal and its layers are not"  # SDPA then goes by the layers
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        return "it runs inside torch.func"
    if mask.runs.blocks is None and not query.is_cpu:
        return "torch.compile does not work on its device"
    return None


def _dense(arguments: dict[str, Any]) -> Tensor:
    """The mask to add to the scores, which both SDPA and eager attention take."""
    return masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False})


def _within_examples(positions: Tensor, rule: Rule) -> Rule:
    examples = masking_utils.packed_sequence_mask_function((positions == 0).cumsum(1))
    by_position = masking_utils.remap_positions_for_packed_sequence(rule, positions)
    return masking_utils.and_masks(by_position, examples)


def _gives_runs(rule: Rule) -> bool:
    if rule.__module__ != masking_utils.__name__ or rule.__qualname__.split(".")[0] not in _RUNS:
        return False
    parts = trees.leaves(inspect.getclosurevars(rule).nonlocals)
    return all(_gives_runs(part) for part in parts if callable(part))


def _search(
    rule: Rule, batch: int, queries: int, keys: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Each query's first key, and the one after its last. Both searches go outward from it."""
    rows = torch.arange(batch, device=device).view(-1, 1, 1, 1)
    query = torch.arange(queries, device=device).view(-1, 1, 1)
    direction = torch.arange(-1, 2, 2, device=device).view(2, 1)
    ahead = direction * torch.arange(1, _WAYS, device=device)
    ends = query.clamp(max=keys - 1).expand(batch, -1, 2, 1)
    stride = 1
    while stride * _WAYS < keys:
        stride *= _WAYS
    while stride:
        tried = ends + stride * ahead
        key = tried.clamp(0, keys - 1)
        seen = (key == tried) & rule(rows, rows.new_zeros(()), query, key)
        ends = ends + stride * direction * seen.sum(-1, keepdim=True)
        stride //= _WAYS
    return ends[..., 0, 0], ends[..., 1, 0] + 1


@torch.compiler.assume_constant_result  # so that compiled code warns, while it is traced
def _warn(name: str, reason: str) -> None:
    message = f"{name} keeps its own attention, since {reason}. {_PRICE}"
    warnings.warn(message, SlowAttentionWarning, stacklevel=1)
