"""Making the runs for one number of ranks, and deriving a verdict from them."""

import functools
import math
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from isoshard.parity import batches, causes, division, epochs
from isoshard.parity.compare import TOO_NOISY, Gaps, total
from isoshard.parity.findings import Comparison, Finding
from isoshard.parity.record import RunRecord
from isoshard.parity.runs import RecordedRun, Runner, Setup, Train

# More perturbed runs only widen tolerances, so one is enough for a pass. After each further one, a
# difference stands if it is this many times its tolerance.
_BEYOND_DOUBT = (math.inf, 30, 30, 3, 3, 2, 2, 1)
# Two identical runs may differ by this many roundings, as with kernels that add in any order.
_REPEATABLE = 10
_COARSE = 1e-4  # a roughness between fp32's and fp16's
# A run in fp32 may still round somewhere, as in a hook that compresses gradients.
_LIFTED_RTOL = 0.005
_UNLIFTED_RTOL = 0.02
_SAME_LOSS = 0.05  # above bf16's rounding, and far below a factor of two
# No file of an earlier run can be behind these.
_NOT_RESUMED = frozenset(
    """drift incomparable inexact not-distributed partial recording same-data seeds skipped-data
    unrepeatable unsynchronised untied""".split()  # noqa: SIM905
)
_REPEAT = (
    "It may resume from a file that an earlier run left: give it a relative output path, or turn "
    "resuming off. Otherwise, seed every generator, the data loader's too."
)
_WANTS_GPU = re.compile(r"cuda|nccl|\bgpus?\b|accelerator|pin_memory|device_ids", re.IGNORECASE)
_NEEDS_GPU = re.compile(r"cuda|nccl|\bgpus?\b|nvidia|flash.?att|triton|'CPU'", re.IGNORECASE)


