"""Tokens a second of whole training jobs on one device, beside their FSDP2 twins.

python benchmarks/throughput.py [--size 1b|cpu|tiny] [--device cuda] [JOB ...]

  chats    `isoshard train` on packed chats, with no flags but the sizes, and so exact
  text     the same on plain text
  experts  chats, with a mixture of experts
  lora     chats, with adapters of rank 16
  trainer  chats in transformers' Trainer, after `enable(exact=True)`, with deterministic kernels
  lengths  `isoshard train` on short chats, at a sixteenth of the length and at all of it

A twin gets the same model and batches, and may use nondeterministic kernels. On an accelerator all
compute in bf16 over fp32 weights. All clip, and step fused AdamW. Each line has a process of its
own, and the first steps, which compile, are not timed.
"""

import argparse
import contextlib
import functools
import io
import json
import os
import random
import re
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import tokenizers
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

import isoshard
from isoshard.cli import app
from isoshard.launch.launcher import Launcher
from isoshard.runtime.device import preferred_type
from isoshard.train import models

JOBS = "chats", "text", "experts", "lora", "trainer", "lengths"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
LORA_RANK = 16


@dataclass(frozen=True)
class Size:
    width: int
    blocks: int
    heads: int
    vocabulary: int
    length: int
    batch: int
    micro: int
    steps: int  # that are timed, after as many that are not


SIZES = {
    "1b": Size(2048, 16, 32, 128256, length=4096, batch=8, micro=2, steps=4),  # Llama 3.2's
    "cpu": Size(256, 4, 4, 8192, length=8192, batch=1, micro=1, steps=2),
    "tiny": Size(32, 1, 4, 64, length=256, batch=2, micro=1, steps=1),
}


