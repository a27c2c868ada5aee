"""Noticing what makes a trainer's results depend on the number of ranks, in spite of `exact`."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn

from isoshard.runtime import internals, seeding
from isoshard.runtime.errors import ExactnessWarning

_UNSEEDED = (
    "random numbers were drawn for a batch that no prepared loader yielded. Pass the loader to "
    "accelerator.prepare, and compute each batch inside the loop over it."
)


class Conditions:
    """Warns once of each cause."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._warned: set[str] = set()
        self._values: dict[str, Any] = {}  # at the last backward pass, by their warning
        self._changed: set[str] = set()
        self._had_backward = False
        self._stepped: object = None  # the reading at the last step

    def warn(self, cause: str) -> None:
        if self._exact and cause not in self._warned:
            self._warned.add(cause)
            message = f"exact=True, but results may depend on the number of ranks: {cause}"
            warnings.warn(message, ExactnessWarning, stacklevel=2)

    def before_backward(self, models: Iterable[nn.Module], reading: object) -> None:
        """`reading` stands for the batch, or is None if no loader has seeded it."""
        self._had_backward = True
        if reading is not None and reading is self._stepped:
            self.warn(
                "a batch is used again after an optimizer's step, and only the batches of a "
                "step's last round see the new weights. Call every backward before the steps."
            )
        # Look for state that every micro-batch changes. A single change may be a load.
        values: dict[str, Any] = {}
        for index, model in enumerate(models):
            for name, buffer in model.named_buffers():
                if not buffer.is_inference():
                    cause = f"forward passes write to the buffer `{name}` of model {index}."
                    values[cause] = internals.version(buffer)
        if reading is None:
            values[_UNSEEDED] = seeding.generator_states()
        changed = [key for key, value in values.items() if self._values.get(key, value) != value]
        if repeated := self._changed.intersection(changed):
            self.warn(min(repeated))
        self._values, self._changed = values, set(changed)

    def after_step(self, reading: object) -> None:
        self._stepped = reading
        if not self._had_backward:
            self.warn(
                "only accelerator.backward can scale a loss exactly, and leave out the batches "
                "that fill an epoch's last step. Call it in place of loss.backward()."
            )
