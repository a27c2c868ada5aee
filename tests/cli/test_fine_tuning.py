"""`isoshard train` on chats, against a plain loop over one chat at a time."""

import json
import math
import os
import shutil
from functools import partial

import pytest
import torch
import transformers
from support.language_models import byte_tokenizer, write_model
from torch.nn import functional as F

import isoshard
from isoshard.runtime import compiling
from isoshard.train import kernels, llama
from isoshard.train.recipe import Recipe

CHATS = [(f"{n}?" * (n % 3 + 1), "yes " * (n % 4) + "!") for n in range(7)]
LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "initializer_range": 0.3,
}


@pytest.fixture
def train(isoshard_command, tmp_path, rank, world_size):
    if rank == 0:
        write_model(tmp_path / "llama", "llama", **LLAMA)
        roles = "user", "assistant"
        records = [
            {"messages": [{"role": r, "content": c} for r, c in zip(roles, each, strict=True)]}
            for each in CHATS
        ]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records[:3])))
        (tmp_path / "b.json").write_text(json.dumps(records[3:]))
    if world_size > 1:
        torch.distributed.barrier()

    def run(out, *more, model="llama", batch=3):
        paths = [tmp_path / "a.jsonl", tmp_path / "b.json"]
        data = [f"--{option}={path}" for option in ("data", "eval-data") for path in paths]
        sizes = "--steps", 2, "--length", 48, "--batch-size", batch, "--lr", 1e-3, "--clip", 0
        places = "--model", tmp_path / model, "--out", tmp_path / out
        return isoshard_command("train", *data, *sizes, *places, *more)

    return run


def logged(path, key):
    return [json.loads(line)[key] for line in path.read_text().splitlines()]


def plain_loss_and_norm(model, balancing=0.0):
    tokenizer, total, count, auxiliary = byte_tokenizer(), 0, 0, 0
    for question, answer in CHATS:
        asked, answered = map(tokenizer.encode, (f"u:{question}<end>\na:", f"{answer}<end>"))
        options = {"output_router_logits": True} if balancing else {}
        output = model(input_ids=torch.tensor([asked + answered[:-1]]), **options)
        logits = output.logits[0, len(asked) - 1 :]
        auxiliary += balancing and balancing * output.aux_loss / len(CHATS)
        total = total + F.cross_entropy(logits, torch.tensor(answered), reduction="sum")
        count += len(answered)
    loss = total / count + auxiliary
    gradients = torch.autograd.grad(loss, list(model.requires_grad_().parameters()))
    return loss.item(), torch.nn.utils.get_total_norm(gradients).item()


def assert_trained_as_a_plain_loop(out, base):
    """The first batch has all the data."""
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (base, out))
    (loss, norm), (final, _) = map(plain_loss_and_norm, (before, after))
    first = [logged(out / "log.jsonl", key)[0] for key in ("loss", "norm")]
    assert first == pytest.approx([loss, norm], rel=1e-5), out
    assert logged(out / "eval.jsonl", "loss") == pytest.approx([loss, final], rel=1e-5), out
    assert final < loss


@pytest.mark.ranks(2, device="cpu")
def test_the_loss_is_the_mean_over_answers_that_see_no_other_chat(train, tmp_path, rank):
    for number, (batch, *options) in enumerate(
        [
            (3, "--micro-batch-size", 2),
            (3, "--no-fused-loss"),
            (7, "--packing", "none"),
            (3, "--tensor", 2, "--checkpoint-activations"),
            (3, "--context", 2, "--offload"),
        ]
    ):
        assert train(f"{number}", *options, batch=batch) == 0
        torch.distributed.barrier()
        if rank == 0:
            assert_trained_as_a_plain_loop(tmp_path / f"{number}", tmp_path / "llama")


def test_ranks_resuming_and_recomputation_change_no_bit(train, tmp_path, device):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    common = "--steps", 4, "--eval-every", 2, "--device", device.type, "--tensorboard"
    assert train("one", *common, "--save-every", 1, "--keep", 3) == 0
    kept = sorted(path.name for path in (tmp_path / "one").glob("checkpoint*"))
    assert kept == ["checkpoint", "checkpoint-2", "checkpoint-3", "checkpoint-4"]
    two = shutil.copytree(tmp_path / "one", tmp_path / "two")
    shutil.rmtree(two / "checkpoint")
    (two / "model.safetensors").unlink()
    (two / "checkpoint-2").rename(two / "checkpoint")
    assert "--packing apart, not none" in train("two", *common, "--resume", "--packing", "none")
    assert train("two", *common, "--resume", "--ranks", 2, "--checkpoint-activations") == 0
    for name in "model.safetensors", "log.jsonl", "eval.jsonl":
        assert (two / name).read_bytes() == (tmp_path / "one" / name).read_bytes(), name
    assert logged(two / "eval.jsonl", "step") == [0, 2, 4]
    board = EventAccumulator(str(tmp_path / "one" / "tensorboard")).Reload()
    for tag, name in ("train/loss", "log.jsonl"), ("eval/loss", "eval.jsonl"):
        values = [event.value for event in board.Scalars(tag)]
        assert values == pytest.approx(logged(two / name, "loss"))


