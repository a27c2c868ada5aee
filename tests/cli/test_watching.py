"""What `isoshard train` shows while it runs, and what it says when it fails."""

import gzip
import json
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from support.language_models import byte_tokenizer, write_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

import isoshard
from isoshard.cli import launch
from isoshard.launch.failure import Failure, RankError
from isoshard.train import forward, llama, progress, speed
from isoshard.transport import Group

TINY = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
TEXTS = ["aaaaaaaa", "bbbbbbbb", "ccccccc!", "dddddddd"]
BANG = 0  # the byte tokenizer's number for "!"


@pytest.fixture
def train(isoshard_command, tmp_path, monkeypatch, rank, world_size, device):
    monkeypatch.chdir(tmp_path)
    if rank == 0:
        Path("data.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
        write_model("base", "llama", **TINY)
    if world_size > 1:
        dist.barrier()
    flags = "train", "--data", "data.jsonl", "--out", "out", "--model", "base", "--length", 8
    flags += "--packing", "none", "--batch-size", 4, "--steps", 2, "--device", device.type
    return lambda *more: isoshard_command(*flags, "--dtype", "float32", *more)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_timings_go_to_their_file_and_to_tensorboard(train, capsys):
    flags = "--tensorboard", "--peak-tflops", 0.5, "--save-every", 2, "--log-every", 1, "--resume"
    assert train(*flags, "--steps", 1) == train(*flags, "--steps", 4) == 0
    said = capsys.readouterr().out
    assert re.search(r"step 3/4 .* tokens/s  MFU [\d.]+%  memory .*  0:00:\d\d left\n", said)
    assert "\x1b" not in said
    timings = lines_of("out/timings.jsonl")
    assert [each["step"] for each in timings] == [1, 2, 3, 4]
    for each in timings:
        assert each["tokens_per_second"] * each["seconds"] == pytest.approx(32)
        assert each["mfu"] == each["tflops_per_rank"] * 2
    board = EventAccumulator("out/tensorboard").Reload()
    for name in "tokens_per_second", "mfu":
        plotted = [event.value for event in board.Scalars(f"timings/{name}")]
        assert plotted == pytest.approx([each[name] for each in timings])


def test_a_terminal_gets_a_bar(train, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DRAW_SECONDS", 0)
    screen, device = pty.openpty()
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert train("--steps", 3) == 0
        terminal.write("END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(screen, 1 << 16)
    os.close(screen)
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", shown.decode())
    assert re.search(r"━.* 2/3 loss \d\.\d+  0:00:\d\d left", text)
    assert "step 3/3  loss" in text and "Wrote the model" in text


GEMMA4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
GEMMA4 |= {"num_experts": 4, "top_k_experts": 1, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {}), ("mixtral", {}), ("gemma4_text", GEMMA4)]
)
def test_the_flops_are_those_that_torch_counts(kind, more):
    config = transformers.AutoConfig.for_model(kind, **TINY, **more, vocab_size=32)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(8)[None]).logits.sum().backward()
    assert speed.flops_per_token(model, 8) * 8 == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_known_devices():
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"
    assert list(map(speed.peak_tflops, names)) == [989, 756, 312, None]


