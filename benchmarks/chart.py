"""Chart step times from `isoshard bench --json`: `python benchmarks/chart.py OUT.svg RUN.json...`.

It needs matplotlib.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from isoshard.cli.bench.spec import TRANSPORTS


def draw(axes, run):
    engines = {name: found for name, found in run["engines"].items() if name != "floor"}
    names = sorted(engines, key=lambda name: -engines[name]["ratios"]["floor"])
    ours = [engines[name]["engine"]["kind"] in TRANSPORTS for name in names]
    bars = axes.barh(
        names,
        [engines[name]["ratios"]["floor"] for name in names],
        color=["#0072b2" if flag else "#aaaaaa" for flag in ours],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="#222222", linewidth=0.8, linestyle=":")
    axes.set(title=run["model"], xlabel="step time ÷ floor (blue: isoshard)")
    axes.margins(x=0.15)


if __name__ == "__main__":
    runs = [run for path in sys.argv[2:] for run in json.loads(Path(path).read_text())["runs"]]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "isoshard", "font.size": 10}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    size = 4.5 * len(runs), 3.8
    figure, panels = plt.subplots(1, len(runs), figsize=size, layout="constrained", squeeze=False)
    for panel, run in zip(panels[0], runs, strict=True):
        draw(panel, run)
    figure.savefig(sys.argv[1], metadata={"Date": None})
