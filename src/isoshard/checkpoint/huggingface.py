"""Reading a Hugging Face folder of safetensors files."""

import copy
import functools
import re
import sys
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import jsonfile, tensorfile
from isoshard.checkpoint.errors import CheckpointError, damaged
from isoshard.checkpoint.names import unwrapped
from isoshard.checkpoint.stored import Computed, InFiles, Source
from isoshard.layout.boxes import Box

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_INDEX_LIMITS = jsonfile.Limits(1 << 28, word=b'"weight_map"')
_DTYPES = {code: dtype for dtype, code in tensorfile.CODES.items()}


def pretrained(model: nn.Module) -> Any:
    """The transformers model inside any wrappers, or None."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    inner = unwrapped(model)
    return inner if base is not None and isinstance(inner, base) else None


def holds_weights(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".safetensors"
    return (path / SINGLE).exists() or (path / INDEX).exists()


def sources(path: Path) -> dict[str, Source]:
    """The tensors of a folder or of one file. As in transformers, a single file comes first."""
    if path.is_file() or (path / SINGLE).exists():
        return _in_file(path if path.is_file() else path / SINGLE)
    index = jsonfile.read(path / INDEX, _INDEX_LIMITS)
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise damaged(path / INDEX, 'it has no "weight_map" from tensors to files')
    files = {}
    for file in dict.fromkeys(homes.values()):
        # Links are followed: the Hub's cache is made of them.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\0" in file:
            raise damaged(path / INDEX, f"it points to {file!r}, which is outside its folder")
        files[file] = _in_file(path / file)
    for name, file in homes.items():
        if name not in files[file]:
            raise damaged(path / file, f"it lacks {name!r}, which the index says it has")
    return {name: files[file][name] for name, file in homes.items()}


def _in_file(path: Path) -> dict[str, Source]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy the whole folder, or download it again.")
    found: dict[str, Source] = {}
    for name, entry in tensorfile.read_header(path).items():
        if entry.code not in _DTYPES:
            raise CheckpointError(f"`{name}` in {path} is {entry.code}, which can't be loaded.")
        place = Box.around(entry.shape), path, functools.partial(int, entry.offset)
        found[name] = InFiles(entry.shape, _DTYPES[entry.code], [place])
    return found


def translate(
    model: nn.Module, found: dict[str, Source], names: Collection[str]
) -> dict[str, Source]:
    """`found` under the model's `names`, by the rules that `from_pretrained` would apply.

    Most rules rename. The others, such as the one that stacks a layer's experts, need the
    tensors that they combine whole.
    """
    if (inner := pretrained(model)) is None or all(key in names for key in found):
        return found
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(inner)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    known, prefix = dict.fromkeys(names, True), inner.base_model_prefix
    result: dict[str, Source] = {}
    inputs: dict[str, list[tuple[str, str, Source]]] = {}
    for key in sorted(found, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            result[key] = found[key]
        elif pattern is None:
            result[name] = found[key]
        else:
            inputs.setdefault(name, []).append((key, pattern, found[key]))
    for name, group in inputs.items():
        rule = next(rule for rule in converters if group[0][1] in rule.source_patterns)
        convert = functools.partial(_convert, rule, inner, name, group)
        for output, blank in convert(on_meta=True).items():
            compute = functools.partial(_pick, convert, output)
            result[output] = Computed(tuple(blank.shape), blank.dtype, compute)
    return result


def _convert(
    rule: Any, model: Any, name: str, group: list[tuple[str, str, Source]], *, on_meta: bool
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)
    for key, pattern, source in group:
        blank = torch.empty(source.shape, dtype=source.dtype, device="meta")
        rule.add_tensor(name, key, pattern, blank if on_meta else source.read_whole())
    outputs = rule.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in outputs.items()}


def _pick(convert: Any, output: str) -> Tensor:
    return convert(on_meta=False)[output]


def is_harmless(model: nn.Module, key: str, *, missing: bool) -> bool:
    """Whether the model says that files may lack this key, or have it to spare."""
    kind = "missing" if missing else "unexpected"
    patterns = getattr(pretrained(model), f"_keys_to_ignore_on_load_{kind}", None) or ()
    # Old files hold tables that models now compute.
    stale = not missing and key.endswith(("rotary_emb.inv_freq", ".position_ids"))
    return stale or any(re.search(pattern, key) for pattern in patterns)
