"""`isoshard train`'s config files, new models, optimizers and schedules."""

import gzip
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from support.language_models import SIZES, byte_tokenizer, write_model

import isoshard
from isoshard.cli.errors import InputError
from isoshard.run import settings
from isoshard.train import loop
from isoshard.train.optimizer import build_optimizers, update
from isoshard.train.recipe import Recipe

ROOT = Path(__file__).parents[2]
TINY = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1, "head_dim": 4}
TINY |= {"num_attention_heads": 3, "num_key_value_heads": 3}
GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16}
CONFIG = """
data = "data.txt"
out = "out"
length = 8
batch-size = 2
steps = 2
"""


@pytest.fixture
def train(isoshard_command, tmp_path, monkeypatch, rank, world_size, device):
    monkeypatch.chdir(tmp_path)
    if rank == 0:
        Path("data.txt").write_text("Some words to learn, and then some more. " * 2)
        Path("run.toml").write_text(CONFIG + f'device = "{device.type}"\n')
        transformers.GPT2Config(**GPT2, **SIZES).save_pretrained("gpt2")
        byte_tokenizer().save_pretrained("tokenizer")
    if world_size > 1:
        dist.barrier()
    return lambda *flags: isoshard_command("train", "--config", "run.toml", *flags)


def add_to_config(text):
    Path("run.toml").write_text(Path("run.toml").read_text().replace("steps = 2", text))


def weights(out):
    return Path(out, "model.safetensors").read_bytes()


def steps(out):
    return len(Path(out, "log.jsonl").read_text().splitlines())


def test_a_runs_settings_repeat_it_from_anywhere(train, isoshard_command, tmp_path, monkeypatch):
    add_to_config("epochs = 0.5\nclip = 0.25\nseed = 3\nbetas = [0.5, 0.75]\noffload = true")
    new = "--model", "gpt2/config.json", "--from-scratch", "--tokenizer", "tokenizer"
    assert train(*new, "--seed", 4, "--no-offload") == 0
    monkeypatch.chdir("tokenizer")
    written = settings.read(tmp_path / "out")
    expected = {"steps": 3, "clip": 0.25, "seed": 4, "offload": False, "lr": 5e-4}
    assert {key: written[key] for key in expected} == expected
    assert written["versions"]["transformers"] == transformers.__version__
    assert Recipe.read(tmp_path / "out", seed=5).betas == (0.5, 0.75)
    assert isoshard_command("train", "--config", "../out/settings.toml", "--out", "again") == 0
    assert weights("again") == weights("../out")
    assert Path("again/log.jsonl").read_bytes() == Path("../out/log.jsonl").read_bytes()
    assert settings.read(Path("again")) == written | {"out": str(Path("again").absolute())}


