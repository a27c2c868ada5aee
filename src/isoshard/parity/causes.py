"""The likely cause of a difference, in plain words."""

import math
import statistics
from collections.abc import Callable, Collection, Sequence

from isoshard.parity import division
from isoshard.parity.compare import Fit, Gap, Gaps
from isoshard.parity.findings import Finding
from isoshard.parity.pieces import distance
from isoshard.parity.record import Key, Record
from isoshard.runtime.errors import name_ranks

Explanation = tuple[str, str] | None  # the cause's name, and its wording


def mismatch(ranks: Record, alone: Record) -> Finding | None:
    """What keeps the two models from being compared parameter by parameter."""
    for ours, theirs, here, there in (
        (alone, ranks, "in one process", "on the ranks"),
        (ranks, alone, "on the ranks", "in one process"),
    ):
        for alias, name in ours.aliases.items():
            if alias in theirs.shapes and name in theirs.shapes:
                message = (
                    f"`{name}` and `{alias}` are one tensor {here} and two {there}: tied weights "
                    "came apart. Tie them again after whatever replaces parameters, and before "
                    "building the optimizer."
                )
                return Finding("untied", message, 0, name)
    for key, entries in ranks.entries.items():
        shape = alone.shapes.get(key.name)
        if shape is not None and not ranks.fits(key, shape):
            other = next(entry for entry in entries if entry.place.shape != shape)
            message = (
                f"`{key.name}` has shape {list(other.place.shape)} on rank {other.rank} and "
                f"{list(shape)} in one process. Slices can be put together only if they are "
                "DTensors or come from isoshard.tensor_parallel."
            )
            return Finding("incomparable", message, 0, key.name)
    if not alone.shapes.keys() & ranks.shapes.keys():
        message = (
            f"The two models have no parameter in common: one process has {listed(alone.shapes)}, "
            f"and the ranks have {listed(ranks.shapes)}. Give them the same names or shapes."
        )
        return Finding("incomparable", message)
    return None


def explain(gaps: Gaps, first: Gap) -> Finding:
    if first.key.kind == "gradient" and (finding := _behind_clip(gaps, first)):
        return finding
    suspects: dict[str, Sequence[Callable[[Gaps, Gap], Explanation]]] = {
        "initial": [_seeds],
        "gradient": [_untrained, _not_finite, _unsynchronised, _scale, _inputs, _some, _weighting],
        "weight": [_settings, _replicas_drift, _idle, _not_reduced, _update],
        "buffer": [_buffer],
    }
    cause, message = next(filter(None, (each(gaps, first) for each in suspects[first.key.kind])))
    return Finding(cause, message, first.key.step, first.key.name)


def replicas_apart(gaps: Gaps, gap: Gap) -> Finding:
    """Describe a difference between replicas, which needs no one-process run to show."""
    if gap.key.kind == "initial":
        return explain(gaps, gap)
    message = f"`{gap.key.name}` differs between ranks: never synchronised."
    return Finding("unsynchronised", message, gap.key.step, gap.key.name)


def inexact(gap: Gap) -> Finding:
    what = {"initial": "initial value", "gradient": "gradient", "weight": "update"}[gap.key.kind]
    error = max(gap.error, gap.spread) / (gap.scale or 1)
    message = (
        f"The script asks for one process's bits, but the {what} of `{gap.key.name}` is off by "
        f"{error:.1e}. Look for arithmetic that depends on the rank count, a clip other than "
        "isoshard.clip_grad_norm_, a fused optimizer, nondeterministic kernels, or an "
        "ExactnessWarning. To allow rounding, pass an rtol."
    )
    return Finding("inexact", message, gap.key.step, gap.key.name)


def listed(names: Collection[str]) -> str:
    first, *others = (f"`{name}`" for name in names or ["nothing"])
    if len(others) > 2:
        return f"{first} and {len(others)} more"
    return f"{', '.join([first, *others[:-1]])} and {others[-1]}" if others else first


