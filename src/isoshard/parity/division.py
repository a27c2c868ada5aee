"""Whether the ranks divided the work. If each does all of it, equal results prove nothing."""

from isoshard.parity.findings import Finding
from isoshard.parity.inputs import Forwards
from isoshard.parity.record import RunRecord, StepFacts
from isoshard.runtime.errors import name_ranks

REMEDY = (
    "Give each rank its own share: use a DistributedSampler, pass the loader through "
    "accelerator.prepare, or choose the data by the rank."
)


def undivided(ranks: RunRecord, alone: RunRecord) -> Finding | None:
    """Evidence is that ranks had different inputs or losses, or smaller layers than one process."""
    steps = range(1, min(ranks.completed, alone.completed) + 1)
    found = [_in_step(ranks.steps[step], alone.steps[step].passes) for step in steps]
    return found[0] if ranks.ranks > 1 and found and all(found) else None


def same_share(step: StepFacts, alone: Forwards) -> str | None:
    """The wording, if all ranks had one part of the data that one process had."""
    first, *others = step.shares.values()
    if others and len(_alike(step)) == 1 and 0 < first.values < alone.values:
        return (
            f"All ranks train on the same share of the data, {first.values:,} of the "
            f"{alone.values:,} input values of one process, and none on the rest. {REMEDY}"
        )
    return None


def _in_step(step: StepFacts, alone: Forwards) -> Finding | None:
    # One rank may make passes that train nothing, as for a validation loss with autograd on.
    everything = alone.work and len({share.losses for share in step.shares.values()}) == 1
    everything = everything and any(_does_all(share, alone) for share in step.shares.values())
    groups = [list(step.shares)] if everything else _alike(step)
    repeating = max(groups, key=len)
    if len(repeating) == 1:
        return None
    if not alone.work:
        message = (
            "Nothing shows that the ranks divided the work: they had the same losses, and called "
            "no nn.Module with weights. Give each rank its own data, or compute in modules."
        )
        return Finding("not-divided", message) if len(groups) == 1 else None
    least = min(share.work for share in step.shares.values())
    if not everything and least * len(groups) < alone.work:
        return None
    message = (
        f"{name_ranks(repeating).capitalize()} train on the same data, and each computes all of "
        f"it: they repeat one process's work, and don't divide it. {REMEDY}"
    )
    return Finding("same-data", message, 1)


def _does_all(share: Forwards, alone: Forwards) -> bool:
    return (share.values, share.digest) == (alone.values, alone.digest) and share.work >= alone.work


def _alike(step: StepFacts) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for rank, share in step.shares.items():
        groups.setdefault((share.values, share.digest, share.losses), []).append(rank)
    return list(groups.values())
