"""Hugging Face folders in and out, against `from_pretrained`."""

import json
import os
import warnings

import pytest
import safetensors.torch
import torch
from support.checkpoints import assert_equal, on_first, on_meta
from support.models import Stack, build
from support.parity import SGD

import isoshard
from isoshard.checkpoint import CheckpointError, tensorfile
from isoshard.runtime.errors import MismatchError

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
OPTIONS = {
    "llama": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 11},
    "gpt_neox": {},
    "gpt2": {},
}


def tokens():
    return torch.arange(24).view(2, 12) * 7 % 31


def make(kind="llama", seed=0, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **{**SIZES, **OPTIONS[kind], **changes})
    return build(lambda: AutoModelForCausalLM.from_config(config), seed).eval()


def from_pretrained(path):
    from transformers import AutoModelForCausalLM

    with torch.device("cpu"):
        model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    return model.to(torch.get_default_device())


def with_lora(model, seed=0, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 3, "target_modules": ["q_proj", "down_proj"], **options})
    return build(lambda: get_peft_model(model, config), seed).eval()


@torch.no_grad()
def logits(model):
    return model(tokens()).logits


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", OPTIONS)
def test_meta_then_shard_then_load_then_export(kind, tmp_path):
    # GPT-2's published files come from the model without its head. Mixtral's have each expert
    # apart, and GPT-NeoX's another name for the head.
    saved = make(kind).base_model if kind == "gpt2" else make(kind)
    on_first(lambda: saved.save_pretrained(tmp_path / "in", max_shard_size=9000))
    assert (tmp_path / "in" / "model.safetensors.index.json").exists()
    model = isoshard.shard(on_meta(lambda: make(kind)))
    with warnings.catch_warnings(action="error"):
        assert isoshard.load(tmp_path / "in", model) is None
    expected = logits(from_pretrained(tmp_path / "in"))
    torch.testing.assert_close(logits(model), expected)
    assert_equal(logits(model), logits(make(kind)))
    isoshard.export(tmp_path / "out", model, max_file_bytes=5000)
    assert_equal(logits(from_pretrained(tmp_path / "out")), expected)


@pytest.mark.ranks(4)
def test_tensor_parallel_models_load_resume_and_export(tmp_path):
    def blank():
        return on_meta(lambda: make(num_attention_heads=4, num_key_value_heads=4))

    def step(model, optimizer):
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = make(num_attention_heads=4, num_key_value_heads=4)
    on_first(lambda: plain.save_pretrained(tmp_path / "base"))
    first = isoshard.shard(isoshard.tensor_parallel(blank(), mesh=isoshard.mesh(tensor=2)))
    second = isoshard.tensor_parallel(blank())
    runs = [(model, SGD(model.parameters())) for model in (first, second, plain)]
    isoshard.load(tmp_path / "base", first)
    step(*runs[0])
    isoshard.save(tmp_path / "run", *runs[0])
    isoshard.load(tmp_path / "run", *runs[1])
    for run in runs[1], runs[2], runs[2]:
        step(*run)
    isoshard.export(tmp_path / "out", second)
    exported = from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported.state_dict(), plain.state_dict())
    assert exported.config.num_attention_heads == 4


@pytest.mark.ranks(2)
def test_each_rank_reads_only_its_rows(tmp_path, monkeypatch):
    on_first(lambda: make().save_pretrained(tmp_path))
    model, read, read_into = isoshard.shard(on_meta(make)), [], tensorfile.read_into
    monkeypatch.setattr(
        tensorfile, "read_into", lambda f, b: (read.append(len(b)), read_into(f, b))
    )
    isoshard.load(tmp_path, model)
    assert sum(read) == sum(param.to_local().nbytes for param in model.parameters())


