"""Built-in and Hugging Face language models, behind the same few functions."""

import json
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from isoshard.runtime.inputs import InputError, blaming_input, optional
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES

# What configs call the length of the longest sequence.
_POSITIONS = "max_position_embeddings", "max_seq_len", "max_target_positions"


def transformers(name: str) -> Any:
    built_in = ", ".join(SHAPES)
    return optional("transformers", f"{name!r} is not built in ({built_in}), so it")


def read_config(name: str) -> Any:
    """A Hugging Face model's configuration. Code that comes with a model is never run."""
    library = transformers(name)
    with blaming_input(f"open the model {name!r}", Exception):  # a config's checks raise any type
        return library.AutoConfig.from_pretrained(name, trust_remote_code=False)


def config_of(name: str) -> Any:
    """The same, for a model that must be a causal language model."""
    config = read_config(name)
    if type(config) not in transformers(name).MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name!r} is a {config.model_type} model, not a causal language model.")
    return config


def build(name: str) -> nn.Module:
    """The model in fp32 with random weights, on the default device."""
    if name in SHAPES:
        return Llama(SHAPES[name])
    library = transformers(name)
    model = library.AutoModelForCausalLM.from_config(config_of(name), dtype=torch.float32)
    if not Path(name).is_file():
        with suppress(OSError):  # The file is optional. An export passes it on.
            model.generation_config = library.GenerationConfig.from_pretrained(name)
    return model


def with_lora(model: nn.Module, rank: int) -> nn.Module:
    """Freeze a Hugging Face model, and adapt all its linear layers but the head."""
    peft = optional("peft", "--lora")
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2's
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        exclude_modules=_unadaptable(model) or None,
        fan_in_fan_out=transposed,
    )
    return peft.get_peft_model(model, config)


def _unadaptable(model: Any) -> list[str]:
    """Subclasses of Linear to whose output an adapter's can't be added, such as some routers."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and type(module) is not nn.Linear and module is not head
    }
    samples = {type(layer): layer for layer in layers.values()}
    unfit = {kind for kind, layer in samples.items() if not _acts_as_linear(layer)}
    return [name for name, layer in layers.items() if type(layer) in unfit]


def _acts_as_linear(layer: nn.Linear) -> bool:
    with torch.device("cpu"), suppress(RuntimeError, TypeError):
        zeros = {name: torch.zeros(()).expand(p.shape) for name, p in layer.named_parameters()}
        output = functional_call(layer, zeros, torch.zeros(1, layer.in_features))
        return isinstance(output, Tensor) and output.shape == (1, layer.out_features)
    return False


def blocks(module: nn.Module) -> list[nn.Module]:
    """The children of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks(child)]


def checkpoint_activations(model: Any) -> None:
    if isinstance(model, Llama):
        model.recompute = True
        return
    # transformers 5 has renamed the method along the way.
    enable = getattr(model, "activation_checkpointing_enable", None)
    with blaming_input("checkpoint the model's activations", ValueError):
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def weights_folder(name: str) -> Path:
    """Where a Hugging Face model's safetensors files are, after downloading them if need be."""
    if Path(name).is_dir():
        return Path(name)
    # By name, as `from_pretrained` does. `snapshot_download` needs a listing, which a mirror may
    # lack, and then returns whatever is cached.
    if single := file_of(name, "model.safetensors"):
        return single.parent
    hub = import_module("huggingface_hub")
    with blaming_input(f"download {name!r}", OSError, ValueError):
        try:
            index = Path(hub.hf_hub_download(name, "model.safetensors.index.json"))
        except hub.errors.RemoteEntryNotFoundError:
            raise InputError(
                f"{name!r} has no model.safetensors. Open it with from_pretrained, write it to a "
                "folder with save_pretrained, and name that."
            ) from None
        for file in sorted(set(json.loads(index.read_bytes()).get("weight_map", {}).values())):
            hub.hf_hub_download(name, file, revision=index.parent.name)
        return index.parent


def file_of(name: str, file: str) -> Path | None:
    """One of a Hugging Face model's files, if it has it."""
    if Path(name).exists():
        return Path(name, file) if Path(name, file).is_file() else None
    hub = import_module("huggingface_hub")
    with blaming_input(f"download {name!r}", OSError, ValueError):
        with suppress(hub.errors.EntryNotFoundError):
            return Path(hub.hf_hub_download(name, file))
        return None


def check_unquantized(name: str) -> None:
    if name not in SHAPES and getattr(read_config(name), "quantization_config", None):
        raise InputError(f"{name} is quantized, and can't be trained. Name its unquantized form.")


def tokenizer_of(name: str, chat_template: Path | None = None, other: str | None = None) -> Any:
    """A Hugging Face model's tokenizer, or the `other` one. None for a built-in model."""
    if name in SHAPES:
        return None
    if Path(name).is_file() and other is None:
        raise InputError(
            f"{name!r} is a file. Name the folder with the weights and the tokenizer, or pass "
            "--from-scratch and a --tokenizer."
        )
    most, name = vocabulary(name), other or name
    with blaming_input(f"open the tokenizer of {name!r}", OSError, ValueError):
        tokenizer = transformers(name).AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where its files are missing, transformers makes a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) or tokenizer.vocab_size > most:
        raise InputError(
            f"The tokenizer of {name!r} has {len(tokenizer)} tokens, and the model {most}. Save "
            "the model's own tokenizer beside it. With --from-scratch, name a --tokenizer that "
            "fits the config's vocab_size."
        )
    if chat_template is not None:
        with blaming_input(f"read {chat_template}", OSError, UnicodeError):
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
    return tokenizer


def vocabulary(name: str) -> int:
    if name in SHAPES:
        return SHAPES[name].vocabulary
    return config_of(name).get_text_config().vocab_size


def positions(config: Any) -> int | None:
    """The most tokens that the model reads at once, if it has a limit."""
    limits = (getattr(config.get_text_config(), key, None) for key in _POSITIONS)
    return next((most for most in limits if most and most > 0), None)


def check_length(name: str, length: int, option: str) -> None:
    if name not in SHAPES and (most := positions(read_config(name))) and most < length:
        raise InputError(f"{name} reads at most {most} tokens at once. Lower {option}.")


def written_weight_error(name: str, weight: str) -> InputError:
    return InputError(
        f"{name} writes to `{weight}` in its forward pass, which a sharded weight doesn't allow. "
        "Train it in your own script: freeze such weights, and pass them as `shard`'s `ignore`."
    )
