"""`isoshard train` on tiny Hugging Face models, which are built here."""

import json
import shutil
import tempfile
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import load_file
from support.language_models import write_model

import isoshard
from isoshard.cli.errors import InputError
from isoshard.train import models

DOCUMENTS = topics["assignment"].split("\n\n")
CONFIGS = {
    "gpt2": {"n_layer": 2, "n_embd": 12, "n_head": 2, "n_positions": 16},
    "llama": {
        "num_hidden_layers": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


@pytest.fixture
def files(tmp_path, rank, world_size):
    if rank == 0:
        write_files(tmp_path / "files")
    if world_size > 1:
        torch.distributed.barrier()
    return tmp_path / "files"


def write_files(folder):
    for kind, config in CONFIGS.items():
        write_model(folder / kind, kind, **config)
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"text": d}) for d in DOCUMENTS))


@pytest.fixture
def train(isoshard_command, files, tmp_path):
    def run(kind, out, *more):
        paths = "--model", files / kind, "--data", files / "data.jsonl", "--out", tmp_path / out
        sizes = "--steps", 3, "--length", 16, "--batch-size", 4
        return isoshard_command("train", *paths, *sizes, "--schedule", "constant", *more)

    return run


def opened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def plain_loop(folder, clip):
    model = opened(folder).train()
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim - 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=5e-5, fused=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.NamedTemporaryFile("w") as file:
        print(*(json.dumps({"text": each}) for each in DOCUMENTS), sep="\n", file=file, flush=True)
        corpus = isoshard.Corpus([file.name], tokenizer, length=16)
        for step in range(3):
            for index, tokens in enumerate(corpus.batch(step, 4, seed=0)):
                torch.manual_seed(step * 1_000_003 + index)
                logits = model(tokens[None, :-1], use_cache=False).logits[0]
                (torch.nn.functional.cross_entropy(logits, tokens[1:]) / 4).backward()
            assert isoshard.clip_grad_norm_(model.parameters(), clip) > clip
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("kind", CONFIGS)
def test_the_export_has_the_bits_of_a_plain_loop(train, files, tmp_path, kind):
    assert train(kind, "out", "--clip", 0.1, "--no-fused-loss") == 0
    torch.distributed.barrier()
    trained = opened(tmp_path / "out")
    torch.testing.assert_close(trained.state_dict(), plain_loop(files / kind, 0.1), atol=0, rtol=0)
    assert trained.generation_config.max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<end>"


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("axis", ["--tensor", "--context"])
def test_split_layers_and_sequences(train, files, tmp_path, axis):
    assert train("llama", "out", "--clip", 0.1, axis, 2) == 0
    trained = opened(tmp_path / "out").state_dict()
    torch.testing.assert_close(trained, plain_loop(files / "llama", 0.1), atol=2e-6, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", CONFIGS)
def test_lora_changes_only_the_adapted_layers_and_resumes(train, files, tmp_path, kind):
    assert train(kind, "whole", "--lora", 2) == 0
    assert train(kind, "parts", "--lora", 2, "--steps", 1, "--save-every", 5) == 0
    assert "Can't resume" in train(kind, "parts", "--lora", 3, "--resume")
    assert train(kind, "parts", "--lora", 2, "--resume") == 0
    whole, parts = (load_file(tmp_path / out / "model.safetensors") for out in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    for name, before in load_file(files / kind / "model.safetensors").items():
        change = whole[name].double() - before
        if before.ndim == 2 and ("attn" in name or "mlp" in name):
            assert torch.linalg.matrix_rank(change, atol=1e-6) == 2, name
        else:
            assert not change.any(), name


def test_unsuitable_models_are_refused(train, files, tmp_path):
    assert "at most 16 tokens" in train("gpt2", "out", "--length", 17)
    assert "would overwrite" in train("gpt2", files / "gpt2")
    assert "Can't open the model" in train(tmp_path, "out")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    assert "not a causal language model" in train(tmp_path / "t5", "out")
    transformers.AutoConfig.from_pretrained(files / "gpt2").save_pretrained(tmp_path / "bare")
    assert "tokenizer" in train(tmp_path / "bare", "out")
    transformers.AutoTokenizer.from_pretrained(files / "gpt2").save_pretrained(tmp_path / "bare")
    assert "model.safetensors" in train(tmp_path / "bare", "out")


@pytest.mark.parametrize("limit", [10**9, 5000], ids=["one file", "several"])
def test_weights_are_downloaded_by_name(files, tmp_path, monkeypatch, limit):
    def download(name, file, revision=None):
        if not (tmp_path / "hub" / file).exists():
            raise errors.RemoteEntryNotFoundError("404", response=mock.MagicMock())
        return shutil.copy(tmp_path / "hub" / file, tmp_path / "cache")

    (tmp_path / "cache").mkdir()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="save_pretrained"):
        models.weights_folder("some/model")
    opened(files / "llama").save_pretrained(tmp_path / "hub", max_shard_size=limit)
    found = {path.name for path in models.weights_folder("some/model").iterdir()}
    assert found == {path.name for path in (tmp_path / "hub").glob("model*")}
    assert (len(found) == 1) == (limit == 10**9)


@pytest.mark.ranks(4)
def test_every_axis_writes_the_bytes_of_a_sharded_run(train, files, tmp_path, rank):
    if rank == 0:
        sizes = CONFIGS["llama"] | {"num_experts": 4, "num_experts_per_tok": 2}
        write_model(files / "moe", "qwen3_moe", moe_intermediate_size=16, **sizes)
    torch.distributed.barrier()
    common = "--slices", 2, "--steps", 2, "--packing", "apart"
    assert train("moe", "sharded", *common, "--expert-parallel") == 0
    assert train("moe", "all", *common, "--expert-parallel", "--pipeline", 2, "--tensor", 2) == 0
    assert train("moe", "gathered", *common) == 0
    written = {
        (tmp_path / out / "model.safetensors").read_bytes()
        for out in ("sharded", "all", "gathered")
    }
    assert len(written) == 1
