import logging
import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
import typer
from support.language_models import byte_tokenizer, write_model

from isoshard import cli
from isoshard.cli.plan import commands, meter, spans, units
from isoshard.cli.plan.job import Cluster, JobSpec
from isoshard.cli.plan.search import Planner
from isoshard.cli.plan.workload import Workload
from isoshard.layout.spec import Layout
from isoshard.train.recipe import Dtype
from isoshard.train.shapes import SHAPES

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "plan.py"
TINY = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 300}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


@pytest.fixture(autouse=True)
def no_process_group():
    """A trace starts a fake one."""
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def plan(isoshard_command, capsys):
    def run(flags):
        status = isoshard_command("plan", *flags.split())
        return status or capsys.readouterr().out

    return run


def planner(model, ranks=1, **options):
    job = JobSpec(
        **{"model": str(model), "length": 16, "batch_size": ranks, "device": "cpu"} | options
    )
    return Planner(job, Cluster(ranks=ranks))


def saved(folder, kind, **settings):
    transformers.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return folder


def test_the_peak_is_that_of_train_with_the_printed_flags(tmp_path):
    """The short version of benchmarks/plan.py."""
    benchmark = runpy.run_path(str(BENCHMARK))
    benchmark["write_files"](tmp_path, {"llama", "qwen3_moe"})
    cases = [
        ("llama", Layout(shard=2), {"batch_size": 2, "dtype": Dtype.bfloat16}),
        ("llama", Layout(shard=2), {"batch_size": 4, "dtype": Dtype.bfloat16}),
        ("llama", Layout(tensor=2, stage=0), {"batch_size": 1, "checkpoint_activations": True}),
        ("llama", Layout(pipeline=2, stage=0), {"batch_size": 3}),
        ("qwen3_moe", Layout(context=2, expert_parallel=True), {"batch_size": 1, "length": 512}),
    ]
    for flags, _, predicted, measured in benchmark["compare"](tmp_path, cases, [True]):
        assert predicted == pytest.approx(measured, rel=0.1), flags


def test_train_reads_every_layout_back_from_its_flags(tmp_path):
    settings = TINY | {"num_hidden_layers": 4, "num_key_value_heads": 2, "num_experts": 4}
    model = saved(tmp_path, "qwen3_moe", **settings, num_experts_per_tok=2, moe_intermediate_size=8)
    search = planner(model, ranks=4, exact=False, checkpoint_activations=True)
    search.cluster = Cluster(ranks=4, host_ranks=2)
    layouts = [estimate.layout for estimate in search.search({})]
    assert not search.refusals.keys() - {"pipeline"}
    train = typer.main.get_command(cli.app).commands["train"]
    for layout in layouts:
        flags = f"{commands.job_flags(search.job, fused_loss=True)} {commands.layout_flags(layout)}"
        options = train.make_context("train", shlex.split(f"--data a --out b {flags}")).params
        flagged = vars(layout).keys() - {"shard", "sequence_parallel"}
        assert all(options[name] == getattr(layout, name) for name in flagged)
        assert (options["exact"], options["checkpoint_activations"]) == (False, True)
        assert layout.ranks == 4
    planned = vars(layouts[0]).keys() - {"sequence_parallel", "slices", "context_slices"}
    assert all(len({vars(layout)[name] for layout in layouts}) > 1 for name in planned)


def test_activations_decide_what_fits(plan):
    """The state of 70B is 35 GB a rank, and one sequence saves 143 GB and its loss beside that."""
    flags = "--model llama-70b --ranks 32 --memory 80GB --dtype bfloat16 --stage 3 --replicate 1"
    flags += " --pipeline 1 --tensor 1 --context 1"
    printed = plan(flags)
    assert "None of 1 layouts fits" in printed and "isoshard train" not in printed
    assert re.search(r"--stage 3 +35\.3 GB +14[3-9]\.\d GB", printed)


