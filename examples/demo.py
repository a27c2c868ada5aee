"""Train the built-in model on Python's own manual, on 1 rank and then on 2, and compare."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.numpy import load_file

STEPS = sys.argv[1] if len(sys.argv) > 1 else "60"
# Both runs need the same kind of device. If there is one GPU, the two ranks share it.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

with tempfile.TemporaryDirectory() as folder:
    data = Path(folder, "manual.txt")
    data.write_text("\n".join(topics.values()), encoding="utf-8")
    weights = []
    for ranks in "1", "2":
        out = Path(folder, f"ranks-{ranks}")
        options = ["--ranks", ranks, "--device", DEVICE, "--steps", STEPS]
        options += ["--data", str(data), "--out", str(out)]
        print("\n$ isoshard train", *options, flush=True)
        subprocess.run([sys.executable, "-m", "isoshard", "train", *options], check=True)
        weights.append(load_file(out / "model.safetensors"))
    losses = [json.loads(line)["loss"] for line in (out / "log.jsonl").read_text().splitlines()]

alone, sharded = weights
different = sum((alone[name].view("i4") != sharded[name].view("i4")).sum() for name in alone)
total = sum(tensor.size for tensor in alone.values())
print(f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
print(f"Between 1 rank and 2, {different:,} of {total:,} weights differ in any bit.")
sys.exit(1 if different or losses[-1] >= losses[0] else 0)