@dataclass
class Judge:
    runner: Runner
    train: Train
    reference: Train
    ranks: int
    rtol: float
    setup: Setup = field(default_factory=Setup)
    _notes: list[str] = field(default_factory=list)
    _gaps: Gaps | None = None

    def compare(self) -> Comparison:
        """Where bf16 or fp16 may hide a small error, a second comparison in fp32 looks for it."""
        found = self._compare_once()
        hidden = self._gaps is not None and self._gaps.alone.roughness > _COARSE
        if not hidden or found.identical or {f.cause for f in found.findings} - {"noisy"}:
            return found
        setup = Setup(self.setup.pretends_gpu, lifted=True)
        rtol = max(self.rtol, _LIFTED_RTOL)
        judge = Judge(self.runner, self.train, self.reference, self.ranks, rtol, setup)
        lifted = judge._compare_once()
        if lifted.verdict == "different" and any(c.status == "different" for c in lifted.cells):
            note = "The script's own precision hides this. These figures are of runs in fp32."
            return replace(lifted, notes=(note, *lifted.notes))
        if lifted.verdict == "equal" and judge._gaps and judge._gaps.alone.roughness <= _COARSE:
            note = f"Run in fp32 too, it is equal to within {rtol:.1%} or its rounding."
            return replace(found, findings=(), notes=(*found.notes, note))
        if found.findings or self.rtol >= _UNLIFTED_RTOL:
            return found
        message = (
            "The ranks agree with one process to within bf16's or fp16's rounding. That can hide "
            "an error of a few percent, and the script could not be compared in fp32. Check it in "
            f"fp32, or pass an rtol of {_UNLIFTED_RTOL} to accept such an error."
        )
        details = "\n".join(each.message for each in lifted.findings)
        return replace(found, findings=(Finding("noisy", message, details=details),))

    def _compare_once(self) -> Comparison:
        with self.runner.recording():
            ranks = self._run_ranks()
            alone = self._run_alone(ranks)
            finding = self._obstacle(ranks, alone) or self._compare(ranks.record, alone.record)
            # A crash may be what a difference led to, so that comes first.
            failure = self._failure(ranks, alone, finding)
            findings = (finding, failure) if finding and finding.proves else (failure, finding)
            if any(findings) and (other := self._repeat_ranks(ranks, findings)):
                findings, self._gaps = (other, None), None
        substituted = dict.fromkeys(t for r in (ranks, alone) for t in r.record.told("substituted"))
        notes = [f"For the check: {'; '.join(substituted)}."] if substituted else []
        gaps = self._gaps
        return Comparison(
            ranks=self.ranks,
            steps=gaps.steps if gaps else 0,
            findings=tuple(filter(None, findings)),
            notes=(*notes, *alone.record.told("note"), *self._notes),
            cells=tuple(gap.cell() for gap in gaps.all) if gaps else (),
        )

    def _run_ranks(self) -> RecordedRun:
        """A script is told that there are GPUs only if it can't do without."""
        ranks = self.runner.run(f"{self.ranks} ranks", self.train, self.setup, self.ranks)
        stopped = ranks.failure.timeout is None if ranks.failure else not ranks.record.completed
        can_pretend = self.runner.device == "cpu" and not self.setup.pretends_gpu
        if not (stopped and can_pretend and _WANTS_GPU.search(ranks.complaint())):
            return ranks
        shutil.rmtree(ranks.record.folder)
        self.setup = replace(self.setup, pretends_gpu=True)
        what = f"{self.ranks} ranks, with stand-ins for GPUs"
        return self.runner.run(what, self.train, self.setup, self.ranks)

    def _run_alone(self, ranks: RecordedRun) -> RecordedRun:
        """A script that keeps its global batch fixed by accumulating needs no wider batches."""
        self.setup = replace(self.setup, leader=ranks.record, replays=self.reference is self.train)
        alone = self._run_one("one process")
        if not alone.record.told("adapts"):
            return alone
        self.setup = replace(self.setup, replays=False)
        return self._run_one("one process, on its own batches")

    def _run_one(self, what: str, **changes: Any) -> RecordedRun:
        return self.runner.run(what, self.reference, replace(self.setup, **changes))

    def _repeat_ranks(
        self, ranks: RecordedRun, findings: Iterable[Finding | None]
    ) -> Finding | None:
        """One process may differ only because it resumed from a file that the ranks left."""
        if ranks.failure or any(each and each.cause in _NOT_RESUMED for each in findings):
            return None
        setup = Setup(self.setup.pretends_gpu, self.setup.lifted)
        again = self.runner.run(f"{self.ranks} ranks again", self.train, setup, self.ranks)
        how = again.how_it_failed if again.failure else _change(ranks.record, again.record)
        if how is None:
            return None
        message = f"The training is not repeatable: a second run on the ranks {how}. {_REPEAT}"
        return Finding("unrepeatable", message, details=again.account())

    def _needs_gpu(self, run: RecordedRun) -> bool:
        raised = [each.summary for each in run.failure.failures[:1]] if run.failure else []
        return self.setup.pretends_gpu and any(map(_NEEDS_GPU.search, raised))

    def _obstacle(self, ranks: RecordedRun, alone: RecordedRun) -> Finding | None:
        """The reason, if any, why there is nothing to compare."""
        for run in (ranks, alone):
            if run.recording_failed:
                message = (
                    "The tensors could not be recorded. If the disk is full, point TMPDIR at a "
                    "larger one or check fewer steps."
                )
                return Finding("recording", message, details=run.account())
        for run in (alone, ranks):
            if self._needs_gpu(run):
                where = "".join(f" at {place}" for place in run.record.told("failed at")[:1])
                message = (
                    f"The script needs a GPU{where}, for which there is no substitute: it "
                    f"{run.how_it_failed}. Check it on GPUs, or turn that off for the check."
                )
                return Finding("needs-gpu", message, details=run.account())
        if alone.failure:
            message = f"The one-process run {alone.how_it_failed}."
            if self.reference is self.train and not ranks.failure:
                message += " If the training needs several ranks, supply a plain reference."
                if any(step.batches for step in ranks.record.steps.values()):
                    message += " It had all ranks' samples, so it must accept a larger batch."
            return Finding("reference-failed", message, details=alone.account())
        if not any(alone.record.steps_by_rank):
            message = (
                "No optimizer step was seen in one process. The training must call `step` on a "
                "torch.optim.Optimizer, in the process that it was started in, and must not resume "
                "from a run that has finished."
            )
            return Finding("no-step", message, details=alone.account())
        if self.ranks > 1 and ranks.record.completed and not ranks.record.connected:
            message = (
                "The script made no process group, so each rank trained on its own. It must join "
                "the ranks as it would under torchrun."
            )
            return Finding("not-distributed", message)
        return None

    def _failure(
        self, ranks: RecordedRun, alone: RecordedRun, finding: Finding | None
    ) -> Finding | None:
        """How the ranks failed or stopped early, given that the one-process run succeeded."""
        theirs, ours = ranks.record.steps_by_rank, alone.record.completed
        if alone.failure or ranks.recording_failed or not ours or self._needs_gpu(ranks):
            return None
        if ranks.failure:
            message = f"The ranks' run {ranks.how_it_failed}, though one process finished."
            cause = "crash" if ranks.failure.timeout is None else "hang"
            return Finding(cause, message, min(theirs) + 1, details=ranks.account())
        # One process may have been given the wrong pass, and with it that pass's length.
        misfed = finding and finding.cause == "data" and alone.record.steps[ours].replayed
        if set(theirs) != {ours} and not (misfed and len(set(theirs)) == 1):
            counts = " or ".join(map(str, sorted(set(theirs))))
            message = (
                f"The number of optimizer steps is {counts} on the ranks and {ours} in one "
                "process. Keep the global batch and the number of steps fixed."
            )
            return Finding("step-count", message, min(*theirs, ours) + 1, details=ranks.account())
        return None

    def _compare(self, ranks: RunRecord, alone: RunRecord) -> Finding | None:
        if not ranks.completed:
            return None
        if finding := causes.mismatch(ranks, alone):
            return finding
        self._gaps = gaps = Gaps(ranks, alone, self.rtol)
        # Further runs only widen the tolerances.
        if gaps.different() and (finding := self._repeat(gaps) or self._calibrate(gaps)):
            # Replicas that have come apart are wrong, whatever one process does.
            apart = [gap for gap in gaps.all if gap.spread > 100 * gap.tolerance]
            self._gaps = None
            if not apart:
                return finding
            self._notes.append(finding.message)
            return causes.replicas_apart(gaps, apart[0])
        self._add_notes(gaps)
        undivided = division.undivided(ranks, alone)
        if (different := gaps.different()) and not (undivided and undivided.proves):
            finding = causes.explain(gaps, different[0])
            return (finding.cause == "divided" and self._grows_with_batch(gaps, finding)) or finding
        if finding := undivided or epochs.misdivided(batches.read_epochs(ranks, alone)):
            return finding
        return self._inexact(gaps) or _too_little_to_tell(gaps)

    def _inexact(self, gaps: Gaps) -> Finding | None:
        """`exact=True` promises one process's bits on the same micro-batches."""
        ranks, alone = gaps.ranks, gaps.alone
        names = {name for name, exact in ranks.exact.items() if exact}
        if self.rtol or not names or not any(gap.excess for gap in gaps.all):
            return None
        if None in ranks.exact.values():
            self._notes.append("Tensor parallelism gives the same bits only with `slices=`.")
            return None
        if self.reference is not self.train and alone.roughness > _COARSE:
            return None  # Under `Precision`, the bits are those of the same program on one rank.
        for step in range(1, gaps.steps + 1):
            if ranks.steps[step].passes.batches != alone.steps[step].passes.batches:
                self._notes.append(
                    "The bits can't be the same, since one process had other micro-batches."
                )
                return None
        for gap in gaps.all:
            if gap.key.name in names:
                gap.tolerance = 0.0
        return next(map(causes.inexact, gaps.different()), None)

    def _grows_with_batch(self, gaps: Gaps, finding: Finding) -> Finding | None:
        """A loss that is divided by the script's batch size is too large on a wider batch."""
        step = finding.step or 1
        shares, wide = gaps.ranks.steps[step].shares, gaps.alone.steps[step]
        close = functools.partial(math.isclose, rel_tol=_SAME_LOSS)
        summed = sum({share.losses: share.total_loss for share in shares.values()}.values())
        if not (wide.replayed and close(summed, wide.passes.total_loss)):
            return None
        # A loss that is wrongly divided by the rank count adds up too, but changes with that count.
        run = self._run_one(
            "one process, on rank 0's batches", baseline=gaps.alone, first_share=True
        )
        narrow = run.record.steps.get(step)
        if narrow is None or not close(narrow.passes.total_loss, shares[0].total_loss):
            return None
        message = (
            "The loss grows with the batch. One process had all ranks' samples, so its gradients "
            "are the sum of theirs, and the ranks take the mean. That is right if the script "
            "divides by its batch size as a constant, and wrong if the loss is a plain sum. Divide "
            "by the length of the batch itself, and check again."
        )
        return Finding("batch-size", message)

    def _repeat(self, gaps: Gaps) -> Finding | None:
        again = self._run_one("one process again", baseline=gaps.alone)
        if again.failure:
            message = f"A second one-process run {again.how_it_failed}. {_REPEAT}"
            return Finding("unrepeatable", message, details=again.account())
        moves = {key: again.record.moves.get(key, math.inf) for key in gaps.alone.pieces}
        for (step, kind), beside in gaps.groups.items():
            # All together, since a gradient that is nothing but rounding never repeats.
            moved = math.hypot(*(moves.get(gap.key, 0) for gap in beside))
            if kind != "weight" and moved > _REPEATABLE * total(beside, "floor"):
                name = next(gap.key.name for gap in beside if moves.get(gap.key, 0) > gap.floor)
                message = (
                    "The training is not repeatable: two one-process runs had different "
                    f"{'gradients' if step else 'initial values'} for `{name}`. {_REPEAT}"
                )
                return Finding("unrepeatable", message, step, name)
        if any(moves.get(gap.key) for gap in gaps.all):
            note = "The training is not repeatable bit for bit. The tolerances allow for that."
            self._notes.append(note)
        gaps.add_noise(again.record)
        return None

    def _calibrate(self, gaps: Gaps) -> Finding | None:
        for trial, beyond_doubt in enumerate(_BEYOND_DOUBT):
            what = f"one process, perturbed ({trial + 1})"
            run = self._run_one(what, baseline=gaps.alone, trial=trial)
            if run.failure:
                message = (
                    f"With its layers' outputs perturbed, the one-process run {run.how_it_failed}, "
                    "so its rounding noise is unknown."
                )
                return Finding("reference-failed", message, details=run.account())
            gaps.add_noise(run.record)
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


def _change(first: RunRecord, again: RunRecord) -> str | None:
    """How a second run on the ranks differs from the first, by more than rounding."""
    if first.steps_by_rank != again.steps_by_rank:
        return f"took {again.completed} steps, where the first took {first.completed}"
    for number, step in first.steps.items():
        other = again.steps[number]
        if (step.passes.digest, step.settings) != (other.passes.digest, other.settings):
            return f"had other inputs or optimizer settings at step {number}"
    rounded = False  # by kernels that add in any order, which the optimizer then amplifies
    for (number, _), beside in Gaps(again, first, rtol=0).groups.items():
        error, allowed = total(beside, "error"), _REPEATABLE * total(beside, "floor")
        if rounded:
            allowed += TOO_NOISY * total(beside, "size")
        if error > allowed:
            return f"had other values for `{max(beside, key=lambda gap: gap.error).key.name}`"
        rounded = rounded or error > 0
        if rounded and number > 1:
            break
    return None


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