@pytest.mark.ranks(2)
def test_the_rotary_table_of_a_meta_model_is_right_from_every_source(tmp_path, rank):
    isoshard.save(tmp_path, make())
    for fill in (
        lambda model: isoshard.load(tmp_path, model),
        lambda model: isoshard.load_full_state_dict(model, None if rank else make().state_dict()),
    ):
        for model in isoshard.shard(on_meta(make)), on_meta(make):
            fill(model)
            assert_equal(logits(model), logits(make()))


@pytest.mark.ranks(2)
def test_export_casts_replaces_earlier_weights_and_keeps_other_files(tmp_path):
    model = isoshard.shard(make())
    on_first((tmp_path / "tokenizer.json").touch)
    isoshard.export(tmp_path, model)
    isoshard.export(tmp_path, model, max_file_bytes=3000)
    files = [safetensors.torch.load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert all(sum(tensor.nbytes for tensor in file.values()) <= 3000 for file in files)
    assert sum(map(len, files)) == len(list(model.parameters()))
    on_first(lambda: None)
    isoshard.export(tmp_path, model, dtype=torch.bfloat16)
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    assert_equal(from_pretrained(tmp_path).state_dict(), make().bfloat16().state_dict())
    assert model.config.dtype == make().config.dtype


@pytest.mark.ranks(2)
def test_lora_from_meta_to_an_adapter_checkpoint(tmp_path):
    def start():
        model = isoshard.shard(with_lora(on_meta(make), modules_to_save=["norm"]))
        isoshard.load(tmp_path / "base", model)
        return model

    on_first(lambda: make().save_pretrained(tmp_path / "base"))
    model = start()
    assert_equal(logits(model), logits(make()))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    model(tokens(), labels=tokens()).loss.backward()
    optimizer.step()
    trained = isoshard.full_state_dict(model)
    assert all(tensor.any() for name, tensor in trained.items() if "lora_B" in name)
    isoshard.save(tmp_path / "adapter", model, optimizer, trainable_only=True)
    saved = json.loads((tmp_path / "adapter" / "manifest.json").read_text())["models"]["model"]
    assert all("lora_" in name or "modules_to_save" in name for name in saved["state"])
    resumed = start()
    isoshard.load(tmp_path / "adapter", resumed)
    assert_equal(logits(resumed), logits(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens"]}),  # which parts it from the head
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
    ids=["plain", "dora", "embedding", "copied-head", "experts", "transposed"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_merged_adapters_give_the_adapted_logits(kind, options, tmp_path):
    model = with_lora(make(kind), **options)
    for param in model.parameters():
        param.data += 0.1 * torch.randn_like(param) * param.requires_grad
    expected = logits(model)
    assert not torch.allclose(expected, logits(make(kind)), atol=1e-2)
    model = torch.compile(isoshard.shard(model), backend="eager")
    before = isoshard.full_state_dict(model)
    rollout = make(kind, 1, tie_word_embeddings=False)
    rollout.load_state_dict(dict(isoshard.stream_weights(model, merge_lora=True)))
    torch.testing.assert_close(logits(rollout), expected, atol=1e-4, rtol=1e-4)
    isoshard.export(tmp_path, model)
    exported = from_pretrained(tmp_path)
    assert_equal(exported.state_dict(), rollout.state_dict())
    torch.testing.assert_close(logits(exported), logits(rollout))
    assert_equal(isoshard.full_state_dict(model), before)
    unmerged = [name for name, _ in isoshard.stream_weights(model)]
    assert {name for name in unmerged if "lora_" not in name} == set(rollout.state_dict())


@pytest.mark.ranks(2)
def test_a_folder_for_another_model(tmp_path, rank):
    on_first(lambda: make().save_pretrained(tmp_path))
    with pytest.raises(
        CheckpointError, match=r"has shape \[32, 16\] in this model, and \[31, 16\]"
    ):
        isoshard.load(tmp_path, make(vocab_size=32))
    with pytest.raises(CheckpointError, match="has none of this model's tensors"):
        isoshard.load(tmp_path, Stack(), strict=False)
    deeper = isoshard.shard(on_meta(lambda: make(num_hidden_layers=3)))
    with pytest.raises(CheckpointError, match=r"lacks `model\.layers\.2\..*strict=False"):
        isoshard.load(tmp_path, deeper)
    assert all(param.is_meta for param in deeper.parameters())
    isoshard.load(tmp_path, deeper, strict=False)
    state = isoshard.full_state_dict(deeper)
    assert_equal({name: state[name] for name in make().state_dict()}, make().state_dict())
    assert 0.2 < state["model.layers.2.mlp.up_proj.weight"].std() < 0.4
    with warnings.catch_warnings(record=True, action="always") as caught:
        isoshard.load(tmp_path, make(num_hidden_layers=1))
    assert any("no use for `model.layers.1." in str(each.message) for each in caught) == (rank == 0)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"weight": "../outside.safetensors"}}, "outside its folder"),
        ({"weight_map": {"weight": "/outside.safetensors"}}, "outside its folder"),
        ({"weight_map": {"weight": "gone.safetensors"}}, r"gone\.safetensors is missing"),
        ({"weight_map": {"bias": "a.safetensors"}}, r"a\.safetensors is damaged: it lacks 'bias'"),
        ({"weight_map": {"weight": "cut.safetensors"}}, r"cut\.safetensors is damaged"),
        ({"weight_map": {"weight": "int.safetensors"}}, "Quantized weights"),
        ({"weight_map": ["a.safetensors"]}, "no .weight_map"),
        ([], "does not contain .weight_map"),
    ],
)
def test_a_bad_index_is_named(index, message, tmp_path):
    folder, weights = tmp_path / "model", safetensors.torch.save({"weight": torch.ones(2, 2)})
    folder.mkdir()
    (tmp_path / "outside.safetensors").write_bytes(weights)
    (folder / "a.safetensors").write_bytes(weights)
    (folder / "cut.safetensors").write_bytes(weights[:-1])
    safetensors.torch.save_file({"weight": torch.ones(2, 2).char()}, folder / "int.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        isoshard.load(folder, torch.nn.Linear(2, 2, bias=False))


@pytest.mark.ranks(2)
def test_save_pretrained_on_a_sharded_model(tmp_path, rank):
    import transformers

    def make():
        config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=2, vocab_size=5)
        return transformers.GPT2LMHeadModel(config)

    plain, model, replicated = build(make), *(isoshard.shard(build(make), stage=n) for n in (3, 0))
    plain.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "all ranks")
    model.save_pretrained(tmp_path / "given shards", True, model.state_dict())
    state = isoshard.full_state_dict(model)
    with isoshard.gathered(model):
        if rank == 0:
            model.save_pretrained(tmp_path / "gathered")
    if rank == 0:
        model.save_pretrained(tmp_path / "given wholes", state_dict=state)
        replicated.save_pretrained(tmp_path / "replicated")
        for folder in tmp_path.iterdir():
            saved = safetensors.torch.load_file(folder / "model.safetensors")
            assert "lm_head.weight" not in saved or folder.name == "given shards"
            saved.pop("lm_head.weight", None)
            assert_equal(saved, safetensors.torch.load_file(tmp_path / "plain/model.safetensors"))
    with pytest.raises(MismatchError, match="save_pretrained"):
        isoshard.full_state_dict(model) if rank else model.save_pretrained(tmp_path / "alone")