def prepare(folder, size, with_experts):
    """Models with random weights, a tokenizer of whole words, and data."""
    special = ["end", "user", "assistant"]
    words = [*special, *(f"w{number}" for number in range(size.vocabulary - len(special)))]
    numbers = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="end", chat_template=TEMPLATE
    )
    shape = {
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_hidden_layers": size.blocks,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads // 4,
        "vocab_size": size.vocabulary,
        "max_position_embeddings": 2 * size.length,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    configs = {"dense": transformers.LlamaConfig(**shape)}
    if with_experts:
        experts = {"num_experts": 16, "num_experts_per_tok": 4, "output_router_logits": True}
        configs["experts"] = transformers.Qwen3MoeConfig(
            **shape, **experts, moe_intermediate_size=size.width // 4
        )
    for name, config in configs.items():
        with isoshard.init():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    draw, tokens = random.Random(0), 2 * size.steps * size.batch * size.length

    def passage(count):
        return " ".join(draw.choices(words[len(special) :], k=count))

    (folder / "text.txt").write_text(passage(tokens + 1))
    for name, longest in ("chats", size.length // 8), ("short", size.length // 32):
        with (folder / f"{name}.jsonl").open("w") as file:
            for _ in range(2 * tokens // longest):
                count = draw.randrange(longest // 8, longest)
                turns = {"user": passage(count // 8 + 1), "assistant": passage(count)}
                messages = [{"role": role, "content": said} for role, said in turns.items()]
                print(json.dumps({"messages": messages}), file=file)


def paths(folder, job):
    data = {"text": "text.txt", "lengths": "short.jsonl"}.get(job, "chats.jsonl")
    return folder / ("experts" if job == "experts" else "dense"), folder / data


def batches(folder, size, job):
    """Each step's inputs, targets and positions, as `isoshard train` makes them."""
    model, data = paths(folder, job)
    corpus = isoshard.Corpus(
        [data], models.tokenizer_of(str(model)), length=size.length, cache=folder / "tokens"
    )
    found = [corpus.batch(step, size.batch, seed=0) for step in range(2 * size.steps)]
    return [(x[:, :-1], x[:, 1:], None) if job == "text" else x.unbind(1) for x in found]


class Clock(transformers.TrainerCallback):
    def __init__(self, size):
        self.size, self.times = size, []

    def on_step_end(self, *_, **__):
        torch.get_device_module(isoshard.init()).synchronize()
        self.times.append(time.perf_counter())

    def speed(self):
        size = self.size
        return size.steps * size.batch * size.length / (self.times[-1] - self.times[size.steps - 1])


def run_train(folder, size, job):
    model, data = paths(folder, job)
    with tempfile.TemporaryDirectory(dir=folder) as out:
        options = {"model": model, "data": data, "out": out, "export-dtype": "base"}
        options |= {"length": size.length, "batch-size": size.batch, "micro-batch-size": size.micro}
        options |= {"steps": 2 * size.steps, "log-every": size.steps}
        if job == "lora":
            options["lora"] = LORA_RANK
        with contextlib.redirect_stdout(io.StringIO()) as said:
            app(["train", *(f"--{k}={v}" for k, v in options.items())], standalone_mode=False)
    return float(re.findall(r"([\d,]+) tokens/s", said.getvalue())[-1].replace(",", ""))


def run_fsdp2(folder, size, job, compiled=False, attention=None):
    device, clock = isoshard.init(), Clock(size)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        paths(folder, job)[0], dtype=torch.float32, attn_implementation=attention
    ).train()

    def cross_entropy(logits, targets):
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    loss_of = torch.compile(cross_entropy) if compiled else cross_entropy
    blocks = list(model.model.layers)
    if job == "lora":
        model = models.with_lora(model, LORA_RANK)
    torch._dynamo.config.recompile_limit = 4 * len(blocks)  # each mixture's block has a graph
    for block in blocks if compiled else ():
        block.compile(dynamic=False)
    policy = MixedPrecisionPolicy(None if device.type == "cpu" else torch.bfloat16, torch.float32)
    for module in *blocks, model:
        fully_shard(module, mp_policy=policy)
    trained = [param for param in model.to(device).parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    for batch in batches(folder, size, job):
        batch = [None if each is None else each.to(device) for each in batch]
        for start in range(0, size.batch, size.micro):
            inputs, targets, positions = (
                None if each is None else each[start : start + size.micro] for each in batch
            )
            output = model(input_ids=inputs, position_ids=positions, use_cache=False)
            loss = loss_of(output.logits, targets)
            if job == "experts":
                loss = loss + model.config.router_aux_loss_coef * output.aux_loss
            del output
            (loss * size.micro / size.batch).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
    return clock.speed()


def run_trainer(folder, size, job, exact=False, attention=None):
    on_cpu, clock = isoshard.init().type == "cpu", Clock(size)
    if exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        isoshard.integrations.accelerate.enable(exact=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        paths(folder, job)[0], dtype=torch.float32, attn_implementation=attention
    )
    rows = [
        {"input_ids": inputs, "labels": targets.roll(1), "position_ids": positions}
        for batch in batches(folder, size, job)
        for inputs, targets, positions in zip(*batch, strict=True)
    ]
    arguments = transformers.TrainingArguments(
        folder / "trainer",
        max_steps=2 * size.steps,
        per_device_train_batch_size=size.micro,
        gradient_accumulation_steps=size.batch // size.micro,
        bf16=not on_cpu,
        use_cpu=on_cpu,
        fsdp=True,  # on CPU, accelerate drops it unless isoshard is enabled
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock]).train()
    return clock.speed()


def lines(job, size, device):
    """By name: a function, its size and its options. Ours is first, and the plainest twin next."""
    flex = {"attention": "flex_attention"}
    if job == "lengths":
        short = replace(
            size, length=size.length // 16, batch=16 * size.batch, micro=16 * size.micro
        )
        return {f"length {each.length}": (run_train, each, {}) for each in (size, short)}
    if job == "trainer":
        found = {"isoshard": (run_trainer, size, {"exact": True}), "FSDP2": (run_trainer, size, {})}
        tuned = {"FSDP2, flex": (run_trainer, size, flex)}
    else:
        found = {"isoshard": (run_train, size, {}), "FSDP2": (run_fsdp2, size, {})}
        tuned = {
            "FSDP2, compiled": (run_fsdp2, size, {"compiled": True}),
            "FSDP2, compiled, flex": (run_fsdp2, size, {"compiled": True, **flex}),
        }
    return found if device == "cpu" else found | tuned


def measure(function, *args, **options):
    speed, device = function(*args, **options), isoshard.init()
    peak = 0 if device.type == "cpu" else torch.accelerator.max_memory_allocated()
    return speed, peak / 2**30


def main(args, folder):
    size, failed = SIZES[args.size], False
    launch = {"device": args.device, "timeout": 3600}
    isoshard.spawn(prepare, 1, folder, size, "experts" in args.jobs, **launch)
    print("| job | line | tokens a second | GiB | the job's first line ÷ this one |")
    print("| --- " * 5 + "|")
    for job in args.jobs:
        ours = None
        for index, (name, (run, sized, options)) in enumerate(
            lines(job, size, args.device).items()
        ):
            try:
                call = functools.partial(measure, run, folder, sized, job, **options)
                [(speed, memory)] = isoshard.spawn(call, 1, **launch)
            except Exception as error:  # the other lines are still worth their time
                print(f"{job}, {name}: {error}", file=sys.stderr)
                failed = True
                continue
            ours = speed if index == 0 else ours
            ratio = f"{ours / speed:.2f}" if ours else ""
            print(f"| {job} | {name} | {speed:,.0f} | {memory:.1f} | {ratio} |", flush=True)
    sys.exit(int(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=JOBS)
    parser.add_argument("--device", default=preferred_type())
    parser.add_argument("--size", choices=SIZES, help="default: 1b, or cpu on CPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"{unknown.pop()} is not one of the jobs: {', '.join(JOBS)}")
    arguments.size = arguments.size or ("cpu" if arguments.device == "cpu" else "1b")
    with tempfile.TemporaryDirectory() as scratch, Launcher(["throughput"]):  # to import it once
        main(arguments, Path(scratch))
