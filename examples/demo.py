"""Train the built-in model on Python's own manual, on 1 rank and then on 2, and compare.

Halfway through the second run, one rank is killed.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from safetensors.numpy import load_file

STEPS = sys.argv[1] if len(sys.argv) > 1 else "60"
# Both runs need the same kind of device. If there is one GPU, the two ranks share it.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
killed = threading.Event()


def kill_a_rank(log):
    while not log.exists() or log.read_text().count("\n") < int(STEPS) // 2:
        time.sleep(0.01)
    started = psutil.Process().children(recursive=True)
    # Ranks are forks of one server, so the newest process with its command line is a rank.
    forks = [p for p in started if "launch.forkserver" in str(p.as_dict(["cmdline"]))]
    rank = max(forks, key=psutil.Process.create_time)
    print(f"\n$ kill -9 {rank.pid}  # one of the two ranks", flush=True)
    rank.kill()
    killed.set()


with tempfile.TemporaryDirectory() as folder:
    data = Path(folder, "manual.txt")
    data.write_text("\n".join(topics.values()), encoding="utf-8")
    weights = []
    for ranks in "1", "2":
        out = Path(folder, f"ranks-{ranks}")
        options = ["--ranks", ranks, "--device", DEVICE, "--steps", STEPS]
        options += ["--data", str(data), "--out", str(out)]
        if ranks == "2":
            options += ["--max-restarts", "1", "--snapshot-seconds", "1"]
            threading.Thread(target=kill_a_rank, args=[out / "log.jsonl"], daemon=True).start()
        print("\n$ isoshard train", *options, flush=True)
        subprocess.run([sys.executable, "-m", "isoshard", "train", *options], check=True)
        weights.append(load_file(out / "model.safetensors"))
    losses = [json.loads(line)["loss"] for line in (out / "log.jsonl").read_text().splitlines()]

if not killed.is_set():
    sys.exit("The run ended before a rank could be killed. Ask for more steps.")
alone, sharded = weights
different = sum((alone[name].view("i4") != sharded[name].view("i4")).sum() for name in alone)
total = sum(tensor.size for tensor in alone.values())
print(f"\nThe loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
print(f"Between 1 rank and 2 with a kill, {different:,} of {total:,} weights differ in any bit.")
sys.exit(1 if different or losses[-1] >= losses[0] else 0)
