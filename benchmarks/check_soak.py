"""How often `isoshard.check` is wrong: on correct trainings, and on ones with a planted bug.

python benchmarks/check_soak.py                   # 100 correct runs
python benchmarks/check_soak.py --bugs bf16 adam  # every planted bug
"""

import argparse
import dataclasses
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import isoshard
from isoshard.launch.launcher import Launcher

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import trainings


def soak(numbers):
    """Check correct trainings, and return those that were not found equal."""
    alarms, tolerances = [], defaultdict(list)
    for number in numbers:
        training, ranks = trainings.correct(number), 4 if number % 12 == 11 else 2
        # These clip by torch's function, which does not keep the bits of exact=True.
        rtol = 1e-9 if training.engine == "exact" and training.clip else 0
        report = isoshard.check(training, ranks=ranks, rtol=rtol)
        print(number, training.engine, training.precision, training.optimizer, end=": ")
        print(str(report).splitlines()[0] if report.ok else report, flush=True)
        if not report.ok:
            alarms.append(number)
        elif not report.identical:
            cells = report.comparisons[0].cells
            tolerances[training.precision] += [c.tolerance for c in cells if c.kind == "gradient"]
    for precision, values in tolerances.items():
        print(f"median tolerance of a gradient, {precision}: {statistics.median(values):.1e}")
    print(f"{len(alarms)} false alarms in {len(numbers)} runs")
    return alarms


def hunt(precision, optimizer):
    """Check the planted bugs, and return those whose step, parameter or cause was not named."""
    missed, change = [], {"precision": precision, "optimizer": optimizer}
    for name, bug in trainings.BUGS.items():
        reference = bug.reference and dataclasses.replace(bug.reference, **change)
        report = isoshard.check(dataclasses.replace(bug.training, **change), reference=reference)
        named = report.finding and bug.is_named_by(report.finding)
        print(f"{name}: {report.verdict}" if named else f"{name}: MISSED\n{report}", flush=True)
        missed += [] if named else [name]
    print(f"{len(trainings.BUGS) - len(missed)} of {len(trainings.BUGS)} bugs named")
    return missed


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first run's number and seed")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--bugs", nargs=2, metavar=("PRECISION", "OPTIMIZER"))
    options = parser.parse_args(arguments)
    if options.bugs:
        precision, optimizer = options.bugs
        if precision not in trainings.PRECISIONS or optimizer not in trainings.OPTIMIZERS:
            parser.error(f"choose from {trainings.PRECISIONS} and {tuple(trainings.OPTIMIZERS)}")
        return len(hunt(precision, optimizer))
    return len(soak(range(options.first, options.first + options.runs)))


if __name__ == "__main__":
    with Launcher():  # so that torch is imported once
        sys.exit(min(main(), 1))