def _behind_clip(gaps: Gaps, first: Gap) -> Finding | None:
    """A clip by the global norm passes one wrong gradient on to the rest, as a common factor."""
    live = [gap for gap in gaps.beside(first) if gap.fit and gap.size and not gap.noisy]
    factor = statistics.median([gap.fit.factor for gap in live if gap.fit] or [1])
    strays = [gap for gap in live if not gap.is_multiple(factor)]
    if not (factor > 0 and first.is_multiple(factor) and 0 < 2 * len(strays) < len(live)):
        return None
    gap = strays[0]
    name, own = gap.key.name, _common_factor([gap])
    if gap.spread > gap.tolerance:
        cause, start = "unsynchronised", f"`{name}` differs between ranks: never synchronised"
    elif own is None:
        cause, start = "some", f"The gradient of `{name}` is off by {_share(gap)}"
    else:
        cause, why = _why_scaled(own / factor, gaps.ranks.ranks)
        start = f"Beside the others, the gradient of `{name}` is {_times(own / factor)}: {why}"
    rest = f"Most other gradients are only {_times(factor)}, as a clip by the norm would make them"
    return Finding(cause, f"{start}. {rest}.", gap.key.step, name)


def _seeds(gaps: Gaps, gap: Gap) -> Explanation:
    name, remedy = gap.key.name, "Seed all ranks alike, or broadcast rank 0's weights."
    if gap.spread > gap.tolerance:
        return "seeds", f"`{name}` starts differently on each rank: seeded differently. {remedy}"
    whole = gaps.alone.whole(gap.key).values
    wrong = [
        entry.rank
        for entry in gaps.ranks.entries[gap.key]
        if distance(entry.place.cut(whole), gaps.ranks.piece(entry)) > gap.tolerance
    ]
    if 0 < len(wrong) < len(gaps.ranks.entries[gap.key]):
        return "seeds", (
            f"`{name}` starts with other values in the shards of {name_ranks(wrong)}: seeded "
            f"differently, or initialised after sharding. {remedy}"
        )
    return "initial", (
        f"`{name}` starts with other values than in one process: its initialisation depends on "
        "the layout. Initialise whole tensors, from the same seed, before sharding them."
    )


def _untrained(gaps: Gaps, gap: Gap) -> Explanation:
    key = gap.key
    if gaps.alone.has_values(key) == gaps.ranks.has_values(key):
        return None
    sides = [("in one process", gaps.alone), ("on the ranks", gaps.ranks)]
    (here, _), (there, lacking) = sides[:: 1 if gaps.alone.has_values(key) else -1]
    why = "its gradient is None" if key in lacking.entries else "no optimizer holds it"
    return "untrained", f"`{key.name}` is trained {here}, but {there} {why}."


def _not_finite(gaps: Gaps, gap: Gap) -> Explanation:
    if math.isfinite(gap.error):
        return None
    where = "on the ranks only" if gap.finite else "in one process, and not so on the ranks"
    return "not-finite", (
        f"The gradient of `{gap.key.name}` has NaNs or infinities {where}. Look for a division by "
        "a count that can be zero on one rank, or a buffer that is read before it has arrived."
    )


def _unsynchronised(gaps: Gaps, gap: Gap) -> Explanation:
    if gap.spread <= gap.tolerance:
        return None
    apart = [each.key.name for each in gaps.beside(gap) if each.spread > each.tolerance]
    start = f"{listed(apart)} differ{'s' * (len(apart) == 1)} between ranks"
    if gap.error <= gap.tolerance:
        return "unsynchronised", (
            f"{start}: never synchronised. The mean of the ranks' gradients would be right."
        )
    if gap.error_of_sum <= gap.tolerance:
        return "partial", (
            f"{start}: never synchronised. Each rank has a part of the gradient, as a norm does "
            "under sequence parallelism, and the sum of the parts would be right."
        )
    return _scaled_by_rank(gaps, gap) or (
        "unsynchronised",
        f"{start}: not synchronised, or changed by each rank afterwards. Look for a reduction "
        "that is missing or comes before the last backward pass.",
    )


def _scale(gaps: Gaps, gap: Gap) -> Explanation:
    beside = [each for each in gaps.beside(gap) if each.fit]
    wrong = [each for each in beside if each.status == "different"]
    if (factor := _common_factor(beside)) is not None and _common_factor(wrong) is not None:
        subject = "Every gradient is"
    elif (factor := _common_factor(wrong)) is not None:
        plural = len(wrong) > 1
        names = listed([each.key.name for each in wrong])
        subject = f"The gradient{'s' * plural} of {names} {'are' if plural else 'is'}"
    else:
        return _scaled_by_rank(gaps, gap)
    cause, why = _why_scaled(factor, gaps.ranks.ranks)
    other_inputs = _inputs(gaps, gap) if cause == "scaled" else None
    return other_inputs or (cause, f"{subject} {_times(factor)}: {why}.")


