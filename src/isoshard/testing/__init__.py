"""Multi-rank tests on any machine. Installing isoshard installs the pytest plugin."""

from collections.abc import Sequence

from isoshard.launch.failure import RankError

__all__ = ["DistributedTest", "RankError"]


class DistributedTest:
    """A base class whose tests each run on `world_size` ranks.

    A `ranks` mark on a method or on the class overrides these attributes.

    Attributes:
        world_size: A rank count, or a list of them for one test item each. Inside a test,
            `self.world_size` is the count that is running.
        backend: A process group backend. Defaults to torch's choice for the device.
        reuse_dist_env: True runs on warm ranks, as the `ranks` mark does. False starts new
            processes for each test. Either way, each test has a new process group.
    """

    world_size: int | Sequence[int] = 2
    backend: str | None = None
    reuse_dist_env: bool = False
