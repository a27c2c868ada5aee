"""Names and shapes in files, against transformers' and diffusers' own."""

import functools
import gc
import itertools
import os
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.architectures import distinct_entries, miniature
from support.checkpoints import assert_equal, on_first, on_meta
from support.models import build

import isoshard
from isoshard.checkpoint import CheckpointError, huggingface, tensorfile, tracing
from isoshard.checkpoint.stored import Computed
from isoshard.layout.boxes import Box

TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def files_of(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], tensorfile.read_into
    monkeypatch.setattr(
        tensorfile, "read_into", lambda f, b: (counts.append(len(b)), read_into(f, b))
    )
    return counts


@pytest.fixture
def hurried(monkeypatch):
    """Collecting garbage and recompiling the rules' patterns would take a quarter of the time."""
    monkeypatch.setattr(re, "compile", functools.cache(re.compile))
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("hurried")
@pytest.mark.filterwarnings("ignore")
def test_every_entry_of_the_table_of_conversions(tmp_path, monkeypatch):
    import transformers
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    def operations(rules):
        return {tuple(map(type, getattr(rule, "operations", ()))) for rule in rules}

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    # A miniature's config no longer fits it.
    monkeypatch.setattr(transformers.PreTrainedConfig, "save_pretrained", lambda *args: None)
    entries, built, listed, used = distinct_entries(), 0, set(), set()
    for keys in entries:
        listed |= operations(get_checkpoint_conversion_mapping(keys[0]))
        if (model := miniature(keys)) is None:
            continue
        model.to_empty(device="cpu").tie_weights()
        state = model.state_dict()
        for tensor in state.values():
            tensor.copy_(torch.randn(tensor.shape) * 9)
        expected = {name: tensor.clone() for name, tensor in state.items()}
        model.save_pretrained(tmp_path)
        theirs = load_file(tmp_path / "model.safetensors")
        ours = dict(isoshard.stream_weights(model, original_format=True))
        assert ours.keys() == theirs.keys(), keys
        assert all(torch.equal(ours[name], theirs[name]) for name in theirs), keys
        for tensor in state.values():
            tensor.zero_()
        isoshard.load(tmp_path, model)
        assert all(torch.equal(state[name], expected[name]) for name in state), keys
        built, used = built + 1, used | operations(model._weight_conversions)
    # The others need timm, or have no default config that builds.
    assert built > 0.85 * len(entries)
    assert not (unused := listed - used), [[op.__name__ for op in ops] for ops in unused]


def test_any_box_of_a_traced_function_is_read_without_the_rest(tmp_path, monkeypatch, bytes_read):
    def function(inputs):
        a, b = inputs["a"], inputs["b"]
        return {
            "joined": torch.cat([torch.stack([a, b]), torch.stack([b, a], dim=0)], 1),
            "chunk": a.chunk(3)[1].contiguous(),
            "interleaved": a.reshape(6, 2, 3, 2).transpose(1, 2).reshape(6, 12),
            "transposed": torch.cat([a, b], -1).transpose(0, 1).contiguous(),
            "rounded": a[:4].to(torch.bfloat16),
            "arithmetic": torch.cat([a + b, a]),
        }

    def editing(inputs):
        joined = torch.cat([inputs["a"], inputs["b"]])
        joined[3] = 0
        return {"edited": joined}

    inputs = {"a": torch.randn(6, 12, device="cpu"), "b": torch.randn(6, 12, device="cpu")}
    save_file(inputs, tmp_path / "model.safetensors")
    stored = huggingface.sources(tmp_path / "model.safetensors")
    sources = tracing.results_of(function, stored) | tracing.results_of(editing, stored)
    assert [n for n, s in sources.items() if isinstance(s, Computed)] == ["arithmetic", "edited"]
    for name in "joined", "chunk", "interleaved", "rounded":
        bytes_read.clear()
        row = Box.around(sources[name].shape).along(0, 1, 1)
        sources[name].read([(row, torch.empty(row.shape))])
        assert sum(bytes_read) == 4 * row.numel
    monkeypatch.setattr(tracing, "BLOCK_BYTES", 40)
    for name, expected in (function(inputs) | editing(inputs)).items():
        for spans in itertools.product(
            *([(0, n), (1, n - 1), (n // 2, 1)] for n in expected.shape)
        ):
            box = Box(*zip(*spans, strict=True))
            sources[name].read([(box, out := torch.empty(box.shape))])
            assert_equal(out, expected[box.slices].float(), name)


def experts():
    import transformers

    sizes = {"num_experts": 11, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**TEXT, **sizes))


def with_vision():
    import transformers

    vision = {key: TEXT[key] for key in list(TEXT)[1:5]} | {"image_size": 32}
    config = transformers.Gemma3Config(text_config=TEXT, vision_config=vision)
    return transformers.Gemma3ForConditionalGeneration(config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [experts, with_vision])
def test_a_sharded_model_reads_its_rows_and_writes_the_same_files(make, tmp_path, rank, bytes_read):
    plain = build(make)
    if rank == 0:
        plain.save_pretrained(tmp_path / "theirs")
    model = isoshard.shard(on_meta(make))
    isoshard.load(tmp_path / "theirs", model)
    assert sum(bytes_read) == sum(param.to_local().nbytes for param in model.parameters())
    theirs = files_of(tmp_path / "theirs")
    isoshard.export(tmp_path / "ours", model, max_file_bytes=3000)
    assert_equal(files_of(tmp_path / "ours"), theirs)
    streamed = isoshard.stream_weights(model, original_format=True, dst=1, bucket_bytes=0)
    assert_equal(dict(streamed), theirs if rank else {})
    isoshard.export(tmp_path / "own", model, original_format=False)
    assert_equal(files_of(tmp_path / "own"), dict(plain.named_parameters()))
    isoshard.load(tmp_path / "own", other := build(make, 1))
    assert_equal(other.state_dict(), plain.state_dict())


def test_experts_that_do_not_fit_are_named(tmp_path):
    build(experts).save_pretrained(tmp_path)
    state = files_of(tmp_path)
    del state["model.layers.0.mlp.experts.3.up_proj.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"Can't make `model.layers.0.mlp.experts.gate_up"):
        isoshard.load(tmp_path, build(experts))


@pytest.mark.ranks(2)
def test_diffusers_folders_load_and_export(tmp_path):
    UNet2DModel = pytest.importorskip("diffusers").UNet2DModel

    def make():
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return UNet2DModel(**blocks, block_out_channels=[8], norm_num_groups=2, layers_per_block=1)

    def write_old_folder():
        plain.save_pretrained(tmp_path / "in", max_shard_size=20_000, variant="ema")
        old = {key.replace(".to_q.", ".query."): t.cpu() for key, t in plain.state_dict().items()}
        save_file(old, tmp_path / "diffusion_pytorch_model.safetensors")

    plain = build(make)
    on_first(write_old_folder)
    index = tmp_path / "in" / "diffusion_pytorch_model.safetensors.index.ema.json"
    with pytest.raises(CheckpointError, match=f"only variants.*{index.name}"):
        isoshard.load(tmp_path / "in", plain)
    for path, limit in (index, 20_000), (tmp_path, 10**9):
        isoshard.load(path, model := isoshard.shard(on_meta(make)))
        isoshard.export(tmp_path / "out", model, max_file_bytes=limit)
        assert_equal(UNet2DModel.from_pretrained(tmp_path / "out").state_dict(), plain.state_dict())
    assert {*os.listdir(tmp_path / "out")} == {"config.json", "diffusion_pytorch_model.safetensors"}
