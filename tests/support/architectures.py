"""A miniature model for each entry of transformers' table of weight conversions."""

import contextlib
import importlib

import torch
from torch import nn

# What default configs lack, or would fetch from the Hub.
_BACKBONE = {"backbone_config": {"model_type": "resnet", "out_indices": [2, 3, 4]}}
_NEEDS = {
    "beit": {"out_indices": [1, 2, 3, 4], "add_fpn": True},
    "conditional_detr": _BACKBONE,
    "deformable_detr": _BACKBONE,
    "detr": _BACKBONE,
    "emu3": {"vocabulary_map": {"<image>": 0}},
    "esm": {"vocab_size": 8},
    "lfm2_moe": {"layer_types": ["full_attention"] * 32},
    "videomae": {"image_size": 32},
}


def distinct_entries():
    """The table's keys, grouped where their rules are the same."""
    from transformers import conversion_mapping

    groups = {}
    for key, rules in conversion_mapping._build_checkpoint_conversion_mapping().items():
        text = repr([(rule, getattr(rule, "operations", None)) for rule in rules])
        groups.setdefault(text, []).append(key)
    return list(groups.values())


def miniature(keys):
    """A model on `meta` that one of these keys applies to, or None if none can be built.

    It can't run: only its tensors' names, and which of their sizes are equal, are the real ones.
    """
    from transformers.initialization import no_init_weights

    for key in keys:
        for cls in _classes(key):
            for prepare in _fewer_layers, lambda config: config:
                with contextlib.suppress(Exception), torch.device("meta"), no_init_weights():
                    config = cls.config_class(**_NEEDS.get(cls.config_class.model_type, {}))
                    return _shrink(cls(prepare(config)))
    return None


def _fewer_layers(config):
    for key in "num_hidden_layers", "depth", "encoder_layers", "decoder_layers":
        if isinstance(vars(config).get(key), int):
            vars(config)[key] = min(vars(config)[key], 4)
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            _fewer_layers(inner)
    return config


def _classes(key):
    import transformers

    if key[0].isupper():
        return [getattr(transformers, key)] if hasattr(transformers, key) else []
    try:
        config = transformers.CONFIG_MAPPING[key]
        home = importlib.import_module(config.__module__.replace("configuration_", "modeling_"))
    except (KeyError, ImportError):
        return []
    found = [
        cls
        for name, cls in vars(home).items()
        if isinstance(cls, type) and getattr(cls, "config_class", None) is config
        if not name.endswith("PreTrainedModel")
    ]
    return sorted(found, key=lambda cls: not cls.can_generate())


def _shrink(model):
    _drop_repeats(model)
    small = {}
    for module in model.modules():
        for table in module._parameters, module._buffers:
            for key, tensor in table.items():
                if tensor is not None and tensor not in small:
                    # Over ten experts, whose names then sort otherwise as text than as numbers.
                    shape = [n if n <= 12 else 12 + 12 * (n % 7 % 2) for n in tensor.shape]
                    small[tensor] = tensor.new_empty(shape)
                    if isinstance(tensor, nn.Parameter):
                        small[tensor] = nn.Parameter(small[tensor], tensor.requires_grad)
                table[key] = small.get(tensor)
        if hasattr(module, "base_model_prefix"):
            _shrink_config(module.config)
    return model


def _drop_repeats(module):
    if isinstance(module, nn.ModuleList):
        kinds = [tuple(child.state_dict()) if child is not None else () for child in module]
        for index in range(2, len(module)):
            if kinds[index] in kinds[:index]:
                module[index] = nn.Identity()
    for child in module.children():
        _drop_repeats(child)


def _shrink_config(config):
    """The settings that converters read."""
    sizes = {"num_attention_heads": 2, "split_ngram_parts": 2}
    if hasattr(config, "unpadded_vocab_size"):
        rows = 12 + 12 * ((config.unpadded_vocab_size or config.vocab_size) % 7 % 2)
        sizes |= {"unpadded_vocab_size": rows, "vocab_size": 30} if config.vocab_size > 30 else {}
    for key, value in sizes.items():
        if hasattr(config, key):
            setattr(config, key, value)