@pytest.mark.ranks(1)
def test_a_base_models_stop_tokens_reach_the_export(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    def exported(model, name="out"):
        isoshard.export(tmp_path / name, model)
        settings = GenerationConfig.from_pretrained(tmp_path / name)
        return settings.eos_token_id, settings.max_length

    base = make()
    base.generation_config.update(eos_token_id=[0, 7], max_length=9)
    base.save_pretrained(tmp_path / "base")
    for model in on_meta(make), make():
        model.generation_config.max_length = 11
        isoshard.load(tmp_path / "base", model)
        assert exported(model) == ([0, 7], 11)
    isoshard.save(tmp_path / "run", model)
    isoshard.load(tmp_path / "run", resumed := on_meta(make))
    assert exported(resumed) == ([0, 7], 11)
    unloaded = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path / "base"))
    assert exported(unloaded, "base") == ([0, 7], 9)


@pytest.mark.parametrize("limit", [9000, 10**9])
def test_an_export_replaces_all_files_of_an_unsigned_one(limit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorfile, "SIGNATURE", {})
        isoshard.export(tmp_path / "old", make(), max_file_bytes=3000)
    index = json.loads((path := tmp_path / "old" / "model.safetensors.index.json").read_text())
    del index["metadata"]["total_parameters"]
    path.write_text(json.dumps(index, indent=2) + "\n")
    for name in "old", "new":
        isoshard.export(tmp_path / name, make(seed=1), max_file_bytes=limit)
    assert sorted(os.listdir(tmp_path / "old")) == sorted(os.listdir(tmp_path / "new"))


