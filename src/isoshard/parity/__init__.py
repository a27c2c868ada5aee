"""Whether training on several ranks computes what one process does.

Note [One step at a time]: training amplifies rounding, so two correct runs drift apart until no
tolerance can tell them from a wrong one. Hence the ranks run first, untouched, and the one-process
runs follow their record: each computes its own gradients, steps with the ranks' gradients, and goes
on from the ranks' weights. Every comparison then covers one backward pass or one optimizer step,
from the same start.
"""

from isoshard.parity.api import check
from isoshard.parity.report import Report

__all__ = ["Report", "check"]
