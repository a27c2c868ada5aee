"""Hugging Face models, converted by the plans that they carry."""

import pytest
import torch
from support.miniatures import miniature
from support.parallel import (
    assert_alike,
    assert_close,
    assert_gradients,
    everyone,
    hugging_face,
    tokens,
    twins,
)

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


@pytest.mark.ranks(4)
@pytest.mark.parametrize("experts", [False, True], ids=["gathered", "divided"])
def test_no_expert_sees_a_token_twice_under_sequence_parallelism(experts, monkeypatch):
    model, plain = twins(lambda: miniature("qwen2_moe", output_router_logits=True))
    isoshard.parallelize(model, tensor=2, sequence_parallel=True, experts=experts)
    batches = [tokens(0), tokens(1)]

    def loss_fn(model, batch):
        return model(batch, labels=batch).loss

    for each in batches * 2:
        loss_fn(plain, each).backward()
    isoshard.forward_backward(model, batches, loss_fn)  # this one is checked
    kind, rows = type(model.model.layers[0].mlp.experts), []
    gate = kind._apply_gate
    monkeypatch.setattr(kind, "_apply_gate", lambda self, x: rows.append(len(x)) or gate(self, x))
    isoshard.forward_backward(model, batches, loss_fn)
    assert_gradients(model, plain)
    assert sum(everyone().gather(sum(rows))) == 2 * 2 * 14 * 2  # layers, batches, tokens, top k
