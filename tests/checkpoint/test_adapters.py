"""Every kind of adapter that peft has: merged, refused, and exported alone."""

import dataclasses
import os

import pytest
import torch
from support.checkpoints import assert_equal, on_first
from support.models import build
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import isoshard

pytestmark = pytest.mark.filterwarnings("ignore")

COMMON = {
    "task_type": "CAUSAL_LM",
    "target_modules": ["q_proj", "v_proj"],
    "r": 4,
    "num_virtual_tokens": 3,
}
NEEDS = {
    "ADALORA": {"total_step": 9},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 2, "adapter_layers": 1},
    "C3A": {"block_size": 8},
    "IA3": {"feedforward_modules": ["v_proj"]},
    "LN_TUNING": {"target_modules": ["norm"]},
    "LOHA": {"rank_dropout": 0.5},
    "OFT": {"oft_block_size": 0},
    "ROAD": {"group_size": 8},
    "SHADOW": {"target_modules": None},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [7, 14]},
    "VBLORA": {"vector_length": 8, "num_vectors": 5},
    "WAVEFT": {"n_frequency": 50},
}
LORAS = [
    {"bias": "all"},
    {"lora_bias": True},
    {"alora_invocation_tokens": [7]},
    {"trainable_token_indices": [7, 14]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"layer_replication": [(0, 2), (1, 2)]},
]
# What these do is no change of weights.
UNMERGED = {"ADAPTION_PROMPT", "LILY", "POLY", "SHADOW"}


def llama(**changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 32)
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    config = LlamaConfig(**sizes, **{"tie_word_embeddings": True, "attention_bias": True} | changes)
    return build(lambda: LlamaForCausalLM(config)).eval()


def adapted(kind, base, **options):
    import peft

    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    fields = {field.name for field in dataclasses.fields(cls)}
    options = {k: v for k, v in COMMON.items() if k in fields} | NEEDS.get(kind, {}) | options
    return trained(build(lambda: peft.get_peft_model(base, cls(**options))))


def trained(model):
    torch.manual_seed(0)
    for param in model.parameters():
        param.data += 0.1 * torch.randn_like(param) * param.requires_grad
    return model.eval()


@torch.no_grad()
def logits(model):
    kind = getattr(model, "peft_type", None)
    tasks = (
        {"task_ids": torch.zeros(2).long()} if kind in ("POLY", "MULTITASK_PROMPT_TUNING") else {}
    )
    return model(input_ids=torch.arange(24).view(2, 12) * 7 % 31, **tasks).logits[:, -12:]


def assert_close(actual, expected, case):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0, msg=lambda m: f"{case}: {m}")


@pytest.mark.ranks(2, device="cpu")  # some kinds draw their weights from a CPU generator
def test_each_kind_is_merged_or_refused_and_is_exported_alone(tmp_path, rank):
    import peft
    from transformers import AutoModelForCausalLM

    # AdaMSS needs scikit-learn, and X-LoRA other adapters.
    kinds = [k.value for k in peft.PEFT_TYPE_TO_CONFIG_MAPPING if k not in ("ADAMSS", "XLORA")]
    cases = [(kind, {}) for kind in kinds] + [("LORA", options) for options in LORAS]
    for number, (kind, options) in enumerate(cases):
        model, case = adapted(kind, llama(), **options), f"{kind} {options}"
        expected, config = logits(model), model.peft_config["default"]
        assert not torch.allclose(expected, logits(llama()), atol=1e-3), case
        merged, alone = tmp_path / f"merged-{number}", tmp_path / f"alone-{number}"
        isoshard.shard(model)
        if kind in UNMERGED or config.is_prompt_learning or "alora_invocation_tokens" in options:
            with pytest.raises(ValueError, match=r"Can't merge the adapters.*adapter="):
                isoshard.export(merged, model)
            assert not list(merged.glob("*.safetensors"))
        else:
            isoshard.export(merged, model)
        isoshard.export(alone, model, adapter="default")
        if rank == 0:
            assert_close(logits(peft.PeftModel.from_pretrained(llama(), alone)), expected, case)
        elif (merged / "config.json").exists():
            loaded, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
            assert not any(report.values()), case
            assert_close(logits(loaded), expected, case)


@pytest.mark.ranks(2)
def test_an_adapter_alone_is_what_peft_writes(tmp_path, rank):
    import peft
    from safetensors.torch import load_file

    def make():
        model = adapted("LORA", llama(), modules_to_save=["norm"], task_type=None)
        build(lambda: model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["up_proj"])))
        return model

    on_first(lambda: make().save_pretrained(tmp_path / "theirs"))
    model = make()
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    model = isoshard.shard(isoshard.tensor_parallel(model))
    for name, folder in ("default", "theirs"), ("other", "theirs/other"):
        isoshard.export(tmp_path / name, model, adapter=name)
        pair = tmp_path / name, tmp_path / folder
        assert_equal(*(load_file(path / "adapter_model.safetensors") for path in pair))
        ours, theirs = map(peft.PeftConfig.from_pretrained, pair)
        assert ours == theirs
    with pytest.raises(ValueError, match=r"no adapter named 'typo'.*'default', 'other'"):
        isoshard.export(tmp_path, model, adapter="typo")


def test_adapters_that_transformers_added(tmp_path):
    import peft

    model = llama()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    expected = logits(trained(model))
    isoshard.export(tmp_path, model, adapter="default")
    assert sorted(os.listdir(tmp_path)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert_close(logits(peft.PeftModel.from_pretrained(llama(), tmp_path)), expected, "alone")
    with pytest.raises(FileExistsError, match="would apply the adapter"):
        isoshard.export(tmp_path, model)
    isoshard.export(tmp_path / "merged", model)
    isoshard.load(tmp_path / "merged", plain := llama())
    assert_close(logits(plain), expected, "merged")


def test_layers_of_torch_and_models_that_cannot_be_merged(tmp_path):
    import peft

    def layer():
        return build(lambda: nn.TransformerEncoderLayer(8, 2, 8)).eval()

    config = peft.LoraConfig(r=2, target_modules=["self_attn", "linear1"])
    model, plain, x = trained(peft.get_peft_model(layer(), config)), layer(), torch.randn(3, 2, 8)
    plain.load_state_dict(dict(isoshard.stream_weights(model, merge_lora=True)))
    assert_close(plain(x), model(x), "MultiheadAttention")

    adapted("LORA", llama()).save_pretrained(tmp_path)
    experts = {"hidden_size": 32, "adapters": {"0": str(tmp_path)}}
    for model in (
        adapted("XLORA", llama(use_cache=False), **experts),
        adapted("BEFT", llama(attention_bias=False)),
        peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]), mixed=True),
    ):
        with pytest.raises(ValueError, match="Can't merge"):
            dict(isoshard.stream_weights(model, merge_lora=True))
