"""Models that `isoshard train` must adapt to, or refuse."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from support.language_models import write_model
from torch import nn

from isoshard.cli.errors import InputError
from isoshard.train import models

TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}


@pytest.fixture
def train(isoshard_command, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "words " * 9}))
    flags = "--data", data, "--out", tmp_path / "out", "--steps", 1, "--length", 8
    flags += "--batch-size", 1, "--device", "cpu", "--model", tmp_path / "model"
    return lambda *more: isoshard_command("train", *flags, *more)


@pytest.mark.parametrize("kind", ["llama4_text", "phimoe"])
def test_lora_leaves_out_a_router_that_returns_a_tuple(train, tmp_path, kind):
    write_model(tmp_path / "model", kind, **TINY, num_local_experts=2, intermediate_size_mlp=8)
    assert train("--lora", 2, "--adapter-only") == 0
    names = " ".join(load_file(tmp_path / "out" / "adapter_model.safetensors"))
    assert "q_proj" in names and "router" not in names


def test_lora_adapts_other_subclasses_of_linear():
    config = transformers.FalconConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.FalconForCausalLM(config)
        layers = sum(isinstance(module, nn.Linear) for module in model.transformer.modules())
        model = models.with_lora(model, 2)
    assert sum(hasattr(module, "lora_A") for module in model.modules()) == layers
    assert model.peft_config["default"].exclude_modules is None


def test_a_model_that_writes_to_its_weights(train, isoshard_command, tmp_path):
    sizes = {"vocab_size_per_layer_input": 257, "hidden_size_per_layer_input": 4, "laurel_rank": 2}
    sizes |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0]}
    write_model(tmp_path / "model", "gemma3n_text", **TINY, **sizes)
    if dist.is_initialized():  # plan starts a fake group
        dist.destroy_process_group()
    planned = isoshard_command("plan", "--model", tmp_path / "model", "--ranks", 1, "--length", 2)
    for message in planned, train():
        assert "prediction_coefs.weight" in message and "your own script" in message


@pytest.mark.parametrize(
    ("kind", "key"), [("mpt", "max_seq_len"), ("whisper", "max_target_positions")]
)
def test_other_names_for_the_longest_sequence(tmp_path, kind, key):
    transformers.AutoConfig.for_model(kind, **{key: 7}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="at most 7 tokens"):
        models.check_length(str(tmp_path), 8, "--length")


def test_a_model_that_sees_the_token_to_predict(train, tmp_path):
    write_model(tmp_path / "model", "roberta", **TINY)
    assert "attends to later tokens" in train()
    write_model(tmp_path / "model", "roberta", **TINY, is_decoder=True)
    assert train() == 0


def test_a_config_is_not_a_model(train, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert "is a file" in train("--model", tmp_path / "config.json")


def test_advice_for_python_is_left_out(train, tmp_path):
    write_model(tmp_path / "model", "bloom", hidden_size=8, n_layer=1, n_head=2)
    assert train("--slices", 2).endswith("carries no plan that cuts anything.")