def test_an_adapter_alone(train, tmp_path):
    import peft

    assert "--adapter-only needs --lora" in train("out", "--adapter-only")
    assert train("out", "--lora", 2, "--adapter-only", "--checkpoint-activations") == 0
    assert "model.safetensors" not in os.listdir(tmp_path / "out")
    model = peft.AutoPeftModel.from_pretrained(tmp_path / "out").requires_grad_()
    first, last = logged(tmp_path / "out" / "eval.jsonl", "loss")
    assert plain_loss_and_norm(model)[0] == pytest.approx(last, rel=1e-5) and last < first - 1e-3
    assert "would mix a model with an adapter" in train("out", "--lora", 2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("granite", {"logits_scaling": 3.0}),
        ("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 8, "sliding_window": 5}),
    ],
)
def test_scaled_and_capped_logits_are_never_held(train, tmp_path, capfd, kind, settings):
    write_model(tmp_path / kind, kind, **LLAMA, **settings)
    assert train("out", "--device", "cpu", model=kind) == 0
    assert "holds all" not in capfd.readouterr().out
    assert_trained_as_a_plain_loop(tmp_path / "out", tmp_path / kind)


def test_other_changes_to_the_logits_get_the_plain_loss(train, tmp_path, capfd, monkeypatch):
    def forward(*args, **kwargs):
        output = original(*args, **kwargs)
        output.logits = output.logits.clamp(max=1.0)
        return output

    original = transformers.LlamaForCausalLM.forward
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    assert train("out", "--device", "cpu") == 0
    assert "the loss holds all of them" in capfd.readouterr().out
    assert_trained_as_a_plain_loop(tmp_path / "out", tmp_path / "llama")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_small_leak_is_found_in_any_dtype(train, tmp_path, dtype):
    """With the default initialization, an earlier example moves the logits by under 1%."""
    write_model(tmp_path / "mamba", "mamba", num_hidden_layers=1, hidden_size=8, state_size=2)
    assert "Pass --packing none" in train("out", "--dtype", dtype, model="mamba")
    sizes = {key: LLAMA[key] for key in LLAMA if key != "initializer_range"}
    write_model(tmp_path / "bert", "roberta", **sizes, pad_token_id=0)
    assert "attends to later tokens" in train("out", "--dtype", dtype, model="bert")


def test_the_first_line_says_how_it_computes(train, tmp_path, capfd, monkeypatch):
    def first_line(out, *more):
        assert train(out, "--device", "cpu", "--steps", 1, *more) == 0
        return capfd.readouterr().out.splitlines()[0]

    def fail(*_, **__):
        raise RuntimeError("No working C++ compiler found\nand more")

    assert first_line("a") == "Computing on cpu in float32, eagerly"
    monkeypatch.setattr(compiling, "_try_compiling", compiling._try_compiling.__wrapped__)
    monkeypatch.setattr(torch, "compile", fail)
    assert first_line("b", "--compile").endswith("does not work: No working C++ compiler found")