def test_a_model_and_an_adapter_never_share_a_folder(tmp_path):
    model = with_lora(make())
    for name, first, second in ("a", None, "default"), ("b", "default", None):
        isoshard.export(tmp_path / name, model, adapter=first)
        before = set((tmp_path / name).iterdir())
        with pytest.raises(FileExistsError, match="would apply the adapter"):
            isoshard.export(tmp_path / name, model, adapter=second)
        assert set((tmp_path / name).iterdir()) == before


def test_an_export_removes_only_its_own_files(tmp_path):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    make().save_pretrained(tmp_path / "one file")
    make().save_pretrained(tmp_path / "shards", max_shard_size=9000)
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "config.json").write_text('{"model_type": "llama", "lr": 0.1}')
    for name, limit in ("one file", 3000), ("shards", 10**9), ("app", 10**9):
        before = contents(tmp_path / name)
        with pytest.raises(FileExistsError, match="Export to another folder"):
            isoshard.export(tmp_path / name, make(seed=1), max_file_bytes=limit)
        assert contents(tmp_path / name) == before
    shards = {k: v for k, v in contents(tmp_path / "shards").items() if "-of-" in k}
    for limit in 3000, 10**9:
        with pytest.warns(UserWarning, match="leaves `model-00001-of"):
            isoshard.export(tmp_path / "shards", make(seed=1), max_file_bytes=limit)
    assert {k: v for k, v in contents(tmp_path / "shards").items() if "-of-" in k} == shards
    assert_equal(from_pretrained(tmp_path / "shards").state_dict(), make(seed=1).state_dict())


def test_weights_that_are_replaced_during_a_load_are_reported(tmp_path, monkeypatch):
    def replace_then_read(*args):
        monkeypatch.undo()
        isoshard.export(tmp_path, build(Stack, 1))
        tensorfile.read_box(*args)

    isoshard.export(tmp_path, build(Stack))
    os.utime(tmp_path / "model.safetensors", (0, 0))
    monkeypatch.setattr(tensorfile, "read_box", replace_then_read)
    with pytest.raises(CheckpointError, match="was replaced while"):
        isoshard.load(tmp_path, build(Stack))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_configs_and_the_index_are_those_of_save_pretrained(kind, tmp_path):
    def read(name):
        return [json.loads((tmp_path / side / name).read_text()) for side in ("ours", "theirs")]

    isoshard.export(tmp_path / "ours", make(kind), max_file_bytes=9000)
    make(kind).save_pretrained(tmp_path / "theirs", max_shard_size=9000)
    assert_equal(*read("config.json"))
    assert_equal(*read("generation_config.json"))
    ours, theirs = read("model.safetensors.index.json")
    assert ours["metadata"] == {"writer": "isoshard", **theirs["metadata"]}
    assert ours["weight_map"].keys() == theirs["weight_map"].keys()