def _scaled_by_rank(gaps: Gaps, gap: Gap) -> Explanation:
    beside = [each for each in gaps.beside(gap) if each.fit]
    fits: dict[int, Fit] = {}
    for each in beside:
        whole = gaps.alone.whole(each.key).values
        for entry in gaps.ranks.entries[each.key]:
            fit = Fit.of(entry.place.cut(whole), gaps.ranks.piece(entry))
            fits[entry.rank] = fits.get(entry.rank, Fit()) + fit
    tolerance = math.hypot(*(each.tolerance for each in beside))
    factors = {rank: fit.factor for rank, fit in fits.items() if fit.ours}
    if not factors or not all(
        fits[r].residue(f) <= tolerance * max(f, 1) for r, f in factors.items()
    ):
        return None
    size = math.hypot(*(each.size for each in beside))
    if (max(factors.values()) - min(factors.values())) * size <= tolerance:
        return None
    shown = ", ".join(f"{factors[rank]:.2f}× on rank {rank}" for rank in sorted(factors)[:4])
    return "local-clip", (
        f"Each rank's gradients are scaled by a factor of its own ({shown}): clipped by the local "
        "norm. Clip by the norm of all ranks' shards together."
    )


def _inputs(gaps: Gaps, gap: Gap) -> Explanation:
    step, alone = (record.steps[gap.key.step] for record in (gaps.ranks, gaps.alone))
    theirs, ours = step.passes, alone.passes
    if message := division.same_share(step, ours):
        return "same-data", message
    if not ours.same_data(theirs, same_samples=alone.replayed):
        return "data", (
            "The ranks seem not to train on the same global batch as one process: the model's "
            f"first input had {theirs.values:,} values over all ranks, against {ours.values:,}, "
            "and they were not the same ones. Take batches from a DataLoader whose collate_fn "
            "draws no random numbers, or keep the global batch fixed and divide it among the ranks."
        )
    if theirs.batch_norm and theirs.count != ours.count:  # certain, whatever noise is drawn
        return "batch-norm", (
            f"The gradient of `{gap.key.name}` is off by {_share(gap)}: BatchNorm takes its "
            "statistics from each rank's share of the batch. Use SyncBatchNorm, or micro-batches "
            "of the same size at every rank count."
        )
    if ours.noise != theirs.noise:
        return "random", (
            "The script draws random numbers, other than dropout's, and the ranks draw other ones "
            "than one process. Turn that off for the check, or use isoshard.microbatches(seed=...)."
        )
    return None


def _some(gaps: Gaps, gap: Gap) -> Explanation:
    """Explain a difference in only a few gradients, or in all those up to some layer."""
    beside = [each for each in gaps.beside(gap) if each.status == "different" or not each.noisy]
    wrong = [each for each in beside if each.status == "different"]
    right = [each for each in beside if each.excess < 0.2]
    if not right or len(wrong) + len(right) < len(beside):
        return None
    start = f"The gradient of `{gap.key.name}` is off by {_share(gap)}"
    if len(wrong) > 1 and beside[: len(wrong)] == wrong:
        return "backward", (
            f"{start}. All are wrong up to `{wrong[-1].key.name}` and right from "
            f"`{right[0].key.name}` on: look for a collective that is missing from the backward "
            "pass between those two."
        )
    return "some", (
        f"{start}. Only {len(wrong)} of {len(beside)} are wrong: look at how "
        f"{listed([each.key.name for each in wrong])} are used and reduced."
    )


def _weighting(gaps: Gaps, gap: Gap) -> Explanation:
    beside = gaps.beside(gap)
    start = f"The gradient of `{gap.key.name}` is off by {_share(gap)}"
    if math.hypot(*(e.error for e in beside)) < 0.005 * math.hypot(*(e.size for e in beside)):
        return "precision", (
            f"{start}, which is more than the rounding of one process explains. Either the ranks "
            "compute or communicate in a lower precision (allow for that with rtol), or their "
            "shares are weighted slightly differently."
        )
    suspects = [
        "a mean of per-rank means over unequal token counts",
        "a clip by each rank's own norm before the reduction",
    ]
    if gaps.ranks.steps[gap.key.step].passes.count > gaps.ranks.ranks:
        suspects.insert(0, "accumulation that keeps only some micro-batches")
    return "weighting", (
        f"{start}, and not by a common factor: parts of the batch are weighted differently than in "
        f"one process. Look for {', '.join(suspects[:-1])}, or {suspects[-1]}."
    )


