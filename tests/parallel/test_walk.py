"""A sample of `make walk`: transformers' models are right on each axis, or clearly refused."""

import pytest
from support import walk
from transformers import Lfm2Config

GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
# The oldest transformers has no plan for this model's blocks.
LFM2_UNPLANNED = set() if len(Lfm2Config.base_model_tp_plan) > 1 else {"sequence"}
# Each model's settings, and the axes that refuse it.
SAMPLE = {
    "gemma4_text": (GEMMA_4, {"experts"}),  # shared keys and values
    "deepseek_v32": ({}, set()),  # latent attention, an indexer and a shared expert
    "llama4_text": ({}, {"experts"}),  # its mixture returns flattened tokens
    "granite_swa": ({}, {"experts"}),  # attention sinks
    "doge": ({}, {"tensor", "sequence", "experts"}),  # its mask needs all heads
    "lfm2": ({}, {"experts", *LFM2_UNPLANNED}),  # convolutions
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", SAMPLE)
def test_a_model_is_right_or_refused_on_every_axis(kind):
    settings, refusing = SAMPLE[kind]
    case = walk.reference(kind, **settings)
    for axis in walk.AXES:
        verdict, reason = walk.outcome(axis, *case)
        assert verdict == ("refused" if axis in refusing else "right"), (axis, reason)
        assert "could not be checked" not in reason