@pytest.mark.ranks(1, device="cpu")
@pytest.mark.parametrize(
    ("has_bfloat16", "given", "expected"),
    [
        (True, {}, ("bfloat16", True)),
        (False, {}, ("float32", True)),
        (True, {"dtype": "float32", "compile": False}, ("float32", False)),
        (True, {"slices": 2}, ("bfloat16", False)),
    ],
)
def test_an_accelerator_gets_bf16_and_compiled_blocks(monkeypatch, has_bfloat16, given, expected):
    monkeypatch.setattr(isoshard, "init", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    monkeypatch.setattr(kernels, "compiler_problem", lambda device: None)
    with kernels.chosen(Recipe(data=[], out=None, **given)) as recipe:
        assert (recipe.dtype, recipe.compile) == expected


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (torch._dynamo.exc.TorchRuntimeError("no kernel"), "no kernel\nPass --no-compile"),
        (RuntimeError("expected scalar type Float but found BFloat16"), "Pass --dtype float32"),
    ],
)
def test_a_model_that_the_defaults_break_is_told_the_flag(train, monkeypatch, error, remedy):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(transformers.LlamaModel, "forward", fail)
    assert remedy in train("out", "--dtype", "bfloat16", "--device", "cpu")


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def test_a_mixture_gets_its_balancing_loss(train, tmp_path):
    """The config doesn't ask for router logits, as few do. A micro-batch is one padded chat."""
    write_model(tmp_path / "moe", "qwen3_moe", **LLAMA, **EXPERTS, router_aux_loss_coef=3.0)
    options = "--packing", "none", "--device", "cpu"
    assert train("with", *options, model="moe", batch=7) == 0
    assert train("without", *options, "--no-aux-loss", model="moe", batch=7) == 0
    assert_trained_as_a_plain_loop(tmp_path / "without", tmp_path / "moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "moe")
    loss, norm = plain_loss_and_norm(model, balancing=3.0)
    first = json.loads((tmp_path / "with" / "log.jsonl").read_text().splitlines()[0])
    assert [first["loss"] + first["aux_loss"], first["norm"]] == pytest.approx([loss, norm], 1e-5)
    assert logged(tmp_path / "with" / "eval.jsonl", "loss")[0] == pytest.approx(first["loss"])


@pytest.mark.filterwarnings("ignore")
def test_a_loss_on_the_logits_is_applied(train, tmp_path, capfd):
    sizes = {
        "mamba_n_heads": 2,
        "mamba_d_state": 2,
        "mamba_chunk_size": 8,
        "attn_layer_indices": [1],
    }
    write_model(tmp_path / "z", "bamba", **LLAMA, **sizes, z_loss_coefficient=0.5)
    assert train("out", "--packing", "none", "--device", "cpu", "--steps", 1, model="z") == 0
    assert "the loss holds all of them" in capfd.readouterr().out
    assert logged(tmp_path / "out" / "log.jsonl", "aux_loss")[0] > 0.5 * math.log(257) ** 2


@pytest.mark.ranks(2, device="cpu", timeout=400)
def test_compiled_blocks_have_the_same_bits_on_any_layout(train, tmp_path, rank, monkeypatch):
    if rank == 0:
        write_model(tmp_path / "moe", "qwen3_moe", **LLAMA, **EXPERTS)
    torch.distributed.barrier()
    layouts = [
        ["--stage", 0],
        ["--checkpoint-activations"],
        ["--expert-parallel"],
        ["--pipeline", 2],
    ]
    graphs, inductor = [], torch._TorchCompileInductorWrapper.__call__

    def counting(wrapper, graph, *args, **kwargs):
        graphs.append((graph.code, torch.is_grad_enabled()))
        return inductor(wrapper, graph, *args, **kwargs)

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", counting)
    for number, layout in enumerate(layouts):
        assert train(f"{number}", "--compile", *layout, model="moe") == 0
    assert len(graphs) == len(set(graphs)) > 1, "blocks and layouts share their graphs"
    for name in "model.safetensors", "log.jsonl":
        assert len({(tmp_path / f"{n}" / name).read_bytes() for n in range(len(layouts))}) == 1


def test_a_built_in_model_on_pairs(isoshard_command, tmp_path, monkeypatch):
    def counting(*args, **kwargs):
        calls.append(None)
        return forward(*args, **kwargs)

    def train(out, batch, *more):
        calls.clear()
        paths = "--data", tmp_path / "pairs.jsonl", "--out", tmp_path / out
        sizes = "--steps", 1, "--length", 80, "--batch-size", batch, "--micro-batch-size", batch
        assert isoshard_command("train", *paths, *sizes, *more) == 0
        return [logged(tmp_path / out / "log.jsonl", key)[0] for key in ("loss", "norm")]

    pairs = [{"prompt": prompt, "completion": completion} for prompt, completion in CHATS[:4]]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    calls, graphs, forward = [], [], llama.SwiGLU.forward
    with monkeypatch.context() as patch:
        patch.setattr(llama.SwiGLU, "forward", counting)
        alone = train(
            "alone", 4, "--packing", "none", "--no-fused-loss", "--checkpoint-activations"
        )
    assert len(calls) == 2 * 4
    assert train("packed", 1) == pytest.approx(alone, rel=1e-5)
    backend = lambda graph, inputs, options: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(kernels, "compiler_problem", lambda device: None)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert train("compiled", 1, "--compile") == pytest.approx(alone, rel=1e-5)
    assert len(graphs) == 1


def test_an_added_token_that_the_model_lacks_is_refused_only_where_it_is_used(train, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<extra {n}>" for n in range(99)])
    tokenizer.save_pretrained(tmp_path / "llama")
    assert train("unused") == 0
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "completion": "<extra 98>"}')
    assert "has the token '<extra 98>'" in train("used")
