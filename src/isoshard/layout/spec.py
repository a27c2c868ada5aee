"""A whole layout, as one value."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

_GIVEN_AXES = "pipeline", "replicate", "context", "tensor"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How ranks divide a model and its work. One that no model could have can't be made."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1
    stage: int = 3
    interleave: bool = False
    expert_parallel: bool = False
    sequence_parallel: bool = False
    slices: int | None = None
    context_slices: int | None = None

    def __post_init__(self) -> None:
        for name in (*_GIVEN_AXES, "slices", "context_slices"):
            size = getattr(self, name)
            if (type(size) is not int or size < 1) and (size is not None or name in _GIVEN_AXES):
                raise ValueError(f"{name} must be a positive integer; got {size!r}.")
        if (self.context_slices or 0) % self.context:
            raise ValueError(
                f"context_slices must be a multiple of the {self.context} context-parallel ranks; "
                f"got {self.context_slices}."
            )

    def on(self, ranks: int) -> "Layout":
        """This layout, with the ranks that are left over on the shard axis."""
        if ranks % (needed := self.ranks // self.shard):
            raise ValueError(
                f"{' × '.join(self.axes)} is {needed}, so the number of ranks must be a multiple "
                f"of that, not {ranks}."
            )
        return replace(self, shard=ranks // needed)

    def refit(self, ranks: int) -> "Layout":
        """The nearest layout that has exactly this many ranks, and this one's bits if `exact`."""
        fitting = (each for each in self._equivalents() if ranks % each.ranks == 0)
        return next(fitting, self).on(ranks)

    def usable(self, ranks: int) -> int:
        """How many of these ranks to give `refit`. Up to an eighth idle, to keep the axes' sizes.

        Raises:
            ValueError: No layout of so few ranks keeps the bits.
        """
        equivalents = self._equivalents()
        counts = [ranks - ranks % each.ranks for each in equivalents]
        if not any(counts):
            least = equivalents[-1]
            fixed = f"tensor={least.tensor} with context={least.context}"
            raise ValueError(
                f"No layout keeps the bits: {fixed} needs {least.ranks} ranks, and the job has "
                f"{ranks}. Those sizes can change only in a run that starts with slices and "
                "context_slices, and without sequence parallelism."
            )
        return next(count for count in counts if count >= max(counts) * 7 / 8)

    @property
    def fewest_ranks(self) -> int:
        """Of any layout with this one's bits."""
        return self._equivalents()[-1].ranks

    def _equivalents(self) -> list["Layout"]:
        """The layouts with the same bits, no larger axis and one shard, nearest first."""
        tensors, contexts = [self.tensor], [self.context]
        is_sliced = (self.slices or self.tensor == 1) and (self.context_slices or self.context == 1)
        if is_sliced and not self.sequence_parallel:
            tensors = [n for n in range(self.tensor, 0, -1) if (self.slices or 1) % n == 0]
            contexts = [
                n for n in range(self.context, 0, -1) if (self.context_slices or 1) % n == 0
            ]
        sizes = itertools.product(
            tensors, contexts, range(self.pipeline, 0, -1), range(self.replicate, 0, -1)
        )
        return [
            replace(self, tensor=t, context=c, pipeline=p, replicate=r, shard=1)
            for t, c, p, r in sizes
        ]

    @property
    def ranks(self) -> int:
        return self.pipeline * self.replicate * self.shard * self.context * self.tensor

    @property
    def shards(self) -> int:
        """How many ranks cut each parameter by rows. Context ranks do so too."""
        return self.shard * self.context if self.stage else 1

    @property
    def replicas(self) -> int:
        """How many ranks hold the same rows."""
        return self.replicate * self.shard * self.context // self.shards

    @property
    def cuts_layers(self) -> bool:
        return self.tensor > 1 or self.slices is not None

    @property
    def cuts_tokens(self) -> bool:
        return self.context > 1 or self.context_slices is not None

    @property
    def axes(self) -> dict[str, int]:
        """The arguments of `isoshard.mesh`, which leaves the other ranks to shard."""
        return {name: size for name in _GIVEN_AXES if (size := getattr(self, name)) > 1}

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of `isoshard.parallelize`."""
        options = {
            "schedule": self.interleave and "interleaved",
            "experts": self.expert_parallel,
            "sequence_parallel": self.sequence_parallel,
            "slices": self.slices,
            "context_slices": self.context_slices,
        }
        return {**self.axes, **{k: v for k, v in options.items() if v}, "stage": self.stage}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
