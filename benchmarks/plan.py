"""The peak that `isoshard plan` predicts, beside that of `isoshard train` run with its flags.

Four CPU ranks train for two steps on the `collective` transport, and without the host's buffer
pool, as accelerators do. The peak is that of live tensors, from loading to the last step.
"""

import argparse
import contextlib
import gc
import io
import json
import shlex
import tempfile
import time
import weakref
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import tokenizers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import isoshard
from isoshard.cli import app
from isoshard.cli.plan import commands
from isoshard.cli.plan.job import Cluster, JobSpec, Layout
from isoshard.cli.plan.search import Planner
from isoshard.layout import cuts
from isoshard.runtime import internals
from isoshard.train.recipe import Dtype, Packing

SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 704, "vocab_size": 4096}
MODELS = {
    "llama": {},
    "gemma2": {},  # whose ends are tied, and whose logits are capped
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
BF16 = {"dtype": Dtype.bfloat16}
CHECKPOINTED = {"checkpoint_activations": True}
CASES = [
    ("llama", Layout(shard=4), BF16),
    ("llama", Layout(shard=4), {"length": 512, "checkpoint_activations": True}),
    ("llama", Layout(shard=4), {"lora": 8, "packing": Packing.apart, **BF16}),
    ("llama", Layout(shard=4, stage=0), {}),
    ("llama", Layout(shard=4, stage=1), {"batch_size": 12, "exact": False, **BF16}),
    ("llama", Layout(shard=4, stage=2), {"batch_size": 8, **BF16}),
    ("llama", Layout(replicate=2, shard=2), {}),
    ("llama", Layout(replicate=2, shard=2), {"exact": False, "fused_loss": False, **BF16}),
    ("llama", Layout(shard=2, tensor=2), {"micro_batch_size": 2}),
    ("llama", Layout(shard=2, context=2), {"length": 512, "batch_size": 2}),
    ("llama", Layout(pipeline=4, stage=0), {"batch_size": 6}),
    ("llama", Layout(pipeline=2, shard=2, stage=1, interleave=True), {"batch_size": 8}),
    ("gemma2", Layout(pipeline=2, shard=2), BF16),
    ("qwen3_moe", Layout(shard=4), {}),
    ("qwen3_moe", Layout(shard=4, expert_parallel=True), BF16),
    ("qwen3_moe", Layout(shard=4, expert_parallel=True), {"length": 512, **CHECKPOINTED}),
    ("qwen3_moe", Layout(context=4), {"length": 2048, "batch_size": 1, "packing": Packing.apart}),
    ("qwen3_moe", Layout(context=4, expert_parallel=True), {"length": 2048, **CHECKPOINTED}),
    ("llama", Layout(context=2, tensor=2), {"length": 1024, "batch_size": 1}),
    ("llama", Layout(shard=2, context=2, context_slices=4), {"length": 512, "batch_size": 2}),
    ("llama", Layout(pipeline=2, context=2), {"length": 512}),
    ("small", Layout(shard=4), {"length": 512}),
    ("llama", Layout(shard=4, stage=2), {}),
]
# With these limits, the models' matrices travel as a large model's do: alone, or in pieces.
MINIATURE = {"ALONE_BYTES": 1 << 12, "HUGE_BYTES": 1 << 20, "PIECE_BYTES": 1 << 19}


class LiveBytes(TorchDispatchMode):
    """Reads every live storage's size after each operation, since the engine resizes them."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakValueDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if internals.faking():  # DTensor is working out a shape
            return op(*args, **(kwargs or {}))
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, result)):
            is_plain = (
                getattr(type(leaf), "__torch_dispatch__", 0) is torch.Tensor.__torch_dispatch__
            )
            if is_plain and leaf.is_cpu and leaf.untyped_storage().resizable():  # no mapped file
                self._live[id(leaf.untyped_storage())] = leaf.untyped_storage()
        if not op.is_view:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live.values()))
        return result


def write_files(folder, kinds, sizes=SIZES):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    for kind in MODELS.keys() & kinds:
        config = transformers.AutoConfig.for_model(kind, **sizes, **MODELS[kind])
        torch.manual_seed(0)  # a router's weights decide each rank's load
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)
        tokenizer.save_pretrained(folder / kind)
    lines = (json.dumps({"text": text}) for text in topics["assignment"].split("\n\n"))
    (folder / "data.jsonl").write_text("\n".join(lines))


def limits(miniature):
    return mock.patch.multiple(cuts, **MINIATURE) if miniature else contextlib.nullcontext()


def predict(folder, kind, layout, options, miniature):
    """The peak, and the flags that `plan` prints."""
    model = str(folder / kind) if kind in MODELS else kind
    options = options | {"context_slices": layout.context_slices}
    job = JobSpec(**{"model": model, "length": 128, "batch_size": 4, "device": "cpu"} | options)
    with limits(miniature):
        planner = Planner(job, Cluster(ranks=layout.ranks))
        peak = planner.estimate(layout).memory.peak
    flags = commands.job_flags(job, fused_loss=planner.whole.fused_loss)
    flags += " --packing apart" * (job.packing is Packing.apart)
    return peak, f"{flags} {commands.layout_flags(layout)}"


def measure(folder, flags, miniature):
    """This rank's peak."""
    gc.collect()
    arguments = ["train", "--data", folder / "data.jsonl", "--out", folder / "out", "--steps", 2]
    arguments += ["--transport", "collective", *shlex.split(flags)]
    with (
        limits(miniature),
        mock.patch("isoshard.transport.pool.SMALLEST_BYTES", 1 << 62),
        mock.patch("isoshard.train.saving.export"),
        contextlib.redirect_stdout(io.StringIO()),
        LiveBytes() as live,
    ):
        app(list(map(str, arguments)), standalone_mode=False)
    return live.peak


def measure_all(folder, runs):
    return [measure(folder, *run) for run in runs]


def compare(folder, cases, miniatures=(False, True)):
    """Each run's flags, whether it is a miniature, and its predicted and measured peaks."""
    runs = [(*predict(folder, *case, each), each) for case in cases for each in miniatures]
    peaks = isoshard.spawn(measure_all, cases[0][1].ranks, folder, [run[1:] for run in runs])
    for (predicted, flags, miniature), *measured in zip(runs, *peaks, strict=True):
        yield flags.replace(f"{folder}/", ""), miniature, predicted, max(measured)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", action="store_true", help="time the plan for llama-70b instead")
    if parser.parse_args().time:
        flags = (
            "--model llama-70b --ranks 64 --memory 80GB --dtype bfloat16 --checkpoint-activations"
        )
        app(["plan", *flags.split()], standalone_mode=False)
        print(f"{time.process_time():.0f} s of processor time, imports included")
        return
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), MODELS)
        for flags, miniature, predicted, measured in compare(Path(name), CASES):
            sizes = (
                f"{predicted / 1e6:6.1f} ÷ {measured / 1e6:6.1f} MB = {predicted / measured:.3f}"
            )
            print(sizes, flags, "(miniature)" * miniature)


if __name__ == "__main__":
    main()
