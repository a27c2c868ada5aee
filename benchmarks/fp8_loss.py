"""Train the built-in model in fp32 and with each FP8 wire format, and chart the losses.

    python benchmarks/fp8_loss.py [--steps 500] [--chart docs/fp8-loss.svg]

The chart needs matplotlib. Runs that are in --runs go on from where they stopped.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import numpy as np

COMMON = "--ranks 2 --no-exact --micro-batch-size 4 --log-every 50 --save-every 50 --resume"
RUNS = {
    "fp32": [],
    "fp8": ["--gather-format", "fp8", "--reduce-format", "fp8"],
    "mxfp8": ["--gather-format", "mxfp8", "--reduce-format", "mxfp8"],
}
STYLES = {"fp32": ("#222222", "-"), "fp8": ("#0072b2", "--"), "mxfp8": ("#d55e00", ":")}


def losses(name, folder, steps, seed):
    data, out = folder / "manual.txt", folder / f"{name}-{steps}-{seed}"
    data.write_text("\n".join(topics.values()), encoding="utf-8")
    if not (out / "model.safetensors").exists():
        options = ["--data", data, "--out", out, "--steps", steps, "--seed", seed, *RUNS[name]]
        command = [sys.executable, "-m", "isoshard", "train", *options]
        subprocess.run([*map(str, command), *COMMON.split()], check=True)
    lines = (out / "log.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["loss"] for line in lines])


def chart(curves, window, path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "isoshard", "font.size": 10}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 5), layout="constrained")
    for name, curve in curves.items():
        steps, (color, style) = np.arange(len(curve)) + window, STYLES[name]
        top.plot(steps, curve, style, color=color, label=name)
        bottom.plot(steps, 100 * (curve / curves["fp32"] - 1), style, color=color)
    bottom.axhspan(-1, 1, color="#eeeeee", zorder=0)
    top.set(title="Training loss with weights and gradients sent in FP8")
    top.set(ylabel=f"nats a byte, mean of {window} steps")
    bottom.set(xlabel="step", ylabel="% above fp32 (shaded: ±1%)")
    top.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, default=Path("docs/fp8-loss.svg"))
    parser.add_argument("--runs", type=Path, help="a folder in which to keep the runs")
    args = parser.parse_args()
    window = min(20, args.steps)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.runs or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        raw = {name: losses(name, folder, args.steps, args.seed) for name in RUNS}
    curves = {name: np.convolve(raw[name], np.ones(window), "valid") / window for name in raw}
    print(f"\nMean loss of the last {window} steps:")
    for name, curve in curves.items():
        print(f"{name:6} {curve[-1]:.4f} {curve[-1] / curves['fp32'][-1] - 1:+.2%}")
    chart(curves, window, args.chart)


if __name__ == "__main__":
    main()
