"""Train the built-in model with FP8 on the wire or in its products, and chart the losses.

    python benchmarks/fp8_loss.py {wire,products} [--steps N] [--chart FILE]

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

COMMON = "--log-every 50 --save-every 50 --resume"
# The first run of each is the baseline.
COMPARISONS = {
    "wire": {
        "title": "Training loss with weights and gradients sent in FP8",
        "chart": "docs/fp8-loss.svg",
        "options": "--ranks 2 --no-exact --micro-batch-size 4",
        "runs": {
            "fp32": "",
            "fp8": "--gather-format fp8 --reduce-format fp8",
            "mxfp8": "--gather-format mxfp8 --reduce-format mxfp8",
        },
    },
    "products": {
        "title": "Training loss with the blocks' linear layers multiplied in FP8",
        "chart": "docs/fp8-products-loss.svg",
        "options": "--dtype bfloat16 --micro-batch-size 8",
        "runs": {"bf16": "", "fp8": "--matmul-format fp8 --matmul-min-features 128"},
    },
}
STYLES = [("#222222", "-"), ("#0072b2", "--"), ("#d55e00", ":")]


def losses(options, out, steps, seed):
    data = out.with_name("manual.txt")
    data.write_text("\n".join(topics.values()), encoding="utf-8")
    if not (out / "model.safetensors").exists():
        arguments = ["--data", data, "--out", out, "--steps", steps, "--seed", seed]
        command = [sys.executable, "-m", "isoshard", "train", *map(str, arguments)]
        subprocess.run([*command, *COMMON.split(), *options.split()], check=True)
    lines = (out / "log.jsonl").read_text().splitlines()
    return np.array([json.loads(line)["loss"] for line in lines])


def chart(curves, window, title, path):
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "isoshard", "font.size": 10}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 5), layout="constrained")
    baseline = next(iter(curves))
    for (name, curve), (color, style) in zip(curves.items(), STYLES, strict=False):
        steps = np.arange(len(curve)) + window
        top.plot(steps, curve, style, color=color, label=name)
        bottom.plot(steps, 100 * (curve / curves[baseline] - 1), style, color=color)
    bottom.axhspan(-1, 1, color="#eeeeee", zorder=0)
    top.set(title=title)
    top.set(ylabel=f"nats a byte, mean of {window} steps")
    bottom.set(xlabel="step", ylabel=f"% above {baseline} (shaded: ±1%)")
    top.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="by default, the one in docs/")
    parser.add_argument("--runs", type=Path, help="a folder in which to keep the runs")
    args = parser.parse_args()
    window, comparison, raw = min(20, args.steps), COMPARISONS[args.comparison], {}
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.runs or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name, options in comparison["runs"].items():
            out = folder / f"{args.comparison}-{name}-{args.steps}-{args.seed}"
            raw[name] = losses(f"{comparison['options']} {options}", out, args.steps, args.seed)
    curves = {name: np.convolve(raw[name], np.ones(window), "valid") / window for name in raw}
    baseline = next(iter(curves.values()))
    print(f"\nMean loss of the last {window} steps:")
    for name, curve in curves.items():
        print(f"{name:6} {curve[-1]:.4f} {curve[-1] / baseline[-1] - 1:+.2%}")
    chart(curves, window, comparison["title"], args.chart or comparison["chart"])


if __name__ == "__main__":
    main()
