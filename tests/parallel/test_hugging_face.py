"""Hugging Face models, converted by the plans that they carry."""

import pytest
import torch
from support.parallel import assert_alike, assert_close, hugging_face, tokens, twins

import isoshard

pytestmark = pytest.mark.ranks(2)

LATENT = {"q_lora_rank": 6, "kv_lora_rank": 5, "num_key_value_heads": 4, "head_dim": 2}
LATENT |= {"qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 4}
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 3},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 8},
    "deepseek_v3": LATENT,
    "olmo2": {},
    "phi3": {},
}
WAYS = [
    isoshard.tensor_parallel,
    lambda model: isoshard.tensor_parallel(model, sequence_parallel=True),
    isoshard.context_parallel,
]


def padded_loss(model, item, length):
    batch = tokens(item, length)
    mask = torch.ones_like(batch)
    mask[0, length - length // 3 :] = 0
    targets = tokens(item + 1, length)
    return model(input_ids=batch, attention_mask=mask, labels=batch, shift_labels=targets).loss


@pytest.mark.parametrize("name", MODELS)
def test_tensor_sequence_and_context(name):
    for convert in WAYS:
        model, plain = twins(hugging_face(name, **MODELS[name]))
        convert(model)
        assert_alike(model, plain, lengths=(7, 1), loss=padded_loss)


@pytest.mark.parametrize("convert", WAYS, ids=["tensor", "sequence", "context"])
def test_lora_checkpointing_and_generation(convert):
    import peft

    def make():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(hugging_face("llama")(), config)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    model, plain = twins(make)
    assert_alike(isoshard.shard(convert(model)), plain, loss=padded_loss)
    texts = [each.eval().generate(tokens(0), max_new_tokens=4) for each in (model, plain)]
    assert torch.equal(*texts)


def test_the_models_own_loss_on_split_logits():
    model, plain = twins(hugging_face("llama"))
    isoshard.tensor_parallel(model, plan=model.tp_plan | {"lm_head": "colwise_split_output"})
    batch = tokens(0)
    for options in {}, {"num_items_in_batch": 5}:
        outputs = [
            each(batch, labels=batch.where(batch > 5, -100), **options) for each in (model, plain)
        ]
        assert outputs[0].logits.shape[-1] < 13
        assert_close(outputs[0].loss, outputs[1].loss)
    assert_alike(model, plain, loss=padded_loss)


def test_inner_outputs_that_would_be_partial_are_refused():
    model = isoshard.tensor_parallel(hugging_face("llama")(), sequence_parallel=True)
    for option in "output_attentions", "output_hidden_states":
        with pytest.raises(ValueError, match=f"{option} would give only this rank's"):
            model(tokens(0), **{option: True})
