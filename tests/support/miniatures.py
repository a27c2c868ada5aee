"""transformers' causal language models at a size that runs in milliseconds."""

import inspect

import torch
import transformers

VOCABULARY = 264
_SIZES = {
    "hidden_size n_embd d_model dim embed_dim word_embed_proj_dim embedding_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads n_group num_global_key_value_heads": 2,
    "head_dim global_head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim swa_head_dim": 8,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size n_inner": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "intermediate_size_mlp expert_ffn_hidden_size kv_lora_rank q_lora_rank": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k": 2,
    "topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim rotary_dim": 8,
    "sliding_window attention_chunk_size": 5,
    "pad_token_id": 0,
    "bos_token_id eos_token_id": 256,
    "num_kv_shared_layers": 0,
    "emb_dim shape_embed_dim pronunciation_embed_dim": 32,
    "unpadded_vocab_size shape_vocab_size encoder_hash_byte_group_vocab": VOCABULARY,
    "mamba_n_heads n_mamba_heads": 4,
    "mamba_d_state mamba_chunk_size": 8,
    "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels": 32,
    "num_blocks": 1,
}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 8, "budget": 4, "compress_ratio": 2}
_MAMBA = {"mamba_d_head": 16}
# What some configs need beyond the table to be consistent.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"head_dim": 32, "index_num_heads": 2, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in _INDEXER.items()},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"]},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def kinds():
    return list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def config_of(kind, **settings):
    return _shrunk(transformers.CONFIG_MAPPING[kind], settings)


def miniature(kind, attention=None, **settings):
    """Weights are larger than by default, so that every part shows in the output."""
    torch.manual_seed(0)
    config = config_of(kind, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() < 5_000_000, "some size is not in the table"
    config = config_of(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for param in model.parameters():
            param += 0.1 * torch.randn_like(param)
    return model


def _shrunk(cls, settings):
    default, taken = cls(), inspect.signature(cls).parameters
    values = {name: size for names, size in _SIZES.items() for name in names.split()}
    values = {name: size for name, size in values.items() if name in taken}
    if vars(default).get("kv_lora_rank"):  # latent attention has no grouped heads
        values |= {name: 4 for name in ["num_key_value_heads"] if name in taken}
    if "is_decoder" in taken:
        values["is_decoder"] = True
    if "layer_types" in taken and (types := getattr(default, "layer_types", None)):
        values["layer_types"] = [*dict.fromkeys(types), types[0]][:2]
    for name in cls.sub_configs:
        if (inner := getattr(default, name, None)) is not None and name in taken:
            values[name] = _shrunk(type(inner), {}).to_dict()
    return cls(**values | _OWN.get(cls.model_type, {}) | settings)