def _settings(gaps: Gaps, gap: Gap) -> Explanation:
    for setting, (theirs, ours) in gaps.changed_settings(gap.key).items():
        start = f"The optimizer's {setting} is {theirs} on the ranks and {ours} in one process"
        if setting != "lr":
            return "settings", f"{start}."
        count = gaps.ranks.ranks
        scaled = any(math.isclose(theirs, ours * count**power) for power in (1, 0.5, -1))
        why = "is scaled by" if scaled else "or its schedule depends on"
        return "learning-rate", (
            f"{start}: the learning rate {why} the rank count, though the global batch is the same."
        )
    return None


def _replicas_drift(gaps: Gaps, gap: Gap) -> Explanation:
    if gap.spread <= gap.tolerance:
        return None
    return "drift", (
        f"`{gap.key.name}` differs between ranks after the step, though its gradients agree: the "
        "optimizer's settings or state differ between ranks, or an update was not passed on."
    )


def _idle(gaps: Gaps, gap: Gap) -> Explanation:
    key = Key(gap.key.step, "gradient", gap.key.name)
    if gaps.alone.has_values(key) == gaps.ranks.has_values(key):
        return None
    zeros, none = "on the ranks", "in one process"
    zeros, none = (zeros, none) if gaps.ranks.has_values(key) else (none, zeros)
    return "zero-gradient", (
        f"`{key.name}` is unused, and its gradient is None {none} but zeros {zeros}, where weight "
        "decay or momentum then moves it. Leave the gradient None if no rank has used it."
    )


def _not_reduced(gaps: Gaps, gap: Gap) -> Explanation:
    if gap.key.name not in gaps.reduced_in_step:
        return None
    return "unsynchronised", (
        f"The gradient of `{gap.key.name}` differs between ranks, and its update is off by "
        f"{_share(gap)}: never synchronised, or reduced wrongly inside the optimizer."
    )


def _update(gaps: Gaps, gap: Gap) -> Explanation:
    name = gap.key.name
    if gap.fit and not gap.fit.theirs:
        return (
            "update",
            f"`{name}` has the right gradient, but the ranks' step leaves it unchanged.",
        )
    factor = _common_factor([gap])
    how = f"off by {_share(gap)}" if factor is None else _times(factor)
    return "update", (
        f"`{name}` has the right gradient, but its update is {how}: the optimizer's state differs, "
        "it takes a statistic from a shard that should come from the whole tensor, or weights are "
        "edited between steps."
    )


def _buffer(gaps: Gaps, gap: Gap) -> Explanation:
    how = "differs between ranks" if gap.spread > gap.tolerance else f"is off by {_share(gap)}"
    return "buffer", (
        f"The buffer `{gap.key.name}` {how}, and is saved with the model. Update it from all "
        "ranks' statistics, or register it with persistent=False if it is each rank's own."
    )


def _common_factor(gaps: Sequence[Gap]) -> float | None:
    factor = sum((gap.fit for gap in gaps if gap.fit), Fit()).factor
    # With this much noise, any factor would fit the gradients equally well.
    fits = factor > 0 and all(gap.is_multiple(factor) or gap.noisy for gap in gaps)
    return factor if fits else None


def _why_scaled(factor: float, ranks: int) -> tuple[str, str]:
    size = max(factor, 1 / factor)
    group = round(size)
    if group == 1 or ranks % group or abs(size / group - 1) > 0.05:
        return "scaled", "divided by another count, or clipped by another norm, than in one process"
    if factor > 1:
        among = "ranks" if group == ranks else f"{group} of the ranks"
        return "summed", f"summed over {among} instead of averaged"
    return "divided", (
        f"divided by {group} once too often, or averaged instead of summed, as DDP does to a loss "
        "that is a sum over samples"
    )


def _times(factor: float) -> str:
    size = max(factor, 1 / factor)
    amount = f"{size:.2f}×" if size >= 1.01 else f"{100 * (size - 1):.2g}%"
    return f"{amount} too {'large' if factor > 1 else 'small'}"


def _share(gap: Gap) -> str:
    if not gap.size:
        return f"{gap.error:.2g}, where one process has zeros"
    percent = 100 * gap.error / gap.size
    return f"{percent:,.0f}%" if percent >= 10 else f"{percent:.2g}%"
