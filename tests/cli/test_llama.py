from dataclasses import replace

import pytest
import torch
import transformers

import isoshard
from isoshard.train.llama import Llama
from isoshard.train.shapes import SHAPES

GROUPED = replace(SHAPES["small"], blocks=2, kv_heads=2)


@pytest.mark.parametrize("positions", [None, torch.arange(0, 27, 3)[None]])
def test_logits_equal_those_of_hugging_faces_llama(positions):
    config = transformers.LlamaConfig(
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=256,
        rms_norm_eps=1e-5,
    )
    torch.manual_seed(0)
    ours, theirs = Llama(GROUPED), transformers.LlamaForCausalLM(config)
    state = ours.state_dict()
    theirs.load_state_dict({"model." * ("lm_head" not in k) + k: v for k, v in state.items()})
    tokens = torch.randint(256, (2, 9))
    expected = theirs(tokens, torch.ones_like(tokens), position_ids=positions).logits
    torch.testing.assert_close(ours(tokens, positions), expected)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("wide", 64_107_264), ("llama-8b", 8_030_261_248), ("llama-70b", 70_553_706_496)],
)
def test_shapes_have_the_known_sizes(name, parameters):
    with torch.device("meta"):
        assert sum(param.numel() for param in Llama(SHAPES[name]).parameters()) == parameters


@pytest.mark.ranks(1, 2)
def test_builds_on_meta(device):
    with torch.device("meta"):
        model = Llama(GROUPED)
    isoshard.materialize(isoshard.shard(model))
    assert 0.1 < model(torch.arange(8, device=device)[None]).std() < 2
