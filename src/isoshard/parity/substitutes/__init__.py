"""What the check changes in each of its runs, so that a script needs no edits.

The changes last as long as the process, which runs one training. Each reports when it takes effect.
"""

from isoshard.parity.substitutes.calls import (
    Rewrite,
    Tell,
    is_users,
    rewrite_calls,
    suspended,
    user_frame,
)
from isoshard.parity.substitutes.dropout import disable_dropout, run_eagerly
from isoshard.parity.substitutes.frameworks import distribute_frameworks
from isoshard.parity.substitutes.gpu import pretend_gpu
from isoshard.parity.substitutes.precision import lift_precision

__all__ = [
    "Rewrite",
    "Tell",
    "disable_dropout",
    "distribute_frameworks",
    "is_users",
    "lift_precision",
    "pretend_gpu",
    "rewrite_calls",
    "run_eagerly",
    "suspended",
    "user_frame",
]
