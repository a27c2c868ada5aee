"""The time, host memory and disk that `isoshard.check` takes for a pretrained language model.

python benchmarks/check_memory.py --engine ddp
"""

import argparse
import contextlib
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import isoshard
from isoshard.launch.launcher import Launcher


def train(options):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    vocabulary = model.config.vocab_size
    wrap = torch.nn.parallel.DistributedDataParallel if options.engine == "ddp" else isoshard.shard
    model = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(0)
    for batch in torch.randint(vocabulary, (options.steps, 2, options.length)):
        tokens = batch.chunk(dist.get_world_size())[dist.get_rank()]
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def sample(folder, peaks, done):
    """Summed PSS of this process and its descendants, and the size of the records."""
    while not done.wait(1):
        with contextlib.suppress(psutil.Error, OSError):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory = sum(each.memory_full_info().pss for each in family)
            disk = sum(path.stat().st_size for path in folder.rglob("*"))
            peaks[:] = map(max, peaks, (memory, disk))


def timed(function, *args, **kwargs):
    start = time.monotonic()
    return function(*args, **kwargs), time.monotonic() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--engine", choices=["isoshard", "ddp"], default="ddp")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--length", type=int, default=256, help="of each rank's one sequence")
    options = parser.parse_args(arguments)
    peaks, done, runs = [0, 0], threading.Event(), []

    def begin(run):
        runs.append(run)
        print(f"{run}, at {time.monotonic() - start:.0f} s", flush=True)

    with Launcher():
        # The first of these also fills the page cache.
        plain = {ranks: timed(isoshard.spawn, train, ranks, options)[1] for ranks in (1, 2, 1)}
        with tempfile.TemporaryDirectory() as tempfile.tempdir:
            threading.Thread(target=sample, args=(Path(tempfile.tempdir), peaks, done)).start()
            start, check = time.monotonic(), partial(isoshard.check, partial(train, options))
            try:
                report, seconds = timed(check, steps=options.steps, progress=begin)
            finally:
                done.set()
                tempfile.tempdir = None
    needed = sum(plain[2 if run.startswith("2 ranks") else 1] for run in runs)
    print(report)
    print(
        f"{seconds:.0f} s, {seconds / needed:.2f}× its {len(runs)} runs unobserved ({needed:.0f} s)"
    )
    print(f"peak memory {peaks[0] / 1e9:.1f} GB, disk {peaks[1] / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
