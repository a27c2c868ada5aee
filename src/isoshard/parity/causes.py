"""The likely cause of a difference, in plain words."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence

from isoshard.parity import division
from isoshard.parity.compare import Fit, Gap, Gaps, total
from isoshard.parity.findings import Finding
from isoshard.parity.pieces import distance
from isoshard.parity.record import Key, RunRecord
from isoshard.runtime.errors import name_ranks

Explanation = tuple[str, str]  # the cause's name, and its wording

_SIDES = "in one process", "on the ranks"


def mismatch(ranks: RunRecord, alone: RunRecord) -> Finding | None:
    """What keeps the two models from being compared parameter by parameter."""
    for ours, theirs, (here, there) in (alone, ranks, _SIDES), (ranks, alone, _SIDES[::-1]):
        for alias, name in ours.aliases.items():
            if alias in theirs.shapes and name in theirs.shapes:
                message = (
                    f"`{name}` and `{alias}` are one tensor {here} and two {there}: tied weights "
                    "came apart. Tie them again after whatever replaces parameters, and before "
                    "building the optimizer."
                )
                return Finding("untied", message, 0, name)
    for key, pieces in ranks.pieces.items():
        shape = alone.shapes.get(key.name)
        if shape is not None and not ranks.fits(key, shape):
            other = next(piece for piece in pieces if piece.place.shape != shape)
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
    of_kind = {"initial": _initial, "gradient": _gradient, "weight": _update, "buffer": _buffer}
    cause, message = of_kind[first.key.kind](gaps, first)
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
    if gap.apart:
        cause, start = "unsynchronised", f"`{name}` differs between ranks: never synchronised"
    elif own is None:
        cause, start = "some", _off(gap)
    else:
        cause, why = _why_scaled(own / factor, gaps.ranks.ranks)
        start = f"Beside the others, the gradient of `{name}` is {_times(own / factor)}: {why}"
    rest = f"Most other gradients are only {_times(factor)}, as a clip by the norm would make them"
    return Finding(cause, f"{start}. {rest}.", gap.key.step, name)


def _initial(gaps: Gaps, gap: Gap) -> Explanation:
    name, remedy = gap.key.name, "Seed all ranks alike, or broadcast rank 0's weights."
    if gap.apart:
        return "seeds", f"`{name}` starts differently on each rank: seeded differently. {remedy}"
    whole, pieces = gaps.alone.whole(gap.key).values, gaps.ranks.pieces[gap.key]
    wrong = [p.rank for p in pieces if distance(p.place.cut(whole), p.read()) > gap.tolerance]
    if 0 < len(wrong) < len(pieces):
        return "seeds", (
            f"`{name}` starts with other values in the shards of {name_ranks(wrong)}: seeded "
            f"differently, or initialised after sharding. {remedy}"
        )
    return "initial", (
        f"`{name}` starts with other values than in one process: its initialisation depends on "
        "the layout. Initialise whole tensors, from the same seed, before sharding them."
    )


def _gradient(gaps: Gaps, gap: Gap) -> Explanation:
    key = gap.key
    if sides := _one_sided(gaps, key):
        lacking = gaps.ranks if gaps.alone.has_values(key) else gaps.alone
        why = "its gradient is None" if key in lacking.pieces else "no optimizer holds it"
        return "untrained", f"`{key.name}` is trained {sides[0]}, but {sides[1]} {why}."
    if not math.isfinite(gap.error):
        where = "on the ranks only" if gap.finite else "in one process, and not so on the ranks"
        return "not-finite", (
            f"The gradient of `{key.name}` has NaNs or infinities {where}. Look for a division by "
            "a count that can be zero on one rank, or a buffer that is read before it has arrived."
        )
    if gap.apart:
        return _unsynchronised(gaps, gap)
    return _scale(gaps, gap) or _inputs(gaps, gap) or _pattern(gaps, gap)


def _unsynchronised(gaps: Gaps, gap: Gap) -> Explanation:
    apart = [each.key.name for each in gaps.beside(gap) if each.apart]
    start = f"{listed(apart)} {'differs' if len(apart) == 1 else 'differ'} between ranks"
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


def _scale(gaps: Gaps, gap: Gap) -> Explanation | None:
    beside = [each for each in gaps.beside(gap) if each.fit]
    wrong = [each for each in beside if each.status == "different"]
    if (factor := _common_factor(wrong)) is None:
        return _scaled_by_rank(gaps, gap)
    names = listed([each.key.name for each in wrong])
    subject = f"The gradients of {names} are" if wrong[1:] else f"The gradient of {names} is"
    if of_all := _common_factor(beside):
        subject, factor = "Every gradient is", of_all
    cause, why = _why_scaled(factor, gaps.ranks.ranks)
    other_inputs = _inputs(gaps, gap) if cause == "scaled" else None
    return other_inputs or (cause, f"{subject} {_times(factor)}: {why}.")


def _scaled_by_rank(gaps: Gaps, gap: Gap) -> Explanation | None:
    beside = [each for each in gaps.beside(gap) if each.fit]
    fits: dict[int, Fit] = defaultdict(Fit)
    for each in beside:
        whole = gaps.alone.whole(each.key).values
        for piece in gaps.ranks.pieces[each.key]:
            fits[piece.rank] += Fit.of(piece.place.cut(whole), piece.read())
    tolerance = total(beside, "tolerance")
    factors = {rank: fit.factor for rank, fit in fits.items() if fit.ours}
    if not (factors and all(fits[r].is_multiple(f, tolerance) for r, f in factors.items())):
        return None
    if (max(factors.values()) - min(factors.values())) * total(beside, "size") <= tolerance:
        return None
    shown = ", ".join(f"{factors[rank]:.2f}× on rank {rank}" for rank in sorted(factors)[:4])
    return "local-clip", (
        f"Each rank's gradients are scaled by a factor of its own ({shown}): clipped by the local "
        "norm. Clip by the norm of all ranks' shards together."
    )


def _inputs(gaps: Gaps, gap: Gap) -> Explanation | None:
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
            f"{_off(gap)}: BatchNorm takes its statistics from each rank's share of the batch. "
            "Use SyncBatchNorm, or micro-batches of the same size at every rank count."
        )
    if ours.noise != theirs.noise:
        return "random", (
            "The script draws random numbers, other than dropout's, and the ranks draw other ones "
            "than one process. Turn that off for the check, or use isoshard.microbatches(seed=...)."
        )
    return None


def _pattern(gaps: Gaps, gap: Gap) -> Explanation:
    """Tell from which gradients are wrong, and by how much."""
    start, beside = _off(gap), gaps.beside(gap)
    clear = [each for each in beside if each.status == "different" or not each.noisy]
    wrong = [each for each in clear if each.status == "different"]
    right = [each for each in clear if each.excess < 0.2]
    if right and len(wrong) + len(right) == len(clear):
        if len(wrong) > 1 and clear[: len(wrong)] == wrong:
            return "backward", (
                f"{start}. All are wrong up to `{wrong[-1].key.name}` and right from "
                f"`{right[0].key.name}` on: look for a collective that is missing from the "
                "backward pass between those two."
            )
        return "some", (
            f"{start}. Only {len(wrong)} of {len(clear)} are wrong: look at how "
            f"{listed([each.key.name for each in wrong])} are used and reduced."
        )
    if total(beside, "error") < 0.005 * total(beside, "size"):
        return "precision", (
            f"{start}, which is more than the rounding of one process explains. Either the ranks "
            "compute or communicate in a lower precision (allow for that with rtol), or their "
            "shares are weighted slightly differently."
        )
    suspects = "a mean of per-rank means over unequal token counts"
    if gaps.ranks.steps[gap.key.step].passes.count > gaps.ranks.ranks:
        suspects = f"accumulation that keeps only some micro-batches, {suspects}"
    return "weighting", (
        f"{start}, and not by a common factor: parts of the batch are weighted differently than in "
        f"one process. Look for {suspects}, or a clip by each rank's own norm before the reduction."
    )


def _update(gaps: Gaps, gap: Gap) -> Explanation:
    name = gap.key.name
    for setting, (theirs, ours) in gaps.changed_settings(gap.key).items():
        start = f"The optimizer's {setting} is {theirs} on the ranks and {ours} in one process"
        if setting != "lr":
            return "settings", f"{start}."
        scaled = any(math.isclose(theirs, ours * gaps.ranks.ranks**p) for p in (1, 0.5, -1))
        why = "is scaled by" if scaled else "or its schedule depends on"
        return "learning-rate", (
            f"{start}: the learning rate {why} the rank count, though the global batch is the same."
        )
    if gap.apart:
        return "drift", (
            f"`{name}` differs between ranks after the step, though its gradients agree: the "
            "optimizer's settings or state differ between ranks, or an update was not passed on."
        )
    if sides := _one_sided(gaps, gap.key._replace(kind="gradient")):
        return "zero-gradient", (
            f"`{name}` is unused, and its gradient is None {sides[1]} but zeros {sides[0]}, where "
            "weight decay or momentum then moves it. Leave the gradient None if no rank used it."
        )
    if name in gaps.reduced_in_step:
        return "unsynchronised", (
            f"The gradient of `{name}` differs between ranks, and its update is off by "
            f"{_share(gap)}: never synchronised, or reduced wrongly inside the optimizer."
        )
    start = f"`{name}` has the right gradient, but"
    if gap.fit and not gap.fit.theirs:
        return "update", f"{start} the ranks' step leaves it unchanged."
    factor = _common_factor([gap])
    how = f"off by {_share(gap)}" if factor is None else _times(factor)
    return "update", (
        f"{start} its update is {how}: the optimizer's state differs, it takes a statistic from a "
        "shard that should come from the whole tensor, or weights are edited between steps."
    )


def _buffer(gaps: Gaps, gap: Gap) -> Explanation:
    how = "differs between ranks" if gap.apart else f"is off by {_share(gap)}"
    return "buffer", (
        f"The buffer `{gap.key.name}` {how}, and is saved with the model. Update it from all "
        "ranks' statistics, or register it with persistent=False if it is each rank's own."
    )


def _one_sided(gaps: Gaps, key: Key) -> tuple[str, ...]:
    """If only one side has this gradient: where it is, and where it is not."""
    if gaps.alone.has_values(key) == gaps.ranks.has_values(key):
        return ()
    return _SIDES if gaps.alone.has_values(key) else _SIDES[::-1]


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


def _off(gap: Gap) -> str:
    return f"The gradient of `{gap.key.name}` is off by {_share(gap)}"


def _share(gap: Gap) -> str:
    if not gap.size:
        return f"{gap.error:.2g}, where one process has zeros"
    percent = 100 * gap.error / gap.size
    return f"{percent:,.0f}%" if percent >= 10 else f"{percent:.2g}%"
