"""What `isoshard train` leaves in its folder: the user's files, and a model like its base."""

import errno
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.language_models import SIZES, TEMPLATE, byte_tokenizer, write_model

import isoshard
from isoshard.checkpoint import saving
from isoshard.run import memory
from isoshard.train import base, output

TINY = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def train(isoshard_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("base", "llama", **TINY)
    Path("data.jsonl").write_text(json.dumps({"text": "Some words to learn."}))

    def run(out, *more, data="data.jsonl"):
        flags = "--model", "base", "--data", data, "--out", out, "--steps", 3, "--length", 8
        return isoshard_command("train", *flags, "--batch-size", 1, "--device", "cpu", *more)

    return run


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def outcome(folder):
    """Everything in a folder, but for random prefixes, their checksums, and times."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = []
    for path in Path(folder).rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        if "tfevents" in path.name:
            events = LegacyEventFileLoader(str(path)).Load()
            content = repr([(event.step, str(event.summary)) for event in events]).encode()
        if "timings" in path.name or "tfevents" in path.name:
            content = re.sub(rb'("seconds": |"timings/\w+"\\n *simple_value: )[^}]*', b"", content)
        unstable = r"isoshard-[0-9a-f]{16}|tfevents.*|\nout = .*|\"sha256\": ?\"\w+"
        name = re.sub(unstable, "", str(path.relative_to(folder)))
        found.append((name, re.sub(unstable.encode(), b"", content)))
    return sorted(found)


def states_of(folder, run):
    """Copies of the folder after each change that `run` makes, which is what a kill would leave."""
    calls = {"open", "close", "__exit__", "mkdir", "rmdir", "unlink", "link", "rename", "replace"}
    copies, last = [], None

    def watch(frame, event, function):
        nonlocal last
        if event != "c_return" or function.__name__ not in calls:
            return
        if function.__module__ in ("posix", "io", "_io") or hasattr(function.__self__, "fileno"):
            state = {path: path.is_file() and path.stat().st_size for path in folder.rglob("*")}
            if state != last and folder.exists():
                last = state
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))

    previous = sys.getprofile()
    sys.setprofile(watch)
    try:
        assert run() == 0
    finally:
        sys.setprofile(previous)
    return copies


def test_a_kill_at_any_point_and_a_resume_leave_the_same_folder(train, monkeypatch):
    monkeypatch.setattr(memory, "room", int)  # so that saves are on the thread that is watched
    flags = "--save-every", 1, "--keep", 1, "--eval-data", "data.jsonl", "--eval-every", 1
    flags += "--tensorboard", "--resume", "--steps", 2
    assert train("whole", "--steps", 1) == 0  # an earlier model, which is replaced
    copies = states_of(Path("whole"), lambda: train("whole", *flags))
    expected = outcome("whole")
    assert len(copies) > 60
    for copy in copies[::3]:
        assert train(copy, *flags) == 0, copy
        assert outcome(copy) == expected, copy


def test_the_users_logs_and_checkpoints_stay(train, capfd):
    shutil.copytree("base", "checkpoint-1")  # as Trainer names its own
    shutil.copy("data.jsonl", "eval.jsonl")
    Path("log.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    Path("tensorboard").mkdir()
    Path("tensorboard/events.out.tfevents.1.host").write_text("theirs")
    before = files(".")
    flags = "--model", "checkpoint-1", "--eval-data", "eval.jsonl", "--tensorboard", "--resume"
    flags += "--save-every", 1, "--keep", 1
    assert train(".", *flags, "--steps", 1) == 0
    assert "eval.jsonl is not a run's own" in capfd.readouterr().out
    Path("isoshard-checkpoint-1/notes.txt").write_text("the best so far")
    assert train(".", *flags) == 0
    assert before.items() <= files(".").items()
    kept = sorted(map(str, Path().glob("*checkpoint-*")))
    assert kept == ["checkpoint-1", "checkpoint-3", "isoshard-checkpoint-1"]
    assert len(Path("isoshard-log.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "model.safetensors", "model-00001-of-00002.safetensors"],
)
def test_a_model_file_that_is_not_ours_is_refused_before_training(train, name, capfd):
    assert train("out", "--steps", 1) == 0
    Path("out", name).write_text("theirs")
    before = {key: value for key, value in files("out").items() if not key.startswith(".")}
    capfd.readouterr()
    assert f"{name} is in the way" in train("out")
    assert "step 1" not in capfd.readouterr().out
    assert before.items() <= files("out").items()


def test_a_file_that_appears_during_the_run_stays_and_so_does_the_model(train, monkeypatch):
    def export(*args, **kwargs):
        Path("out/model.safetensors").write_text("theirs")
        original(*args, **kwargs)

    original = isoshard.export
    monkeypatch.setattr(isoshard, "export", export)
    assert "The model is in out/.isoshard/staging" in train("out")
    assert Path("out/model.safetensors").read_text() == "theirs"
    transformers.AutoModelForCausalLM.from_pretrained("out/.isoshard/staging")
    assert "A run clears" in train("out", "--model", "out/.isoshard/staging")
    staged = files("out/.isoshard/staging")
    assert "The model is in out/.isoshard/staging" in train("out")
    Path("out/model.safetensors").unlink()
    assert "is not finite" in train("out", "--lr", 1e30)
    assert staged.items() <= files("out").items()


def test_a_complete_model_is_published_after_a_kill(tmp_path):
    def stage(folder, model):
        folder.clear_staging()
        for name, content in model.items():
            (folder.staging / name).write_bytes(content)

    folder = output.Output(tmp_path / "out")
    stage(folder, {"config.json": b"1", "old.json": b"1", "model.safetensors": b"1"})
    folder.publish()
    stage(folder, new := {"config.json": b"2", "new.json": b"2", "model.safetensors": b"2"})
    _, *copies = states_of(folder.folder, lambda: folder.publish() or 0)  # but for an empty mark
    assert len(copies) > 10
    for copy in map(output.Output, copies):
        if copy.has_unpublished():
            copy.publish()
        assert {k: v for k, v in files(copy.folder).items() if not k.startswith(".")} == new


def test_large_files_are_not_hashed_and_an_edit_still_shows(train, monkeypatch):
    def file_digest(file, kind):
        assert not file.name.endswith(".safetensors")
        return original(file, kind)

    original, flags = output.hashlib.file_digest, ("--save-every", 1, "--resume", "--steps")
    monkeypatch.setattr(output.hashlib, "file_digest", file_digest)
    monkeypatch.setattr(output, "_HASHED_BYTES", 10_000)
    assert train("out", *flags, 1) == train("out", *flags, 2) == 0
    for aside in "earlier-model", "earlier-model-2":
        assert not Path("out", aside).exists()
        edited = Path("out/model.safetensors").read_bytes()[:-1] + b"x"
        Path("out/model.safetensors").write_bytes(edited)
        os.utime("out/model.safetensors", (1, 1))
        assert train("out", *flags, 2) == 0
        assert files("out")[f"{aside}/model.safetensors"] == edited


def unsupported(*args, **kwargs):
    raise OSError(errno.ENOSYS, "Function not implemented")


def test_the_folder_needs_no_rename_and_no_link(train, monkeypatch):
    def saved_step(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        return isoshard.load(folder, model)["step"]

    flags = "--save-every", 1, "--keep", 2, "--resume", "--schedule", "constant"
    assert train("usual", *flags) == 0
    for call in "rename", "replace", "link", "symlink":
        monkeypatch.setattr(os, call, unsupported)
    assert train("mounted", *flags, "--steps", 2) == train("mounted", *flags) == 0
    assert sorted(os.listdir("mounted")) == sorted(os.listdir("usual"))
    for name in "model.safetensors", "log.jsonl":
        assert files("mounted")[name] == files("usual")[name]
    assert [saved_step(f"mounted/checkpoint-{step}") for step in (2, 3)] == [2, 3]
    folder = output.Output(Path("mounted"))
    for copy in states_of(folder.folder, lambda: folder.keep(4, 1) or 0):
        for marker in copy.glob("checkpoint-*/*-committed"):
            assert saved_step(marker.parent) in (2, 3)
        for stub in copy.glob("checkpoint-*/manifest.json"):
            assert list(stub.parent.glob("*-committed"))


def test_a_folder_without_deletes_is_refused_before_training(train, monkeypatch, capfd):
    def unlink(path, **options):
        (unsupported if str(path).startswith("out/") else original)(path, **options)

    with monkeypatch.context() as patch:
        original = os.unlink
        patch.setattr(os, "unlink", unlink)
        assert "can't be deleted in out" in train("out")
    assert "step 1" not in capfd.readouterr().out


@pytest.mark.parametrize("lacks", [(), ("--packing",)], ids=["with packing", "before packing"])
def test_a_folder_of_the_first_version_resumes(train, monkeypatch, capfd, lacks):
    def capture(model, optimizer, extra, *args):
        identity = {key: value for key, value in extra["identity"].items() if key not in lacks}
        extra = {"step": extra["step"], "identity": identity | {"--lora on": "base/"}}
        return original(model, optimizer, extra, *args)

    original, flags = saving.capture, ("--save-every", 1, "--keep", 2, "--lora", 2, "--resume")
    with monkeypatch.context() as patch:
        patch.setattr(saving, "capture", capture)
        assert train("out", *flags, "--steps", 2) == 0
    shutil.rmtree("out/.isoshard")
    earlier = Path("out/model.safetensors").read_bytes()
    Path("other.jsonl").write_text(json.dumps({"text": "Other words to learn."}))
    assert "--data of checksum" in train("out", *flags, data="other.jsonl")
    assert train("out", *flags) == 0
    assert "order of the data changes" in capfd.readouterr().out
    assert Path("out/earlier-model/model.safetensors").read_bytes() == earlier
    assert sorted(p.name for p in Path("out").glob("checkpoint-*")) == [
        "checkpoint-2",
        "checkpoint-3",
    ]
    assert len(Path("out/log.jsonl").read_text().splitlines()) == 3


def test_lora_resumes_on_the_same_weights_wherever_they_are(train):
    flags = "--lora", 2, "--save-every", 1, "--resume"
    assert train("out", *flags, "--steps", 1) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.save_pretrained("moved", max_shard_size=5000)
    byte_tokenizer().save_pretrained("moved")
    assert train("out", *flags, "--steps", 2, "--model", "moved") == 0
    weights = {name: t.clone() for name, t in load_file("base/model.safetensors").items()}
    weights["model.norm.weight"][3] += 1e-6
    save_file(weights, "base/model.safetensors")
    assert "--lora on weights of checksum" in train("out", *flags)


def test_the_model_stops_where_it_was_taught_to(train):
    tokenizer = byte_tokenizer(TEMPLATE.replace("<end>", "<stop>"))
    tokenizer.add_tokens(["<stop>"], special_tokens=True)
    tokenizer.save_pretrained("base")
    config = transformers.LlamaConfig(**TINY, **SIZES | {"vocab_size": 258})
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    Path("chat.jsonl").write_text(json.dumps({"messages": CHAT}))
    assert train("out", "--steps", 25, "--lr", 0.03, "--length", 12, data="chat.jsonl") == 0
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    prompt = torch.tensor([tokenizer.encode("u:a<stop>\na:")])
    assert tokenizer.decode(model.generate(prompt, max_new_tokens=9)[0]).endswith("a:b<stop>")
    assert model.generation_config.eos_token_id == [256, 257]


def qwen():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 16}
    text = TINY | SIZES | {"layer_types": ["full_attention"], "head_dim": 16}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


def llama4():
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 32, "image_size": 28}
    vision |= {"num_attention_heads": 2, "vision_output_dim": 8}
    vision |= {"projector_input_dim": 8, "projector_output_dim": 8}
    text = TINY | SIZES | {"num_local_experts": 2, "intermediate_size_mlp": 8}
    config = transformers.AutoConfig.for_model("llama4", text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": sizes[key] for key in sizes for side in ("encoder", "decoder")}
    config = transformers.WhisperConfig(d_model=8, pad_token_id=0, **sizes, **SIZES)
    return transformers.WhisperForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "untrained", "said"),
    [
        (qwen, "visual|mtp", "model.visual, mtp.fc"),
        (llama4, "vision_model|multi_modal|mtp", "vision_model"),
        (whisper, r"encoder\.|mtp", "only the decoder"),
    ],
)
@pytest.mark.filterwarnings("ignore:The model has no use")
def test_the_output_serves_in_the_bases_place(train, capfd, monkeypatch, make, untrained, said):
    model = make().bfloat16()
    model.save_pretrained("base")
    before = {name: t.clone() for name, t in load_file("base/model.safetensors").items()}
    before["mtp.fc.weight"] = torch.randn(2, 2).bfloat16()
    save_file(before, "base/model.safetensors")
    Path("base/preprocessor_config.json").write_text('{"size": 3}')
    monkeypatch.setattr(base, "_FILE_BYTES", 10_000)
    assert train("out", "--export-dtype", "base", "--lr", 0.01, "--steps", 1) == 0
    assert said in capfd.readouterr().out
    after = {k: t for path in Path("out").glob("*.safetensors") for k, t in load_file(path).items()}
    assert {k: (t.shape, t.dtype) for k, t in after.items()} == {
        k: (t.shape, t.dtype) for k, t in before.items()
    }
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and not [name for name in changed if re.search(untrained, name)]
    for name in "config.json", "preprocessor_config.json":
        assert json.loads(files("out")[name]) == json.loads(files("base")[name])
    opened, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not report["missing_keys"] and opened.dtype == torch.bfloat16


@pytest.mark.parametrize("make", [qwen, llama4, whisper])
@pytest.mark.filterwarnings("ignore:The model has no use")
def test_an_adapter_serves_on_the_bases_architecture(train, make):
    import peft

    (model := make()).save_pretrained("base")
    flags = "--lora", 2, "--lr", 0.01, "--steps", 1
    assert train("merged", *flags) == train("out", *flags, "--adapter-only") == 0
    expected = type(model).from_pretrained("merged").state_dict()
    assert any(not torch.equal(t, expected[name]) for name, t in model.state_dict().items())
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path == "base"
    for adapted in (
        peft.PeftModel.from_pretrained(type(model).from_pretrained("base"), "out"),
        peft.AutoPeftModel.from_pretrained("out"),
    ):
        for name, tensor in adapted.merge_and_unload().state_dict().items():
            if ".layers." in name:  # AutoPeftModel fits the embedding to Qwen's tokenizer.
                torch.testing.assert_close(tensor, expected[name])


def test_the_code_that_configs_name_is_copied_and_not_run(train):
    code = {"modeling_x.py": "from .parts import Part", "parts.py": "from .modeling_x import X"}
    code |= {"processing_x.py": "raise SystemExit"}
    for name, text in code.items():
        Path("base", name).write_text(text)
    Path("outside.py").write_text("")
    classes = {"AutoModel": "modeling_x.X", "AutoA": "other/repo--a.A", "AutoB": "../outside.B"}
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"auto_map": classes}))
    Path("base/processor_config.json").write_text('{"auto_map": {"A": ["processing_x.P", null]}}')
    assert train("out", "--steps", 1) == 0
    assert {
        k: v.decode() for k, v in files("out").items() if k.endswith(".py")
    }.items() >= code.items()
    assert not list(Path("out").rglob("outside.py"))


def test_no_file_of_the_base_stays_mapped(train):
    import psutil

    kept = base.Base("base")
    assert kept.dtype == torch.float32
    assert not [each for each in psutil.Process().memory_maps() if os.getcwd() in each.path]


def test_a_quantized_model_is_refused(train):
    write_model("base", "llama", **TINY, quantization_config={"quant_method": "fp8"})
    assert "is quantized" in train("out")
