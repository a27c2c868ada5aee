"""`attn_implementation="isoshard"`, beside each model's own attention."""

import warnings

import pytest
import torch
import transformers
from support.miniatures import miniature
from support.trainers import llama, on_isoshard
from torch.utils._python_dispatch import TorchDispatchMode

import isoshard
from isoshard.integrations.transformers import SlowAttentionWarning, packed, register

TOKENS = torch.randint(3, 200, (2, 12), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[*range(8), *range(4)], [*range(3), *range(9)]])
KEEP = torch.tensor([[0] * 3 + [1] * 9, [1] * 4 + [0] + [1] * 4 + [0] * 3])
BATCHES = {}, {"attention_mask": KEEP}, {"position_ids": POSITIONS, "use_cache": False}


@pytest.fixture(autouse=True)
def registered():
    register()
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowAttentionWarning)
        yield


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.names.append(op.name())
        self.shapes.add(getattr(result, "shape", ()))
        return result


def results(model, **batch):
    torch.manual_seed(0)
    logits = model(input_ids=TOKENS, **batch).logits[batch.get("attention_mask", TOKENS) > 0]
    params = [param for param in model.parameters() if param.requires_grad]
    return logits, torch.autograd.grad(logits.sin().mean(), params, materialize_grads=True)


def compare(kind, batches=BATCHES, **settings):
    own, ours = (miniature(kind, name, **settings) for name in (None, "isoshard"))
    for batch in batches:
        with Calls() as calls:
            found = results(ours, **batch)
        torch.testing.assert_close(found, results(own, **batch), atol=2e-5, rtol=1e-4)
    return calls


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3", "gemma4_text"]
)
def test_grouped_windowed_capped_and_chunked_attention_and_sinks(kind):
    calls = compare(kind)
    assert calls.names.count("isoshard::attention") == 2
    assert not any(shape[-2:] == (12, 12) for shape in calls.shapes)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("gpt2", "uses dropout"),
        ("bloom", "reads the mask"),
        ("doge", "reads the mask"),
        ("inkling_text", "uses position_bias"),
    ],
)
def test_what_it_cant_serve_keeps_its_own_and_is_told(kind, reason):
    with pytest.warns(SlowAttentionWarning) as told:
        assert "isoshard::attention" not in compare(kind, BATCHES[:2]).names
    assert reason in str(told[0].message) and "times as long" in str(told[0].message)


def test_groups_of_tokens_that_are_not_one_run():
    groups = torch.tensor([[0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0]] * 2)
    with pytest.warns(SlowAttentionWarning, match="a mask of its own"):
        compare("hrm_text", [{"token_type_ids": groups}], prefix_lm=True)


def test_an_encoder_and_a_decoder():
    def run(name):
        torch.manual_seed(0)
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "vocab_size": 200}
        config = transformers.BartConfig(**sizes, init_std=0.3, dropout=0.0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=name)
        with Calls() as calls:
            logits = model(TOKENS, KEEP, decoder_input_ids=TOKENS[:, :5]).logits
        return logits, calls.names.count("isoshard::attention")

    (ours, count), (own, _) = run("isoshard"), run("sdpa")
    torch.testing.assert_close(ours, own, atol=1e-4, rtol=1e-4)
    assert count == 3