def test_a_long_mixture_fits_with_context_ranks_on_several_hosts(tmp_path):
    """Qwen3-30B-A3B at 128k tokens, which has four heads of keys."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 4, "head_dim": 128, "moe_intermediate_size": 768}
    sizes["vocab_size"] = 1 << 15  # It is quicker to trace, and whole logits would still show.
    model = saved(tmp_path, "qwen3_moe", **sizes, max_position_embeddings=1 << 17)
    search = planner(model, 64, length=1 << 17, dtype=Dtype.bfloat16, checkpoint_activations=True)
    assert max(mesh.context for mesh in search._meshes({})) == 32
    one, many = search.estimate(Layout(shard=64)), search.estimate(Layout(shard=4, context=16))
    inputs = 48 * (1 << 17) * 2048 * 2  # which checkpoints save
    assert inputs < one.memory.activations < 1.3 * inputs and one.memory.peak > 68e9
    assert inputs / 16 < many.memory.activations < 0.11 * one.memory.activations
    assert many.memory.peak < 20e9


def test_twins_of_a_mixture_add_to_the_balancing_loss(tmp_path, monkeypatch):
    settings = TINY | {"num_hidden_layers": 6, "num_local_experts": 4}
    model = saved(tmp_path, "mixtral", **settings)
    activations = planner(model).estimate(Layout()).memory.activations
    monkeypatch.setattr(spans, "_kind", lambda *_: object())
    assert planner(model).estimate(Layout()).memory.activations == activations


def test_experts_recompute_only_under_checkpointing(tmp_path):
    model = saved(tmp_path, "mixtral", **TINY, num_local_experts=4)
    for checkpoint, exchanges in (False, 2), (True, 4):
        search = planner(model, ranks=2, checkpoint_activations=checkpoint)
        gathered, dispatched = search.whole.spans[1], search._trace(Layout(expert_parallel=True))
        assert dispatched.spans[1].backward.flops == gathered.backward.flops
        assert dispatched.spans[1].backward.transfers == {"experts": exchanges}


def test_context_slices_are_planned_on_the_rank_counts_that_divide_them(plan):
    flags = "--model small --ranks 4 --length 16 --tensor 1 --pipeline 1 --stage 3 --memory 1GB"
    printed = plan(f"{flags} --context-slices 2")
    assert "--context-slices 2 LAYOUT" in printed and "context_slices=2" in printed
    assert "--context 2" in printed and "--context 4" not in printed
    assert "a multiple of the 4" in plan(f"{flags} --context-slices 2 --context 4")
    search, layout = planner("small", ranks=2), Layout(context=2, stage=0)
    default, sliced = search.estimate(layout), search.estimate(replace(layout, context_slices=2))
    assert sliced.step.sent > default.step.sent  # each weight's gradient is all-reduced too


def test_a_layout_that_fits_has_a_command(plan):
    printed = plan("--model small --ranks 2 --memory 1GB --length 8 --microbatches 3 --pipeline 2")
    assert "isoshard train --ranks 2 --data FILE --out DIR --model small --length 8" in printed
    assert "--batch-size 3 " in printed and "--stage 0 --pipeline 2 --interleave" in printed
    assert "isoshard.parallelize(model, pipeline=2, stage=0, exact=True)" in printed


def test_leaving_out_repeated_blocks_changes_nothing(tmp_path, monkeypatch):
    model = saved(tmp_path, "gemma2", **TINY | {"num_hidden_layers": 7, "num_key_value_heads": 2})
    layouts = Layout(shard=2), Layout(context=2), Layout(pipeline=2, stage=0)
    quick = planner(model, ranks=2)
    assert [span.twin[-1:] for span in quick.whole.spans[1:-1]] == ["", "", "", "1", "2", "1", ""]
    estimates = list(map(quick.estimate, layouts))
    monkeypatch.setattr(spans, "_kind", lambda *_: object())
    assert list(map(planner(model, ranks=2).estimate, layouts)) == estimates
    assert quick.whole.fused_loss  # though Gemma 2 caps its logits


def test_context_ranks_gather_for_the_convolutions_of_a_hybrid(tmp_path, monkeypatch):
    kinds = ["full_attention" if letter == "a" else "conv" for letter in "ccacaacc"]
    settings = TINY | {"num_hidden_layers": 8, "num_key_value_heads": 2, "layer_types": kinds}
    model = saved(tmp_path, "lfm2", **settings)
    estimate = planner(model, ranks=2).estimate(Layout(context=2))
    monkeypatch.setattr(spans, "_kind", lambda *_: object())
    full = planner(model, ranks=2).estimate(Layout(context=2))
    assert full.step == estimate.step and full.memory == pytest.approx(estimate.memory, rel=1e-3)


def test_time_and_traffic_by_hand():
    shape, tokens = SHAPES["small"], 16
    search = planner("small", ranks=16, fused_loss=False, dtype=Dtype.bfloat16)
    sizes = {weight.name: weight.shape for weight in search.whole.weights}
    matrices = sum(s[0] * s[1] for name, s in sizes.items() if len(s) == 2 and "embed" not in name)
    flops = 6 * matrices * tokens + 7 * shape.blocks * shape.width * tokens**2
    search.cluster = Cluster(ranks=16, flops=flops)
    exact, ring = (search.estimate(Layout(shard=16), exact=flag).step for flag in (True, False))
    assert exact.seconds == pytest.approx(1, rel=1e-3)
    # Two gathers and a reduction, less the root's second gather.
    weights = sum(param.numel() for param in search.whole.model.parameters())
    root = 2 * shape.vocabulary * shape.width + shape.width
    gathers, reduction = (n * 2 * 15 / 16 for n in (2 * weights - root, weights))
    assert exact.sent == ring.sent == gathers + reduction
    assert ring.network == pytest.approx((gathers + reduction) / 8)
    assert exact.network == pytest.approx(gathers / 8 + reduction * 8 / 15)
    # Each block all-reduces twice in each direction.
    search = planner("small", ranks=2, batch_size=1)
    sent = search.estimate(Layout(tensor=2, stage=0)).step.sent
    assert sent == 4 * shape.blocks * tokens * shape.width * 4


def test_sdpa_on_cuda_holds_all_scores_for_grouped_heads_in_fp32(tmp_path, monkeypatch):
    def activations(device):
        return planner(model, length=1024, device=device).estimate(Layout()).memory.activations

    model = saved(tmp_path, "llama", **TINY)
    assert activations("cuda") == activations("cpu") < 1024**2 * 4
    monkeypatch.setattr("isoshard.integrations.transformers.adopt", lambda model: None)
    assert activations("cuda") - activations("cpu") >= 2 * 2 * 1024**2 * 4


def test_lora_on_a_built_in_shape_is_planned_without_a_command(plan):
    printed = plan("--model small --ranks 1 --lora 2 --length 8")
    assert (
        "doesn't take this job" in printed
        and "isoshard.parallelize(model, stage=0, exact=True)" in printed
    )


def test_a_vision_language_model_is_given_images(tmp_path, plan):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<end>", "additional_special_tokens": ["<image>"]})
    sizes = {"size": {"shortest_edge": 16}, "crop_size": 16}
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sizes),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(tmp_path)
    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 4, **TINY}
    text = {"model_type": "llama", **TINY}
    saved(tmp_path, "llava", vision_config=vision, text_config=text, image_token_index=257)
    found = (planner(tmp_path, length=40, images=count).estimate(Layout()) for count in range(3))
    none, one, two = (estimate.memory.activations for estimate in found)
    assert none < one < two
    assert "take 48 tokens" in plan(f"--model {tmp_path} --ranks 1 --length 40 --images 3")


def test_layouts_that_would_be_refused_are_left_out(tmp_path, plan):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 2, "vocab_size": 9}
    t5 = saved(tmp_path / "t5", "t5", **sizes, decoder_start_token_id=0)
    assert "No layout" in plan(f"--model {t5} --ranks 2 --length 8 --pipeline 2")
    llama = saved(tmp_path / "llama", "llama", **TINY)
    assert "can't divide the heads" in plan(f"--model {llama} --ranks 2 --length 8 --tensor 2")
    mixtral = saved(tmp_path / "mixtral", "mixtral", **TINY, num_local_experts=2)
    flags = f"--model {mixtral} --ranks 2 --length 8 --expert-parallel --lora 2"
    assert plan(flags).count("gathered whole") == 1


def test_context_ranks_need_not_divide_the_length(tmp_path, plan):
    llama = saved(tmp_path, "llama", **TINY | {"num_key_value_heads": 2})
    assert "--stage 3 --context 2" in plan(f"--model {llama} --ranks 2 --length 9 --context 2")


def test_a_layout_that_is_left_out_gets_one_line_and_no_python(tmp_path, plan, caplog, monkeypatch):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    bloom = saved(tmp_path, "bloom", hidden_size=8, n_layer=2, n_head=2, vocab_size=9)
    printed = plan(f"--model {bloom} --ranks 2 --length 8")
    assert "Some tensor layouts" in printed
    assert "plan=" not in printed and not [r for r in caplog.records if r.exc_info]


def test_a_router_without_topk_is_even_too(tmp_path):
    search = planner(saved(tmp_path, "phimoe", **TINY, num_local_experts=4), ranks=2)
    assert search.estimate(Layout(shard=2, expert_parallel=True)), search.refusals


def test_a_router_that_casts_itself(tmp_path, plan):
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "vocab_size": 9, "num_experts": 2}
    sizes |= {"num_layers": 2, "num_sparse_encoder_layers": 1, "decoder_start_token_id": 0}
    sizes |= {"num_decoder_layers": 1, "num_sparse_decoder_layers": 0}
    flags = f"--model {saved(tmp_path, 'switch_transformers', **sizes)} --ranks 1 --length 8"
    assert "isoshard.parallelize(model, stage=0, exact=True)" in plan(flags)
    assert "Pass --dtype float32" in plan(f"{flags} --dtype bfloat16")


def test_a_loop_over_tokens_is_announced(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(meter, "_MANY_OPERATIONS", 180)
    mamba = saved(tmp_path, "mamba", hidden_size=8, num_hidden_layers=2, vocab_size=9)
    for length, notices in (2, 0), (12, 1):
        planner(mamba, length=length)
        assert capsys.readouterr().err.count("shorter --length") == notices


def test_the_model_is_the_one_that_the_config_names(tmp_path, plan):
    def planned(kind, *architectures):
        sizes = {"encoder_layers": 1, "decoder_layers": 1, "num_hidden_layers": 1, "vocab_size": 9}
        return saved(tmp_path, kind, **sizes, pad_token_id=0, architectures=architectures or None)

    for kind, *names in ["bart", "BartModel"], ["bert", "BertForSequenceClassification"]:
        assert f"is a {names[0]}" in plan(f"--model {planned(kind, *names)} --ranks 1")
    assert "is a whisper model" in plan(f"--model {planned('whisper')} --ranks 1")
    for kind, *names, expected in [
        ["bart", "BartForConditionalGeneration"],
        ["bert", "BertForMaskedLM"],
        ["bert", "BertLMHeadModel", "BertLMHeadModel"],
        ["opt", "NotInTransformers", "OPTForCausalLM"],
    ]:
        job = JobSpec(model=str(planned(kind, *names)), length=2, batch_size=1)
        assert type(Workload(job).build()).__name__ == expected


def test_the_default_length_is_one_that_the_model_reads(tmp_path, plan):
    mpt = saved(tmp_path, "mpt", d_model=8, n_layers=1, n_heads=2, vocab_size=9, max_seq_len=12)
    assert "--length 12 " in plan(f"--model {mpt} --ranks 1")
    assert "at most 12 tokens" in plan(f"--model {mpt} --ranks 1 --length 13")


def test_the_command_names_only_a_model_that_has_weights(tmp_path, plan):
    saved(tmp_path, "llama", **TINY)
    for model in tmp_path, tmp_path / "config.json":
        assert "--model FOLDER " in plan(f"--model {model} --ranks 1 --length 2")
    write_model(tmp_path, "gpt2", n_layer=1, n_embd=4, n_head=1)
    assert f"--model {tmp_path} " in plan(f"--model {tmp_path} --ranks 1 --length 2")


def test_configs_that_cannot_be_planned(tmp_path, plan):
    saved(tmp_path, "llama", **TINY, quantization_config={"quant_method": "gptq", "bits": 4})
    assert "is quantized" in plan(f"--model {tmp_path} --ranks 2")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_size": "big"}')
    assert "Can't open the model" in plan(f"--model {tmp_path} --ranks 2")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--memory 80", "such as 80GB"),
        ("--network fast", "--network takes a speed"),
        ("--flops 0T", "--flops takes a rate"),
        ("--pipeline 3", "pipeline is 3, so the number of ranks must be a multiple"),
        ("--batch-size 2 --microbatches 2", "not both"),
        ("--images 1", "not a vision-language model"),
    ],
)
def test_mistakes(plan, flags, words):
    assert words in plan(f"--model small --ranks 2 {flags}")


def test_units():
    assert [units.parse_size(s) for s in ("80GB", "1.5 gib", "24g")] == [80e9, 3 << 29, 24e9]
    assert [units.parse_speed(s, "") for s in ("50GB/s", "400Gb/s", "400Gbps")] == [50e9] * 3
    assert [units.format_size(n) for n in (0, 999, 1500)] == ["0 B", "999 B", "1.5 KB"]
