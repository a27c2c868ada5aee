"""What accelerate and its trainers see of the ranks.

Note [Peers count once]: tensor- and context-parallel peers read the same data and have the same
loss. accelerate is shown one process for each such group: in `num_processes`, `process_index`,
`gather` and `reduce`. So code that was written for DDP scales its losses and counts rightly.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate.utils import operations
from torch import Tensor

from isoshard.integrations import settings as shared
from isoshard.integrations.conditions import Conditions
from isoshard.integrations.seams import Call, replaced
from isoshard.transport import Group


@dataclass
class RankView:
    """The state of one call of `enable`."""

    settings: dict[str, Any]
    conditions: Conditions
    sizes: dict[str, int] = field(default_factory=dict)  # from accelerate's `parallelism_config`
    seed: int | None = None  # of the run
    reading: Any = None  # the `Reading` whose batch is being computed
    fillers: list[Any] | None = None  # among a step's batches, while a Trainer takes them
    size_shown: int | None = None  # in place of the true number
    shows_peers: bool = False
    own_gathers: int = 0  # so many of the next gathers return this rank's value alone
    _limit: int | None = None  # how many ranks' values a gather returns

    @property
    def exact(self) -> bool:
        return bool(self.settings.get("exact"))

    @property
    def layout(self) -> dict[str, Any]:
        return self.sizes | self.settings

    @property
    def peers(self) -> int:
        layout = self.layout
        return 1 if self.shows_peers else int(layout.get("tensor", 1) * layout.get("context", 1))

    @property
    def orders_data(self) -> bool:
        """Whether we divide the data and seed the generators, in accelerate's place."""
        return self.exact or self.peers > 1

    @property
    def size(self) -> int:
        return dist.get_world_size() // self.peers

    @property
    def rank(self) -> int:
        return dist.get_rank() // self.peers

    def adopt(self, config: Any) -> None:
        """Take the sizes of a `ParallelismConfig`, or of None."""
        self.sizes = {}
        if config is not None and config.total_size > 1:
            if config.total_size != dist.get_world_size():
                raise ValueError(
                    f"The sizes of parallelism_config multiply to {config.total_size}, and there "
                    f"are {dist.get_world_size()} ranks. Change dp_shard_size to make them equal."
                )
            sizes = config.dp_replicate_size, config.cp_size * config.sp_size, config.tp_size
            self.sizes = dict(zip(("replicate", "context", "tensor"), sizes, strict=True))
        shared.data_parallel(self.layout)

    # Handlers of accelerate's and transformers' functions.

    def count(self, original: Call, owner: Any) -> int:
        return self.size_shown or int(original(owner)) // self.peers

    def index(self, original: Call, owner: Any) -> int:
        return int(original(owner)) // self.peers

    def with_peers(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """For code that chooses a rank to write a file."""
        with replaced(self, shows_peers=True):
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def entered_with_peers(self, original: Call, *args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self.with_peers(stack.enter_context, original(*args, **kwargs))
            yield

    def as_processes(self, state: Any) -> Any:
        """For accelerate's code that reads its state, and not the accelerator."""
        return replaced(state, num_processes=self.size, process_index=self.rank)

    @contextlib.contextmanager
    def split(self, original: Call, state: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            with self.as_processes(state):
                part = stack.enter_context(original(state, *args, **kwargs))
            yield part

    def without_fillers(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """See Note [Fillers]."""
        with replaced(self, _limit=self.reading and self.reading.real_batches()):
            return original(*args, **kwargs)

    def gather(self, original: Call, data: Any) -> Any:
        """Tensors may differ in length, as a last batch does."""

        def one(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor)
            (lengths,) = Group.world().table(len(tensor))
            padded = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, max(lengths) - len(tensor)))
            parts = zip(original(padded).tensor_split(len(lengths)), lengths, strict=True)
            return torch.cat([part[:n] for part, n in parts][:: self.peers][: self._limit])

        if not self.orders_data:
            return original(data)
        if self.own_gathers:
            self.own_gathers -= 1
            return operations.recursively_apply(torch.atleast_1d, data)
        return operations.recursively_apply(one, data, error_on_other_type=True)

    def gather_objects(self, original: Call, values: Any) -> list[Any]:
        return [each for part in original([values])[:: self.peers][: self._limit] for each in part]

    def reduce(
        self, original: Call, owner: Any, tensor: Any, reduction: str = "sum", scale: float = 1.0
    ) -> Any:
        is_filler = self.reading and self.rank >= self.reading.real_batches()
        if reduction == "sum" and (is_filler or dist.get_rank() % self.peers):
            tensor = operations.recursively_apply(torch.zeros_like, tensor)
        return original(owner, tensor, reduction, scale)