@pytest.mark.parametrize(("steps", "traced"), [(7, [3, 4, 5]), (2, [0, 1])])
@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_a_profile_has_a_few_steps(train, steps, traced):
    assert train("--profile", "--steps", steps, "--batch-size", 1) == 0
    [trace] = Path("out/profile").glob("rank0.*.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {event["name"] for event in events}
    assert {f"ProfilerStep#{step}" for step in traced} | {"aten::mm"} <= names
    assert "ProfilerStep#6" not in names


def with_hook(monkeypatch, name, hook):
    """`hook(output, marked)` replaces a module's output. `marked` is for the text with a "!"."""
    original, marked = forward.Forward.logits, [False]

    def logits(self, inputs, *more):
        marked[0] = bool((inputs == BANG).any())
        module = self.model.get_submodule(name)
        with module.register_forward_hook(lambda *call: hook(call[-1], marked[0]), prepend=True):
            return original(self, inputs, *more)

    monkeypatch.setattr(forward.Forward, "logits", logits)


def assert_names(message, cause):
    corpus = isoshard.Corpus(["data.jsonl"], tokenizer=byte_tokenizer(), length=8, packing="none")
    index = 1 + next(row for row in range(4) if "line 3" in corpus.origin(0, 4, 0, row))
    assert f"Step 1 has a value that is not finite, first in {cause}. " in message
    assert re.search(rf"micro-batch {index} of 4, from \S*data.jsonl, line 3\. ", message)
    assert "--lr" not in message and not list(Path("out").rglob("*.safetensors"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["--stage 3", "--pipeline 2", "--tensor 2", "--context 2"])
def test_a_value_that_is_not_finite_is_traced_on_any_layout(train, monkeypatch, rank, layout):
    flags = *layout.split(), "--save-every", 1
    with monkeypatch.context() as patch:
        name = "model.layers.0.post_attention_layernorm"
        with_hook(patch, name, lambda x, marked: x / 0 if marked else x)
        assert_names(train(*flags), f"the output of `{name}`")
    with monkeypatch.context() as patch:
        name = "model.layers.1.input_layernorm"  # The root of 0 has no finite derivative.
        with_hook(patch, name, lambda x, marked: x + (x * 0).abs().sqrt() if marked else x)
        assert_names(train(*flags), f"the gradient of `{name}.weight`")
    if rank == 0:
        weights = load_file("base/model.safetensors")
        weights["model.embed_tokens.weight"][BANG, 0] = torch.nan
        save_file(weights, "base/model.safetensors", metadata={"format": "pt"})
    dist.barrier()
    assert_names(train(*flags), "the weight `model.embed_tokens.weight`")


def test_a_fault_that_does_not_repeat_points_to_the_device(train, monkeypatch):
    faults = [torch.nan]
    with_hook(monkeypatch, "model.norm", lambda x, bad: x * faults.pop() if bad and faults else x)
    assert "a device may be faulty" in train()


def test_the_save_before_a_divergence_stays(train):
    message = train("--lr", 1e30, "--save-every", 1, "--steps", 5)
    step = int(re.search(r"Step (\d) has .* Lower --lr", message)[1])
    assert len(lines_of("out/log.jsonl")) == step - 1
    assert "Raise --steps" not in str(train("--resume", "--steps", step - 1))
    assert all(each.isfinite().all() for each in load_file("out/model.safetensors").values())


@pytest.mark.ranks(2, device="cpu")
def test_a_rank_that_keeps_the_other_waiting_is_named(monkeypatch, rank):
    clock = iter([0, 10, 20, 30])
    monkeypatch.setattr(speed, "time", type("Clock", (), {"perf_counter": clock.__next__}))
    ranks, waits, warnings = Group.world(), speed.Waits(), []
    before = ranks.waited
    ranks.any(False)
    assert ranks.waited > before
    for seconds in [(0, 0), (2, 0), (8, 1), (14, 2)]:
        monkeypatch.setattr(Group, "waited", seconds[rank])
        warnings.append(waits.check())
    assert warnings[:2] == [None, None] and warnings[3] is None
    assert "rank 1 kept the others waiting for 5.0 of the last 10.0 s" in warnings[2]


def test_running_out_of_memory_gets_the_flags_that_are_left(train, monkeypatch):
    def on_device(*_, **__):
        raise torch.OutOfMemoryError("Tried to allocate 2 GiB. If reserved but unallocated...")

    monkeypatch.setattr(llama.Llama, "forward", on_device)
    message = train("--model", "small", "--stage", 1, "--micro-batch-size", 2)
    flags = "--checkpoint-activations --stage --micro-batch-size --dtype --offload --context"
    assert re.findall(r"--[a-z-]+", message) == [*flags.split(), "--length"]
    assert "Rank 0 ran out of memory" in message and "2 GiB" in message
    monkeypatch.setattr(llama.Llama, "forward", lambda *_, **__: torch.empty(1 << 60, device="cpu"))
    message = train("--model", "small", "--checkpoint-activations")
    assert "on the host" in message and re.findall(r"--[a-z-]+", message) == ["--length"]


def test_a_rank_that_the_kernel_kills_gets_them_too(train, monkeypatch):
    def killed(*_, **__):
        raise RankError(2, [Failure.from_death(1, -signal.SIGKILL)], {})

    monkeypatch.setattr(launch, "run", killed)
    assert re.search(r"Rank 1 was killed.*--checkpoint-activations.*--lora", train(), re.DOTALL)
