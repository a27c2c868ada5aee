"""Making the runs for one number of ranks, and deriving a verdict from them."""

import itertools
import math
from dataclasses import dataclass, field

from isoshard.parity import causes
from isoshard.parity.compare import TOO_NOISY, Gaps
from isoshard.parity.findings import Comparison, Finding
from isoshard.parity.runs import Run, Runner, Train

# More perturbed runs only widen tolerances, so one is enough for a pass. After each further one, a
# difference stands if it is this many times its tolerance.
_BEYOND_DOUBT = (math.inf, 30, 30, 3, 3, 2, 2, 1)
# Two identical runs may differ by this many roundings, as with kernels that add in any order.
_REPEATABLE = 10


@dataclass
class Judge:
    runner: Runner
    train: Train
    reference: Train
    ranks: int
    rtol: float
    _notes: list[str] = field(default_factory=list)
    _gaps: Gaps | None = None

    def compare(self) -> Comparison:
        with (
            self.runner.run(f"{self.ranks} ranks", self.train, self.ranks) as ranks,
            self.runner.run("one process", self.reference, leader=ranks.record) as alone,
        ):
            finding = self._obstacle(ranks, alone)
            if finding is None:
                finding = self._compare(ranks, alone)
            # A crash may be what a difference led to, so that comes first.
            failure = self._failure(ranks, alone)
            findings = (finding, failure) if finding and finding.proves else (failure, finding)
        gaps = self._gaps
        return Comparison(
            ranks=self.ranks,
            steps=gaps.steps if gaps else 0,
            findings=tuple(filter(None, findings)),
            notes=tuple(self._notes),
            cells=tuple(gap.cell() for gap in gaps.all) if gaps else (),
        )

    def _obstacle(self, ranks: Run, alone: Run) -> Finding | None:
        """The reason, if any, why there is nothing to compare."""
        for run in (ranks, alone):
            if run.recording_failed:
                message = (
                    "The tensors could not be recorded. If the disk is full, point TMPDIR at a "
                    "larger one or check fewer steps."
                )
                return Finding("recording", message, details=run.account())
        if alone.failure:
            message = f"The one-process run {_how_it_failed(alone)}."
            if self.reference is self.train and not ranks.failure:
                message += " If the training needs several ranks, supply a plain reference."
            return Finding("reference-failed", message, details=alone.account())
        if not any(alone.record.steps_by_rank):
            message = (
                "No optimizer step was seen in one process. The training must call `step` on a "
                "torch.optim.Optimizer, in the process that it was started in."
            )
            return Finding("no-step", message, details=alone.account())
        if self.ranks > 1 and ranks.record.completed and not ranks.record.connected:
            message = (
                "The script made no process group, so each rank trained on its own. It must join "
                "the ranks as it would under torchrun."
            )
            return Finding("not-distributed", message)
        return None

    def _failure(self, ranks: Run, alone: Run) -> Finding | None:
        """How the ranks failed or stopped early, given that the one-process run succeeded."""
        theirs, ours = ranks.record.steps_by_rank, alone.record.completed
        if alone.failure or ranks.recording_failed or not ours:
            return None
        if ranks.failure:
            message = f"The ranks' run {_how_it_failed(ranks)}, though one process finished."
            cause = "crash" if ranks.failure.timeout is None else "hang"
            return Finding(cause, message, min(theirs) + 1, details=ranks.account())
        if set(theirs) != {ours}:
            counts = " or ".join(map(str, sorted(set(theirs))))
            message = (
                f"The number of optimizer steps is {counts} on the ranks and {ours} in one "
                "process. Keep the global batch and the number of steps fixed."
            )
            return Finding("step-count", message, min(*theirs, ours) + 1, details=ranks.account())
        return None

    def _compare(self, ranks: Run, alone: Run) -> Finding | None:
        if not ranks.record.completed:
            return None
        if finding := causes.mismatch(ranks.record, alone.record):
            return finding
        self._gaps = gaps = Gaps(ranks.record, alone.record, self.rtol)
        if not gaps.identical and (finding := self._repeat(gaps) or self._calibrate(gaps)):
            # Replicas that have come apart are wrong, whatever one process does.
            apart = [gap for gap in gaps.all if gap.spread > 100 * gap.tolerance]
            self._gaps = None
            if not apart:
                return finding
            self._notes.append(finding.message)
            return causes.replicas_apart(gaps, apart[0])
        self._add_notes(gaps)
        if different := gaps.different():
            return causes.explain(gaps, different[0])
        return _too_little_to_tell(gaps)

    def _repeat(self, gaps: Gaps) -> Finding | None:
        with self.runner.run("one process again", self.reference, leader=gaps.ranks) as again:
            if again.failure:
                message = f"The one-process run is not repeatable: it {_how_it_failed(again)}."
                return Finding("unrepeatable", message, details=again.account())
            moves = gaps.moves(again.record)
        gaps.add_noise([(gap, 0.0) for gap, _ in moves], gaps.alone.roughness)
        for (step, kind), group in itertools.groupby(moves, lambda move: move[0].key[:2]):
            # All together, since a gradient that is nothing but rounding never repeats.
            beside, distances = zip(*group, strict=True)
            allowed = _REPEATABLE * math.hypot(*(gap.floor for gap in beside))
            if kind != "weight" and math.hypot(*distances) > allowed:
                name = next(
                    g.key.name for g, d in zip(beside, distances, strict=True) if d > g.floor
                )
                message = (
                    "The training is not repeatable: two one-process runs had different "
                    f"{'gradients' if step else 'initial values'} for `{name}`. Seed every "
                    "generator, the data loader's too, and don't resume from files that an earlier "
                    "run wrote."
                )
                return Finding("unrepeatable", message, step, name)
        if any(distance for _, distance in moves):
            self._notes.append(
                "The training is not repeatable bit for bit. The tolerances allow for that."
            )
        gaps.add_noise(moves)
        return None

    def _calibrate(self, gaps: Gaps) -> Finding | None:
        for trial, beyond_doubt in enumerate(_BEYOND_DOUBT):
            what = f"one process, perturbed ({trial + 1})"
            with self.runner.run(what, self.reference, leader=gaps.ranks, trial=trial) as run:
                if run.failure:
                    message = (
                        f"With its layers' outputs perturbed, the one-process run "
                        f"{_how_it_failed(run)}, so its rounding noise is unknown."
                    )
                    return Finding("reference-failed", message, details=run.account())
                gaps.add_noise(gaps.moves(run.record), run.record.roughness)
            different = gaps.different()
            if not different or different[0].excess > beyond_doubt or not different[0].key.step:
                break
        return None

    def _add_notes(self, gaps: Gaps) -> None:
        notes = self._notes
        if gaps.steps < self.runner.steps and gaps.alone.completed == gaps.steps:
            notes.append(f"The training ended after {gaps.steps} of {self.runner.steps} steps.")
        if gaps.reduced_in_step and not gaps.different():
            notes.append("Gradients are reduced inside the optimizer's step.")
        stepped = {gap.key.name for gap in gaps.all if gap.key.step}
        if idle := [n for n in gaps.alone.shapes if n in gaps.alone.trainable - stepped]:
            notes.append(f"No optimizer stepped {causes.listed(idle)}.")
        for kind, what in (("gradient", "gradients"), ("weight", "updates")):
            of_kind = [gap for gap in gaps.all if gap.key.kind == kind]
            told = {gap.key.name for gap in of_kind if gap.status != "noisy"}
            if noisy := [n for n in dict.fromkeys(g.key.name for g in of_kind) if n not in told]:
                notes.append(f"Too small beside rounding: the {what} of {causes.listed(noisy)}.")


