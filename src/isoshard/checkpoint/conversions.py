"""Between a transformers model's tensors and those of its files, by transformers' own rules.

Most rules rename. The others, converters, turn a group of tensors into another: a layer's experts
are stacked in the model, and apart in files.
"""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import tracing
from isoshard.checkpoint.errors import CheckpointError, listing
from isoshard.checkpoint.names import Renamer
from isoshard.checkpoint.stored import Source
from isoshard.runtime import internals, versions


class _Unwrapped:
    """What the rules see of a model: its names without wrappers, and its shapes in one process."""

    def __init__(self, model: Any, state: Mapping[str, Any]) -> None:
        self._model, self._state = model, state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        rename = Renamer(self._model)
        return ((rename(path), module) for path, module in self._model.named_modules())

    def get_parameter(self, name: str) -> Tensor:
        if (like := self._state.get(name)) is None:
            raise AttributeError(f"The model has no `{name}`")
        return torch.empty(like.shape, dtype=like.dtype, device="meta")


@dataclass(eq=False)
class _Conversion:
    """The tensors that one converter takes together."""

    model: _Unwrapped
    name: str  # of its first result
    converter: Any
    patterns: dict[str, str] = field(default_factory=dict)  # which one each input matched

    def convert(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, inputs[key])
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {k: value[0] if isinstance(value, list) else value for k, value in results.items()}


class _Rules:
    def __init__(self, model: _Unwrapped, rules: list[Any]) -> None:
        from transformers import core_model_loading as library

        self.renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
        self.names: dict[str, str] = {}  # the new names of the keys that no converter takes
        self.groups: dict[str, _Conversion] = {}
        self.listed, self._model = rules, model
        self._by_pattern = {p: rule for rule in self.converters for p in rule.source_patterns}

    def add(self, key: str, name: str, pattern: str) -> _Conversion:
        group = self.groups.setdefault(
            name, _Conversion(self._model, name, self._by_pattern[pattern])
        )
        group.patterns[key] = pattern
        return group

    def rename(self, key: str) -> str:
        return functools.reduce(lambda k, rule: rule.rename_source_key(k)[0], self.renamings, key)


def _on_loading(model: Any, state: Mapping[str, Any], keys: Iterable[str]) -> _Rules:
    """The rules of `from_pretrained`, after they have met a file's keys."""
    versions.require_for(model)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    plain, prefix = _Unwrapped(model, state), model.base_model_prefix
    rules = _Rules(plain, get_model_conversion_mapping(plain))
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, rules.renamings, rules.converters, prefix, state)
        if name in state and pattern is not None:
            rules.add(key, name, pattern)
        else:
            rules.names[key] = name if name in state else key
    return rules


def unused(model: Any, keys: Iterable[str]) -> list[str]:
    """The stored tensors that `from_pretrained` would give no place in this model."""
    state = model.state_dict()
    return [key for key, name in _on_loading(model, state, keys).names.items() if name not in state]


def from_files(
    model: Any, state: Mapping[str, Any], found: Mapping[str, Source]
) -> tuple[dict[str, Source], list[Any]]:
    """`found` as `from_pretrained` would give it to a model with this `state`; the rules used."""
    rules = _on_loading(model, state, found)
    result = {name: found[key] for key, name in rules.names.items()}
    for group in rules.groups.values():
        try:
            result |= tracing.results_of(group.convert, {key: found[key] for key in group.patterns})
        except (AttributeError, LookupError, RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"Can't make `{group.name}` from {listing(group.patterns)} ({error}). Build the "
                "model with the sizes that were saved."
            ) from error
    return result, [rule for rule in rules.listed if rule.was_used()]


def remember(model: Any, rules: list[Any]) -> None:
    """As after `from_pretrained`, the model is from now on saved in the layout that it read."""
    setattr(model, internals.HUGGING_FACE_CONVERSIONS, rules)


class ToFiles:
    """Turns a stream of the tensors in `state` into those that `save_pretrained` writes."""

    def __init__(self, model: Any, state: Mapping[str, Tensor]) -> None:
        versions.require_for(model)
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, dot_natural_key

        plain = _Unwrapped(model, state)
        if (listed := getattr(model, internals.HUGGING_FACE_CONVERSIONS, None)) is None:
            # Only a file that was read can tell whether it had such a prefix.
            listed = get_model_conversion_mapping(plain, add_legacy=False)
            listed = [rule for rule in listed if not isinstance(rule, PrefixChange)]
        self._rules = rules = _Rules(plain, [rule.reverse_transform() for rule in listed[::-1]])
        self._groups: dict[str, _Conversion] = {}
        for key in sorted(state, key=dot_natural_key):  # some renamings depend on earlier keys
            matches = (rule.rename_source_key(key) for rule in rules.converters)
            if match := next((match for match in matches if match[1] is not None), None):
                self._groups[key] = rules.add(key, *match)
            else:
                rules.names[key] = rules.rename(key)

    def only_renames(self, key: str) -> bool:
        return key not in self._groups

    def __call__(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[_Conversion, dict[str, Tensor]] = {}
        for key, tensor in weights:
            if (group := self._groups.get(key)) is None:
                yield self._rules.names[key], tensor
                continue
            waiting.setdefault(group, {})[key] = tensor
            if len(waiting[group]) == len(group.patterns):
                for name, result in group.convert(waiting.pop(group)).items():
                    yield self._rules.rename(name), result.contiguous()
