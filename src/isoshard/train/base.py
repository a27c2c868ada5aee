"""A Hugging Face model's folder, and what the output needs of it to serve in its place."""

import hashlib
import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from isoshard.checkpoint import conversions, huggingface
from isoshard.checkpoint.extracting import PEFT_PREFIX
from isoshard.checkpoint.huggingface import Stem
from isoshard.checkpoint.stored import InFile
from isoshard.runtime.inputs import InputError, blaming_input
from isoshard.train import models
from isoshard.transport import Group

_FILE_BYTES = 5_000_000_000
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
    """`untrained` names the tensors that the causal language model lacks, as a vision tower's."""

    def __init__(self, name: str, *, pretrained: bool = True) -> None:
        self._name, self._pretrained = name, pretrained
        weights = _sources(models.weights_folder(name)) if pretrained else {}
        with torch.device("meta"):
            self._model: Any = models.build(name)
        self.untrained = conversions.unused(self._model, weights)
        self.has_encoder: bool = models.read_config(name).is_encoder_decoder
        if self.has_encoder and any(key.endswith("shared.weight") for key in self.untrained):
            raise InputError(
                f"{name}'s decoder shares its embedding with an encoder, and can't be trained "
                "alone. Name a causal language model."
            )
        sizes: Counter[torch.dtype] = Counter()
        for source in weights.values():
            sizes[source.dtype] += math.prod(source.shape) if source.dtype.is_floating_point else 0
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)

    def take_special_tokens(self, tokenizer: Any) -> None:
        """The config's numbers are another tokenizer's, and would stop the model at some word."""
        for config in self._model.config.get_text_config(), self._model.generation_config:
            for key in "bos_token_id", "eos_token_id":
                setattr(config, key, getattr(tokenizer, key))

    def checksum(self) -> int:
        """Of the tensors' names and values, however files divide them. Ranks share the reading."""
        total, weights = 0, _mapped(models.weights_folder(self._name))
        for name in sorted(weights)[dist.get_rank() :: dist.get_world_size()]:
            digest = hashlib.sha256(name.encode())
            for part in weights[name].flatten().split(1 << 22):
                digest.update(part.float().numpy().data)
            total += int.from_bytes(digest.digest()[:5])
        return sum(Group.world().gather(total))

    def copy_companions(self, folder: Path, *, new_template: bool) -> None:
        if not self._pretrained:  # The tokenizer may be another, and there is no vision tower.
            return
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
        """A pretrained base's own, since the trained model may be only its text part."""

        def retyped(config: dict[str, Any]) -> dict[str, Any]:
            return config | {key: name for key in ("dtype", "torch_dtype") if key in config}

        name = str(dtype).removeprefix("torch.")
        if self._pretrained:
            text = Path(models.file_of(self._name, "config.json") or "").read_bytes()
            config = json.loads(text, object_hook=retyped)
        else:
            config = json.loads(self._model.config.to_json_string(), object_hook=retyped)
            config["architectures"] = [type(self._model).__name__]
            config.pop("quantization_config", None)
        config["dtype"] = name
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
        if (whole := self.architecture()) is None:
            return
        decoder, modules = self._model.get_decoder(), dict(whole.named_modules())
        old = next(name for name, module in self._model.named_modules() if module is decoder)
        new = next((name for name, module in modules.items() if type(module) is type(decoder)), old)
        before, after = (f"{PEFT_PREFIX}{name}".removesuffix(".") + "." for name in (old, new))
        path, weights = folder / Stem.peft.single, {}
        for key, tensor in load(path.read_bytes()).items():
            weights[key.replace(before, after)] = tensor
        path.write_bytes(save(weights, metadata={"format": "pt"}))
        layers = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in weights}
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
        stored = _mapped(models.weights_folder(self._name))
        prefix, weights = f"{self._model.base_model_prefix}.", {}
        for name, tensor in _mapped(exported).items():
            spellings = name, prefix + name, name.removeprefix(prefix)
            weights[next((each for each in spellings if each in stored), name)] = tensor
        weights = {name: stored[name] for name in self.untrained} | weights
        files = huggingface.divide(weights, _FILE_BYTES, Stem.transformers)
        for file, part in files.items():
            save_file(part, folder / file, metadata={"format": "pt"})
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in weights.values())},
                "weight_map": {name: file for file, part in files.items() for name in part},
            }
            (folder / Stem.transformers.index_file).write_text(json.dumps(index))


def _sources(folder: Path) -> dict[str, InFile]:
    return huggingface.sources(huggingface.entry_of(folder) or folder / Stem.transformers.single)


def _mapped(folder: Path) -> dict[str, Tensor]:
    """A folder's weights. Don't keep them: the pages that were read would stay resident."""
    files = sorted({source.path for source in _sources(folder).values()})
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
