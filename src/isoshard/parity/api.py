"""`check`, and the checks on its arguments."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import timedelta

from isoshard.launch.launcher import Launcher
from isoshard.launch.spawn import MAX_RANKS, check_count, check_seconds
from isoshard.parity import files
from isoshard.parity.judge import Judge
from isoshard.parity.report import Report
from isoshard.parity.runs import Runner, Train

MAX_STEPS = 1000


def check(
    train: Train,
    *,
    ranks: int | Iterable[int] = (2,),
    steps: int = 3,
    reference: Train | None = None,
    rtol: float = 0.0,
    timeout: timedelta | float = 300,
    device: str | None = None,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Tell whether `train()` computes the same on several ranks as in one process.

    It runs in new processes that have a process group, and is stopped after `steps` optimizer
    steps. It must seed itself. One process gets the samples that the ranks took from DataLoaders;
    other data must make the same global batch at every rank count. Dropout is off.

    Args:
        ranks: The rank counts to check.
        reference: A plain one-process version to compare with. By default, `train` on one rank.
        rtol: The relative error to allow whatever the rounding noise, as for compressed gradients.
        timeout: The seconds after which a run counts as hung.
        device: A device type. Defaults to the accelerator, if each rank can have one.
            Naming the accelerator lets ranks share devices.
        progress: Called with a description of each run, as it starts.
    """
    _check_function("train", train)
    if reference is not None:
        _check_function("reference", reference)
    counts = list(dict.fromkeys(ranks)) if isinstance(ranks, Iterable) else [ranks]
    for count in counts:
        check_count("Each of ranks", count, MAX_RANKS)
    if not counts or (reference is None and 1 in counts):
        raise ValueError(
            f"ranks is {counts}, but needs counts of 2 or more: one rank is what they are compared "
            "with, unless there is a reference."
        )
    check_count("steps", steps, MAX_STEPS)
    if not 0 <= rtol < 0.5:
        raise ValueError(f"rtol must be at least 0 and below 0.5, not {rtol}.")
    seconds = check_seconds("timeout", timeout)
    # One launcher for all runs, so that torch is imported once: the caller's, if one is open.
    shared = Launcher.current() if Launcher.innermost() else Launcher()
    with shared as launcher, files.output_folder() as output:
        # All runs use one kind of device, or their rounding would differ.
        kind = launcher.device_type(device, max(counts))
        runner = Runner(output, steps, seconds, kind, progress)
        alone = train if reference is None else reference
        found = [Judge(runner, train, alone, count, rtol).compare() for count in counts]
    if output.exists():
        note = f"What the runs wrote, and copies of any files that they replaced, are in {output}."
        found[-1] = replace(found[-1], notes=(*found[-1].notes, note))
    return Report(tuple(found))


def _check_function(name: str, function: Train) -> None:
    if not callable(function):
        raise TypeError(
            f"{name} must be a function, not {function!r}. For a script, run `isoshard check`."
        )
    with contextlib.suppress(ValueError):  # It has no signature.
        try:
            inspect.signature(function).bind()
        except TypeError as error:
            raise TypeError(
                f"{name} is called without arguments, and is {error}. Use functools.partial."
            ) from None