def test_a_tilde_in_a_config_is_the_home_folder(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run.toml").write_text('data = ["~/data.txt"]\nout = "~/out"\nmodel = "~/gpt2"')
    recipe = Recipe.read("run.toml")
    assert (recipe.data, recipe.out) == ([tmp_path / "data.txt"], tmp_path / "out")
    assert recipe.model == str(tmp_path / "gpt2")


def test_a_copy_of_the_loop_trains_as_the_command_does(train):
    """With pairs, whose packing the config leaves open."""
    Path("pairs.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 6)
    add_to_config("steps = 1\nsave-every = 1")
    copy = runpy.run_path(shutil.copy(loop.__file__, "mine.py"))
    recipe = copy["Recipe"].read("run.toml", data=[Path("pairs.jsonl")], out=Path("mine"))
    copy["fit"](recipe)
    assert train("--data", "pairs.jsonl") == 0 and weights("mine") == weights("out")
    with pytest.raises(InputError, match="holds an earlier run"):
        copy["fit"](recipe)


def test_the_loop_imports_only_what_the_reference_lists():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = re.findall(r"`(\w+)`", re.search(r"`isoshard\.train\.loop`.*", page)[0])
    source = Path(loop.__file__).read_text()
    for module, names in re.findall(r"(?:from|import) (isoshard\.\S+)(?: import (.*))?", source):
        used = names.split(", ") if module == "isoshard.train" else [module]
        assert {each.removeprefix("isoshard.train.") for each in used} <= set(listed)
    assert set(re.findall(r"(?<!from )isoshard\.(\w+)", source)) <= set(isoshard.__all__)


@pytest.mark.ranks(2, device="cpu")
def test_the_manuals_commands(train, isoshard_command, rank):
    """Folders with the models' names stand in for them."""
    manual = (ROOT / "docs/train.md").read_text(encoding="utf-8").replace("\\\n", "")
    if rank == 0:
        for name in set(re.findall(r"HuggingFaceTB/[\w-]+", manual)):
            write_model(name, "llama", **TINY)
        runpy.run_path(str(ROOT / "examples/make_chats.py"))
        Path("run.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])
        record = json.dumps({"text": "Some words to learn. " * 9}).encode()
        for path, content in ("web/a.jsonl", record), ("code/a.jsonl.gz", gzip.compress(record)):
            Path(path).parent.mkdir()
            Path(path).write_bytes(content)
    dist.barrier()
    for command in re.findall(r"^isoshard (.*)", manual, re.MULTILINE):
        assert isoshard_command(*shlex.split(command)) == 0
    assert (steps("pirate"), steps("trial")) == (12, 5)


def test_a_flag_for_steps_or_epochs_overrides_either_in_the_file(train):
    assert train("--epochs", 0.1) == 0 and steps("out") == 1
    assert "Give only one" in train("--epochs", 1, "--steps", 1)
    add_to_config("epochs = 9")
    assert train("--steps", 2) == 0 and steps("out") == 2
    assert Recipe(data=[], out=Path(), epochs=1.1, batch_size=1).for_data(100).steps == 110


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("batch_size = 2", 'has "batch_size", which is not an option. Did you mean "batch-size"?'),
        ("[training]\nsteps = 2", "with no [table]"),
        ("steps = 1.5", 'has 1.5 for "steps". Input should be a valid integer'),
        ("steps = true", 'has True for "steps"'),
        ("resume = 1", "valid boolean"),
        ("model = 7", "valid string"),
        ("betas = [0.9]", 'for "betas"'),
        ('schedule = "sine"', "'cosine', 'linear', 'wsd' or 'constant'"),
        ("steps = ", "Can't read run.toml as TOML: "),
        ("length = 9", "Can't read run.toml as TOML: "),
        ("betas = [0.9, 1.0]", "--betas must be"),
        ("epochs = 0", "--epochs must be above 0"),
        ("cooldown = 1", "is for --schedule wsd"),
        ('model = "gpt2"\nfrom-scratch = true\nlora = 2', "adapts a pretrained model"),
        ('model = "gpt2"\nfrom-scratch = true', "name a --tokenizer"),
    ],
)
def test_mistakes_in_a_config(train, line, complaint):
    add_to_config(line)
    assert complaint in train()


def test_a_value_out_of_range_and_a_missing_key(train, capsys):
    add_to_config("steps = 0")
    assert train() == 2 and "steps" in capsys.readouterr().err
    Path("run.toml").write_text("steps = 1")
    with pytest.raises(InputError, match='have no "data"'):
        Recipe.read(Path("run.toml"))


@pytest.mark.parametrize(
    "kind",
    [
        "gpt2",  # A parent makes its `c_proj` half as large.
        "apertus",  # Only a constructor sets its activations' parameters.
        "youtu",  # Its embedding is twice as large as the head that is tied to it would be.
    ],
)
def test_from_scratch_has_the_models_own_initialization(train, kind):
    if kind != "gpt2":
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
        transformers.AutoConfig.for_model(kind, **sizes, **SIZES).save_pretrained(kind)
    new = "--model", kind, "--from-scratch", "--tokenizer", "tokenizer"
    assert train(*new, "--lr", 0, "--steps", 1) == 0
    ours = transformers.AutoModelForCausalLM.from_pretrained("out")
    theirs = transformers.AutoModelForCausalLM.from_config(ours.config).state_dict()
    for name, weight in ours.state_dict().items():
        assert torch.allclose(weight.norm(), theirs[name].norm(), rtol=0.15), name
    assert transformers.AutoTokenizer.from_pretrained("out").eos_token == "<end>"
    assert ours.config.architectures == [type(ours).__name__]


def test_a_config_takes_the_special_tokens_of_another_tokenizer(train):
    word = byte_tokenizer().encode("o")[0]
    special = {"pad_token_id": word, "bos_token_id": word, "eos_token_id": word}
    transformers.LlamaConfig(**TINY, **SIZES | special).save_pretrained("llama")
    assert train("--model", "llama", "--from-scratch", "--tokenizer", "tokenizer") == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert model.get_input_embeddings().weight[word].all()
    for config in model.config, model.generation_config:
        assert (config.bos_token_id, config.eos_token_id) == (None, SIZES["eos_token_id"])


@pytest.mark.ranks(3, device="cpu")
def test_muon_with_split_layers_and_tokens(train, rank, capfd):
    if rank == 0:
        write_model("llama", "llama", **TINY)
    dist.barrier()
    flags = "--model", "llama", "--optimizer", "muon", "--slices", 3, "--lr", 0.01
    assert train(*flags, "--stage", 0) == train(*flags, "--tensor", 3, "--out", "split") == 0
    assert weights("split") == weights("out")
    assert train(*flags, "--tensor", 3, "--sequence-parallel", "--out", "tokens") == 0
    assert capfd.readouterr().out.count("Warning: slices: with sequence_parallel") == (rank == 0)
    logs = [Path(out, "log.jsonl").read_text().splitlines() for out in ("tokens", "out")]
    for ours, expected in zip(*(map(json.loads, log) for log in logs), strict=True):
        for key in "loss", "norm":
            assert ours[key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.ranks(2)
def test_muon_from_scratch_has_the_same_bits_on_any_layout(train):
    new = "--model", "gpt2", "--from-scratch", "--tokenizer", "tokenizer", "--optimizer", "muon"
    new += "--schedule", "constant", "--warmup", 0, "--resume"
    assert train(*new, "--out", "replicas", "--stage", 0) == 0
    assert train(*new, "--pipeline", 2, "--steps", 1, "--save-every", 1) == 0
    assert train(*new) == 0
    assert weights("out") == weights("replicas")


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_an_update_is_that_of_torchs_optimizers(name):
    def build():
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2, **SIZES)).eval()
        for param in model.parameters():
            param.data += 0.1  # A bias of 0 would not show decay.
        return model

    recipe = Recipe(data=[], out=Path(), optimizer=name, betas=(0.5, 0.75), weight_decay=0.3)
    model, plain = isoshard.shard(build(), exact=True), build()
    ours, theirs = build_optimizers(recipe, model), []
    for key, param in plain.named_parameters():
        options = {"lr": 0.01, "weight_decay": 0 if ".ln_" in key or "bias" in key else 0.3}
        if name == "muon" and ".c_" in key and "weight" in key:
            theirs.append(torch.optim.Muon([param], adjust_lr_fn="match_rms_adamw", **options))
        else:
            theirs.append(torch.optim.AdamW([param], betas=(0.5, 0.75), fused=True, **options))
    for tokens in torch.arange(32).view(2, 2, 1, 8):
        for each in model, plain:
            isoshard.forward_backward(each, tokens, lambda m, x: m(x, labels=x).loss)
        update(recipe, ours, 0.01)
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
    for param, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(param.full_tensor(), expected)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [5, 10, 10, 7.75, 3.25, 1]),
        ({"schedule": "linear", "final_lr": 4}, [5, 10, 10, 8, 6, 4]),
        ({"schedule": "constant"}, [5, 10, 10, 10, 10, 10]),
        ({"schedule": "wsd"}, [5, 10, 10, 10, 10, 1]),
        ({"schedule": "wsd", "steps": 4}, [5, 10, 10, 1]),
        ({"schedule": "wsd", "cooldown": 2, "final_lr": 0}, [5, 10, 10, 10, 5, 0]),
        ({"schedule": "wsd", "cooldown": 0}, [5, 10, 10, 10, 10, 10]),
        ({"schedule": "wsd", "cooldown": 99}, [5, 10, 10, 7, 4, 1]),
    ],
)
def test_schedules(options, rates):
    recipe = Recipe(data=[], out=Path(), warmup=2, lr=10, **{"steps": 6} | options)
    assert list(map(recipe.learning_rate, range(recipe.steps))) == pytest.approx(rates)