@pytest.mark.parametrize(("kind", "cache"), [("mistral", "static"), ("gpt_oss", None)])
def test_generating(kind, cache):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": KEEP[:, :8], "cache_implementation": cache, "do_sample": False}
    own, ours = (
        miniature(kind, name).generate(TOKENS[:, :8], **options).logits
        for name in (None, "isoshard")
    )
    torch.testing.assert_close(ours, own, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
def test_packing_without_a_wait_for_the_device(kind):
    model = miniature(kind, "isoshard")
    expected = model(TOKENS, **BATCHES[2]).logits
    with packed(POSITIONS), Calls() as calls:
        logits = model(TOKENS, torch.ones_like(TOKENS), **BATCHES[2]).logits
    assert torch.equal(logits, expected)
    assert not {"aten::_local_scalar_dense", "aten::is_nonzero", "aten::item"} & set(calls.names)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_blocks_compile_whole(kind):
    model, graphs = miniature(kind, "isoshard", use_cache=False), []
    warnings.simplefilter("ignore", SlowAttentionWarning)
    batches = [{"position_ids": rows} for rows in (POSITIONS, POSITIONS.flip(0))]
    expected = [results(model, **batch) for batch in batches]

    def backend(graph, _):
        graphs.append(graph)
        return graph

    for block in model.model.layers if kind == "llama" else model.transformer.h:
        block.compile(fullgraph=True, backend=backend)
    torch.testing.assert_close([results(model, **batch) for batch in batches], expected)
    assert len(graphs) == 1


def test_a_whole_model_in_one_graph_or_under_torch_func():
    model, batch = miniature("llama", "isoshard"), BATCHES[2]
    logits, gradients = results(model, **batch)

    def loss(weights):
        return torch.func.functional_call(model, weights, (TOKENS,), batch).logits.sin().mean()

    with pytest.warns(SlowAttentionWarning, match="torch.func"):
        found = torch.func.grad(loss)(dict(model.named_parameters()))
    torch.testing.assert_close(tuple(found.values()), gradients)
    with pytest.warns(SlowAttentionWarning):
        whole = torch.compile(model, fullgraph=True, backend="eager")(TOKENS, **batch).logits
    torch.testing.assert_close(whole.flatten(0, 1), logits)
    torch.compiler.reset()
    torch.compile(model, backend="eager")(TOKENS, **batch)  # It may break the graph, and is served.


def test_layers_that_contradict_their_mask_get_sdpas_result():
    with pytest.warns(SlowAttentionWarning, match="its layers are not"):
        compare("gemma", BATCHES[:2], use_bidirectional_attention=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "context", "pipeline"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_parallel_layouts(kind, axis, device):
    def loss(model, _):
        tokens, positions = TOKENS.to(device), POSITIONS.to(device)
        return model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss

    register()
    own, ours = (miniature(kind, name).to(device) for name in (None, "isoshard"))
    (expected := loss(own, 0)).backward()
    with warnings.catch_warnings(action="ignore"):  # that gpt-oss's heads stay whole
        getattr(isoshard, f"{axis}_parallel")(ours, mesh=isoshard.mesh(**{axis: 2}))
    (found,) = isoshard.forward_backward(isoshard.shard(ours), [0], loss)
    torch.testing.assert_close(found.cpu(), expected.detach().cpu())
    torch.optim.SGD(own.parameters(), 1).step()
    torch.optim.SGD(ours.parameters(), 1).step()
    weights = isoshard.full_state_dict(ours)
    if torch.distributed.get_rank() == 0:
        torch.testing.assert_close(weights, own.cpu().state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.ranks(1)
def test_exact_makes_it_the_default():
    def attention_of(model):
        return model.config._attn_implementation

    from accelerate import Accelerator

    earlier = llama()
    with on_isoshard(exact=False):
        assert attention_of(llama()) == "sdpa"
    with on_isoshard(exact=True):
        chosen = miniature("llama", "sdpa")
        assert attention_of(llama()) == attention_of(miniature("gpt_oss")) == "isoshard"
        with pytest.warns(SlowAttentionWarning, match="attn_pdrop is not 0"):
            assert attention_of(miniature("gpt2")) == "sdpa"
        with pytest.warns(SlowAttentionWarning, match="can't replace"):
            assert attention_of(miniature("bloom")) == "eager"
        for model in earlier, chosen:
            Accelerator().prepare(model, torch.optim.SGD(model.parameters()))
        assert (attention_of(earlier), attention_of(chosen)) == ("isoshard", "sdpa")
    assert attention_of(llama()) == "sdpa"