def _too_little_to_tell(gaps: Gaps) -> Finding | None:
    gradients = [gap for gap in gaps.all if gap.key.kind == "gradient"]
    if broken := next((gap for gap in gradients if not gap.finite), None):
        step, _, name = broken.key
        if not any(gap.finite and gap.size for gap in gradients if gap.key.name == name):
            message = f"The gradient of `{name}` has NaNs or infinities in one process too."
            return Finding("no-signal", message, step, name)
    if not (live := [gap for gap in gradients if gap.size]):
        return Finding("no-signal", "Every gradient is zero or None, in one process too.")
    if 2 * (noisy := sum(gap.status == "noisy" for gap in live)) > len(live):
        message = (
            f"The rounding noise is too large to tell: {noisy} of {len(live)} gradients could be "
            f"off by more than {TOO_NOISY:.0%} unseen. Check in a higher precision, or with a "
            "shallower model."
        )
        return Finding("noisy", message)
    return None


def _how_it_failed(run: Run) -> str:
    assert run.failure is not None
    if run.failure.timeout is not None:
        return f"hung, or needs more than the timeout of {run.failure.timeout:g} s"
    first = run.failure.failures[0] if run.failure.failures else None
    who = "it" if run.record.ranks == 1 or first is None else f"rank {first.rank}"
    return f"failed ({who} {first.summary if first else 'was stopped'})"
