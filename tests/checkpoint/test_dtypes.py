"""What `from_pretrained(dtype=...)` keeps in fp32 is never rounded."""

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import assert_equal, on_first, on_meta
from support.models import build
from support.parity import SGD
from torch import nn

import isoshard

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
DEEPSEEK = {"first_k_dense_replace": 0, "n_routed_experts": 8, "kv_lora_rank": 4, "q_lora_rank": 4}
OPTIONS = {
    "deepseek_v3": DEEPSEEK,  # lists a buffer
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 2},  # makes its router in fp32
    "gpt_oss": {"head_dim": 8, "num_local_experts": 2},  # lists parameters, for fp16 only
}


def make(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **SIZES, **OPTIONS[kind])
    return AutoModelForCausalLM.from_config(config, **options)


def noisy(model):
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def in_fp32(state):
    return {name for name, tensor in state.items() if tensor.dtype == torch.float32}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("deepseek_v3", "bfloat16"), ("hunyuan_v1_moe", "bfloat16"), ("gpt_oss", "float16")],
)
def test_exports_and_streams_are_cast_as_from_pretrained_casts(kind, dtype, tmp_path):
    model, dtype = build(lambda: noisy(make(kind))), getattr(torch, dtype)
    on_first(lambda: model.save_pretrained(tmp_path / "base"))
    theirs = type(model).from_pretrained(tmp_path / "base", dtype=dtype)
    assert in_fp32(theirs.state_dict())
    on_first(lambda: theirs.save_pretrained(tmp_path / "theirs"))
    isoshard.export(tmp_path / "ours", isoshard.shard(model), dtype=dtype)
    assert_equal(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs")))
    assert_equal(dict(isoshard.stream_weights(model, dtype=dtype)), theirs.state_dict())


@pytest.mark.ranks(2)
def test_a_half_precision_model_loads_as_from_pretrained_loads_it(tmp_path):
    def blank():
        return isoshard.shard(on_meta(lambda: make("gpt_oss", dtype=torch.float16)))

    base = build(lambda: noisy(make("gpt_oss")))
    on_first(lambda: base.save_pretrained(tmp_path / "base"))
    theirs = type(base).from_pretrained(tmp_path / "base", dtype=torch.float16).state_dict()
    model, resumed = blank(), blank()
    assert in_fp32(theirs) - in_fp32(model.state_dict())
    isoshard.load(tmp_path / "base", model)
    assert_equal(model.state_dict(), theirs)
    optimizer, its_optimizer = (SGD(each.parameters()) for each in (model, resumed))
    for param in model.parameters():
        param.grad = param.detach() / 3
    optimizer.step()
    isoshard.save(tmp_path / "run", model, optimizer)
    isoshard.load(tmp_path / "run", resumed, its_optimizer)
    assert_equal(resumed.state_dict(), model.state_dict())
    assert_equal(its_optimizer.state_dict(), optimizer.state_dict())


def test_wrappers_and_adapters_keep_the_same_tensors(tmp_path):
    from peft import LoraConfig, get_peft_model

    def kept(model, **options):
        return in_fp32(dict(isoshard.stream_weights(model, dtype=torch.bfloat16, **options)))

    class Critic(type(make("hunyuan_v1_moe"))):
        def __init__(self, config, heads):
            super().__init__(config)

    router = "model.layers.0.mlp.gate.wg.weight"
    model = make("hunyuan_v1_moe")
    assert kept(Critic(model.config, 2)) == {router}
    assert kept(nn.ModuleDict({"policy": model})) == {f"policy.{router}"}
    model = get_peft_model(model, LoraConfig(target_modules=["wg"]))
    assert kept(model) == kept(model, merge_lora=True) == {router}
    model = make("hunyuan_v1_moe")
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["wg"]))
    isoshard.export(tmp_path, model, adapter="default", dtype=torch.bfloat16)
    assert in_fp32(load_file(tmp_path / "adapter_model.safetensors")) == {
        f"base_model.model.{router}"
    }


def test_a_diffusers_model_is_cast_as_from_pretrained_casts(tmp_path):
    import diffusers

    class Model(diffusers.ModelMixin, diffusers.ConfigMixin):
        config_name, _keep_in_fp32_modules = "config.json", ["norm"]

        @diffusers.configuration_utils.register_to_config
        def __init__(self, width=3):
            super().__init__()
            self.norm, self.normal = nn.Linear(width, 2), nn.Linear(width, 2)

    (model := Model()).save_pretrained(tmp_path)
    theirs = Model.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).state_dict()
    assert in_fp32(theirs) == {"norm.weight", "norm.bias"}
    assert_equal(dict(isoshard.stream_weights(model, dtype=torch.bfloat16)), theirs)
