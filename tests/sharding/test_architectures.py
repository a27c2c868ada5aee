"""Real architectures, shrunk by their configs, with `isoshard.shard(model)` and nothing else."""

from functools import partial

import peft
import pytest
import torch
import transformers as hf
from support.models import build, data
from support.parity import assert_same_weights, both_transports, sharded, train_both

import isoshard

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 22,
}
TOKENS = {"vocab_size": 37, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def tokens(item):
    return (data(item, (2, 5)).abs() * 1000).long() % 34 + 3


def text(item):
    return {"input_ids": tokens(item), "labels": tokens(item)}


def image(item):
    return {"pixel_values": data(item, (2, 3, 8, 8)), "labels": torch.tensor([0, 1])}


def audio(item):
    return {"input_features": data(item, (2, 4, 12)), "labels": tokens(item)}


def llama():
    config = hf.LlamaConfig(**SIZES, **TOKENS, num_key_value_heads=1, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config)


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=16, **TOKENS)
    )


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, **TOKENS, decoder_start_token_id=0))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TOKENS, max_position_embeddings=8))


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4))


def whisper():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 22, "layerdrop": 0.3}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **TOKENS,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=6,
        max_target_positions=8,
        decoder_start_token_id=1,
    )
    return hf.WhisperForConditionalGeneration(config)


def mixtral():
    experts = {"num_local_experts": 7, "num_experts_per_tok": 1, "output_router_logits": True}
    config = hf.MixtralConfig(
        **SIZES | {"intermediate_size": 24}, **TOKENS, **experts, num_key_value_heads=1
    )
    return hf.MixtralForCausalLM(config)


def lora():
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def lora_on_experts():
    """peft parametrizes fused experts in each forward pass."""
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=["experts.gate_up_proj"])
    return peft.get_peft_model(mixtral(), config)


def checkpointed():
    model = llama()
    model.activation_checkpointing_enable()
    return model


CASES = pytest.mark.parametrize(
    ("make", "inputs"),
    [(make, text) for make in (llama, gpt2, t5, bert, mixtral, lora, lora_on_experts, checkpointed)]
    + [(vit, image), (whisper, audio)],
)
pytestmark = pytest.mark.ranks(2)


def work(inputs, model, item):
    model(**inputs(item)).loss.backward()


@CASES
def test_with_no_arguments(make, inputs):
    train_both(
        isoshard.shard(build(make)), build(make), partial(work, inputs), exact=False, steps=2
    )


@CASES
def test_exactly_with_each_unit_gathered_alone(make, inputs):
    model = sharded(make, exact=True, transport="collective")
    train_both(model, build(make), partial(work, inputs), items=3, steps=2)


@both_transports
def test_generate_stops_at_different_lengths(transport, rank):
    model, plain = sharded(llama, transport=transport), build(llama)
    options = {"inputs": tokens(rank), "do_sample": False, "max_new_tokens": 2 + 3 * rank}
    expected = plain.generate(**options)
    with isoshard.uneven(model):
        assert torch.equal(model.generate(**options), expected)
    with isoshard.gathered(model), isoshard.uneven(model):
        assert torch.equal(model.generate(**options), expected)
    if rank == 0:  # methods that touch no weight are not collective
        assert model.num_parameters() == plain.num_parameters()


@pytest.mark.parametrize("make", [llama, gpt2, t5])
def test_materialize_uses_the_models_own_initializer(make):
    with torch.device("meta"):
        model, plain = isoshard.shard(make()), make()
    for each in model, plain:
        isoshard.materialize(each)
    assert_same_weights(model, plain, exact=True)
    usual = build(make)
    torch.testing.assert_close(dict(model.named_buffers()), dict(usual.named_buffers()))
    for found, expected in zip(plain.parameters(), usual.parameters(), strict=True):
        torch.testing.assert_close(found.std(), expected.std(), rtol=0.6, atol=0)
