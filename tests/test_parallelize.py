"""`parallelize`, and the order and the mesh of the calls that it is made of."""

import subprocess
import sys

import peft
import pytest
import torch
from support import pipelines
from support.models import build
from support.parallel import PLAN, Transformer, assert_alike, hugging_face, tokens
from support.pipelines import Chain, language_loss

import isoshard
from isoshard.runtime import marks
from isoshard.runtime.errors import MismatchError

LLAMA = hugging_face("llama")
MIXTURE = hugging_face("qwen3_moe", **pipelines.MIXTURE)


def test_the_name_stays_a_function_and_needs_no_torch():
    code = "import isoshard.parallelize, sys; assert callable(isoshard.parallelize)\n"
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("make", "layout", "mesh"),
    [
        (LLAMA, {"replicate": 2}, {"replicate": 2, "shard": 2}),
        (LLAMA, {"tensor": 2, "sequence_parallel": True}, {"tensor": 2, "shard": 2}),
        (LLAMA, {"context": 2}, {"context": 2, "shard": 2}),
        (MIXTURE, {"pipeline": 2, "experts": True}, {"pipeline": 2, "shard": 2}),
    ],
    ids=["hybrid", "sequence", "context", "pipeline-experts"],
)
def test_it_trains_as_one_process_does(make, layout, mesh):
    model = isoshard.parallelize(build(make), **layout)
    found = marks.remembered_mesh(model)
    assert {n: found[n].size() for n in found.mesh_dim_names if found[n].size() > 1} == mesh
    done = vars(model).get("_isoshard_done", {})
    assert len(done) == len(layout.keys() & {"tensor", "context", "pipeline", "experts"})
    plain = build(make)
    isoshard.forward_backward(model, range(3), language_loss, seed=0)
    pipelines.plain_loop(plain, range(3), language_loss, seed=0)
    for each in model, plain:
        torch.optim.SGD(each.parameters(), 1).step()
    if weights := isoshard.full_state_dict(model):
        torch.testing.assert_close(weights, plain.cpu().state_dict(), rtol=1e-5, atol=1e-5)


@pytest.mark.ranks(2)
def test_settings_may_be_generators_of_what_a_pipeline_replaces():
    model, plain = build(Chain), build(Chain)
    for each in model, plain:
        each.blocks[0].requires_grad_(False)
    ignore, units = model.blocks[0].parameters(), model.blocks.children()
    isoshard.parallelize(model, pipeline=2, exact=True, ignore=ignore, units=units)
    assert not hasattr(model.blocks[0].weight, "to_local")
    losses = isoshard.forward_backward(model, range(2), pipelines.chain_loss, seed=0)
    assert losses[0].cpu() == pipelines.plain_loop(plain, range(2), pipelines.chain_loss, 0)[0]


@pytest.mark.ranks(4)
def test_a_refused_layout_changes_nothing(rank):
    for make, options, message in [
        (Transformer, {"tensor": 3}, "tensor is 3, so the number of ranks must be a multiple"),
        (Transformer, {"context": 0}, "context must be a positive integer"),
        (Transformer, {"pipeline": 2, "schedule": "interleaved"}, "needs from 4"),
        (Transformer, {"schedule": "gpipe"}, "'1f1b' or 'interleaved'"),
        (Transformer, {"experts": True}, "found none of transformers' experts"),
        (Transformer, {"plan": {"x": "colwise"}}, "matches nothing"),
        (Transformer, {"stage": 4}, "stage"),
        (
            Transformer,
            {"context": 2, "precision": isoshard.Precision(matmul_format="fp8")},
            "scales",
        ),
        (Transformer, {"tensors": 2}, "`tensors` is neither"),
        (Transformer, {"units": torch.nn.Conv1d}, "units names the class Conv1d"),
        (Transformer, {"mesh": isoshard.mesh(tensor=2)}, "give the sizes"),
        (Transformer, {"tensor": 1, "mesh": isoshard.mesh(tensor=2)}, "give the sizes"),
        (Transformer, {"replicate": 1 + rank % 2}, "different layouts"),
    ]:
        model = build(make)
        with pytest.raises((ValueError, TypeError, MismatchError), match=message):
            isoshard.parallelize(model, **{"tensor": 2, "plan": PLAN, **options})
        torch.testing.assert_close(model.state_dict(), build(make).state_dict(), rtol=0, atol=0)
        assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:context_parallel")
def test_calls_out_of_order_raise():
    order = ["tensor", "context", "expert", "pipeline"]
    for index, first in enumerate(order):
        mesh = isoshard.mesh() if first == "expert" else isoshard.mesh(**{first: 2})
        model = getattr(isoshard, f"{first}_parallel")(build(MIXTURE), mesh=mesh)
        for late in order[: index + (first != "expert")]:
            with pytest.raises(ValueError, match=f"already {first}-parallel. Call .* that order"):
                getattr(isoshard, f"{late}_parallel")(model)


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:The plan cuts")
def test_calls_must_see_one_mesh():
    mesh = isoshard.mesh(tensor=2)
    model = isoshard.tensor_parallel(build(LLAMA), mesh=mesh)
    for step, other in [("context", {"context": 2}), ("expert", {}), ("pipeline", {"pipeline": 2})]:
        with pytest.raises(ValueError, match=r"not on the tensor axis .* one isoshard\.mesh"):
            getattr(isoshard, f"{step}_parallel")(model, mesh=isoshard.mesh(**other))
    assert isoshard.pipeline_parallel(model) is model  # `isoshard.mesh` has a pipeline of one
    with pytest.raises(ValueError, match=r"needs a mesh from isoshard\.mesh\(pipeline="):
        isoshard.pipeline_parallel(build(LLAMA), mesh=mesh["shard"])

    model = isoshard.tensor_parallel(build(Transformer), plan={"head": "colwise"})
    for call in isoshard.context_parallel, isoshard.pipeline_parallel:
        with pytest.raises(ValueError, match="tensor_parallel had no mesh, so it took all"):
            call(model)

    model = isoshard.context_parallel(build(LLAMA), mesh=isoshard.mesh(context=2))
    with pytest.raises(ValueError, match="Pass the mesh that context_parallel was given"):
        isoshard.shard(model, mesh=isoshard.mesh())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["tensor", "context"])
def test_peers_inputs_are_compared_wherever_a_call_starts(axis, rank):
    model, plain = isoshard.parallelize(build(LLAMA), **{axis: 2}), build(LLAMA)
    with pytest.raises(MismatchError, match="different inputs"):
        model.model(tokens(rank))
    hidden = [each.model(tokens(0)).last_hidden_state.cpu() for each in (model, plain)]
    torch.testing.assert_close(*hidden)


@pytest.mark.ranks(2)
def test_a_loop_of_ones_own_over_context_parallel_blocks_is_checked_too(rank):
    model = isoshard.context_parallel(build(LLAMA)).model
    hidden = model.embed_tokens(tokens(rank))
    rotary = model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])
    with pytest.raises(MismatchError, match="different inputs"):
        model.layers[0](hidden, position_embeddings=rotary)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error:context_parallel", "ignore:context_parallel.*down_proj")
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head", "down_proj"]}, {"use_dora": True}], ids=str
)
def test_context_parallel_takes_layers_that_could_not_be_cut(options):
    def make():
        config = peft.LoraConfig(r=2, init_lora_weights=False, **options)
        return peft.get_peft_model(LLAMA(), config)

    def loss(model, item, length):
        return model(input_ids=tokens(item, length), labels=tokens(item, length)).loss

    assert_alike(isoshard.context_parallel(build(make)), build(make), lengths=[7], loss=loss)
