"""A pretrained model's folder, and what the output needs of it to serve in its place."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import isoshard
from isoshard.cli import models
from isoshard.cli.errors import InputError, blaming_input

_FILE_BYTES = 5_000_000_000
_INDEX = "model.safetensors.index.json"
_PEFT_PREFIX = "base_model.model."
_OWN_MODULE = re.compile(r"\w+([.-]\w+)*")  # not a path, nor another repository's `name--module`
# What processors and converters read, and saving a tokenizer does not write.
_COMPANIONS = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "normalizer.json",
    "chat_template.json",
    "tokenizer.model",
)


class Base:
    def __init__(self, name: str) -> None:
        self._name, self._folder = name, models.weights_folder(name)
        weights = _mapped(self._folder)  # Not kept: pages that were read would stay resident.
        with torch.device("meta"):
            self._model: Any = models.build(name)
        self.untrained = _unused(self._model, weights)  # such as a vision tower's tensors
        self.has_encoder: bool = models.read_config(name).is_encoder_decoder
        if self.has_encoder and any(key.endswith("shared.weight") for key in self.untrained):
            raise InputError(
                f"{name}'s decoder shares its embedding with an encoder, and can't be trained "
                "alone. Name a causal language model."
            )
        sizes: Counter[torch.dtype] = Counter()
        for tensor in weights.values():
            sizes[tensor.dtype] += tensor.numel() if tensor.is_floating_point() else 0
        self.dtype = sizes.most_common(1)[0][0]

    def checksum(self) -> int:
        """Of the tensors' names and values, however files divide them. Ranks share the reading."""
        total, weights = 0, _mapped(self._folder)
        for name in sorted(weights)[dist.get_rank() :: dist.get_world_size()]:
            digest = hashlib.sha256(name.encode())
            for part in weights[name].flatten().split(1 << 22):
                digest.update(part.float().numpy().data)
            total += int.from_bytes(digest.digest()[:5])
        record = torch.tensor([total], device=isoshard.init())
        dist.all_reduce(record)
        return int(record.item())

    def copy_companions(self, folder: Path, *, new_template: bool) -> None:
        for name in _COMPANIONS:
            if name == "chat_template.json" and new_template:  # A processor would prefer it.
                continue
            if path := models.file_of(self._name, name):
                shutil.copyfile(path, folder / name)

    def copy_code(self, folder: Path) -> None:
        """The modules that the folder's configs name for `trust_remote_code`. None is run."""
        from transformers.dynamic_module_utils import get_relative_imports

        modules = []
        for path in folder.glob("*config.json"):
            classes = json.dumps(json.loads(path.read_bytes()).get("auto_map"))
            modules += re.findall(r'"([^"]+)\.\w+"', classes)
        while modules:
            name = (module := modules.pop()).replace(".", "/") + ".py"
            is_wanted = _OWN_MODULE.fullmatch(module) and not (folder / name).exists()
            if is_wanted and (source := models.file_of(self._name, name)):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, folder / name)
                package = module[: module.rfind(".") + 1]
                modules += [package + each for each in get_relative_imports(source)]

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """The base's own, since the trained model may be only its text part."""

        def retyped(config: dict[str, Any]) -> dict[str, Any]:
            return config | {key: name for key in ("dtype", "torch_dtype") if key in config}

        name = str(dtype).removeprefix("torch.")
        text = Path(models.file_of(self._name, "config.json") or "").read_bytes()
        config = json.loads(text, object_hook=retyped) | {"dtype": name}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def write_generation_config(self, folder: Path, stops: Collection[int]) -> list[int]:
        """Returns those of `stops` at which the base does not stop."""
        config = self._model.generation_config
        known = config.eos_token_id
        known = [known] if isinstance(known, int) else list(known or ())
        if new := sorted(set(stops) - set(known)):
            config.eos_token_id = known + new
        # A derived config would be derived again on loading, and lose the new tokens.
        content = json.loads(config.to_json_string())
        content.pop("_from_model_config", None)
        (folder / "generation_config.json").write_text(json.dumps(content, indent=2) + "\n")
        config.eos_token_id = known or None
        return new

    def architecture(self) -> Any:
        """On `meta`, the model that the base's config names, if we train only a part of it."""
        config, library = models.read_config(self._name), models.transformers(self._name)
        kind = getattr(library, (config.architectures or [""])[0], None)
        if kind is None or kind is type(self._model):
            return None
        with blaming_input(f"build {self._name!r}", ImportError, ValueError), torch.device("meta"):
            return kind(config) if kind.can_generate() else None

    def fit_adapter(self, folder: Path) -> None:
        """Rewrite an adapter of the text model for the architecture that holds that model."""
        from safetensors.torch import load, save

        if (whole := self.architecture()) is None:
            return
        decoder, modules = self._model.get_decoder(), dict(whole.named_modules())
        old = next(name for name, module in self._model.named_modules() if module is decoder)
        new = next((name for name, module in modules.items() if type(module) is type(decoder)), old)
        before, after = (f"{_PEFT_PREFIX}{name}".removesuffix(".") + "." for name in (old, new))
        path, weights = folder / "adapter_model.safetensors", {}
        for key, tensor in load(path.read_bytes()).items():
            weights[key.replace(before, after)] = tensor
        path.write_bytes(save(weights, metadata={"format": "pt"}))
        layers = {key.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for key in weights}
        config = json.loads((folder / "adapter_config.json").read_bytes())
        # Whole names, since an encoder's layers end in the same ones.
        config["target_modules"] = sorted(n for n in layers if hasattr(modules.get(n), "weight"))
        config |= {"exclude_modules": None, "base_model_name_or_path": self._name}
        kind = type(whole)
        config["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")

    def complete(self, exported: Path, folder: Path) -> None:
        """Write the exported weights under the base's names, and its untrained ones with them."""
        from safetensors.torch import save_file

        prefix, stored, weights = f"{self._model.base_model_prefix}.", _mapped(self._folder), {}
        for name, tensor in _mapped(exported).items():
            spellings = name, prefix + name, name.removeprefix(prefix)
            weights[next((each for each in spellings if each in stored), name)] = tensor
        weights = {name: stored[name] for name in self.untrained} | weights
        parts: list[dict[str, Tensor]] = [{}]
        size = 0
        for name, tensor in weights.items():
            if parts[-1] and size + tensor.nbytes > _FILE_BYTES:
                parts.append({})
                size = 0
            parts[-1][name] = tensor
            size += tensor.nbytes
        homes: dict[str, str] = {}
        for number, part in enumerate(parts, 1):
            stem = f"model-{number:05}-of-{len(parts):05}" if len(parts) > 1 else "model"
            save_file(part, folder / f"{stem}.safetensors", metadata={"format": "pt"})
            homes |= dict.fromkeys(part, f"{stem}.safetensors")
        if len(parts) > 1:
            metadata = {"total_size": sum(tensor.nbytes for tensor in weights.values())}
            (folder / _INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": homes}))


def _mapped(folder: Path) -> dict[str, Tensor]:
    """A folder's weights. Their files are mapped, and not read."""
    from safetensors.torch import load_file

    files = ["model.safetensors"]
    if not (folder / files[0]).exists():
        files = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def _unused(model: Any, names: Collection[str]) -> list[str]:
    """The stored tensors that `from_pretrained` would give no place in this model."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    unused = []
    for name in sorted(names, key=loading.dot_natural_key):
        new, _ = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        if new not in state and name not in state:
            unused.append(name)
    return unused
