"""The host memory and disk that `isoshard.check` takes for a pretrained language model.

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


def train(name, engine):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    vocabulary = model.config.vocab_size
    model = (
        torch.nn.parallel.DistributedDataParallel(model)
        if engine == "ddp"
        else isoshard.shard(model)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(0)
    while True:
        tokens = torch.randint(vocabulary, (2, 16)).chunk(dist.get_world_size())[dist.get_rank()]
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def sample(folder, peaks, done):
    """Summed PSS of this process and its descendants, and the size of the records."""
    while not done.wait(0.5):
        with contextlib.suppress(psutil.Error, OSError):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory = sum(each.memory_full_info().pss for each in family)
            disk = sum(path.stat().st_size for path in folder.rglob("*.bin"))
            peaks[:] = map(max, peaks, (memory, disk))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--engine", choices=["isoshard", "ddp"], default="ddp")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args(arguments)
    peaks, done, start = [0, 0], threading.Event(), time.monotonic()

    def so_far():
        seconds = time.monotonic() - start
        return f"peak memory {peaks[0] / 1e9:.1f} GB, disk {peaks[1] / 1e9:.1f} GB, {seconds:.0f} s"

    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        threading.Thread(target=sample, args=(Path(tempfile.tempdir), peaks, done)).start()
        try:
            report = isoshard.check(
                partial(train, options.model, options.engine),
                steps=options.steps,
                progress=lambda run: print(f"{so_far()}; next: {run}", flush=True),
            )
        finally:
            done.set()
    print(report)
    print(so_far())


if __name__ == "__main__":
    main()
