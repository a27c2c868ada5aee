"""Folders of transformers and diffusers: their files, their configs, and the tensors they omit."""

import copy
import functools
import json
import re
import sys
from collections.abc import Collection, Mapping
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

from isoshard.checkpoint import jsonfile, tensorfile
from isoshard.checkpoint.errors import CheckpointError, damaged
from isoshard.checkpoint.names import unwrapped
from isoshard.checkpoint.stored import InFile
from isoshard.layout import cuts

_GENERATION = "generation_config.json"
_INDEX_LIMITS = jsonfile.Limits(1 << 28, word=b'"weight_map"')
_DTYPES = {code: dtype for dtype, code in tensorfile.CODES.items()}


class Stem(StrEnum):
    """How each library's weight files begin."""

    transformers = "model"
    diffusers = "diffusion_pytorch_model"
    peft = "adapter_model"

    @property
    def single(self) -> str:
        return f"{self}.safetensors"

    @property
    def index_file(self) -> str:
        return f"{self}.safetensors.index.json"

    @property
    def entries(self) -> tuple[str, str]:
        """The files at which a reader starts."""
        return self.single, self.index_file

    @property
    def config(self) -> str:
        return "adapter_config.json" if self is Stem.peft else "config.json"


WHOLE_MODELS = Stem.transformers, Stem.diffusers


def pretrained(model: nn.Module) -> Any:
    """The transformers model inside any wrappers, or None."""
    return _inside(model, "transformers.modeling_utils", "PreTrainedModel")


def diffusion(model: nn.Module) -> Any:
    """The diffusers model inside any wrappers, or None."""
    return _inside(model, "diffusers.models.modeling_utils", "ModelMixin")


def _inside(model: nn.Module, home: str, name: str) -> Any:
    base, inner = getattr(sys.modules.get(home), name, None), unwrapped(model)
    return inner if base is not None and isinstance(inner, base) else None


def entry_of(path: Path) -> Path | None:
    """The file at which a reader of `path` starts: a single one, or else an index."""
    if path.is_file():
        return path if path.suffix == ".safetensors" or _is_index(path) else None
    names = (name for stem in WHOLE_MODELS for name in stem.entries)
    return next((path / name for name in names if (path / name).exists()), None)


def _is_index(path: Path) -> bool:
    return path.suffix == ".json" and ".safetensors.index." in path.name  # a variant may follow


def sources(entry: Path) -> dict[str, InFile]:
    """The tensors of one file, or of the files that an index lists."""
    if not _is_index(entry):
        return _in_file(entry)
    index = jsonfile.read(entry, _INDEX_LIMITS)
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(homes, dict) or not all(isinstance(file, str) for file in homes.values()):
        raise damaged(entry, 'it has no "weight_map" from tensors to files')
    files = {}
    for file in dict.fromkeys(homes.values()):
        # Links are followed: the Hub's cache is made of them.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts or "\0" in file:
            raise damaged(entry, f"it points to {file!r}, which is outside its folder")
        files[file] = _in_file(entry.parent / file)
    for name, file in homes.items():
        if name not in files[file]:
            raise damaged(entry.parent / file, f"it lacks {name!r}, which the index says it has")
    return {name: files[file][name] for name, file in homes.items()}


def _in_file(path: Path) -> dict[str, InFile]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy the whole folder, or download it again.")
    found = {}
    for name, entry in tensorfile.read_header(path).items():
        if entry.code not in _DTYPES:
            raise CheckpointError(f"`{name}` in {path} is {entry.code}, which can't be loaded.")
        offset = functools.partial(int, entry.offset)
        found[name] = InFile(entry.shape, _DTYPES[entry.code], path, offset)
    return found


def divide(tensors: Mapping[str, Tensor], limit: int, stem: Stem) -> dict[str, dict[str, Tensor]]:
    """The tensors in order, by file. A file has at most `limit` bytes, or one tensor."""
    pairs = list(tensors.items())
    runs = cuts.merge([(None, tensor.nbytes) for _, tensor in pairs], limit)
    if len(runs) <= 1:
        return {stem.single: dict(pairs)}
    return {
        f"{stem}-{number:05}-of-{len(runs):05}.safetensors": dict(pairs[index] for index in run)
        for number, run in enumerate(runs, 1)
    }


def is_harmless(model: nn.Module, key: str, *, missing: bool) -> bool:
    """Whether the model says that files may lack this key, or have it to spare."""
    kind, inner = "missing" if missing else "unexpected", pretrained(model) or diffusion(model)
    patterns = getattr(inner, f"_keys_to_ignore_on_load_{kind}", None) or ()
    # Old files hold tables that models now compute.
    stale = not missing and key.endswith(("rotary_emb.inv_freq", ".position_ids"))
    omitted = missing and key in never_saved(model)
    return stale or omitted or any(re.search(pattern, key) for pattern in patterns)


def never_saved(model: nn.Module) -> Collection[str]:
    return getattr(pretrained(model), "_keys_to_ignore_on_save", None) or ()


def config_in(model: Any, dtype: torch.dtype) -> Any:
    """A copy of a transformers model's config, as `from_pretrained(dtype=dtype)` leaves it."""
    config = copy.deepcopy(model.config)
    for each in _with_sub_configs(config):
        each.dtype = dtype
    return config


def _with_sub_configs(config: Any) -> list[Any]:
    inner = (getattr(config, key, None) for key in config.sub_configs)
    return [config, *(c for each in inner if each is not None for c in _with_sub_configs(each))]


def write_config(folder: Path, model: nn.Module, dtype: torch.dtype | None, *, tied: bool) -> None:
    if (inner := diffusion(model)) is not None:
        inner.save_config(folder)
    if (inner := pretrained(model)) is None:
        return
    config = config_in(inner, dtype) if dtype else copy.deepcopy(inner.config)
    config.dtype = dtype or inner.dtype
    config.architectures = [type(inner).__name__.removeprefix("FSDP")]
    if not tied:
        for each in _with_sub_configs(config):
            each.tie_word_embeddings = False
    if inner.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(inner, folder, config=config)
    config.save_pretrained(folder)
    # A model that was built from a folder's config has only what that implies.
    settings = None
    if _is_default(inner) and (origin := inner.config.name_or_path):
        settings = generation_config(inner, generation_text_in(Path(origin)))
    if text := generation_text(inner, settings):
        (folder / _GENERATION).write_text(text, "utf-8")


def _is_default(model: Any) -> bool:
    own = getattr(model, "generation_config", None)
    return own is not None and own == own.from_model_config(model.config)


def generation_text(model: Any, settings: Any = None) -> str | None:
    """The content of a transformers model's generation_config.json, if it has one."""
    if model is None or not model.can_generate() or model.generation_config is None:
        return None
    # Not `save_pretrained`, which refuses settings that many published models have.
    return (settings or model.generation_config).to_json_string(keys_to_pop=["compile_config"])


def generation_text_in(folder: Path) -> str | None:
    return (folder / _GENERATION).read_text("utf-8") if (folder / _GENERATION).is_file() else None


def generation_config(model: nn.Module, text: str | None) -> Any:
    """Stored settings, such as stop tokens, under any that were changed on the model."""
    own = getattr(inner := pretrained(model), "generation_config", None)
    if own is None or text is None:
        return None
    try:
        loaded = own.from_dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"The stored generation config is malformed: {error}") from None
    default = own.from_model_config(inner.config)
    for key, value in vars(own).items():
        if value != getattr(default, key, None):
            setattr(loaded, key, value)
    return loaded