@pytest.mark.parametrize("commit", ["87bc1b5", "0d5247c"])
def test_a_checkpoint_with_one_parameter_group_resumes_with_its_moments(train, commit):
    """These commits wrote the folders, with this model, data and config."""

    def moments():
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        optimizer = torch.optim.AdamW([{"params": [param]} for param in model.parameters()])
        isoshard.load("out/checkpoint", model, optimizer)
        return [optimizer.state[param] for param in model.parameters()]

    write_model("base", "gpt2", n_layer=1, n_embd=4, n_head=2, n_positions=8)
    shutil.copytree(Path(__file__).parent / "releases" / commit, "out")
    before, flags = moments(), ("--model", "base", "--resume", "--save-every", 1, "--steps", 3)
    assert "--optimizer adamw, not muon" in train(*flags, "--optimizer", "muon")
    assert train(*flags) == 0 and steps("out") == 3
    for old, new in zip(before, moments(), strict=True):
        gradient = (new["exp_avg"] - 0.9 * old["exp_avg"]) / 0.1
        expected = 0.999 * old["exp_avg_sq"] + 0.001 * gradient**2
        torch.testing.assert_close(new["exp_avg_sq"], expected, rtol=1e-3, atol=1e-12)
        assert new["step"] == 3 and old["exp_avg"].any()
